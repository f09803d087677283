"""Columns of files: those that --embed adds, the digests that compare them, and their paths where bytes can't go."""

import os
import stat
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pyarrow as pa
import xxhash

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints, bounds_of
from batchcli.core.arrow_types import is_text, working_type
from batchcli.core.column import Column
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import flag, listed, quoted, reason
from batchcli.core.options import refuse
from batchcli.core.passes import read_values
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.derive.derivation import Derivation, Placement
from batchcli.formats.carried import (
    CarriedFile,
    choose_kind,
    find_references,
    fingerprint_references,
    get_paths,
    get_sizes,
    is_stored_file,
    make_file_column,
    pack_references,
    suffix_in,
    unpack_files,
)
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions


def carry_files(
    table: Table, source: InputOptions, order: OrderOptions, output: OutputOptions, context: Context
) -> Table:
    """Return the table with its columns of files in the form that the options and the output call for."""
    refuse(
        table.is_stream and bool(source.embed or (output.holds_bytes and find_references(table.columns))),
        f"files are listed before any is read, and never wait in memory, so leave out {flag('--stream')}",
    )
    replaced_names: list[str] = []
    if source.embed:
        table, replaced_names = _embed(table, source, context)
    table = _add_digests(table, order, context)
    table = _choose_default_label(table, source, output)
    references = find_references(table.columns)
    if not references:
        return table
    if output.holds_bytes and not order.writes_only_tokens:
        refuse(
            output.concat or order.is_given("window"),
            f"{flag('--concat' if output.concat else '--window')} joins rows, and only a single row can carry its "
            "files; JSON Lines would hold their paths",
        )
        return table
    if source.embed and not (output.holds_bytes or output.writes_lines or table.identity):
        context.note(
            f"{output.format} holds only the paths of {flag('--embed')}; Parquet, Arrow and tar hold files"
        )
    # This output can't hold files, so each column of files becomes a column of their paths.
    paths = [Column(pa.field(column.name, pa.string())) for column in references]
    paths = [
        replace(path, compared_by=file.compared_by) for path, file in zip(paths, references, strict=True)
    ]
    table = Derivation(references, paths, _take_paths, is_kept=False).add_to(table, context)
    return replace(
        table, hidden=[*table.hidden, *(path.name for path in paths if path.name not in replaced_names)]
    )


def _take_paths(references: list[pa.Array], row_ids: Ints) -> list[pa.Array]:
    return list(map(get_paths, references))


def _choose_default_label(table: Table, source: InputOptions, output: OutputOptions) -> Table:
    """Where the output calls for a label and no option gives a column a role, take the class of the files."""
    needs_label = output.encode_labels or output.has_samples
    if not needs_label or source.label or source.features or table.labels:
        return table
    names = {column.name for column in table.columns}
    # Shards that are cut anew keep their codes, which the names in some of them might not give again.
    preferred = ("label", "cls") if output.encode_labels else ("cls", "label")
    return replace(table, labels=[name for name in preferred if name in names][:1])


# --embed


def _embed(table: Table, source: InputOptions, context: Context) -> tuple[Table, list[str]]:
    """Return the table with the files of --embed, and the names of the columns of paths that they have replaced.

    A lone column of paths stays beside a new one, such as `image`, unless that name is taken.
    """
    by_name = {column.name: column for column in table.columns}
    names = ColumnFinder(list(by_name), unnumbered=table.unnumbered).all(flag("--embed"), source.embed)
    finder = _FileFinder.for_table(table, source.embed_root)
    replaced_names = []
    for name in names:
        paths = by_name[name]
        if not is_text(working_type(paths.type)):
            raise OptionError(f"{flag('--embed')}: column {quoted(name)} holds {paths.type}, not paths")
        kind = choose_kind(set().union(*table.summarise([paths], _list_suffixes, context)))
        if len(names) > 1 or kind in by_name:
            replaced_names.append(name)
            files = make_file_column(name, kind)
        else:
            table = table.with_columns({name: replace(paths, is_in_path=True)})
            files = make_file_column(kind, kind)
        compute = partial(finder.find_all, name)
        table = Derivation([paths], [files], compute, activity="finding files").add_to(table, context)
        # The files that were found are fingerprinted, as part of the table's provenance.
        pieces = table.summarise([files], lambda arrays: arrays[0], context)
        listings = [*table.provenance.listings, (f"the files in {name}", *fingerprint_references(pieces))]
        table = replace(table, provenance=replace(table.provenance, listings=listings))
    return table, replaced_names


