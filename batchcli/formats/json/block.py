"""A block of JSON records, as columns."""

import pyarrow as pa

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

    @property
    def held_bytes(self) -> int:
        return sum(it.get_total_buffer_size() for it in self.arrays.values())
