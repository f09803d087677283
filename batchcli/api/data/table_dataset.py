"""`TableDataset`."""

import copy
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from multiprocessing.context import get_spawning_popen
from typing import Any, Self, Unpack

import numpy as np
import pyarrow as pa

from batchcli.api.data.checks import check_switch
from batchcli.api.data.collate import FRAME_OUTPUTS, as_tensors
from batchcli.api.data.datasets import BatchMaker, Columnar, inherits
from batchcli.api.data.nesting import map_leaves, split_into_samples
from batchcli.api.data.storage import Columns, InMemory, LazyWindows, OnDisk, is_lazy, window_for
from batchcli.api.data.table_arrays import (
    convert_batch,
    convert_batch_to_dict,
    convert_table,
    join_parts,
    store_columns,
    to_array,
    to_frame,
)
from batchcli.api.data.table_reading import ReadTable, read_table
from batchcli.api.keyword_types import HoldoutKeywords, TableKeywords
from batchcli.api.keywords import list_keywords, refuse_unknown_keywords, wrong_type_error
from batchcli.api.notes import NotesOnce
from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.errors import OptionError, OutputError
from batchcli.core.messages import listed, quoted
from batchcli.core.options import refuse
from batchcli.formats.typed.matrix import item_type
from batchcli.samples.windows import Reach

Names = str | int | Iterable[str | int] | None
# A smaller table is simply copied to each worker that is spawned.
_SHARED_BYTES = 16 << 20
# Token ids are often stored in these types, but torch's embeddings and losses take only int64. uint8 is for images.
_NARROW_INTEGERS = {"int8", "int16", "int32", "uint16", "uint32"}


