"""Compiles the kernel. An install does that; after a change to the C files, run `python -m batchcli.kernel.build`."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec

from . import sources

FLAGS = (
    "-std=gnu11",
    "-O2",
    "-Wall",
    "-Wextra",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
)
_PROBE = "#include <stdlib.h>\nunsigned __int128 wide;\n"


class BuildError(Exception):
    """The kernel could not be compiled. The message holds the compiler's output."""


def machine_compiler() -> list[str] | None:
    """Return the command of a working C compiler: $CC if it is set, or else cc, gcc or clang. None means none works."""
    named = shlex.split(os.environ.get("CC", ""))
    candidates = [named] if named else [["cc"], ["gcc"], ["clang"]]
    with tempfile.TemporaryDirectory() as folder:
        probe = os.path.join(folder, "probe.c")
        with open(probe, "w") as file:
            file.write(_PROBE)
        for compiler in candidates:
            with suppress(BuildError):
                _run([*compiler, *FLAGS, probe, "-o", probe + sources.SUFFIX])
                return compiler
    return None


def zig_compiler(target: str | None = None) -> list[str] | None:
    """Return the command of the ziglang package's C compiler, or None if that package is not installed."""
    if not find_spec("ziglang"):
        return None
    # Without one of these flags, zig builds for this very processor.
    machine = ["-target", target] if target else ["-mcpu=baseline"]
    return [sys.executable, "-m", "ziglang", "cc", "-s", *machine]


def compile_to(path: str, compiler: Sequence[str], flags: Sequence[str] = ()) -> None:
    """Compile the C files into a shared library at `path`."""
    # The library appears whole, and without the other files that some linkers leave.
    with tempfile.TemporaryDirectory(dir=os.path.dirname(path)) as folder:
        built = os.path.join(folder, os.path.basename(path))
        _run([*compiler, *FLAGS, *flags, *sources.paths(".c"), "-o", built])
        os.replace(built, path)


def build() -> str:
    """Compile the library beside its sources, remove older builds, and return its path."""
    compiler = machine_compiler() or zig_compiler()
    if not compiler:
        raise BuildError("there is no C compiler: install one, or the ziglang package")
    path = sources.library_path()
    compile_to(path, compiler)
    for other in set(sources.paths(sources.SUFFIX)) - {path}:
        with suppress(OSError):
            os.remove(other)
    return path


def _run(command: list[str]) -> None:
    """Run a compiler, and raise a `BuildError` if it fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"{command[0]}: {error.strerror}") from error
    if done.returncode:
        raise BuildError(f"{shlex.join(command)}\n{done.stderr}")


if __name__ == "__main__":
    try:
        print(build())
    except BuildError as error:
        sys.exit(str(error))
