"""The rules that span groups of options."""

import os
from pathlib import Path

from batchcli.commands.call import Call
from batchcli.core.errors import OptionError
from batchcli.core.messages import counted, flag, flag_of
from batchcli.core.options import refuse
from batchcli.core.urls import is_url
from batchcli.formats.file_names import fields_in
from batchcli.runtime.options import RunOptions

# The options that would change a record, or choose among its keys.
_NOT_VERBATIM = """features exclude labels_file rename source_column types dtype encode_labels pad index_column
    fill scale categories fit_from concat"""


def check_split(call: Call, run: RunOptions) -> None:
    order, output, folder = call.order, call.output, call.output.output
    refuse(
        run.cluster and folder is None and output.file is None,
        f"{flag('--cluster')} needs {flag('-o DIR')} or {flag('-O PATH')}: "
        "its workers write the files, and no row comes back here",
    )
    refuse(
        folder and run.temp_dir and _is_inside(run.temp_dir, folder),
        f"{flag('--temp-dir')} can't be inside the output folder, which holds only shards",
    )
    refuse(
        run.resume and output.file,
        f"the files of {flag('-O')} appear together, so {flag('--resume')} has none to keep; use {flag('-o DIR')}",
    )
    if order.stream:
        refuse(
            folder,
            f"{flag('--stream')} writes no shard folder; without it, {flag('-o')} takes input of any size",
        )
        refuse(run.cluster, f"{flag('--stream')} runs on one machine, so leave out {flag('--cluster')}")
        for group in (call.source, output, run):
            group.check_streamable()
    if order.mix is not None and (weights := order.mix.count(",") + 1) != len(call.source.inputs):
        raise OptionError(
            f"{flag('--mix')} has {counted(weights, 'weight')} for {counted(len(call.source.inputs), 'input')}",
            "a folder or a quoted glob is one input",
        )
    refuse(
        output.concat and order.length is None,
        f"{flag('--concat')} needs {flag('--length COL')}, to know which lists to join",
    )
    refuse(
        order.oversize == "truncate" and not (output.concat and order.max_tokens),
        f"{flag('--oversize truncate')} needs {flag('--concat')} and {flag('--max-tokens')}",
    )
    if order.max_bytes is not None:
        refuse(
            output.concat,
            f"with {flag('--concat')}, a row's size depends on its batch; use {flag('--max-tokens')}",
        )
        refuse(
            output.pad, f"with {flag('--pad')}, a row's size depends on its batch; use {flag('--max-tokens')}"
        )
        refuse(
            folder and output.batches_per_shard > 1,
            f"{flag('--max-bytes')} caps a batch, so {flag('--batches-per-shard')} would make larger files",
        )
    for group in (call.source, output) if output.verbatim else ():
        for name in (it for it in group.declared() if it in _NOT_VERBATIM.split()):
            refuse(
                group.is_given(name),
                f"{flag('--verbatim')} leaves each record as it is, so {flag_of(name)} can't apply",
            )
    places = [os.path.realpath(it) for it in (output.file, output.manifest, call.source.rejects) if it]
    refuse(
        len(set(places)) < len(places),
        f"{flag('--output-file')}, {flag('--manifest')} and {flag('--rejects')} each need a file of their own",
    )
    if folder is None and not output.writes_lines:
        _check_fields(call)


def _check_fields(call: Call) -> None:
    """Rows that must stay apart need files of their own."""
    order, path = call.order, call.output.file
    fields = fields_in(path or "")

    def needs(field: str, is_needed: object, why: str, other_way: str = "") -> None:
        name = "put" if path else f"write files, with {flag('-O')} and"
        refuse(
            is_needed and field not in fields,
            f"{why}; {name} {{{field}}} in the name{other_way and ', or '}{other_way}",
        )

    for field, source, is_given in (
        ("split", f"{flag('--splits')} or {flag('--folds')}", order.split_names),
        ("rank", flag("--world-size"), order.world_size),
        ("partition", flag("--partition-by"), order.partition_by),
    ):
        refuse(field in fields and not is_given, f"{{{field}}} in {flag('--output-file')} needs {source}")
    several_ranks = (order.world_size or 1) > 1 and order.rank is None
    needs(
        "split",
        order.split_names[1:] and not order.only,
        "the splits would be mixed in one file",
        f"pick one with {flag('--only')}",
    )
    needs("rank", several_ranks, "the ranks would be mixed in one file", f"pick one with {flag('--rank')}")
    needs(
        "batch",
        order.stream and several_ranks,
        "a stream can't write to several files at once",
        f"pick a {flag('--rank')}",
    )
    needs("epoch", "batch" in fields and order.epoch_range[1:], "each epoch numbers its batches from 0")
    needs(
        "partition", order.partition_by and "batch" not in fields, "the partitions would be mixed in one file"
    )
    for name in filter(order.is_given, ("num_batches", "max_bytes")):
        needs("batch", True, f"{flag_of(name)} cuts batches, which would be joined again in one file")


def _is_inside(path: str, folder: str) -> bool:
    inner, outer = (Path(it if is_url(it) else os.path.realpath(it)) for it in (path, folder))
    return inner.is_relative_to(outer)
