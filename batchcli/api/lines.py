"""Parses JSON lines without losing a digit."""

import json
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import orjson
import pyarrow as pa

from batchcli.core.arrow_types import inner_types, is_json
from batchcli.core.layout import Layout


class LineParser:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        types = [column.type for column in layout.columns]
        self._decimals = {at for at, type in enumerate(types) if _holds(type, pa.types.is_decimal)}
        # orjson is faster, but rounds the integers beyond 64 bits that a JSON column may hold.
        self._loads: Callable[[bytes], Any] = (
            json.loads if self._decimals or any(_holds(it, is_json) for it in types) else orjson.loads
        )

    def parse(self, line: bytes) -> dict[str, Any]:
        batch: dict[str, Any] = self._loads(line)
        if self._decimals:
            self._restore_decimals(batch, json.loads(line, parse_float=Decimal))
        return batch

    def _restore_decimals(self, batch: dict[str, Any], exact: dict[str, Any]) -> None:
        for key, positions in (("features", self._layout.features), ("labels", self._layout.labels)):
            for nth, at in enumerate(positions):
                if at not in self._decimals:
                    continue
                name = self._layout.columns[at].name
                if key == "labels" and len(positions) == 1:
                    batch[key] = exact[key]
                elif isinstance(batch[key], dict):
                    batch[key][name] = exact[key][name]
                else:
                    for row, exact_row in zip(batch[key], exact[key], strict=True):
                        place = name if isinstance(row, dict) else nth
                        row[place] = exact_row[place]


def _holds(type: pa.DataType, wanted: Callable[[pa.DataType], bool]) -> bool:
    return wanted(type) or any(_holds(it, wanted) for it in inner_types(type))
