"""Settles the output options, and picks the shard format."""

from dataclasses import replace

from batchcli.core.layout import Layout, ShardFormat, Summarise
from batchcli.core.messages import Reporter
from batchcli.core.options import flag_of
from batchcli.formats.arrow import ArrowShards
from batchcli.formats.delimited.shards import DelimitedShards
from batchcli.formats.json.shards import JsonlShards
from batchcli.formats.output_options import CODECS, OutputOptions

_STREAM = "stdout"
# The outputs on which each option has an effect.
_USED_BY = {
    "compression": tuple(CODECS),
    "batches_per_shard": tuple(CODECS),
    "orient": (_STREAM,),
    "index_column": ("csv", "tsv", "parquet", "jsonl", "arrow"),
    "non_finite": (_STREAM, "csv", "tsv", "jsonl"),
    "escape_formulas": ("csv", "tsv"),
}


def settle_output(options: OutputOptions, input_format: str, reporter: Reporter) -> OutputOptions:
    """The options with the format and compression named, and the idle ones back at their defaults."""
    target = _STREAM
    if options.output is not None:
        target = options.format or (input_format if input_format in CODECS else "csv")
        options = replace(options, format=target, compression=options.compression or CODECS[target][0])
    for name, targets in _USED_BY.items():
        default = getattr(OutputOptions, name)
        if target not in targets and getattr(options, name) != default:
            where = "without -o" if target == _STREAM else f"on {target} shards"
            reporter.note(f"{flag_of(name)} has no effect {where}")
            options = replace(options, **{name: default})
    return options


def shard_format(layout: Layout, options: OutputOptions, summarise: Summarise) -> ShardFormat:
    # Two formats are imported late, because their libraries would slow every start.
    match options.format:
        case "parquet":
            from batchcli.formats.parquet import ParquetShards

            return ParquetShards(layout, options)
        case "arrow":
            return ArrowShards(layout, options)
        case "jsonl":
            return JsonlShards(layout, options)
        case "npz":
            from batchcli.formats.npz import NpzShards

            return NpzShards(layout, options, summarise)
        case _:
            return DelimitedShards(layout, options)
