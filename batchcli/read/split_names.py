"""Keeps the files of a data set's train and test splits from becoming one table by accident."""

import glob
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from batchcli.core.errors import InputError
from batchcli.core.messages import listed
from batchcli.core.notes import Reporter
from batchcli.read.entry import PATTERN, Entry
from batchcli.runtime.storage.origin import Origin

_SPLIT = re.compile(r"(?<![a-z=])(?:train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval)(?![a-z])", re.I)


def check_splits(inputs: Sequence[tuple[Entry, Origin]], is_inspecting: bool, reporter: Reporter) -> None:
    """Refuse a folder that holds several splits. A glob that matches several gets a warning, since it was chosen."""
    for argument, found in groupby(inputs, lambda pair: pair[0].argument):
        paths = [origin.path for entry, origin in found if not (entry.shard_folder or entry.delta_table)]
        patterns = _patterns_by_split(paths) if paths else {}
        if len(set(map(str.lower, patterns))) < 2:
            continue
        training = next((name for name in patterns if name.lower().startswith("train")), next(iter(patterns)))
        way_out = f"{shlex.quote(patterns[training])} names one"
        if is_inspecting or PATTERN.search(argument):
            reporter.warn(f"{argument}: the splits {listed(patterns)} are read as one table; {way_out}")
            continue
        raise InputError(
            f"{argument}: it holds the splits {listed(patterns)}, which would become one table",
            f"{way_out}, and {shlex.join(patterns.values())} names them all",
        )


def _patterns_by_split(paths: Sequence[str]) -> dict[str, str]:
    """Return a glob for the files of each split that is named below the paths' common folder."""
    first, last = min(paths), max(paths)
    folder_ends = [slash.end() for slash in re.finditer(r"[/\\]", first)]
    common_length = max((end for end in folder_ends if last.startswith(first[:end])), default=0)
    starts = defaultdict[str, set[str]](set)
    for path in paths:
        if found := list(_SPLIT.finditer(path, common_length)):
            starts[found[-1][0]].add(path[: found[-1].end()])
    anywhere = f"{glob.escape(first[:common_length])}**/*"
    return {
        name: f"{anywhere}{name}*" if len(own) > 1 else f"{glob.escape(min(own))}*"
        for name, own in starts.items()
    }
