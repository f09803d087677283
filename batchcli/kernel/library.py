"""Loads the compiled library. ctypes releases the GIL for each call, and serves every version of Python."""

import ctypes
import os
from functools import cache
from typing import Any

from batchcli.kernel import sources

# Names another build, such as one with sanitizers. A file that does not load means the general path.
VARIABLE = "BATCHCLI_KERNEL"
_DECLINED, _NO_MEMORY = -1, -2
_MOST_POWER = 324


@cache
def _library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL(os.environ.get(VARIABLE) or sources.library_path())
    except OSError:
        return None
    library.choose_instructions.restype = ctypes.c_char_p
    library.choose_instructions()
    powers = _powers_of_ten()
    (ctypes.c_char * len(powers)).in_dll(library, "powers_of_ten").raw = powers
    return library


def _powers_of_ten() -> bytes:
    """The first 128 bits of each, from the least to the greatest."""
    below, above, power = [], [], 1
    for _ in range(_MOST_POWER + 1):
        below.append((1 << power.bit_length() + 127) // power)
        above.append(power << 128 >> power.bit_length())
        power *= 10
    return b"".join([it.to_bytes(16, "little") for it in below[:0:-1] + above])


def is_available() -> bool:
    return _library() is not None


def instructions() -> str | None:
    """The vector instructions that the kernel uses here, or None if there is no kernel."""
    library = _library()
    return library.choose_instructions().decode() if library else None


@cache
def _function(name: str, argument_count: int) -> Any:
    function = getattr(_library(), name)
    function.argtypes, function.restype = [ctypes.c_int64] * argument_count, ctypes.c_int64
    return function


def run(name: str, *arguments: Any) -> None:
    """Calls a function that returns nothing."""
    _function(name, len(arguments))(*map(word, arguments))


def call(name: str, *arguments: Any) -> int | None:
    """Its count, or None if it declines."""
    result: int = _function(name, len(arguments))(*map(word, arguments))
    if result == _NO_MEMORY:
        raise MemoryError
    return None if result == _DECLINED else result


def word(value: Any) -> int:
    """Every argument and field is 64 bits: an integer, or the address of a contiguous array, with None as null."""
    if value is None or isinstance(value, int):
        return value or 0
    assert value.flags.c_contiguous
    address: int = value.ctypes.data
    return address
