"""Finds what a command or a function reads besides its batch: scripts, files and variables.

The journal compares their fingerprints between runs, so that an edit never gets the answers from before it.
"""

import dis
import inspect
import os
import re
import shutil
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date, time, timedelta
from enum import Enum
from functools import partial
from itertools import pairwise
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash

from batchcli.shards.checksums import fingerprint_file

# Each dependency's fingerprint, under the words by which a message names the dependency.
Fingerprints = dict[str, str]
# The fingerprint of an environment variable that is not set, and of an empty container.
ABSENT = ""
SCRIPT = "the script "
FILE = "the file "

_SCRIPT_SUFFIXES = (".py", ".sh", ".bash", ".js", ".mjs", ".ts", ".rb", ".pl", ".r", ".jl", ".jq", ".awk")
_SCRIPT_BYTES = 1 << 20
_LONGEST_PATH = 4096
_SHELL_OUTPUT = re.compile(r""">+\s*(?:"[^"]*"|'[^']*'|[^\s;|&()]+)""")
_SHELL_WORD = re.compile(r""""([^"]+)"|'([^']+)'|([^\s;|&()<>"'`=@]+)""")
_QUOTED_TEXT = re.compile(r""""([^"\n]+)"|'([^'\n]+)'""")
_IMPORT = re.compile(r"^\s*(?:from\s+([\w.]+)\s+)?import\s+([\w., ]+)", re.MULTILINE)
_VARIABLE_NAME = "[A-Z][A-Z0-9_]*"
_VARIABLE_USE = re.compile(rf"(?:\$\{{?|(?:environ|getenv|env|ENV)\W+(?:get\W+)?)({_VARIABLE_NAME})\b")
# Variables with these names are never recorded, even as a hash.
_CREDENTIAL = re.compile(r"(?i).*(?:(?:api|access|secret)_?key(?:_id)?|secret|token|password|passwd)")
# These environment variables differ between shells and machines, and decide no answer.
_AMBIENT_VARIABLE = re.compile(
    r".*(?:KEY|PROXY)|(?:BATCHCLI|SLURM|CUDA|SSH)_.*|PATH|PWD|OLDPWD|HOME|TMPDIR|HOSTNAME|USER"
)
_PLAIN_TYPES = (type(None), str, bytes, Number, Enum, date, time, timedelta, np.generic)
_CONTAINERS = (dict, list, tuple, set, frozenset)
# Python reads these attributes of an object although no code names them.
_IMPLIED_ATTRIBUTES = ("__call__", "__wrapped__", "__getitem__", "forward")
# Code that uses one of these names reads every attribute of an object.
_READS_ALL_ATTRIBUTES = {"vars", "asdict", "model_dump", "__dict__"}


