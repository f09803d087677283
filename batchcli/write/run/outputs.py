"""Writes the commands' outputs as they are, one after another: to stdout, or to the files of --output-file."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, groupby

from batchcli.core.context import Context
from batchcli.formats.writers import Appending, Compressing
from batchcli.shards.staging import Staging
from batchcli.write.files import FileNames
from batchcli.write.parts import written
from batchcli.write.run.sink import CommandSink, Output


def joined(outputs: Iterable[Output], codec: str, context: Context) -> Iterator[bytes | memoryview]:
    segment_bytes = context.tuning.text_segment_bytes
    writer = Appending(b"") if codec == "none" else Compressing(b"", codec, segment_bytes, context)
    return filter(None, written(writer, ([it] for _, output in outputs for it in output.blocks())))


def into_files(
    outputs: Iterator[Output], sink: CommandSink, pattern: str, codec: str, staging: Staging, context: Context
) -> None:
    """Append each batch's output to its file in the staging folder."""
    # The job is known once the input has been read.
    first = next(outputs, None)
    names = FileNames.of(pattern, sink.job.schedule)
    begun: dict[Hashable, str] = {}
    for key, run in groupby(chain(filter(None, [first]), outputs), lambda output: names.identify(output[0])):
        in_one_file = iter(run)
        head = next(in_one_file)
        if key not in begun:
            begun[key] = names(head[0])
            names.expect(head[0], staging)
        # Ranks and epochs come back to their file. Every codec allows a series of streams.
        staging.put.append(begun[key], joined(chain([head], in_one_file), codec, context))
    if set(names.used) <= {"split"}:
        # A split with no batch still gets its file.
        for split in list(sink.totals) or [None]:
            path = pattern.format(split=split)
            if path not in begun.values():
                staging.expect(path, {"split": str(split)})
                staging.put(path, joined((), codec, context))
