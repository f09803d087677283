"""Says so when the files of a data set's train and test splits are about to become one table."""

import glob
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from batchcli.core.messages import listed
from batchcli.core.notes import Reporter
from batchcli.read.entry import PATTERN, Entry
from batchcli.runtime.storage.origin import Origin

_SPLIT = re.compile(r"(?<![a-z=])(?:train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval)(?![a-z])", re.I)


def note_splits(inputs: Sequence[tuple[Entry, Origin]], reporter: Reporter) -> None:
    """Files that were named one by one are what the user wants."""
    for argument, found in groupby(inputs, lambda it: it[0].argument):
        if paths := [origin.path for it, origin in found if not (it.shard_folder or it.delta_table)]:
            _note(argument, paths, reporter)


def _note(argument: str, paths: Sequence[str], reporter: Reporter) -> None:
    first, last = min(paths), max(paths)
    shared = max(
        (it.end() for it in re.finditer(r"[/\\]", first) if last.startswith(first[: it.end()])), default=0
    )
    starts = defaultdict[str, list[str]](list)
    for path in paths:
        if found := list(_SPLIT.finditer(path, shared)):
            starts[found[-1][0]].append(path[: found[-1].end()])
    if len(set(map(str.lower, starts))) < 2:
        return
    one = next((it for it in starts if it.lower().startswith("train")), next(iter(starts)))
    start, *others = set(starts[one])
    pattern = f"{glob.escape(paths[0][:shared])}**/*{one}*" if others else f"{glob.escape(start)}*"
    what = "it matches" if PATTERN.search(argument) else "it holds"
    reporter.note(
        f"{argument}: {what} the splits {listed(starts)}, which are read as one table; "
        f"{shlex.quote(pattern)} names one"
    )