class TableDataset(Columnar):
    """A table whose samples are `(features, labels)`, or just the features if there is no label.

    `source` is what the command reads, a DataFrame, an Arrow table, a Hugging Face dataset, or a list of those.
    The features are one array, or a dict by column if no array could hold them unchanged. With `pad`, the lengths
    follow. With `as_dict`, a sample is one dict by column name. With `window`, the features have a row for each
    step in time. `transform` is given each batch, and returns another with as many rows.
    A column of files, such as a folder's `image`, gives their bytes, read batch by batch.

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
    _arrays: list[Any]  # one for each part of a sample, unless the table is padded batch by batch
    _frames: dict[str, list[Any]]  # the same for each `output` that has been asked for
    _notes: NotesOnce

    @list_keywords
    def __init__(
        self,
        source: Any,
        label: Names = None,
        features: Names = None,
        *,
        label_classes: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
        transform: Callable[[Any], Any] | None = None,
        as_dict: bool = False,
        **options: Unpack[TableKeywords],
    ) -> None:
        refuse_unknown_keywords(TableDataset.__init__, options)
        self._load(
            source, label_classes, transform, as_dict, {**options, "label": label, "features": features}
        )
        self._indices = self._table.splits[None]

    @classmethod
    @list_keywords
    def splits(
        cls,
        source: Any,
        label: Names = None,
        features: Names = None,
        *,
        label_classes: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
        transform: Callable[[Any], Any] | None = None,
        as_dict: bool = False,
        **options: Unpack[HoldoutKeywords],
    ) -> dict[str, Self]:
        """Return a dataset for each split, with the rows that the command gives it, all fitted on the training rows.

        >>> parts = TableDataset.splits({"x": range(10)}, splits={"train": 0.8, "test": 0.2}, seed=0)
        >>> len(parts["train"]), len(parts["test"])
        (8, 2)
        """
        refuse_unknown_keywords(TableDataset.splits, options)
        is_cut = any(options.get(name) is not None for name in ("splits", "folds", "split_at"))
        refuse(not is_cut, 'TableDataset.splits() needs splits, as in splits={"train": 0.8, "test": 0.2}')
        is_drawn = options.get("split_order") in (None, "random") and options.get("time") is None
        if is_drawn and options.get("seed") is None:
            options["seed"] = cls._draw_default_seed()
        whole = cls.__new__(cls)
        whole._load(
            source, label_classes, transform, as_dict, {**options, "label": label, "features": features}
        )
        parts = {str(name): copy.copy(whole) for name in whole._table.splits}
        for name, part in parts.items():
            part._indices = whole._table.splits[name]
        return parts

    @staticmethod
    def _draw_default_seed() -> int | None:
        """Return the seed of a holdout that was given none. None lets the command's code draw one, with a note."""
        return None

    def _load(
        self, source: Any, classes: Any, transform: Any, as_dict: bool, options: dict[str, Any]
    ) -> None:
        if not (transform is None or callable(transform)):
            raise wrong_type_error("transform", "a function of a batch", transform)
        check_switch("as_dict", as_dict)
        table = read_table(source, classes, options)
        self._transform = transform
        self._as_dict = as_dict
        self._state_on_disk: list[dict[str, Any]] = []  # shared by the splits, and filled when first needed
        self._widened_types = _choose_widened_types(table) if as_dict else set()
        vars(self).update(self._lay_out(table))
        self.manifest = table.manifest
        self.label_classes = self.manifest["label_classes"]

    def _lay_out(self, table: ReadTable) -> dict[str, Any]:
        """Turn the table's columns into arrays, and return the attributes that depend on its storage."""
        notes = NotesOnce(table.quiet)
        features = table.roles[0]
        arrays: list[Any] = []
        if self._as_dict and not table.is_made_by_batch:
            (names,) = self._group_columns(table.roles)
            arrays.append({name: to_array(table.storage, name, notes.note) for name in names})
        elif not table.is_made_by_batch:
            array, features = convert_table(table.storage, features, False, notes.note)
            arrays.append(array)
            arrays += (
                convert_table(table.storage, labels, True, notes.note)[0] for labels in table.roles[1:]
            )
        if table.reaches:
            arrays = list(
                map(partial(_cut_into_windows, table.reaches), arrays, self._group_columns(table.roles))
            )
        return {"_table": table, "_arrays": arrays, "_frames": {}, "_notes": notes, "columns": features}

    def _group_columns(self, roles: list[list[str]]) -> list[list[str]]:
        """Return the column names in each part of a sample."""
        return [[name for names in roles for name in names]] if self._as_dict else roles

    def __getstate__(self) -> dict[str, Any]:
        """Move a large table to a file before workers are spawned, so that they share it."""
        state: dict[str, Any] = vars(self) | {"_state_on_disk": []}
        storage = self._table.storage
        is_large = isinstance(storage, InMemory) and storage.size > _SHARED_BYTES
        if get_spawning_popen() is None or not is_large:
            return state
        if not self._state_on_disk:
            pieces = map(pa.record_batch, storage.pieces(storage.schema.names))
            on_disk = OnDisk(storage.schema, pieces, self._table.temp_dir, window_for(0))
            self._state_on_disk.append(self._lay_out(replace(self._table, storage=on_disk, quiet=True)))
        return state | self._state_on_disk[0]

    def __len__(self) -> int:
        return self._table.storage.rows if self._indices is None else len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        """Return a copy of one row, or of the rows in a slice or a list."""
        if not self._needs_whole_batches and isinstance(self._table.storage, InMemory):
            if self._indices is None:
                return self._finish(self._select(partial(_copy_rows, index)))
            if type(index) is int:
                return self._finish(self._select(partial(_copy_rows, self._indices[index])))
        key = index[0] if isinstance(index, tuple) and len(index) == 1 else index
        if isinstance(key, slice) or np.ndim(key):
            return self._make_batch(self._find_rows(key))
        (sample,) = split_into_samples(self._make_batch(self._find_rows([operator.index(key)])), 1)
        return sample

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], list[Any]]:
        """Exists only with `pad` or `transform`, which need a batch's rows together.

        torch's loader also finds this method through a wrapper's `__getattr__`, and then skips the wrapper.
        """
        if not self._needs_whole_batches:
            raise AttributeError("__getitems__")
        return self._fetch_samples

    def column(self, name: str | int) -> Any:
        """Return one feature or label of every row, as a sampler takes it.

        A window has the features of its last row, and the labels of its first label row.

        >>> TableDataset({"user": ["a", "b"], "x": [1, 2]}, quiet=True).column("user").tolist()
        ['a', 'b']
        """
        storage = self._table.storage
        name = ColumnFinder(storage.schema.names).one("column", str(name))
        rows = self._find_rows(slice(None))
        if self._table.reaches:
            reach = self._table.reaches[name]
            rows = rows + (reach.offset if name not in self._table.roles[0] else reach.rows - 1)
        values = store_columns(self._table.read_files(storage.take([name], rows)), len(self))
        return to_array(values, name, self._notes.note)

    @property
    def _needs_whole_batches(self) -> bool:
        return bool(self._table.is_made_by_batch or self._transform)

    def _fetch_samples(self, indices: Sequence[int]) -> list[Any]:
        if not inherits(self, TableDataset, "__getitem__"):
            return [self[index] for index in indices]
        return split_into_samples(self._make_batch(self._find_rows(indices)), len(indices))

    def _find_rows(self, keys: Any) -> Ints:
        """Return the storage's rows for a slice, a mask or a list of the dataset's indices."""
        count = len(self)
        rows = np.arange(*keys.indices(count)) if isinstance(keys, slice) else np.asarray(keys)
        if rows.dtype == np.bool_ and rows.shape == (count,):
            rows = np.flatnonzero(rows)
        if len(rows) and not (rows.dtype.kind in "iu" and -count <= rows.min() and rows.max() < count):
            raise IndexError(f"{quoted(keys)} is not an index of the {count:,} rows")
        rows = rows.astype(np.int64) % max(count, 1)
        return rows if self._indices is None else self._indices[rows]

    def _select(self, take: Callable[[Any], Any]) -> Any:
        """Apply `take` to each of the table's arrays, and nest the results as a sample is."""
        return join_parts([map_leaves(take, part) for part in self._arrays])

    def _make_batch(self, rows: Ints, output: str | None = None) -> Any:
        """Return the batch of these rows of the storage: as arrays, or as the frames that `output` names."""
        if self._table.is_made_by_batch or output:
            return self._convert_columns(_take_columns(self._table, rows), len(rows), output)
        return self._finish(self._select(partial(_take_rows, rows)))

    def _convert_columns(self, columns: Columns, rows: int, output: str | None = None) -> Any:
        """Pad a batch's Arrow columns if asked to, and turn them into arrays or frames."""
        columns = self._table.read_files(columns)
        roles = self._table.roles
        padded_names: list[str] = []
        if padding := self._table.padding:
            layout = padding.layout
            padded_values = padding.apply(list(columns.values()), np.array([0, rows])) if rows else None
            padded_values = padded_values or [pa.nulls(0, column.type) for column in layout.columns]
            columns = dict(zip(layout.names(), padded_values, strict=True))
            padded_names = layout.names(list(layout.lengths))
            roles = [*roles, layout.names(list(layout.lengths.values()))]
        parts = [{name: columns[name] for name in names} for names in self._group_columns(roles)]
        # The first part holds the features. Any later part is converted as labels are.
        if output:
            return join_parts([to_frame(part, rows, number > 0, output) for number, part in enumerate(parts)])
        warn = self._notes.note
        if self._as_dict:
            return self._finish(convert_batch_to_dict(parts[0], rows, padded_names, warn))
        try:
            arrays = [
                convert_batch(part, rows, number > 0, padded_names, warn) for number, part in enumerate(parts)
            ]
        except OutputError as error:
            raise OutputError(error.problem, "pad, dtype or exclude can change that") from None
        return self._finish(join_parts(arrays))

    def _finish(self, batch: Any) -> Any:
        if self._as_dict:
            batch = map_leaves(self._finish_dict_value, batch)
        if self._gives_tensors:
            batch = as_tensors(batch)
        return self._transform(batch) if self._transform else batch

    def _finish_dict_value(self, value: Any) -> Any:
        """Widen narrow integers, and unpack an array of objects so that each row's array is converted too."""
        dtype = getattr(value, "dtype", None)
        if dtype == np.object_:
            return map_leaves(self._finish_dict_value, value.tolist())
        if self._widened_types and str(dtype) in self._widened_types:
            return value.astype(np.int64)
        return value

    def _get_columns(self, output: str | None = None) -> Any:
        """Return whole columns for a loader to index, or a `BatchMaker` if each batch must be made by itself.

        Return None if the loader must collate samples, as it must for a subclass with its own `__getitem__`.
        """
        if not inherits(self, TableDataset, "__getitem__", "__getitems__"):
            return None
        storage = self._table.storage
        column_groups = self._group_columns(self._table.roles)
        frame_kind = output if output in FRAME_OUTPUTS and not self._transform else None
        if self._needs_whole_batches or (frame_kind and (self._table.reaches or isinstance(storage, OnDisk))):
            return BatchMaker(storage.rows, partial(self._make_batch, output=frame_kind))
        if not frame_kind:
            if any(map(partial(_has_nested_objects, storage.schema), column_groups, self._arrays)):
                return None
            return (
                BatchMaker(storage.rows, self._make_batch)
                if self._widened_types
                else join_parts(self._arrays)
            )
        assert isinstance(storage, InMemory)
        if frame_kind not in self._frames:
            self._frames[frame_kind] = [
                to_frame(storage.whole(names), storage.rows, number > 0, frame_kind)
                for number, names in enumerate(column_groups)
            ]
        return join_parts(self._frames[frame_kind])

    def _check_joinable(self, other: Any) -> None:
        for number, (ours, theirs) in enumerate(zip(self._table.roles, other._table.roles, strict=False)):
            is_by_name = self._as_dict or (self._arrays and isinstance(self._arrays[number], dict))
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

    def _is_padded_like(self, other: Any) -> bool:
        if not (self._table.padding and inherits(other, TableDataset, "__getitem__")):
            return False
        get_layout = operator.attrgetter("_table.storage.schema", "_table.roles", "_transform", "_as_dict")
        has_same_padding = other.manifest["options"]["pad"] == self.manifest["options"]["pad"]
        return bool(has_same_padding and get_layout(other) == get_layout(self))

    def _pad_across_tables(self, places: Sequence[tuple[Any, int]]) -> list[Any] | None:
        """Take the rows table by table, put them back in the order of `places`, and pad them as one batch."""
        tables = list({id(table): table for table, _ in places}.values())
        if not all(map(self._is_padded_like, tables)):
            return None
        names = self._table.storage.schema.names
        columns_by_table = []
        positions = []
        for table in tables:
            positions_in_batch = [position for position, (owner, _) in enumerate(places) if owner is table]
            rows = table._find_rows([places[position][1] for position in positions_in_batch])
            columns_by_table.append(table._table.storage.take(names, rows))
            positions += positions_in_batch
        batch_order = text.from_numpy(np.argsort(positions))
        columns = {
            name: text.combine([table_columns[name] for table_columns in columns_by_table]).take(batch_order)
            for name in names
        }
        return split_into_samples(self._convert_columns(columns, len(places)), len(places))


