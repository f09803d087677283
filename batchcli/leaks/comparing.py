"""The ways in which a row of one table can match a row of another: by its values, its time or its text."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from batchcli.core import prices
from batchcli.core.arrays import Floats, Ints, Mask
from batchcli.core.column import Column, find_saved_indexes
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted, flag, listed, quoted
from batchcli.core.notes import Reporter
from batchcli.core.options import split_commas
from batchcli.core.passes import SelectedRows, read_values
from batchcli.core.paths import display_path
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.core.timeline import TICKS_PER_SECOND, Times
from batchcli.core.value_text import unwrap_values
from batchcli.derive import derive
from batchcli.derive.files import identify_stored_files
from batchcli.formats.carried import ANNOTATION_SUFFIXES
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.leaks.values import Conversion, choose_conversions
from batchcli.plan.duplicates import find_first_equals, read_digests
from batchcli.plan.key_columns import KeyColumn
from batchcli.plan.leak_options import Near, Overlap
from batchcli.plan.options import OrderOptions
from batchcli.plan.times import read_times, refuse_year_months
from batchcli.read.inputs import list_inputs
from batchcli.read.scan import Files, read_files
from batchcli.runtime.storage.origin import Origin
from batchcli.shards.manifest import Manifest, load_manifest

# Such as id, row_id, PassengerId and index.
_ID_NAME = re.compile(r"(^|[\W_])(?i:id|idx|index|[gu]?uid)$|[a-z]I[Dd]$")
_ID_SAMPLE_ROWS = 100_000


@record
class NamedTable:
    """One side of a comparison."""

    name: str
    table: Table
    content: Sequence[str]  # the columns that make up a row, where no option names others
    origins: Sequence[Origin] = ()
    padded: Sequence[str] = ()  # the columns that a shard folder has padded to each batch's width

    @classmethod
    def of(cls, name: str, table: Table, options: InputOptions, context: Context) -> Self:
        """Name a table whose roles have not been chosen.

        What --exclude names, what batchcli added, and the row numbers that pandas saved are no content.
        """
        names = [column.name for column in table.columns]
        finder = ColumnFinder(names, unnumbered=table.unnumbered)
        excluded_entries = [entry for entry in finder.parts(options.exclude) if finder.has(entry)]
        ignored_names = {
            *finder.all(flag("--exclude"), excluded_entries),
            *table.unnumbered,
            table.provenance.source_column,
        }
        ignored_names.update(find_saved_indexes(table.columns))
        content = [name for name in names if name not in ignored_names]
        return cls(name, identify_stored_files(table, content, context), content)

    @classmethod
    def read(cls, files: Files, options: InputOptions, context: Context) -> Self:
        """Scan the files of the table that the only INPUT of these options names."""
        (path,) = options.inputs
        # Here --exclude says only what is no part of a row's content. `of` applies it, so the scan must not.
        scan_options = replace(options, exclude=())
        # A comparison needs no key columns. It also writes nothing, so a dry run keeps it from writing --rejects.
        scan = read_files(files, scan_options, keys={}, context=context, dry_run=True)
        # Under --not-in, `derive` adds digests of any files that the rows carry, and a comparison needs those.
        table = derive(scan.table, options, OrderOptions(not_in=(path,)), OutputOptions(), context)
        named_table = replace(cls.of(display_path(path), table, options, context), origins=scan.origins)
        for folder in dict.fromkeys(entry.shard_folder for entry in list_inputs([path], Reporter())):
            if folder:
                named_table = named_table._follow_manifest(load_manifest(folder))
        return named_table

    def _follow_manifest(self, manifest: Manifest) -> Self:
        """Return the table without the content that its shard folder added, such as an index or each row's input."""
        content_names = {*manifest.features, *manifest.labels} - {manifest.options.get("source_column")}
        added_names = {field.name for field in manifest.schema} - content_names
        content = [name for name in self.content if name not in added_names]
        return replace(self, content=content, padded=[*self.padded, *manifest.lengths])

    @property
    def finder(self) -> ColumnFinder:
        return ColumnFinder([column.name for column in self.table.columns], unnumbered=self.table.unnumbered)

    def list_main_files(self) -> dict[str, Column]:
        """Return the digests that identify a row, by their column of files. Captions and the like are left out."""
        identity = {digest.name for digest in self.table.identity}
        digests = {
            column.name: column.compared_by
            for column in self.table.columns
            if column.compared_by and column.compared_by.name in identity and column.name in self.content
        }
        return {
            name: digest for name, digest in digests.items() if name not in ANNOTATION_SUFFIXES
        } or digests

    def list_features_absent_from(self, other: "NamedTable") -> list[Column]:
        """Return the numbered columns of this table's content that another table's files do not have."""
        renamed = [entry.partition("=")[0] for entry in other.table.provenance.renamed_columns]
        absent = set(self.content).difference(renamed, (column.name for column in other.table.columns))
        return [column for column in self.table.columns if column.name.isdigit() and column.name in absent]

    def find_column(self, option: str, wanted: str) -> Column:
        """Return the column that the flag `option` names."""
        try:
            name = self.finder.one(option, wanted)
        except OptionError as error:
            raise OptionError(f"{self.name}: {error.marked}") from None
        (column,) = (column for column in self.table.columns if column.name == name)
        if column.refusal:
            raise InputError(column.refusal)
        return column.compared_by or column


