"""No modules import each other in a circle, even lazily, and no class name is used twice."""

import ast
from collections import Counter
from graphlib import TopologicalSorter

from tests.support import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_bytes()
    )
    for path in (ROOT / "batchcli").rglob("*.py")
}


def imported_modules(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            for name in node.names:
                submodule = f"{node.module}.{name.name}"
                yield submodule if submodule in MODULES else node.module


def test_imports_have_no_circle():
    imports = {
        name: (set(imported_modules(tree)) & MODULES.keys()) - {name} for name, tree in MODULES.items()
    }
    assert set(TopologicalSorter(imports).static_order()) == set(MODULES)


def test_each_class_name_is_used_once():
    # The classes of batchcli.torch have the names of those that they extend.
    trees = [tree for name, tree in MODULES.items() if not name.startswith("batchcli.torch")]
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
