"""`TableDataset`."""

import copy
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from multiprocessing.context import get_spawning_popen
from typing import Any, Self, Unpack

import numpy as np
import pyarrow as pa

from batchcli.api.data.datasets import Columnar, Taken, inherits, undelegated
from batchcli.api.data.nesting import mapped, unstacked
from batchcli.api.data.outputs import FRAME_OUTPUTS, as_tensors
from batchcli.api.data.storage import Columns, InMemory, OnDisk, is_lazy, window_for
from batchcli.api.data.table_arrays import as_sample, batch_part, column_array, framed, held, table_part
from batchcli.api.data.table_reading import ReadTable, read_table
from batchcli.api.data.whole_batches import whole_batch
from batchcli.api.keyword_types import HoldoutKeywords, TableKeywords
from batchcli.api.keywords import refuse_unknown, spelled_out, wrong
from batchcli.api.notes import NotesOnce
from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.errors import OptionError, OutputError
from batchcli.core.messages import listed, quoted
from batchcli.core.options import refuse

Names = str | int | Iterable[str | int] | None
# A smaller table is simply copied to each worker that is spawned.
_SHARED_BYTES = 16 << 20


class TableDataset(Columnar):
    """A table whose samples are `(features, labels)`, or just the features if there is no label.

    `source` is what the command reads, a DataFrame, an Arrow table, a Hugging Face dataset, or a list of those.
    The features are one array, or a dict by column if no array could hold them unchanged. With `pad`, the lengths
    follow. `transform` is given each batch, and returns another with as many rows.

    >>> data = TableDataset({"x": [0.5, 1.5], "pet": ["dog", "cat"]}, label="pet", encode_labels=True, quiet=True)
    >>> data[:], data.label_classes
    ((array([[0.5],
           [1.5]]), array([1, 0])), {'pet': ['cat', 'dog']})
    """

    columns: list[str]
    """The name of each feature."""
    label_classes: dict[str, list[Any]]
    """For each label that is coded, its classes in the order of their codes."""
    manifest: dict[str, Any]
    """The options, columns and fitted figures. `fit_from` takes it, and JSON can hold it."""
    _table: ReadTable
    _arrays: list[Any]  # one for each role, unless it is padded batch by batch
    _frames: dict[str, list[Any]]
    _notes: NotesOnce

    @spelled_out
    def __init__(
        self,
        source: Any,
        label: Names = None,
        features: Names = None,
        *,
        label_classes: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
        transform: Callable[[Any], Any] | None = None,
        **options: Unpack[TableKeywords],
    ) -> None:
        refuse_unknown(TableDataset.__init__, options)
        self._load(source, label_classes, transform, {**options, "label": label, "features": features})
        self._indices = self._table.splits[None]

    @classmethod
    @spelled_out
    def splits(
        cls,
        source: Any,
        label: Names = None,
        features: Names = None,
        *,
        label_classes: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
        transform: Callable[[Any], Any] | None = None,
        **options: Unpack[HoldoutKeywords],
    ) -> dict[str, Self]:
        """A dataset for each split, with the rows that the command gives it, and all fitted on the training rows.

        >>> parts = TableDataset.splits({"x": range(10)}, splits={"train": 0.8, "test": 0.2}, seed=0)
        >>> len(parts["train"]), len(parts["test"])
        (8, 2)
        """
        refuse_unknown(TableDataset.splits, options)
        is_cut = any(options.get(it) is not None for it in ("splits", "folds", "split_at"))
        refuse(not is_cut, 'TableDataset.splits() needs splits, as in splits={"train": 0.8, "test": 0.2}')
        is_drawn = options.get("split_order") in (None, "random") and options.get("time") is None
        if is_drawn and options.get("seed") is None:
            options["seed"] = cls._default_seed()
        whole = cls.__new__(cls)
        whole._load(source, label_classes, transform, {**options, "label": label, "features": features})
        parts = {str(name): copy.copy(whole) for name in whole._table.splits}
        for name, part in parts.items():
            part._indices = whole._table.splits[name]
        return parts

    @staticmethod
    def _default_seed() -> int | None:
        """None draws one, with a note."""
        return None

    def _load(self, source: Any, classes: Any, transform: Any, options: dict[str, Any]) -> None:
        if not (transform is None or callable(transform)):
            raise wrong("transform", "a function of a batch", transform)
        self._transform, self._shared = transform, list[dict[str, Any]]()
        vars(self).update(_laid_out(read_table(source, classes, options)))
        self.manifest = self._table.manifest
        self.label_classes = self.manifest["label_classes"]

    def __getstate__(self) -> dict[str, Any]:
        table, storage = self._table, self._table.storage
        state: dict[str, Any] = vars(self) | {"_shared": []}
        if get_spawning_popen() is None or not (
            isinstance(storage, InMemory) and storage.size > _SHARED_BYTES
        ):
            return state
        if not self._shared:
            pieces = (pa.record_batch(it) for it in storage.pieces(storage.schema.names))
            on_disk = OnDisk(storage.schema, pieces, table.temp_dir, window_for(0))
            self._shared.append(_laid_out(replace(table, storage=on_disk, quiet=True)))
        return state | self._shared[0]

    def __len__(self) -> int:
        return self._table.storage.rows if self._indices is None else len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        """A copy of one row, or of those in a slice or a list."""
        if self._is_plain and self._indices is None and isinstance(self._table.storage, InMemory):
            return self._finished(as_sample([mapped(partial(_at, index), it) for it in self._arrays]))
        key = index[0] if isinstance(index, tuple) and len(index) == 1 else index
        if isinstance(key, slice) or np.ndim(key):
            return self._batch(self._rows(key))
        return unstacked(self._batch(self._rows([operator.index(key)])), 1)[0]

    @undelegated
    def __getitems__(self, indices: Sequence[int]) -> Any:
        """The rows of one batch, so padded to one length."""
        if collated := whole_batch(self, indices):
            return collated
        if not inherits(self, TableDataset, "__getitem__"):
            return [self[it] for it in indices]
        return unstacked(self._batch(self._rows(indices)), len(indices))

    def column(self, name: str | int) -> Any:
        """One feature or label of every row, as a sampler takes it.

        >>> TableDataset({"user": ["a", "b"], "x": [1, 2]}, quiet=True).column("user").tolist()
        ['a', 'b']
        """
        storage = self._table.storage
        name = ColumnFinder(storage.schema.names).one("column", str(name))
        values = held(storage.take([name], self._rows(slice(None))), len(self))
        return column_array(values, name, self._notes.note)

    @property
    def _is_plain(self) -> bool:
        return not (self._table.padding or self._transform)

    def _rows(self, keys: Any) -> Ints:
        count = len(self)
        rows = np.arange(*keys.indices(count)) if isinstance(keys, slice) else np.asarray(keys)
        if rows.dtype == np.bool_ and rows.shape == (count,):
            rows = np.flatnonzero(rows)
        if len(rows) and not (rows.dtype.kind in "iu" and -count <= rows.min() and rows.max() < count):
            raise IndexError(f"{quoted(keys)} is not an index of the {count:,} rows")
        rows = rows.astype(np.int64) % max(count, 1)
        return rows if self._indices is None else self._indices[rows]

    def _batch(self, rows: Ints, output: str | None = None) -> Any:
        """For rows of the storage."""
        storage = self._table.storage
        if self._table.padding or output:
            return self._from_columns(storage.take(storage.schema.names, rows), len(rows), output)
        return self._finished(as_sample([mapped(partial(_taken, rows), it) for it in self._arrays]))

    def _from_columns(self, columns: Columns, rows: int, output: str | None = None) -> Any:
        roles, padded = self._table.roles, list[str]()
        if padding := self._table.padding:
            layout = padding.layout
            values = padding.apply(list(columns.values()), np.array([0, rows])) if rows else None
            values = values or [pa.nulls(0, it.type) for it in layout.columns]
            columns, padded = (
                dict(zip(layout.names(), values, strict=True)),
                layout.names(list(layout.lengths)),
            )
            roles = [*roles, layout.names(list(layout.lengths.values()))]
        parts = [{name: columns[name] for name in names} for names in roles]
        if output:
            return as_sample([framed(it, rows, nth > 0, output) for nth, it in enumerate(parts)])
        try:
            arrays = [batch_part(it, rows, nth > 0, padded, self._notes.note) for nth, it in enumerate(parts)]
        except OutputError as error:
            raise OutputError(error.problem, "pad, dtype or exclude can change that") from None
        return self._finished(as_sample(arrays))

    def _finished(self, batch: Any) -> Any:
        batch = as_tensors(batch) if self._gives_tensors else batch
        return self._transform(batch) if self._transform else batch

    def _columns(self, output: str | None = None) -> Any:
        if not inherits(self, TableDataset, "__getitem__", "__getitems__"):
            return None
        storage, roles = self._table.storage, self._table.roles
        frames = output if output in FRAME_OUTPUTS and not self._transform else None
        if not self._is_plain or (frames and isinstance(storage, OnDisk)):
            return Taken(storage.rows, partial(self._batch, output=frames))
        if not frames:
            has_nesting = any(map(partial(_has_nested_objects, storage.schema), roles, self._arrays))
            return None if has_nesting else as_sample(self._arrays)
        assert isinstance(storage, InMemory)
        if frames not in self._frames:
            self._frames[frames] = [
                framed(storage.whole(it), storage.rows, nth > 0, frames) for nth, it in enumerate(roles)
            ]
        return as_sample(self._frames[frames])

    def _check_joins(self, other: Any) -> None:
        for nth, (ours, theirs) in enumerate(zip(self._table.roles, other._table.roles, strict=False)):
            is_by_name = self._arrays and isinstance(self._arrays[nth], dict)
            if ours != theirs and sorted(ours) == sorted(theirs) and not is_by_name:
                raise OptionError(
                    f"these datasets have the columns {listed(ours)} in different orders",
                    "give both the same features and label",
                )
        for label, ours in self.label_classes.items():
            theirs = other.label_classes.get(label, ours)
            if any(map(operator.ne, ours, theirs)):
                raise OptionError(
                    f"these datasets code {quoted(label)} differently, so joining them would mix its classes up",
                    "give the later one label_classes=first.label_classes, or fit_from=first.manifest",
                )
        refuse(
            self.manifest.get("fitted") != other.manifest.get("fitted"),
            "these datasets were each fitted on their own rows; give the later one fit_from=first.manifest",
        )

    def _samples_across(self, places: Sequence[tuple[Any, int]]) -> list[Any] | None:
        def is_alike(other: Any) -> bool:
            shape = operator.attrgetter("_table.storage.schema", "_table.roles", "_transform")
            pads = other.manifest["options"]["pad"] == self.manifest["options"]["pad"]
            return inherits(other, TableDataset, "__getitem__") and pads and shape(other) == shape(self)

        members = {id(it): it for it, _ in places}
        if not (self._table.padding and all(map(is_alike, members.values()))):
            return None
        names, pieces = self._table.storage.schema.names, []
        own = [[at for at, (it, _) in enumerate(places) if it is member] for member in members.values()]
        for member, ats in zip(members.values(), own, strict=True):
            pieces.append(member._table.storage.take(names, member._rows([places[at][1] for at in ats])))
        order = text.from_numpy(np.argsort(np.concatenate(own)))
        columns = {name: text.combined([it[name] for it in pieces]).take(order) for name in names}
        return unstacked(self._from_columns(columns, len(places)), len(places))


def _laid_out(table: ReadTable) -> dict[str, Any]:
    """The attributes that depend on the storage."""
    notes, roles = NotesOnce(table.quiet), [] if table.padding else table.roles
    parts = [table_part(table.storage, it, nth > 0, notes.note) for nth, it in enumerate(roles)]
    columns = parts[0][1] if parts else table.roles[0]
    return {
        "_table": table,
        "_arrays": [it for it, _ in parts],
        "_frames": {},
        "_notes": notes,
        "columns": columns,
    }


def _has_nested_objects(schema: pa.Schema, names: Sequence[str], arrays: Any) -> bool:
    by_name = arrays if isinstance(arrays, dict) else dict.fromkeys(names, arrays)
    return any(by_name[it].dtype == object and pa.types.is_nested(schema.field(it).type) for it in names)


def _at(index: Any, array: Any) -> Any:
    value = array[index]
    if array.dtype == object:
        return copy.deepcopy(value)
    return value.copy() if isinstance(value, np.ndarray) else value


def _taken(rows: Ints, array: Any) -> Any:
    return array.take(rows) if is_lazy(array) else _at(rows, array)
