"""Each public name has an example, which runs."""

import doctest
import importlib
import inspect
import shutil

import pytest

import batchcli
from tests.support import SAMPLES


@pytest.mark.parametrize("module", ["batchcli", "batchcli.torch"])
def test_each_public_name_has_an_example_that_holds(module):
    names = {"batchcli": batchcli}
    if module == "batchcli.torch":
        names["torch"] = pytest.importorskip("torch")
    shutil.copytree(SAMPLES, "sample_data")
    library = importlib.import_module(module)
    public = {name: getattr(library, name) for name in library.__all__ if name != "__version__"}
    for name, thing in public.items():
        if not thing.__module__.startswith("batchcli"):
            continue
        runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
        for test in doctest.DocTestFinder().find(thing, name, inspect.getmodule(thing), names | public):
            runner.run(test)
        assert (runner.failures, runner.tries > 0) == (0, True), name
        shutil.rmtree("out", ignore_errors=True)
