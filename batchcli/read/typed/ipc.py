"""Reads Arrow IPC files and streams, and Feather."""

import warnings

import pyarrow as pa

from batchcli.errors import InputError
from batchcli.options.input import InputOptions
from batchcli.read.origin import Origin
from batchcli.read.typed.columnar import ArrowTable
from batchcli.report import reason


def open_arrow(origin: Origin, options: InputOptions) -> ArrowTable:
    head = origin.head(6)
    try:
        with origin.open_for_arrow() as source:
            if head.startswith(b"FEA1"):
                table = _read_feather_1(source)
            elif head == b"ARROW1":
                table = pa.ipc.open_file(source).read_all()
            else:
                table = pa.ipc.open_stream(source).read_all()
                while source.tell() < origin.size:
                    table = pa.concat_tables([table, pa.ipc.open_stream(source).read_all()])
        # The format is Arrow's memory as it stands, so a bad offset would crash a kernel.
        table.validate(full=True)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(
            f"{origin.name}: the Arrow file is cut short or damaged ({reason(error)})"
        ) from error
    return ArrowTable(origin.name, "arrow", table, options)


def _read_feather_1(source: pa.NativeFile) -> pa.Table:
    import pyarrow.feather

    with warnings.catch_warnings(action="ignore"):
        return pyarrow.feather.read_table(source)