class FileFingerprints:
    """Fingerprints files, and reads each again only after it has been modified."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[object, str]] = {}

    def of(self, paths: Iterable[str], skipped: Collection[str]) -> Fingerprints:
        """Fingerprint those of `paths` that are readable files, unless their names are in `skipped`."""
        found = {}
        for path in filter(_is_file, paths):
            name = f"{SCRIPT if _is_script(path) else FILE}{path!r}"
            if name not in skipped:
                with suppress(OSError):
                    found[name] = self._fingerprint(path)
        return found

    def _fingerprint(self, path: str) -> str:
        status = os.stat(path)
        version = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if path not in self._known or self._known[path][0] != version:
            self._known[path] = (version, fingerprint_file(path))
        return self._known[path][1]


def _is_file(path: str) -> bool:
    # /dev/stdout may lead to a regular file.
    return len(path) < _LONGEST_PATH and not path.startswith(("/dev/", "/proc/")) and os.path.isfile(path)


def _is_script(path: str) -> bool:
    return path.lower().endswith(_SCRIPT_SUFFIXES) or _read_text(path, 2) == "#!"


def _read_text(path: str, size: int = _SCRIPT_BYTES) -> str:
    """Return the start of a text file, or nothing if the file is binary or unreadable."""
    with suppress(OSError), open(path, "rb") as file:
        start = file.read(size)
        if b"\0" not in start:
            return start.decode(errors="replace")
    return ""


def _hash(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(value).encode())


def _fingerprint_environment(names: Iterable[str]) -> Fingerprints:
    return {
        f"the environment variable {name}": _hash(os.environ[name]) if name in os.environ else ABSENT
        for name in names
        if not (_CREDENTIAL.fullmatch(name) or _AMBIENT_VARIABLE.fullmatch(name))
    }


class CommandDependencies:
    """The files and environment variables that a command's words name, and that its scripts name in turn."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._files = FileFingerprints()
        self._paths: dict[str, None] = {}
        self._variables: set[str] = set()
        program = arguments[0]
        if os.sep not in program:
            program = shutil.which(program) or program
        # An upgrade of an installed program is no change to the job.
        if program == arguments[0] or (
            _read_text(program) and not program.startswith(("/bin/", "/usr/bin/"))
        ):
            self._add_path(program, is_program=True)
        for previous, word in pairwise(arguments):
            self._add_word(word, previous)
            self._add_shell_text(word)

    def __call__(self, skipped: Collection[str]) -> Fingerprints:
        return self._files.of(self._paths, skipped) | _fingerprint_environment(sorted(self._variables))

    def _add_shell_text(self, text: str) -> None:
        self._variables.update(_VARIABLE_USE.findall(text))
        words = ["".join(groups) for groups in _SHELL_WORD.findall(_SHELL_OUTPUT.sub(" ", text))]
        for previous, word in pairwise(["", *words]):
            self._add_word(word, previous)

    def _add_word(self, word: str, previous: str) -> None:
        self._add_path(word)
        if previous == "-m":
            self._add_module(word, "")

    def _add_module(self, module: str, folder: str) -> None:
        stem = os.path.join(folder, *module.split("."))
        for path in (f"{stem}.py", os.path.join(stem, "__init__.py"), os.path.join(stem, "__main__.py")):
            if _is_file(path):
                self._add_path(path)

    def _add_path(self, path: str, is_program: bool = False) -> None:
        """Watch a path, which may name no file yet. If it is a script, also watch what the script names."""
        path = os.path.normpath(path)
        if path in self._paths:
            return
        self._paths[path] = None
        if not (_is_file(path) and (is_program or _is_script(path))):
            return
        text = _read_text(path)
        first_line = text.partition("\n")[0]
        if path.endswith(".py") or "python" in first_line:
            self._add_python_text(text, os.path.dirname(path))
        else:
            self._add_shell_text(text)

    def _add_python_text(self, text: str, folder: str) -> None:
        """Watch the environment variables, quoted paths and imported modules of a Python script in `folder`."""
        self._variables.update(_VARIABLE_USE.findall(text))
        for groups in _QUOTED_TEXT.findall(text):
            self._add_path("".join(groups))
        for package, names in _IMPORT.findall(text):
            for module in (package, *(f"{package}.{name}" for name in re.findall(r"[\w.]+", names))):
                if module:
                    # The module may lie beside the script, or in the working directory.
                    self._add_module(module, folder)
                    self._add_module(module, "")