def _list_suffixes(arrays: list[pa.Array]) -> set[str]:
    return {suffix_in(path) for path in arrays[0].to_pylist() if path}


@record
class _FileFinder:
    """Turns the paths in a column into references, and refuses any that lead out of the permitted folders."""

    folders: Sequence[str]  # for each input file, the real path that its paths start from, with a final slash
    row_bounds: Ints  # of the input files
    root: str | None  # the real path of --embed-root, with a final slash

    @classmethod
    def for_table(cls, table: Table, root: str | None) -> "_FileFinder":
        folders = []
        for folder, _ in table.provenance.folders:
            start = root if folder is None else folder
            refuse(
                start is None,
                f"the table is not a local file, so {flag('--embed')} needs {flag('--embed-root')}",
            )
            folders.append(os.path.join(os.path.realpath(start or os.curdir), ""))
        row_bounds = bounds_of(np.array([rows for _, rows in table.provenance.folders], np.int64))
        return cls(folders, row_bounds, root and os.path.join(os.path.realpath(root), ""))

    def find_all(self, column: str, arrays: list[pa.Array], row_ids: Ints) -> list[pa.Array]:
        """Turn a chunk's paths into references to files. A path starts from the folder of its row's input."""
        inputs = self.row_bounds.searchsorted(row_ids, "right") - 1
        resolve_folder = cache(os.path.realpath)
        files: list[CarriedFile | None] = []
        for path, row, number in zip(arrays[0].to_pylist(), row_ids.tolist(), inputs.tolist(), strict=True):
            if not path:
                files.append(None)
                continue
            where = f"{flag('--embed')}: column {quoted(column)}, row {row}: {quoted(path)}"
            try:
                folder, name = os.path.split(os.path.join(self.folders[number], path))
                files.append(
                    self._find(os.path.join(resolve_folder(folder), name), path, self.folders[number], where)
                )
            except (OSError, ValueError) as error:
                raise InputError(
                    f"{where} can't be read: {reason(error)}", f"paths start from {self.folders[number]}"
                ) from error
        return [pack_references(files)]

    def _find(self, place: str, typed: str, folder: str, where: str) -> CarriedFile:
        """Return the reference for the path `typed`. `place` is that path with the links among its folders resolved."""
        if os.path.islink(place):
            place = os.path.realpath(place)
        roots = (folder, self.root or folder)
        if not place.startswith(roots):
            raise InputError(
                f"{where} leads out of {listed(dict.fromkeys(roots))}",
                f"{flag('--embed-root DIR')} lets paths lead into DIR",
            )
        status = os.stat(place)
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{where} is not a regular file")
        # The file keeps the name that was typed, unless only its links bring that inside.
        spellings = (os.path.normpath(os.path.join(folder, typed)), place)
        path = next(path.removeprefix(root) for path in spellings for root in roots if path.startswith(root))
        return CarriedFile(path.replace(os.sep, "/"), status.st_size, place, status.st_mtime_ns)


# Comparing contents


def _add_digests(table: Table, order: OrderOptions, context: Context) -> Table:
    """Let each column of files that an option compares, as --dedupe and --group do, go by the files' contents."""
    references = find_references(table.columns)
    key_names = _find_keys(table, order)
    compares_rows = order.dedupe or (order.not_in and not order.match)
    # Files that only go along with another, such as captions, do not tell two samples apart.
    identifying_names = (
        [column.name for column in references if not column.is_in_path] if compares_rows else []
    )
    for column in references:
        if column.name not in key_names and column.name not in identifying_names:
            continue
        # A file whose size is unique has no equal and need not be read, unless --not-in brings in another table.
        sizes_to_read = None if order.not_in else _find_shared_sizes(table, column, context)
        digest = _make_digest_column(column)
        compute = partial(_compute_digests, sizes_to_read)
        table = Derivation([column], [digest], compute, Placement.HIDDEN, activity="comparing files").add_to(
            table, context
        )
        table = table.with_columns({column.name: replace(column, compared_by=digest)})
        if column.name in identifying_names:
            table = replace(table, identity=[*table.identity, digest])
    return table


