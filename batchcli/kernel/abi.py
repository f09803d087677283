"""The structs that the C files share. All their fields are 64 bits wide, so each is an array of integers here."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from batchcli.kernel.library import word

Bytes: TypeAlias = NDArray[np.uint8]
Ints: TypeAlias = NDArray[np.int64]
Allocate: TypeAlias = Callable[[int], Bytes]

# The kernel reads so many bytes past the end of a text.
PADDING = 64


def allocate(size: int) -> Bytes:
    return np.empty(size, np.uint8)


def struct(*fields: Any) -> Ints:
    """It does not keep the arrays among its fields alive."""
    return np.array(list(map(word, fields)), np.int64)


class Texts:
    """Strings or records, end to end. They are copied only if too few bytes follow the last."""

    def __init__(self, data: Bytes, offsets: Ints) -> None:
        start, stop = int(offsets[0]), int(offsets[-1])
        if stop + PADDING > len(data):
            data, offsets = np.concatenate([data[start:stop], np.zeros(PADDING, np.uint8)]), offsets - start
        self.data, self.offsets, self.size = data, offsets, stop - start
        self.struct = struct(data, offsets, len(self))

    def __len__(self) -> int:
        return len(self.offsets) - 1


class Literals:
    """Short texts in one padded buffer, with the address and size of each."""

    def __init__(self, texts: Iterable[bytes]) -> None:
        distinct = dict.fromkeys(texts)
        self._data = np.frombuffer(b"".join(distinct) + bytes(PADDING), np.uint8)
        self.spans: dict[bytes, tuple[int, int]] = {}
        address = word(self._data)
        for text in distinct:
            self.spans[text] = address, len(text)
            address += len(text)


class Dialect(NamedTuple):
    """How records are cut into cells, and what of a cell is its content. The marks are ASCII."""

    delimiter: str
    width: int = 1
    quoting: bool = False
    decimal: str = "."
    padded: bool = False  # blanks around a cell are no part of it
    trim: bool = False  # nor are the spaces inside its quotes
    # Each makes a cell empty. One that is marked as whole, -9, also stands for -9.0. None holds a quote.
    sentinels: tuple[tuple[bytes, bool], ...] = ()


class DialectStruct:
    def __init__(self, dialect: Dialect) -> None:
        self._texts = Literals(text for text, _ in dialect.sentinels)
        self._sentinels = np.array(
            [(*self._texts.spans[it], whole) for it, whole in dialect.sentinels], np.int64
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


# The caller holds on to the result for as long as C reads it.
compiled = lru_cache(maxsize=16)(DialectStruct)