class Finding(NamedTuple):
    """The result of one way of comparing two tables."""

    kind: str  # rows, group, time, near or overlap
    columns: Sequence[Column]  # those of our table that were compared
    what: str  # what a matching row has, in words that fit "a row with ... in FILE"
    matches: Ints  # for each of our rows, the position of a row of the other table that it matches, or -1
    similarities: Floats | None = None


class Comparison:
    """Looks for the rows of one table, *ours*, in another.

    In COL:OTHER, COL is the name in the first that was given.
    """

    def __init__(
        self, ours: NamedTable, other: NamedTable, context: Context, is_other_first: bool = False
    ) -> None:
        self._ours = ours
        self._other = other
        self._context = context
        self._is_other_first = is_other_first

    def find_by_options(self, order: OrderOptions) -> Iterator[Finding]:
        """Yield what --match, --near and --overlap find, or without them, the rows that are equal."""
        if order.match or not (order.near or order.overlap):
            yield self.find_equal_rows(order.match)
        if order.near_rule:
            yield self.find_similar(order.near_rule)
        if order.overlap_rule:
            yield self.find_passages(order.overlap_rule)

    def names_apart(self, entry: str) -> bool:
        """Whether an option's entry has the form COL:OTHER, and is not one column's name with a colon in it."""
        return ":" in entry and not self._ours.finder.has(entry)

    def _pair_columns(self, option: str, entry: str) -> tuple[Column, Column]:
        """Return our column and the other table's, for an entry COL or COL:OTHER of the flag `option`."""
        names = entry.split(":", 1) if self.names_apart(entry) else [entry, entry]
        our_name, other_name = reversed(names) if self._is_other_first else names
        return self._ours.find_column(option, our_name), self._other.find_column(option, other_name)

    def _pair_shared_columns(self) -> list[tuple[Column, Column]]:
        """Return the columns that both tables have, by their names in any case and without spaces around them.

        Rows that are files go by the files' contents alone, whatever their names and classes.
        """
        if files := self._pair_files():
            return files
        other_names = {name.strip().lower(): name for name in self._other.content}
        other_columns = {column.name: column for column in self._other.table.columns}
        pairs = []
        for column in self._ours.table.columns:
            name = (
                column.name
                if column.name in self._other.content
                else other_names.get(column.name.strip().lower())
            )
            if column.name in self._ours.content and name is not None:
                pairs.append((column, other_columns[name]))
        if not pairs:
            raise OptionError(
                f"{self._ours.name} and {self._other.name} share no column: "
                f"one has {listed(self._ours.content)}, and the other {listed(self._other.content)}",
                f"{flag('--match COL:OTHER')} pairs columns that have different names",
            )
        for named_table, columns in zip((self._ours, self._other), zip(*pairs, strict=True), strict=True):
            if padded := [column.name for column in columns if column.name in named_table.padded]:
                raise OptionError(
                    f"{named_table.name} pads {listed(padded)} to each batch's width, so equal rows may look different",
                    f"name other columns with {flag('--match')}, or compare the tables without padding",
                )
        return pairs

    def _pair_absent_features(self) -> list[tuple[Column, Column]]:
        """Pair each feature that only one of two LIBSVM tables has with zeros, which is its value in the other."""
        if not (self._ours.table.provenance.is_sparse and self._other.table.provenance.is_sparse):
            return []
        only_ours = self._ours.list_features_absent_from(self._other)
        only_other = self._other.list_features_absent_from(self._ours)
        return [
            *((column, _as_zeros(column)) for column in only_ours),
            *((_as_zeros(column), column) for column in only_other),
        ]

    def _pair_files(self) -> list[tuple[Column, Column]]:
        """Return the digests of the columns of files that both tables have, or else of each table's first."""
        ours = self._ours.list_main_files()
        other_files = self._other.list_main_files()
        if not (ours and other_files):
            return []
        shared = [(ours[name], other_files[name]) for name in ours if name in other_files]
        return shared or list(zip(ours.values(), other_files.values(), strict=False))[:1]

    def find_equal_rows(self, match: Sequence[str]) -> Finding:
        """Find rows that are equal in the columns of --match, or else in all that the tables share."""
        entries = [
            entry
            for typed in match
            for entry in ([typed] if self._ours.finder.has(typed) else split_commas([typed]))
        ]
        if entries:
            pairs = [self._pair_columns(flag("--match"), entry) for entry in entries]
        else:
            pairs = self._pair_shared_columns()
        columns = [ours for ours, _ in pairs]
        if entries:
            matches = self._join(pairs)
        else:
            matches = self._join_whole_rows([*pairs, *self._pair_absent_features()])
        return Finding("rows", columns, f"the same {listed(column.name for column in columns)}", matches)

    def match_raw_rows(
        self, other_files: Files, other_options: InputOptions, our_options: InputOptions, match: Sequence[str]
    ) -> Mask:
        """Return which of our rows equal a row of the other table, once our options have changed its values too.

        The other table was read from `other_files` with `other_options`. It may be as raw as ours, with cells such
        as -999 or $5. Or it may be an earlier output, which our options do not fit, and then this finds nothing.
        """
        no_match = np.zeros(self._ours.table.rows, np.bool_)
        flat_names = {
            column.name for column in self._other.table.columns if not pa.types.is_nested(column.type)
        }
        finder = ColumnFinder(sorted(flat_names), unnumbered=flat_names)
        types = tuple(f"{name}={type}" for name, type in our_options.column_types() if finder.has(name))
        list_sep = tuple(f"{name}={sign}" for name, sign in our_options.list_separators() if finder.has(name))
        if not (types or our_options.na_values or our_options.trim):
            return no_match
        other_options = replace(
            other_options,
            na_values=our_options.na_values,
            trim=our_options.trim,
            types=types,
            list_sep=list_sep,
        )
        context = self._context.without_notes()
        try:
            reread_table = NamedTable.read(other_files, other_options, context)
            if reread_table.content != self._other.content:
                return no_match
            return Comparison(self._ours, reread_table, context).find_equal_rows(match).matches >= 0
        except InputError:
            return no_match

    def _join_whole_rows(self, pairs: Sequence[tuple[Column, Column]]) -> Ints:
        """Join the rows, and warn of any that differ only in their ids.

        Only the user knows whether those are copies.
        """
        ids = [ours.name for ours, _ in pairs if self._is_row_id(ours)]
        pairs_without_ids = [(ours, other) for ours, other in pairs if ours.name not in ids]
        if not ids or not pairs_without_ids:
            return self._join(pairs)
        # Rows that differ without their ids differ with them too, so clean tables take a single pass.
        loose_matches, has_only_ids = self._match_digests(pairs_without_ids)
        if (loose_matches < 0).all():
            return loose_matches
        matches = self._join(pairs)
        count = int((loose_matches[~has_only_ids] >= 0).sum())
        if count and (matches < 0).all():
            self._context.warn(
                f"apart from {listed(ids)}, {self._other.name} has {counted(count, 'row')} of {self._ours.name}; "
                f"to count such rows as equal, name the other columns with {flag('--match')}, "
                f"or the ids with {flag('--exclude')}"
            )
        return matches

    def _is_row_id(self, column: Column) -> bool:
        """Whether a column of our table is named like an id, and has no value twice among its first rows."""
        if not _ID_NAME.search(column.name):
            return False
        table = self._ours.table
        first_rows = SelectedRows(table.source, np.arange(min(table.rows, _ID_SAMPLE_ROWS)))
        digests, _ = read_digests(replace(table, source=first_rows), [column], self._context)
        return bool(np.diff(np.sort(digests[0])).all())

    def find_shared_values(self, entry: str) -> Finding:
        """Find rows whose value of one column of --group is in the other table."""
        ours, other = self._pair_columns(flag("--group"), entry)
        return Finding("group", [ours], f"the same {quoted(ours.name)}", self._join([(ours, other)]))

    def _join(self, pairs: Sequence[tuple[Column, Column]]) -> Ints:
        """Return the first row of the other table that equals each of ours. A row with no value matches none."""
        matches, has_no_value = self._match_digests(pairs)
        matches[has_no_value] = -1
        return matches

    def _match_digests(self, pairs: Sequence[tuple[Column, Column]]) -> tuple[Ints, Mask]:
        """Return the first row of the other table that equals each of ours, and which of ours have no value."""
        context = self._context
        context.budget.reserve(prices.row_matches(self._ours.table.rows + self._other.table.rows))
        conversions = [
            choose_conversions(
                (ours, self._ours.table, self._ours.name),
                (other, self._other.table, self._other.name),
                context,
            )
            for ours, other in pairs
        ]
        digests = []
        for side, named_table in enumerate((self._ours, self._other)):
            # A column may be in several pairs. It is read once, and converted once for each pair.
            columns = {pair[side].name: pair[side] for pair in pairs}
            steps = [
                (list(columns).index(pair[side].name), pair_conversions[side])
                for pair, pair_conversions in zip(pairs, conversions, strict=True)
            ]
            digests.append(
                read_digests(named_table.table, list(columns.values()), context, partial(_convert, steps))
            )
        (our_digests, has_no_value), (other_digests, _) = digests
        return find_first_equals(our_digests, other_digests), has_no_value

    def find_similar(self, rule: Near) -> Finding:
        """Find, for each of our rows, a row of the other table whose text is similar enough for --near."""
        from batchcli.similarity.near import index_texts

        ours, other = self._pair_columns(flag("--near"), rule.column)
        other_count = self._other.table.rows
        # The other table's texts are numbered first, so they count as earlier than ours.
        columns = [(self._other.table.source, other), (self._ours.table.source, ours)]
        what = f"a similar {quoted(ours.name)}"
        if not other_count:
            return Finding("near", [ours], what, np.full(self._ours.table.rows, -1))
        with index_texts(columns, rule.threshold, self._context) as search:
            partners = search.find_earlier(
                np.arange(other_count + self._ours.table.rows), first_query=other_count
            )
        return Finding("near", [ours], what, partners.rows[other_count:], partners.similarities[other_count:])

    def find_passages(self, rule: Overlap) -> Finding:
        """Find texts that share a passage. Those of the table that was given second are looked for in the first."""
        from batchcli.similarity.overlap import PassageIndex

        ours, other = self._pair_columns(flag("--overlap"), rule.column)
        if self._is_other_first:
            index = PassageIndex(self._ours.table.source, ours, rule.words, self._ours.name, self._context)
            matches = index.scan(self._other.table.source, other, self._context).of_indexed
        else:
            index = PassageIndex(self._other.table.source, other, rule.words, self._other.name, self._context)
            matches = index.scan(self._ours.table.source, ours, self._context).of_scanned
        return Finding("overlap", [ours], f"a passage of {quoted(ours.name)}", matches)

    def find_early_times(self, entry: str) -> Finding:
        """Find rows whose time is not after the other table's last. That last row is their match."""
        ours, other = self._pair_columns(flag("--time"), entry)
        matches = np.full(self._ours.table.rows, -1)
        if len(matches) and self._other.table.rows:
            our_times = _read_times(self._ours, ours, self._context)
            other_times = _read_times(self._other, other, self._context)
            last = int(other_times.values.argmax())
            matches[self._are_until(our_times, other_times, last)] = last
        return Finding("time", [ours], f"a {quoted(ours.name)} that is not after the last", matches)

    def _are_until(self, ours: Times, others: Times, row: int) -> Mask:
        """Return which of our times are no later than that of one row of the other table."""
        if (ours.unit is None, ours.is_zoned) != (others.unit is None, others.is_zoned):
            difference = "has plain numbers" if None in (ours.unit, others.unit) else "has a time zone"
            raise InputError(
                f"{flag('--time')}: {self._ours.name} and {self._other.name} can't be compared, "
                f"since only one {difference}"
            )
        limit = Fraction(others.moment_of(row))
        if ours.unit and others.unit:
            limit = limit * TICKS_PER_SECOND[ours.unit] / TICKS_PER_SECOND[others.unit]
        is_until: Mask = ours.values <= (float(limit) if ours.values.dtype.kind == "f" else math.floor(limit))
        return is_until


def _as_zeros(column: Column) -> Column:
    """Return a column with the same name that is 0 in every row of any table."""
    return Column(pa.field(column.name, pa.float64()), steps=(_make_zeros,))


def _make_zeros(values: pa.Array, row_ids: Ints) -> pa.Array:
    return pa.array(np.zeros(len(values)))


def _convert(steps: Sequence[tuple[int, Conversion]], arrays: list[pa.Array]) -> list[pa.Array]:
    return [convert(arrays[position]) for position, convert in steps]


def _read_times(named: NamedTable, column: Column, context: Context) -> Times:
    table = named.table
    (values,) = read_values(table.source, [column], context, f"the times of {named.name}")
    key = KeyColumn("time", column.name, unwrap_values(values), table.row_ids, context)
    try:
        refuse_year_months(table, column, context)
        return read_times(key, table.provenance.date_formats.get(column.name, ""), context)
    except InputError as error:
        raise InputError(f"{named.name}: {error.marked}") from None