def _cut_into_windows(reaches: Mapping[str, Reach], arrays: Any, names: Sequence[str]) -> Any:
    """Return the windows of one part of a sample, which is an array of these columns or a dict by their names."""
    if isinstance(arrays, dict):
        return {name: _cut_into_windows(reaches, array, [name]) for name, array in arrays.items()}
    reach = reaches[names[0]]
    return LazyWindows(arrays, reach.offset, reach.rows)


def _take_columns(table: ReadTable, rows: Ints) -> Columns:
    """Return all columns at these rows of the storage, or of the windows that start there."""
    names = table.storage.schema.names
    if not table.reaches:
        return table.storage.take(names, rows)
    columns = {}
    for name in names:
        reach = table.reaches[name]
        steps = np.arange(reach.offset, reach.offset + max(reach.rows, 1))
        items = table.storage.take([name], (rows[:, None] + steps).ravel())[name]
        columns[name] = pa.FixedSizeListArray.from_arrays(items, reach.rows) if reach.rows else items
    return columns


def _choose_widened_types(table: ReadTable) -> set[str]:
    """Return the table's narrow integer types, except those that `dtype` asks for."""
    stored = {str(item_type(type)) for type in table.storage.schema.types}
    requested = re.findall(r"\w+", str(table.manifest["options"].get("dtype")))
    return (stored & _NARROW_INTEGERS).difference(requested)


def _has_nested_objects(schema: pa.Schema, names: Sequence[str], arrays: Any) -> bool:
    """Tell whether a column holds lists or structs as objects, which only a `collate_fn` can batch."""
    by_name = arrays if isinstance(arrays, dict) else dict.fromkeys(names, arrays)
    return any(
        by_name[name].dtype == object and pa.types.is_nested(schema.field(name).type) for name in names
    )


def _copy_rows(index: Any, array: Any) -> Any:
    value = array[index]
    if array.dtype == object:
        return copy.deepcopy(value)
    return value.copy() if isinstance(value, np.ndarray) else value


def _take_rows(rows: Ints, array: Any) -> Any:
    return array.take(rows) if is_lazy(array) else _copy_rows(rows, array)