def _find_keys(table: Table, order: OrderOptions) -> set[str]:
    """Return the names of the columns whose values an option such as --group or --match compares."""
    finder = ColumnFinder([column.name for column in table.columns], unnumbered=table.unnumbered)
    key_entries = [*order.key_columns.values(), [entry.partition(":")[0] for entry in order.match]]
    typed = [name for entries in key_entries for name in finder.parts(entries) if finder.has(name)]
    return {finder.one("a key", name) for name in typed}


def compare_stored_keys(table: Table, order: OrderOptions, context: Context) -> Table:
    """Let each key that holds files in its cells, as Hugging Face's Parquet does, go by the files' contents."""
    return _add_stored_digests(table, _find_keys(table, order), context)


def identify_stored_files(table: Table, names: Collection[str], context: Context) -> Table:
    """Let any of these columns that holds files in its cells identify the rows."""
    table = _add_stored_digests(table, names, context)
    stored = [column for column in table.columns if column.name in names and is_stored_file(column.type)]
    return replace(
        table, identity=[*table.identity, *filter(None, (column.compared_by for column in stored))]
    )


def _add_stored_digests(table: Table, names: Collection[str], context: Context) -> Table:
    for column in table.columns:
        if column.name in names and is_stored_file(column.type) and not column.compared_by:
            digest = _make_digest_column(column)
            derivation = Derivation([column], [digest], _digest_stored_files, Placement.HIDDEN, is_kept=False)
            table = derivation.add_to(table, context)
            table = table.with_columns({column.name: replace(column, compared_by=digest)})
    return table


def _digest_stored_files(arrays: list[pa.Array], row_ids: Ints) -> list[pa.Array]:
    """Return the digest of each file. Hugging Face may store a path without the bytes, and that stands for them."""
    contents = pc.struct_field(arrays[0], "bytes").to_pylist()
    digests = [None if content is None else xxhash.xxh3_128_hexdigest(content) for content in contents]
    return [pc.coalesce(pa.array(digests, text.TEXT), get_paths(arrays[0]))]


def _make_digest_column(files: Column) -> Column:
    return Column(pa.field(f"{files.name} bytes", pa.string()))


def _find_shared_sizes(table: Table, files: Column, context: Context) -> Ints:
    (sizes,) = read_values(table.source, [files], context, "the sizes of the files", _list_sizes)
    distinct, counts = np.unique(sizes.to_numpy(), return_counts=True)
    shared: Ints = distinct[counts > 1]
    return shared


def _list_sizes(arrays: list[pa.Array]) -> list[pa.Array]:
    return [text.from_numpy(get_sizes(arrays[0]))]


def _compute_digests(sizes_to_read: Ints | None, arrays: list[pa.Array], row_ids: Ints) -> list[pa.Array]:
    """Return a text for each file that is equal where the contents are. Files of other sizes go by their size."""
    sizes = get_sizes(arrays[0])
    read_sizes = sizes if sizes_to_read is None else sizes_to_read
    needs_reading = pc.is_in(text.from_numpy(sizes), text.from_numpy(read_sizes)).to_pylist()
    digests: list[str | None] = []
    for file, is_needed in zip(unpack_files(arrays[0]), needs_reading, strict=True):
        if file and is_needed:
            digest = xxhash.xxh3_128()
            for block in file.read_blocks():
                digest.update(block)
            digests.append(digest.hexdigest())
        else:
            digests.append(f"{file.size} bytes" if file else None)
    return [pa.array(digests, text.TEXT)]
