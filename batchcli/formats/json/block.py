"""A block of JSON records, as columns."""

from collections.abc import Mapping
from dataclasses import field

import numpy as np
import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import ARRAY_BYTES
from batchcli.core.record import record
from batchcli.formats.json.shapes import Shape
from batchcli.formats.text.extents import Extent
from batchcli.formats.text.rejects import Rejected

SURROGATE_OR_HUGE = r"\\u[dD][89a-fA-F]|[0-9][eE][+-]?[0-9]{3}|[0-9]{300}"


@record
class JsonBlock:
    extent: Extent
    shapes: dict[str, Shape]
    arrays: dict[str, pa.Array]
    absent: frozenset[str]  # the keys that some of its records lack
    rejected: list[Rejected]
    # Where few records have each key, an array has just their values, and this has their rows.
    places: Mapping[str, Ints] = field(default_factory=dict)

    def array(self, key: str, start: int, stop: int) -> pa.Array | None:
        """For these rows. None where none of them has the key."""
        if (places := self.places.get(key)) is None:
            whole = self.arrays.get(key)
            return whole if whole is None or stop - start == len(whole) else whole[start:stop]
        first, end = places.searchsorted([start, stop])
        if first == end:
            return None
        sources = np.full(stop - start, -1)
        sources[places[first:end] - start] = np.arange(first, end)
        return self.arrays[key].take(pa.array(sources, mask=sources < 0))

    @property
    def held_bytes(self) -> int:
        return sum(it.get_total_buffer_size() + 2 * ARRAY_BYTES for it in self.arrays.values())
