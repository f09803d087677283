"""Loads and calls the compiled library. ctypes releases the GIL for each call, and serves every version of Python."""

import ctypes
import os
from functools import cache
from typing import Any

from batchcli.kernel import sources

# This variable names another build, such as one with sanitizers. If that does not load, the general path runs.
VARIABLE = "BATCHCLI_KERNEL"
_DECLINED = -1
_NO_MEMORY = -2
_MOST_POWER = 324


@cache
def _library() -> ctypes.CDLL | None:
    """Return the loaded library, or None if there is none that loads."""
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
    """Return the table for converting floats: the leading 128 bits of each power of ten, from the least up."""
    negative_powers = []
    positive_powers = []
    power = 1
    for _ in range(_MOST_POWER + 1):
        negative_powers.append((1 << (power.bit_length() + 127)) // power)
        positive_powers.append((power << 128) >> power.bit_length())
        power *= 10
    # Both lists start at ten to the power 0, which the table has once.
    ascending = negative_powers[:0:-1] + positive_powers
    return b"".join([bits.to_bytes(16, "little") for bits in ascending])


def is_available() -> bool:
    return _library() is not None


def instructions() -> str | None:
    """Return the name of the vector instructions that the kernel uses here, or None if there is no kernel."""
    library = _library()
    return library.choose_instructions().decode() if library else None


@cache
def _function(name: str, argument_count: int) -> Any:
    """Return the C function of this name, declared with 64-bit arguments and a 64-bit result."""
    function = getattr(_library(), name)
    function.argtypes = [ctypes.c_int64] * argument_count
    function.restype = ctypes.c_int64
    return function


def run(name: str, *arguments: Any) -> None:
    """Call a C function that returns nothing."""
    _function(name, len(arguments))(*map(word, arguments))


def call(name: str, *arguments: Any) -> int | None:
    """Call a C function, and return the count that it gives, or None if it declines the input."""
    result: int = _function(name, len(arguments))(*map(word, arguments))
    if result == _NO_MEMORY:
        raise MemoryError
    return None if result == _DECLINED else result


def word(value: Any) -> int:
    """Return an argument as C takes it: an integer as it is, a contiguous array as its address, and None as null."""
    if value is None or isinstance(value, int):
        return value or 0
    assert value.flags.c_contiguous
    address: int = value.ctypes.data
    return address
