"""--partition-by: numbers the values that no batch may mix."""

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import working_type
from batchcli.core.context import Context
from batchcli.core.errors import OptionError
from batchcli.core.messages import counted, flag, quoted
from batchcli.core.plan import Partitions
from batchcli.core.table import Table
from batchcli.core.value_text import scalar_text, unwrap_values

_VALUE_BYTES = 1000
Values = tuple[str | None, ...]


def read_partitions(table: Table, context: Context) -> tuple[Partitions, Ints]:
    """Also each row's. They are numbered as they first appear, and have their values as the output would."""
    emitted = {it.name: it for it in table.columns}
    named = {it.name: emitted.get(it.name, it) for it in table.keys["partition_by"]}
    for column in named.values():
        if pa.types.is_nested(unwrap_values(pa.nulls(0, working_type(column.type))).type):
            raise OptionError(f"{flag('--partition-by')}: column {quoted(column.name)} holds {column.type}")
    numbers, codes, done, size = dict[Values, int](), np.empty(table.rows, np.int64), 0, 0
    for values, own in table.summarise(list(named.values()), _distinct, context):
        size += sum(_VALUE_BYTES + 8 * sum(map(len, filter(None, it))) for it in values if it not in numbers)
        known = np.array([numbers.setdefault(it, len(numbers)) for it in values], np.int64)
        codes[done : (done := done + len(own))] = known[own]
        context.budget.hold_once("partitions", size, f"the names of {counted(len(numbers), 'partition')}")
    return Partitions(list(named), list(numbers)), codes


def _distinct(arrays: list[pa.Array]) -> tuple[list[Values], Ints]:
    """A chunk's values in order of appearance, and each row's place among them."""
    texts = [scalar_text(unwrap_values(it)) for it in arrays]
    codes = np.zeros(len(texts[0]), np.int64)
    for column in texts:
        own = pc.dictionary_encode(column, null_encoding="encode").indices.to_numpy()
        codes = pc.dictionary_encode(pa.array(codes * len(codes) + own)).indices.to_numpy().astype(np.int64)
    firsts = pa.array(np.unique(codes, return_index=True)[1])
    return list(zip(*(it.take(firsts).to_pylist() for it in texts), strict=True)), codes
