"""`ShardDataset`."""

import operator
import os
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import pyarrow as pa

from batchcli.api.data.datasets import Dataset, inherits
from batchcli.api.data.outputs import as_tensors
from batchcli.api.data.set_aside import SetAside
from batchcli.api.data.storage import Columns
from batchcli.api.data.table_arrays import as_sample, batch_part, framed, held, matrix
from batchcli.api.notes import NotesOnce
from batchcli.commands.replay import Folder
from batchcli.core import text
from batchcli.core.arrays import bounds_of
from batchcli.core.arrow_types import is_number, recast, working_type
from batchcli.core.errors import InputError, OutputError
from batchcli.core.messages import listed
from batchcli.core.options import refuse
from batchcli.core.tuning import Tuning
from batchcli.read.shards.replay import batch_sizes


@dataclass
class _Decoded:
    """Consecutive shards."""

    batches: range
    bounds: list[int]
    columns: Columns
    arrays: list[Any] | None = None


class ShardDataset(Dataset[Any]):
    """The batches of a shard folder. Item i is batch i, so a loader takes it with `batch_size=None`.

    A batch is `(features, labels)`, without the labels if there are none, and followed by the lengths if the
    shards are padded. Each shard is checked against the manifest as it is read.

    >>> _ = split({"x": [1, 2, 3]}, batch_size=2, output="out")
    >>> ShardDataset("out")[1]
    array([[3]])
    """

    _gives_tensors = False

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        split: str | None = None,
        epoch: int | None = None,
        rank: int | None = None,
        quiet: bool = False,
    ) -> None:
        opened = Folder.at(os.fspath(folder), Tuning())
        self._reader, self._shards, self._notes = opened.reader, opened.shards, NotesOnce(quiet)
        manifest = opened.manifest
        for level, wanted in {"split": split, "epoch": epoch, "rank": rank}.items():
            found = [
                it for it in dict.fromkeys(map(operator.attrgetter(level), opened.shards)) if it is not None
            ]
            if wanted is not None:
                has = f"its {level}s are {listed(found, 10)}" if found else f"it has no {level}s"
                refuse(wanted not in found, f"{folder} has no batch of {level} {wanted!r}; {has}")
                self._shards = [it for it in self._shards if getattr(it, level) == wanted]
            elif len(found) > 1:
                self._notes.note(
                    f"{folder}: the {level}s {listed(found)} are read in turn; {level}= chooses one"
                )
        self._firsts = [0, *accumulate(it.batches for it in self._shards)]
        self._parts = [manifest.features, *filter(None, [manifest.labels, list(manifest.lengths.values())])]
        self._decoded: _Decoded | None = None
        self._latest, self._step, self._set_aside = -2, 0, SetAside()
        self._is_ranked = len({it.rank for it in self._shards} - {None}) == 1

    def __len__(self) -> int:
        return self._firsts[-1]

    def __iter__(self) -> Iterator[Any]:
        return (self[at] for at in range(len(self)))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_decoded": None}

    def __getitem__(self, index: int) -> Any:
        decoded, start, stop = self._locate(index)
        if decoded.arrays is None:
            decoded.arrays = [self._at_once(decoded, nth) for nth in range(len(self._parts))]
        parts = [
            self._arrays(self._part(decoded, nth, start, stop), stop - start, nth > 0, index)
            if whole is None
            else whole[start:stop].copy()
            for nth, whole in enumerate(decoded.arrays)
        ]
        return as_tensors(as_sample(parts)) if self._gives_tensors else as_sample(parts)

    def _as_frames(self, index: int, output: str) -> Any:
        if not inherits(self, ShardDataset, "__getitem__"):
            return self[index]
        decoded, start, stop = self._locate(index)
        parts = []
        for nth in range(len(self._parts)):
            # Copied, since pickling a slice sends all that it was cut from.
            own = {name: pa.concat_arrays([it]) for name, it in self._part(decoded, nth, start, stop).items()}
            parts.append(framed(own, stop - start, nth > 0, output))
        return parts if len(parts) > 1 else parts[0]

    def _part(self, decoded: _Decoded, nth: int, start: int, stop: int) -> Columns:
        return {name: decoded.columns[name][start:stop] for name in self._parts[nth]}

    def _at_once(self, decoded: _Decoded, nth: int) -> Any:
        """One array for all of the decoded batches, if each batch alone would get the same type and width."""
        columns = self._part(decoded, nth, 0, decoded.bounds[-1])
        is_even = all(
            pa.types.is_floating(it.type) or (is_number(it.type) and not it.null_count)
            for it in columns.values()
        )
        try:
            return (
                matrix(held(columns, decoded.bounds[-1]), list(columns), nth > 0, self._notes.note)[0]
                if is_even
                else None
            )
        except OutputError:
            return None

    def _arrays(self, columns: Columns, rows: int, is_labels: bool, index: int) -> Any:
        try:
            return batch_part(columns, rows, is_labels, self._reader.manifest.lengths, self._notes.note)
        except OutputError as error:
            raise OutputError(
                f"batch {index}: {error}; write the shards with pad, dtype or exclude, or load them with "
                'output="arrow" or "pandas"'
            ) from None

    def _locate(self, index: int) -> tuple[_Decoded, int, int]:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"batch {index} is outside the {len(self):,} batches")
        index %= len(self)
        decoded, step = self._decoded, index - self._latest
        # A worker or a rank takes every so many, and comes back to a shard only in the next epoch.
        is_in_order = step in (1, self._step)
        self._latest, self._step = index, step
        if decoded is None or index not in decoded.batches:
            if columns := self._set_aside.get(index):
                rows = len(next(iter(columns.values())))
                return _Decoded(range(index, index + 1), [0, rows], columns), 0, rows
            if decoded and not is_in_order and decoded.batches[1:]:
                for number, (start, stop) in zip(decoded.batches, pairwise(decoded.bounds), strict=True):
                    self._set_aside.put(
                        number, {name: it[start:stop] for name, it in decoded.columns.items()}
                    )
            # Reading ahead pays only if the batches that follow are wanted here, and not by another worker.
            self._decoded = decoded = self._decode(bisect_right(self._firsts, index) - 1, step == 1)
        at = index - decoded.batches.start
        return decoded, decoded.bounds[at], decoded.bounds[at + 1]

    def _decode(self, first: int, reads_ahead: bool) -> _Decoded:
        following = (self._shards[at] for at in range(first, len(self._shards)))
        shards = next(self._reader.groups(following)) if reads_ahead else [self._shards[first]]
        pieces = zip(*self._reader.read(shards), strict=True)
        arrays = [text.combined([recast(it, working_type(it.type)) for it in column]) for column in pieces]
        bounds = bounds_of(batch_sizes(shards)).tolist()
        if len(arrays[0]) != bounds[-1]:
            raise InputError(
                f"{shards[0].path}: the rows differ from what the manifest lists; see 'batchcli verify'"
            )
        batches = range(self._firsts[first], self._firsts[first + len(shards)])
        return _Decoded(batches, bounds, dict(zip(self._reader.schema.names, arrays, strict=True)))
