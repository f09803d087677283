"""What each part of a job costs in memory, and what a user can do when it does not fit.

Code that is about to hold something large passes its price to `Budget.reserve` or `Budget.check`. A price is asked
for as soon as its quantity is known: most before any row is written, and the rest as the quantity grows. The figures
are measured peaks, which `benchmarks/` checks against --memory-limit.
"""

from batchcli.core.messages import counted, flag, format_bytes, quoted
from batchcli.core.record import record

# The interpreter, NumPy and pyarrow.
BASELINE = 120 << 20
# Dask's modules and connections, in each process.
DASK_LIBRARY = 60 << 20
# How many copies of one long record, or of a shard that is made whole, exist while it is worked on.
RECORD_COPIES = 8
SHARD_COPIES = 3
# The budget's share for work has room for the columns of a table this wide.
_ORDINARY_WIDTH = 1000

FEWER_SHARDS = f"a larger {flag('-b')} or {flag('--batches-per-shard')} makes fewer"


@record
class Price:
    """An amount of memory, with the words for a refusal: "`what` can't fit in ...; N would do, or `way_out`"."""

    size: int
    what: str
    way_out: str = ""
    # Among the prices of one account only the largest is held, as for a list that grows or for inputs read in turn.
    account: str | None = None
    # Memory that will be needed next, which the limit named by a refusal must also have room for.
    later: int = 0


# Libraries


def url_libraries() -> Price:
    """Price fsspec, botocore and their connections."""
    return Price(100 << 20, "a run that uses URLs")


def dask_library() -> Price:
    return Price(DASK_LIBRARY, "a run that uses Dask")


# Reading


def copied_input(size: int) -> Price:
    """Price the bytes of a pipe or a download that are kept in memory."""
    return Price(size, "the input")


def input_files(count: int) -> Price:
    """Price the names, sizes and fingerprints of the input's files."""
    return Price(1000 * count, f"the list of {counted(count, 'input file')}")


def reader(stored_columns: int, added_columns: int, files: int, readers_left: int) -> Price:
    """Price one reader's descriptions of its columns, where the `files` inputs still need so many like readers."""
    size = 3500 * (1 + added_columns) + 900 * min(stored_columns, _ORDINARY_WIDTH)
    what = f"the columns of {counted(files, 'input file')}"
    return Price(size, what, "read fewer files at a time", later=size * readers_left)


def folder_names(folder: str, count: int) -> Price:
    """Price the names in one folder of files, while they are sorted and grouped by their stems."""
    return Price(500 * count, f"the {count:,} names in {folder}")