class FunctionDependencies:
    """The values that a Python function reads, the user's functions that it calls, and the files that they name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._files = FileFingerprints()

    def __call__(self, skipped: Collection[str]) -> Fingerprints:
        search = _ValueSearch(skipped)
        search.visit("self", self._function)
        search.visit_attributes()
        variables = {name: ", ".join(values) for name, values in search.fingerprints.items()}
        return variables | self._files.of(search.texts, skipped) | search.environment


class _ValueSearch:
    """Follows globals, closures and the attributes that code names, but never enters an installed library's code."""

    def __init__(self, skipped: Collection[str]) -> None:
        self._skipped = skipped
        # Two functions may each have a variable of one name, so a name has a set of fingerprints.
        self.fingerprints = defaultdict[str, dict[str, None]](dict)
        self.environment: Fingerprints = {}
        self.texts: dict[str, None] = {}
        self._names_in_code = set(_IMPLIED_ATTRIBUTES)
        self._objects: list[tuple[str, object, set[str]]] = []
        self._visited: dict[int, object] = {}

    def visit(self, name: str, value: Any) -> None:
        """Fingerprint a value that the user's function can reach. For a callable, follow the code and values in it.

        Any other object is queued in `_objects`, for its attributes to be visited later.
        """
        if issubclass(type(value), (*_PLAIN_TYPES, *_CONTAINERS, os.PathLike, re.Pattern, np.ndarray)):
            self._record(name, value)
            return
        if id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if type(value) is FunctionType:
            self._visit_function(value)
        elif type(value) is MethodType:
            owner_name = name.rpartition(".")[0] or name
            self.visit(owner_name, value.__self__)
            self.visit(name, value.__func__)
        elif type(value) in (staticmethod, classmethod):
            self.visit(name, value.__func__)
        elif type(value) is property:
            self.visit(name, value.fget)
        elif type(value) is partial:
            self.visit(name, value.func)
            for keyword, argument in [*enumerate(value.args), *value.keywords.items()]:
                self.visit(f"argument {keyword}", argument)
        elif not issubclass(type(value), ModuleType) or _is_users(vars(value).get("__file__")):
            self._objects.append((name, value, set()))

    def visit_attributes(self) -> None:
        """Visit the attributes that the code names. A method may name more, so repeat until nothing is new."""
        has_grown = True
        while has_grown:
            has_grown = False
            for name, owner, done in list(self._objects):
                wanted = set(self._names_in_code)
                if wanted & _READS_ALL_ATTRIBUTES and not issubclass(type(owner), type | ModuleType):
                    with suppress(TypeError):
                        wanted.update(vars(owner))
                for attribute in sorted(wanted - done - {"__dict__"}):
                    has_grown = True
                    done.add(attribute)
                    with suppress(AttributeError):
                        self.visit(f"{name}.{attribute}", _read_attribute(owner, attribute))

    def _visit_function(self, function: FunctionType) -> None:
        """Fingerprint the code of a user's function, and visit the globals and closure variables that it names."""
        if wrapped := vars(function).get("__wrapped__"):
            self.visit(function.__name__, wrapped)
        if not _is_users(function.__code__.co_filename):
            return
        code_objects = list(_nested_code(function.__code__))
        constants = [
            value for code in code_objects for value in code.co_consts if not isinstance(value, CodeType)
        ]
        names = {name for code in code_objects for name in code.co_names}
        body = [[code.co_code for code in code_objects], sorted(names), self._describe("", constants, set())]
        self.fingerprints[f"the code of {function.__name__}()"][_hash(body)] = None
        self._names_in_code |= names
        string_constants = [value for value in constants if isinstance(value, str)]
        self.texts |= dict.fromkeys(string_constants)
        if names & {"environ", "getenv"}:
            self.environment |= _fingerprint_environment(
                filter(re.compile(_VARIABLE_NAME).fullmatch, string_constants)
            )
        for name, value in _outer_variables(function, code_objects):
            self.visit(name, value)

    def _record(self, name: str, value: object) -> None:
        title = f"the variable {name!r}"
        if title in self._skipped or _CREDENTIAL.fullmatch(name):
            return
        if isinstance(value, str | os.PathLike):
            self.texts[os.fsdecode(value)] = None
        is_empty = isinstance(value, _CONTAINERS) and not value
        self.fingerprints[title][ABSENT if is_empty else _hash(self._describe(name, value, set()))] = None

    def _describe(self, name: str, value: Any, enclosing: set[int]) -> object:
        """Return a form of `value` whose repr is the same in every process."""
        kind = type(value)
        if issubclass(kind, _PLAIN_TYPES):
            return value
        if issubclass(kind, os.PathLike):
            return os.fspath(value)
        if kind is re.Pattern:
            return value.pattern, value.flags
        if issubclass(kind, np.ndarray) and not value.dtype.hasobject:
            return value.shape, str(value.dtype), xxhash.xxh3_128_hexdigest(value.tobytes())
        if not issubclass(kind, _CONTAINERS) or id(value) in enclosing:
            if kind is FunctionType:
                self.visit(name, value)
            return kind.__name__
        # Other threads may be adding to the container, and a copy is made in one step.
        items = list(dict.copy(value).items() if issubclass(kind, dict) else value)
        inner = enclosing | {id(value)}
        described = [self._describe(name, item, inner) for item in items]
        return described if issubclass(kind, list | tuple) else sorted(map(ascii, described))


def _is_users(source_file: str | None) -> bool:
    """Whether a source file is the user's own, and not part of Python or of an installed package."""
    if not source_file or source_file.startswith("<frozen"):
        return False
    is_installed = {"site-packages", "dist-packages"} & set(Path(source_file).parts)
    return not (is_installed or source_file.startswith(sysconfig.get_path("stdlib")))


def _read_attribute(owner: object, name: str) -> object:
    """Read an attribute without running any of the owner's code."""
    value = inspect.getattr_static(owner, name)
    if type(value) is MemberDescriptorType and not isinstance(owner, type):
        return value.__get__(owner)
    return value


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and those of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _outer_variables(function: FunctionType, codes: Sequence[CodeType]) -> Iterator[tuple[str, object]]:
    """Yield the name and value of each global, closure variable and default argument that a function reads."""
    for code in codes:
        for instruction in dis.get_instructions(code):
            if instruction.opname == "LOAD_GLOBAL" and instruction.argval in function.__globals__:
                yield instruction.argval, function.__globals__[instruction.argval]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        # A cell is empty until its variable is assigned.
        with suppress(ValueError):
            yield name, cell.cell_contents
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    yield from zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
