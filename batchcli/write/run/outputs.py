"""Writes the commands' outputs as they are, one after another: to stdout, or to the files of --output-file."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby

from batchcli.core.context import Context
from batchcli.formats.file_names import fields_in
from batchcli.formats.writers import Appending, Compressing
from batchcli.shards.staging import Staging
from batchcli.write.files import FileNames, note_leftovers
from batchcli.write.parts import written
from batchcli.write.run.sink import CommandSink, Output


def joined(outputs: Iterable[Output], codec: str, context: Context) -> Iterator[bytes | memoryview]:
    segment_bytes = context.tuning.text_segment_bytes
    writer = Appending(b"") if codec == "none" else Compressing(b"", codec, segment_bytes, context)
    return filter(None, written(writer, ([it] for _, output in outputs for it in output.blocks())))


def into_files(
    outputs: Iterator[Output], sink: CommandSink, pattern: str, codec: str, staging: Staging, context: Context
) -> None:
    # The job is known once the input has been read.
    first = next(outputs, None)
    names = FileNames.of(pattern, sink.job.schedule)
    begun: dict[frozenset[tuple[str, object]], str] = {}
    for fields, own in groupby(chain(filter(None, [first]), outputs), lambda it: names.fields(it[0])):
        if (key := frozenset(fields.items())) not in begun:
            begun[key] = pattern.format(**fields)
            staging.expect(begun[key])
        # Ranks and epochs come back to their file. Every codec allows a series of streams.
        staging.put.append(begun[key], joined(own, codec, context))
    if fields_in(pattern) <= {"split"}:
        for path in {pattern.format(split=it) for it in sink.totals or [None]}.difference(begun.values()):
            staging.expect(path)
            staging.put(path, joined((), codec, context))
    note_leftovers(pattern, staging, context)