def listed_files(name: str, size: int) -> Price:
    """Price some rows of a folder or a tar archive, whose references and records take `size` bytes."""
    return Price(size + size // 4, f"the list of the files in {name}")


def whole_document(name: str, size: int) -> Price:
    """Price a text file that is one row: its bytes, its text, and that text in an array."""
    return Price(4 * size, f"{name}, which is one document,")


def file_sizes(rows: int) -> Price:
    return Price(8 * rows, f"the sizes of {counted(rows, 'file')}", account="file sizes")


def copied_names(count: int) -> Price:
    """Price the record of the files that a folder has got, by which one that comes again is noticed."""
    return Price(250 * count, f"the names of {counted(count, 'copy', 'copies')}", account="copied names")


def whole_file(name: str, size: int) -> Price:
    """Price a Feather version 1 file, which can't be read in parts."""
    return Price(
        size, f"{name}, which must be read whole,", "save it in smaller record batches, or as Parquet"
    )


def fortran_arrays(name: str, size: int) -> Price:
    """Price the arrays of an npz file that must be decompressed, transposed and copied whole."""
    what = f"{name}, whose arrays are in Fortran order and must be read whole,"
    return Price(3 * size, what, "save them with np.ascontiguousarray", account="array")


def parsing_workbook(name: str, unpacked_size: int) -> Price:
    """Price the parsing of a workbook whose XML takes `unpacked_size` bytes."""
    return workbook_text(name, 5 * unpacked_size)


def workbook_text(name: str, size: int) -> Price:
    """Price the text that a sheet is converted to."""
    return Price(size, f"{name}, a workbook that must be read whole,", "save it as CSV")


def record_batches(name: str, size: int, batch_word: str) -> Price:
    """Price two of a file's batches of `size` bytes: the one being read, and the one whose rows are still at work."""
    way_out = f"save it in smaller {batch_word}, or as Parquet"
    return Price(2 * size, f"{name}: its {batch_word}", way_out, account="batch")


def parquet_footer(name: str, size: int) -> Price:
    """Price the objects that a Parquet footer of `size` bytes is parsed into. Each pass parses it anew."""
    what = f"{name}: its footer of {format_bytes(size)}"
    return Price(24 * size, what, account=f"footer of {name}", later=24 * size)


def parquet_pages(name: str, size: int) -> Price:
    """Price one decoded page of each column of a Parquet file."""
    return Price(size, f"{name}: a page of each column", account="pages")


def wide_table(account: str, width: int, column_bytes: int, what: str, later_column_bytes: int = 0) -> Price:
    """Price what each column of a very wide table takes, however few its rows are."""
    extra_columns = max(width - _ORDINARY_WIDTH, 0)
    later = extra_columns * later_column_bytes
    return Price(extra_columns * column_bytes, what, account=f"columns {account}", later=later)


def stream_head(name: str, size: int, lines_read: int, lines_needed: int) -> Price:
    """Price the first lines of a stream, which are parsed together to find its types."""
    size *= RECORD_COPIES
    way_out = f"lower {flag('-b')} or {flag('--buffer-size')}"
    later = size * lines_needed // (lines_read + 1)
    return Price(size, f"{name}: its first {lines_needed:,} lines", way_out, later=later)


def bad_records(name: str, count: int, text_size: int, last_line: int) -> Price:
    """Price rejected records, which stay in memory until the scan is over."""
    return Price(
        text_size + 800 * count, f"{name}: the bad records up to line {last_line}", "fix their cause"
    )


def row_numbers(rows: int) -> Price:
    """Price the source row numbers of a table from which some records were left out."""
    return Price(24 * rows, f"numbering {counted(rows, 'row')}")


def matching_by_position(rows: int) -> Price:
    """Price the pairing of rows with the lines of a labels file, when either has bad records."""
    return Price(48 * rows, f"matching {counted(rows, 'label')}")


def matching_by_key(rows: int) -> Price:
    """Price the hash table that joins a labels file by --on."""
    return Price(160 * rows, f"matching {counted(rows, 'key')}", "match by position")


def long_numbers(column: str, rows: int, columns: int = 1) -> Price:
    """Price the search for different long numbers that are one float: the floats, sorted copies and some texts."""
    what = f"comparing the long numbers in column {quoted(column)}"
    return Price(48 * rows * columns, what, f"pass {flag('--types COL=float')}")


def token_file_rows(name: str, rows: int) -> Price:
    """Price the bounds of the rows in a file of token ids."""
    return Price(16 * rows, f"{name}: the index of its {counted(rows, 'row')}")


def derived_values(names: str, size: int) -> Price:
    """Price computed values that are kept in memory."""
    return Price(size, f"the values of {names}")


def tokenizer(name: str, definition_size: int, threads: int) -> Price:
    """Price the libraries, a loaded tokeniser whose JSON has this size, and each thread's cache of words."""
    return Price(
        (40 << 20) + 30 * definition_size + threads * (16 << 20), f"the tokeniser {name}", account="tokenizer"
    )


def tokenizing_factor(is_compiled: bool) -> int:
    """Return the memory that tokenising takes for each byte of one text, in version 1 of the library or before."""
    return 24 if is_compiled else 200


# Planning and fitting


def whole_columns(what: str, size: int) -> Price:
    """Price columns of `size` bytes that are joined from their pieces, and then hashed or converted."""
    return Price(3 * size, what)


def distinct_spellings(column: str, size: int) -> Price:
    """Price a column's distinct texts, which are held, joined, hashed and converted."""
    return Price(6 * size, f"the distinct values of {quoted(column)}")


def plan(rows: int, size: int, later: int = 0) -> Price:
    """Price an epoch's plan, whose size depends on the order options: see `plan/cost.py`."""
    return Price(size, f"the plan for {counted(rows, 'row')}", account="plan", later=later)


def partition_names(count: int, characters: int) -> Price:
    """Price the names of partitions whose values have so many characters in all."""
    what = f"the names of {counted(count, 'partition')}"
    return Price(1000 * count + 8 * characters, what, account="partitions")


def medians(column: str, rows: int, columns: int = 1) -> Price:
    """Price the training values of some columns whose medians are found at once."""
    return Price(columns * (8 * rows + 1), f"the values of {quoted(column)}, for their median,")


def previous_values(column: str, count: int, size: int) -> Price:
    """Price the values that --fill previous puts into `count` rows of a column, with those rows' numbers."""
    return Price(24 * count + 2 * size, f"the values that fill {quoted(column)}")


def values_by_series(column: str, rows: int, columns: int = 1) -> Price:
    """Price some columns that are scaled by series, with the copies in which one of them is sorted and summed."""
    return Price((columns + 4) * (8 * rows + 1), f"the values of {quoted(column)}, to scale each series,")


def series_figures(column: str, count: int) -> Price:
    """Price the offset and the divisor of each series, as objects and in the manifest."""
    return Price(400 * count, f"the figures of {quoted(column)} for {counted(count, 'series', 'series')}")


def distinct_values(column: str, count: int, size: int) -> Price:
    """Price a column's categories, which are merged through a hash table and may end in the manifest."""
    what = f"the distinct values of {quoted(column)}"
    way_out = "give the rule only to the columns that need it, as COL=RULE"
    return Price(200 * count + 4 * size, what, way_out, account=f"values {column}")


def classes(column: str, count: int, size: int) -> Price:
    """Price the classes of a label column, with their codes and their place in the manifest."""
    return Price(400 * count + 8 * size, f"the classes of {quoted(column)}", account=f"classes {column}")


def kept_rows(rows: int) -> Price:
    """Price the position and the source row number of each row that is left when some are dropped."""
    return Price(16 * rows, f"numbering {counted(rows, 'row')}", account="kept rows")


def searched_text(column: str, size: int) -> Price:
    """Price the arrays in which the characters of one long text are hashed."""
    return Price(48 * size, f"searching a text of {format_bytes(size)} in {quoted(column)}")


def signatures(texts: int, signature_size: int) -> Price:
    """Price the MinHash signatures of texts, and the arrays that sort them into buckets."""
    what = f"the signatures of {counted(texts, 'text')}"
    return Price((signature_size + 160) * texts, what, account="signatures")


def passages(name: str, count: int) -> Price:
    """Price the hashes and the rows of a table's passages, while they are sorted, and the table that screens them."""
    return Price(112 * count, f"the {counted(count, 'passage')} of {name}", account="passages")


def row_matches(rows: int) -> Price:
    """Price the digests of two tables' rows, their sorted order, and each row's match."""
    return Price(80 * rows, f"comparing {counted(rows, 'row')}", account="matches")


def screened_rows(rows: int) -> Price:
    """Price what is known of each row while its tokens are counted and capped."""
    return Price(48 * rows, f"counting the tokens of {counted(rows, 'row')}")


def joined_rows(rows: int) -> Price:
    """Price the length and the number of each drawn row whose tokens --seq-len joins, over all epochs."""
    return Price(
        48 * rows, f"joining {counted(rows, 'row')}", f"lower {flag('--epochs')}", account="joined rows"
    )


def sequences(count: int) -> Price:
    """Price the source row, the epoch and the split of each sample of --seq-len."""
    return Price(48 * count, f"numbering {counted(count, 'sample')}", f"raise {flag('--seq-len')}")


# Gathering


def waiting_rows(size: int) -> Price:
    """Price a stream's rows that wait for their batch. A merge copies them, with as many again that have left."""
    way_out = f"lower {flag('--buffer-size')} or {flag('-b')}"
    return Price(3 * size, "the rows that wait for their batch", way_out, later=6 * size)


def whole_unit(what: str, way_out: str, size: int, stored_size: int, assembly_size: int) -> Price:
    """Price a batch or a shard of `size` bytes that is assembled whole, from stored rows or from spill files."""
    return Price(max(stored_size, 3 * size) + max(assembly_size, SHARD_COPIES * size), what, way_out)


def spill_index(spilled_size: int, size: int) -> Price:
    """Price the index that finds rows in `spilled_size` bytes of spill files."""
    return Price(size, f"the index of {format_bytes(spilled_size)} of spill files")


# Writing

_PLAN_OBJECT = 1500


def whole_array(path: str, size: int) -> Price:
    """Price the rows of a file that is one array, and so is written in one piece."""
    what = f"the rows of {path}, which is written whole,"
    return Price(SHARD_COPIES * size, what, "write a file for each batch")


def parquet_writers(columns: int, writers: int) -> Price:
    """Price the state that each of several Parquet writers keeps for every column of a wide table."""
    return wide_table("written", columns, 7000 * writers, f"writing {columns:,} columns as Parquet")


def spare_segments(room: int, segment_bytes: int) -> int:
    """Return how many more segments of a file may be encoded at once, in the tenth of the room that rows never take."""
    return room // 10 // (SHARD_COPIES * segment_bytes)


def all_epochs(plans: int, rows: int) -> Price:
    """Price the plans of every epoch, which are held together when one file has them all."""
    size = _PLAN_OBJECT * plans + 24 * rows
    return Price(size, "the plans of all epochs", "add {epoch} to the name", account="epochs")


def rank_plans(ranks: int) -> Price:
    return Price(_PLAN_OBJECT * ranks, f"the plans of {counted(ranks, 'rank')}")


def manifest(shards: str, files: int, batches: int) -> Price:
    """Price a manifest, as objects and then as text. `shards` says how many shards it lists, in words."""
    return Price(2000 * files + 100 * batches, f"the list of {shards}", FEWER_SHARDS, account="manifest")


def token_index(rows: int) -> Price:
    """Price the index of a Megatron file, which is made whole once the ids have been written."""
    return Price(56 * rows, f"the index of {counted(rows, 'row')}", account="token index")


def file_list(count: int) -> Price:
    """Price the names and the records of the plain files that a run writes."""
    return Price(3000 * count, f"the list of {counted(count, 'file')}", account="files")


# Running a command for each batch

# So much output may wait in memory for an earlier batch. The rest waits on disk.
WAITING_OUTPUT = 4 << 20


def running_commands(jobs: int, spool_size: int) -> Price:
    """Price the thread and the spools of each running command, and the output that waits in memory."""
    size = jobs * 5 * spool_size + WAITING_OUTPUT
    return Price(size, f"{counted(jobs, 'command')} at once", f"lower {flag('--jobs')}", account="commands")


def waiting_batches(count: int) -> Price:
    """Price the records of finished batches whose output waits on disk for an earlier batch."""
    what = f"the list of {counted(count, 'batch', 'batches')} that wait for an earlier one"
    return Price(2000 * count, what, f"set a {flag('--timeout')}", account="waiting")


def journal_keys(count: int) -> Price:
    """Price the table in which a journal counts equal batches."""
    what = f"the journal's count of {counted(count, 'batch', 'batches')}"
    return Price(150 * count, what, f"raise {flag('-b')}", account="journal")


def attached_results(rows: int) -> Price:
    """Price the plans that --attach keeps, and the orders that join each row to its result."""
    return Price(56 * rows, f"attaching the results of {counted(rows, 'row')}")
