"""The rules that span groups of options."""

import os
from pathlib import Path

from batchcli.commands.call import Call
from batchcli.core.errors import OptionError
from batchcli.core.messages import counted, flag, flag_of
from batchcli.core.options import check_choice, refuse
from batchcli.core.paths import display_path, is_url
from batchcli.formats import FORMATS
from batchcli.formats.file_names import fields_in, is_named_like_a_file, named_by
from batchcli.formats.output_options import OutputOptions
from batchcli.read.rejects import check_rejects_replaceable
from batchcli.runtime.options import RunOptions
from batchcli.write.run.options import CommandOptions

# The options that would change a record, or choose among its keys.
_NOT_VERBATIM = """features exclude labels_file rename source_column types dtype encode_labels pad index_column
    fill scale categories fit_from concat time_unit"""


def check_split(call: Call, run: RunOptions) -> None:
    _check_call(call, run)
    if call.output.output is None and not call.output.writes_lines:
        _check_fields(call, True)
        _check_cuts(call)
    if not run.overwrite:
        check_rejects_replaceable(call.source, may_be_rerun=run.resume and bool(call.output.output))


def check_run(
    call: Call, batching: Call, options: CommandOptions, makes_table: bool, run: RunOptions
) -> None:
    """`batching` makes what the commands are given."""
    output, attach = call.output, flag("--attach")
    refuse(run.cluster, f"commands run on this machine, so leave out {flag('--cluster')}")
    refuse(run.resume, f"{flag('--journal DIR')} keeps finished batches, so leave out {flag('--resume')}")
    refuse(
        output.manifest, f"only the folder of {flag('-o')} gets a manifest, so leave out {flag('--manifest')}"
    )
    refuse(
        is_url(run.temp_dir or ""),
        f"commands read and write local files, so {flag('--temp-dir')} can't be a URL",
    )
    for name, place in (("journal", options.journal), ("temp_dir", run.temp_dir)):
        refuse(
            output.output and place and _is_inside(place, output.output),
            f"{flag_of(name)} can't be inside the output folder, which holds only shards",
        )
    _check_call(batching, run)
    _check_places(call)
    if not run.overwrite:
        check_rejects_replaceable(call.source, may_be_rerun=options.journal is not None)
    if output.output is None:
        _check_fields(call, options.attach)
    if not makes_table:
        check_choice(f"{flag('--compression')} for this output", output.compression, FORMATS["jsonl"].codecs)
        refuse(
            output.batches_per_shard > 1 or output.escape_formulas,
            f"{flag('--batches-per-shard')} and {flag('--escape-formulas')} are for the shards and tables of {attach}",
        )
    if not options.attach:
        named = named_by(output.file or "")[1]
        is_joined = named and not FORMATS[named].is_text and "batch" not in fields_in(output.file or "")
        refuse(
            output.output or output.format or is_joined,
            f"the commands' output is written as it is, end to end; {attach} makes a table of it, "
            f"and {flag('--batch-format')} says what they are given",
        )
        return
    refuse(
        (output.format or named_by(output.file or "")[1]) == "lines",
        f"lines of text hold one column, and {attach} adds another; without it, the output is the command's own",
    )
    # The name must fit the format.
    OutputOptions(**vars(output))
    refuse(
        output.verbatim and (makes_table or options.batch_format != "jsonl"),
        f"with {attach}, {flag('--verbatim')} is for JSON Lines in and out",
    )
    for name, is_given in (
        ("stream", call.order.stream),
        ("pad", output.pad),
        ("concat", output.concat),
    ):
        refuse(
            makes_table and is_given,
            f"with {flag_of(name)}, {attach} writes JSON Lines to stdout or {flag('-O')}, "
            "as a table's columns are settled by whole rows at the end; batchcli split converts them",
        )


def _check_call(call: Call, run: RunOptions) -> None:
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
    refuse(
        call.source.is_given("unmatched") and call.source.on is None and output.fit_from is None,
        f"{flag('--unmatched')} needs {flag('--on')} or {flag('--fit-from')}",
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
    _check_places(call)


def _check_places(call: Call) -> None:
    output = call.output
    places = [os.path.realpath(it) for it in (output.file, output.manifest, call.source.rejects) if it]
    refuse(
        len(set(places)) < len(places),
        f"{flag('--output-file')}, {flag('--manifest')} and {flag('--rejects')} each need a file of their own",
    )
    if output.output and is_named_like_a_file(output.output) and not _is_folder(output.output):
        name = display_path(output.output)
        raise OptionError(
            f"{flag('-o')} writes a folder of shards, but {name} is named like a file",
            f"{flag('-O', name)} writes one file, and {flag('-o', f'{name}/')} the folder",
        )


def _is_folder(path: str) -> bool:
    if not is_url(path):
        return os.path.isdir(path)
    from batchcli.runtime.storage import remote
    from batchcli.shards.folder import writing

    with writing(display_path(path)):
        return bool(remote.listing(path))


def _check_fields(call: Call, are_rows: bool) -> None:
    """Rows that must stay apart need files of their own."""
    order, fields = call.order, fields_in(call.output.file or "")
    for field, source, is_given in (
        ("split", f"{flag('--splits')} or {flag('--folds')}", order.split_names),
        ("rank", flag("--world-size"), order.world_size),
        ("partition", flag("--partition-by"), order.partition_by),
    ):
        refuse(field in fields and not is_given, f"{{{field}}} in {flag('--output-file')} needs {source}")
    if are_rows or "batch" in fields:
        why, other_way = "the splits would be mixed in one file", f"pick one with {flag('--only')}"
        _needs(call, "split", order.split_names[1:] and not order.only, why, other_way)
        why, other_way = "the ranks would be mixed in one file", f"pick one with {flag('--rank')}"
        _needs(call, "rank", _has_several_ranks(call), why, other_way)
    _needs(
        call, "epoch", "batch" in fields and order.epoch_range[1:], "each epoch numbers its batches from 0"
    )


def _check_cuts(call: Call) -> None:
    """Where cutting the rows is the whole job, the cuts must show."""
    order, fields = call.order, fields_in(call.output.file or "")
    why, other_way = "a stream can't write to several files at once", f"pick a {flag('--rank')}"
    _needs(call, "batch", order.stream and _has_several_ranks(call), why, other_way)
    _needs(
        call,
        "partition",
        order.partition_by and "batch" not in fields,
        "the partitions would be mixed in one file",
    )
    for name in filter(order.is_given, ("num_batches", "max_bytes")):
        _needs(call, "batch", True, f"{flag_of(name)} cuts batches, which would be joined again in one file")


def _has_several_ranks(call: Call) -> bool:
    return (call.order.world_size or 1) > 1 and call.order.rank is None


def _needs(call: Call, field: str, is_needed: object, why: str, other_way: str = "") -> None:
    name = "put" if call.output.file else f"write files, with {flag('-O')} and"
    refuse(
        is_needed and field not in fields_in(call.output.file or ""),
        f"{why}; {name} {{{field}}} in the name{other_way and ', or '}{other_way}",
    )


def _is_inside(path: str, folder: str) -> bool:
    inner, outer = (Path(it if is_url(it) else os.path.realpath(it)) for it in (path, folder))
    return inner.is_relative_to(outer)
