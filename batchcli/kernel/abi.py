"""The C structs that the kernel's files share.

Every field is 64 bits wide, so a struct is an array of integers here.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from batchcli.kernel.library import word

Bytes: TypeAlias = NDArray[np.uint8]
Ints: TypeAlias = NDArray[np.int64]
Allocate: TypeAlias = Callable[[int], Bytes]

# The kernel may read this many bytes past the end of a text.
PADDING = 64


def allocate(size: int) -> Bytes:
    """Return a buffer of `size` bytes that are not initialised."""
    return np.empty(size, np.uint8)


def struct(*fields: Any) -> Ints:
    """Return a C struct of integers and array addresses. The caller must keep those arrays alive."""
    return np.array(list(map(word, fields)), np.int64)


class Texts:
    """Strings or records that lie end to end in a buffer. They are copied only if the buffer lacks the padding."""

    def __init__(self, data: Bytes, offsets: Ints) -> None:
        start = int(offsets[0])
        stop = int(offsets[-1])
        if stop + PADDING > len(data):
            data = np.concatenate([data[start:stop], np.zeros(PADDING, np.uint8)])
            offsets = offsets - start
        self.data = data
        self.offsets = offsets
        self.size = stop - start
        self.struct = struct(data, offsets, len(self))

    def __len__(self) -> int:
        return len(self.offsets) - 1


class Literals:
    """Short texts in one padded buffer. `spans` gives the address and the size of each."""

    def __init__(self, texts: Iterable[bytes]) -> None:
        distinct = dict.fromkeys(texts)
        self._data = np.frombuffer(b"".join(distinct) + bytes(PADDING), np.uint8)
        self.spans: dict[bytes, tuple[int, int]] = {}
        address = word(self._data)
        for text in distinct:
            self.spans[text] = address, len(text)
            address += len(text)


class KernelDialect(NamedTuple):
    """How delimited records are cut into cells, and which bytes of a cell are its content. The marks are ASCII."""

    delimiter: str
    width: int = 1
    quoting: bool = False
    decimal: str = "."
    padded: bool = False  # whether blanks around a cell are left out of it
    trim: bool = False  # whether spaces just inside a cell's quotes are left out too
    # The texts that mean a missing value, none with a quote in it. Each has a flag that says whether it is a whole
    # number, so that -9 also stands for -9.0.
    sentinels: tuple[tuple[bytes, bool], ...] = ()


class DialectStruct:
    """A `KernelDialect` as the C code reads it, with the buffers that it points to."""

    def __init__(self, dialect: KernelDialect) -> None:
        self._texts = Literals(text for text, _ in dialect.sentinels)
        self._sentinels = np.array(
            [(*self._texts.spans[text], is_whole) for text, is_whole in dialect.sentinels], np.int64
        )
        self.struct = struct(
            ord(dialect.delimiter),
            dialect.quoting,
            dialect.width,
            ord(dialect.decimal),
            dialect.padded,
            dialect.trim,
            self._sentinels,
            len(self._sentinels),
        )


@lru_cache(maxsize=16)
def compile_dialect(dialect: KernelDialect) -> DialectStruct:
    """Return the C form of a dialect. The caller must keep it for as long as the C code reads it."""
    return DialectStruct(dialect)
