import bz2
import datetime as dt
import gzip
import io
import lzma
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from pyarrow import orc

from tests.support import COMMAND, batchcli, same, save, shards, split, tuned

TABLE = pa.table({"n": [1, 2], "x": [0.5, 1.5]})
ROWS = [[1, 0.5], [2, 1.5]]


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def ipc(opener, table=TABLE):
    def write(sink):
        with opener(sink, table.schema) as writer:
            writer.write_table(table)

    return written(write)


def zipped(members):
    def write(sink):
        with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(name, data)

    return written(write)


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return written(book.save)


def npy(array):
    return written(lambda sink: np.save(sink, array))


def npz(**arrays):
    return written(lambda sink: np.savez_compressed(sink, **arrays))


FORMATS = {
    "csv": b"n,x\n1,0.5\n2,1.5\n",
    "jsonl": b'{"n":1,"x":0.5}\n{"n":2,"x":1.5}\n',
    "json": b'[{"n":1,"x":0.5},{"n":2,"x":1.5}]',
    "parquet": written(lambda sink: pq.write_table(TABLE, sink)),
    "arrow": ipc(pa.ipc.new_file),
    "arrows": ipc(pa.ipc.new_stream),
    "orc": written(lambda sink: orc.write_table(TABLE, sink, compression="zlib")),
    "npy": npy(np.array(list(map(tuple, ROWS)), [("n", ">i4"), ("x", "f8")])),
    "npz": npz(n=np.array([1, 2]), x=np.array([0.5, 1.5])),
    "xlsx": workbook(data=[["n", "x"], *ROWS]),
}
CODECS = {
    "": bytes,
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "zip": lambda data: zipped({"folder/": b"", "folder/table": data, "__MACOSX/._table": b"x"}),
}


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_and_codec_by_name_and_by_content(format, codec):
    data = CODECS[codec](FORMATS[format])
    for result in (split(data, name=f"t.{format}.{codec}".rstrip(".")), batchcli("split", "-", stdin=data)):
        assert same((result.columns, result.rows, result.stderr), (["n", "x"], ROWS, ""))


@pytest.mark.skipif(not shutil.which("bash") or os.name != "posix", reason="needs bash")
def test_process_substitution():
    save(gzip.compress(FORMATS["parquet"]), "t")
    done = subprocess.run(
        ["bash", "-c", '"$@" split <(cat t)', "-", *COMMAND], capture_output=True, check=True
    )
    assert done.stdout == split(FORMATS["csv"]).stdout


@pytest.mark.parametrize("codec", ["gz", "bz2", "xz", "zst"])
def test_concatenated_streams_are_read_to_their_end(codec):
    assert split(CODECS[codec](b"a\n1\n") + CODECS[codec](b"2\n"), name="t").rows == [[1], [2]]


@pytest.mark.slow
@pytest.mark.parametrize("codec", [codec for codec in CODECS if codec])
def test_truncated_compression(codec):
    data = CODECS[codec](b"n\n" + b"".join(b"%d\n" % (n * n) for n in range(100_000)))
    split(data[:-30], name="t").fails(1, "cut short or damaged")


@pytest.mark.parametrize("format", ["arrow", "arrows", "orc", "npy", "npz", "xlsx"])
def test_truncated_formats(format):
    split(FORMATS[format][:-20], name=f"t.{format}").fails(1, f"t.{format}", "damaged")


def test_content_outranks_a_wrong_name():
    assert split(FORMATS["parquet"], name="t.csv").rows == split(FORMATS["csv"], name="t.xls").rows == ROWS
    assert split(b"PAR1,b\n1,2\n").columns == ["PAR1", "b"]
    assert split(b"ORCID\n1\n").columns == ["ORCID"]
    assert split(b'{"a":1}\nx\n', "--input-format", "tsv", name="t").columns == ['{"a":1}']


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pickle.dumps(Bomb()), "pickle"),
        (npy(np.array([Bomb()])), "pickle"),
        (npz(a=np.array([Bomb()])), "pickle"),
        (zipped({"a.csv": b"a\n", "b.csv": b"b\n"}), "several files ('a.csv', 'b.csv')"),
        (gzip.compress(gzip.compress(gzip.compress(gzip.compress(b"a\n")))), "limit of 3"),
        (b"<!DOCTYPE html>\n<html>", "HTML"),
        (bytes(range(256)) * 4, "neither UTF-8 text nor a known format"),
        (npy(np.zeros(2)).replace(b"(2,), }          ", b"(99999999999,), }"), "too small"),
        (npy(np.array([1j])), "complex128"),
        (npy(np.float64(1)), "not a table"),
        (npz(train=np.zeros(3), test=np.zeros(2)), "--sheet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_table(data, message):
    split(data, name="t").fails(1, message)
    assert not Path("unpickled").exists()


def test_orc_stripes_give_what_parquet_gives():
    rows = range(5000)
    table = pa.table(
        {"n": rows, "t": [f"é{n}" if n % 7 else None for n in rows], "l": [[n, None] for n in rows]}
    )
    orc.write_table(table, "t.orc", stripe_size=4096, batch_size=500)
    assert orc.ORCFile("t.orc").nstripes > 3
    call = ["--shuffle", "--seed", 1, "-l", "n", "-b", 700]
    wanted = split(table, *call).batches
    assert same(batchcli("split", "t.orc", *call).batches, wanted)
    with tuned(2000, spill_bytes=20_000):
        assert same(batchcli("split", "t.orc", *call).batches, wanted)
    assert (
        batchcli("split", "t.orc", *call, "-o", "out").code == batchcli("verify", "out", "--source").code == 0
    )


def test_the_times_that_spark_stores_in_orc_as_integers():
    def spark_field(name, type):
        return pa.field(name, pa.int64(), metadata={"spark.sql.catalyst.type": type})

    time = spark_field("t", "timestamp_ntz")
    schema = pa.schema(
        [time, spark_field("d", "interval day to second"), ("s", pa.struct([time])), ("n", pa.int64())]
    )
    orc.write_table(pa.table([[1_000_001], [2], [{"t": 0}], [3]], schema), "t.orc")
    assert batchcli("split", "t.orc", "-O", "t.parquet").code == 0
    assert pq.read_table("t.parquet").to_pylist() == [
        {
            "t": dt.datetime(1970, 1, 1, 0, 0, 1, 1),
            "d": dt.timedelta(microseconds=2),
            "s": {"t": dt.datetime(1970, 1, 1)},
            "n": 3,
        }
    ]


def test_an_orc_time_beyond_nanoseconds_is_refused():
    orc.write_table(pa.table({"t": pa.array([253_402_214_400], pa.timestamp("s"))}), "t.orc")
    batchcli("split", "t.orc").fails(1, "t.orc", "1677 to 2262")


def test_numpy_shapes():
    matrix = np.asfortranarray(np.arange(6, dtype=np.float32).reshape(2, 3))
    result = split(npy(matrix), name="t.npy")
    assert same((result.columns, result.rows), (["column_0", "column_1", "column_2"], matrix.tolist()))
    assert split(npy(matrix), "--names", "a,b,c", name="t.npy").columns == ["a", "b", "c"]
    assert split(npy(np.arange(8).reshape(2, 2, 2)), name="t.npy").rows == [
        [[[0, 1], [2, 3]]],
        [[[4, 5], [6, 7]]],
    ]
    result = split(
        npz(X=matrix, y=np.array(["a\0b", "猫"]), other=np.zeros(9)),
        "--sheet",
        "X,y",
        "-l",
        "y",
        name="t.npz",
    )
    assert (result.columns, result.flat("labels")) == (["X_0", "X_1", "X_2"], ["a\0b", "猫"])


def test_one_npz_shard_keeps_its_names():
    result = batchcli("split", shards("a,b,y\n1,2,3\n", "-l", "y", "-f", "npz")[0])
    assert (result.columns, result.rows) == (["a", "b", "labels"], [[1, 2, 3]])


def test_types_that_only_arrow_files_have():
    table = pa.table(
        {
            "runs": pa.compute.run_end_encode(pa.array(["a", "a"])),
            "gap": pa.array([(1, 2, -3), None], pa.month_day_nano_interval()),
            "day": pa.array([0, 86_400_000], pa.date64()),
            "end": pa.array([86_399, None], pa.time32("s")),
        }
    )
    data = ipc(pa.ipc.new_file, table)
    assert split(data, name="t").rows[0] == ["a", "P1M2DT-0.000000003S", "1970-01-01", "23:59:59"]
    assert pa.ipc.open_file(shards(data, name="t")[0]).read_all().equals(table)
    split(data, "-o", "other", "-f", "parquet", name="t").fails(1, "--format arrow")


def test_a_workbook_follows_the_rules_of_text():
    rows = [
        ["Sales report"],
        [],
        ["id", "price", "zip", "day", "ok"],
        [1, 2, "00501", dt.date(2024, 1, 2), True],
    ]
    rows += [[2**53, 2.5, "two\nlines", dt.datetime(2024, 1, 2, 3, 4), None]]
    result = split(workbook(data=rows), name="t.xlsx")
    assert result.columns == rows[2]
    assert same(
        result.rows,
        [[1, 2.0, "00501", "2024-01-02", True], [2**53, 2.5, "two\nlines", "2024-01-02T03:04:00", None]],
    )
    assert "skipping 2 lines" in result.stderr


def test_sheets():
    data = workbook(empty=[], first=[["a"], [1]], second=[["b"], [2]])
    result = split(data, name="t.xlsx")
    assert result.rows == [[1]]
    assert "reading sheet 'first'" in result.stderr
    assert (
        split(data, "--sheet", "Second", name="t.xlsx").rows
        == split(data, "--sheet", -1, name="t.xlsx").rows
        == [[2]]
    )
    split(data, "--sheet", "secnd", name="t.xlsx").fails(2, "no sheet 'secnd'; did you mean 'second'")


def test_a_cover_sheet_is_passed_over():
    assert (
        split(workbook(about=[["Exported"], ["today"]], data=[["n", "x"], *ROWS]), name="t.xlsx").rows == ROWS
    )


def test_cells_that_a_workbook_has_no_value_for_get_a_note():
    result = split(workbook(data=[["a", "b"], [1, "#DIV/0!"], [2, "=A2*2"], [3, 4]]), name="t.xlsx")
    assert result.rows == [[1, None], [2, None], [3, 4]]
    assert "2 cells with an error or a formula" in result.stderr


def merged_workbook(rows, *ranges):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in ranges:
        book.active.merge_cells(cells)
    return written(book.save)


def test_a_merged_cell_gives_its_value_to_each_row():
    rows = [["Sales\nby region"], ["region", "n"], ["north", 1], [None, 2], ["south", 3], [None, 4]]
    result = split(merged_workbook(rows, "A1:B1", "A3:A4", "A5:A6"), name="t.xlsx")
    assert result.columns == ["region", "n"]
    assert result.rows == [["north", 1], ["north", 2], ["south", 3], ["south", 4]]
    assert "merged cells in the 2 cells" in result.stderr


def test_merged_text_spreads_sideways_only_among_text():
    rows = [["a", "b", "n"], ["x", "y", 1], ["both", None, 2], ["a footnote"]]
    result = split(merged_workbook(rows, "A3:B3", "A4:C4"), name="t.xlsx")
    assert result.rows == [["x", "y", 1], ["both", "both", 2], ["a footnote", "a footnote", None]]


@pytest.mark.parametrize(
    ("old", "new"),
    [("xl/", "xl/"), ("/", "\\"), ("workbook.", "Workbook."), ("workbook.", "workbook2."), ("xl/", "")],
)
@pytest.mark.parametrize("name", ["t.xlsx", "download"])
def test_a_workbook_is_known_whatever_its_members_order_and_names(old, new, name):
    usual = zipfile.ZipFile(io.BytesIO(workbook(data=[["n", "day"], [1, dt.date(1850, 1, 2)]])))
    with zipfile.ZipFile(name, "w") as unusual:
        unusual.writestr("[trash]/0000.dat", b"")
        for member in reversed(usual.namelist()):
            content = usual.read(member)
            if old != "/":
                content = content.replace(old.encode(), new.encode())
            unusual.writestr(member.replace(old, new), content)
    assert batchcli("split", name).rows == [[1, "1850-01-02"]]


def test_workbook_limits():
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "a", 1
    split(written(book.save), name="t.xlsx").fails(1, "limit of 100,000,000 cells")
    with tuned(largest_workbook=1000):
        split(FORMATS["xlsx"], name="t.xlsx").fails(1, "unpacked")


def test_limits_of_width_and_depth():
    split("a," * 200_000 + "a\n").fails(1, "limit of 200,000")
    split(npy(np.zeros((1, 200_001), np.int8)), name="t").fails(1, "limit of 200,000")


@pytest.mark.slow
def test_20000_columns_and_a_50_mb_cell():
    header = ",".join(f"c{n}" for n in range(20_000))
    assert split(f"{header}\n" + (",".join(["1.5"] * 20_000) + "\n") * 3).rows == [[1.5] * 20_000] * 3
    cell = ("x" * 994 + '"b",\n') * 50_000
    assert split('n,t\n1,"' + cell.replace('"', '""') + '"\n2,x\n').rows == [[1, cell], [2, "x"]]


@pytest.mark.parametrize("codec", ["gz", "bz2", "xz"])
def test_a_damaged_later_stream_is_not_the_end(codec):
    damaged = bytearray(CODECS[codec](b"5\n6\n"))
    damaged[len(damaged) // 2] ^= 0x55
    split(CODECS[codec](b"a\n1\n") + damaged, name="t").fails(1, "damaged")


def test_what_follows_a_first_stream_or_array_is_not_lost():
    assert split(lzma.compress(b"a\n1\n") + bytes(4) + lzma.compress(b"2\n"), name="t").rows == [[1], [2]]
    assert split(FORMATS["arrows"] * 2, name="t").rows == ROWS * 2
    split(FORMATS["npy"] * 2, name="t").fails(1, "more data follows")


@pytest.mark.parametrize(("arguments", "text"), [([], "1,2"), (["--decimal", ","], 1.2)])
def test_number_cells_are_never_reinterpreted(arguments, text):
    assert split(workbook(data=[["w", "t"], [1.125, "1,2"]]), *arguments, name="t.xlsx").rows == [
        [1.125, text]
    ]


@pytest.mark.parametrize("engine", ["openpyxl", "xlsxwriter"])
def test_dates_before_1900(engine):
    dates = [dt.datetime(1850, 1, 1), dt.datetime(1899, 12, 28, 6, 30), dt.datetime(1900, 3, 1)]
    frame = pd.DataFrame({"n": [-1, -2, -3], "d": dates})
    with pd.ExcelWriter("d.xlsx", engine=engine) as book:
        frame[::-1].to_excel(book, sheet_name="a", index=False)
        frame.to_excel(book, sheet_name="b", index=False, startrow=1, startcol=2)
    result = batchcli("split", "d.xlsx", "--sheet", "b", "--skip-rows", 1)
    assert result.rows == [[-1, "1850-01-01"], [-2, "1899-12-28T06:30:00"], [-3, "1900-03-01"]]
    pd.DataFrame({"d": [dt.datetime(1899, 12, 31), *dates]}).to_excel("d.xlsx", engine=engine, index=False)
    assert "1 cell among dates can be read only as a time of day" in batchcli("split", "d.xlsx").stderr


def test_escapes_and_huge_dates_in_a_workbook():
    with xlsxwriter.Workbook("d.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["t", "d"])
        sheet.write(1, 0, "a\r\nb")
        sheet.write(1, 1, 1e15, book.add_format({"num_format": "yyyy-mm-dd"}))
    assert batchcli("split", "d.xlsx").rows == [["a\r\nb", 10**15]]


@pytest.mark.parametrize(
    ("stepped", "plain"),
    [("M8[10s]", "M8[s]"), ("m8[25ms]", "m8[ms]"), ("M8[15m]", "M8[s]"), ("M8[7D]", "M8[D]")],
)
def test_numpy_times_keep_their_step(stepped, plain):
    times = np.array([1, -3, "NaT"], stepped)
    wanted = split(npy(times.astype(plain)), name="a.npy").rows
    assert split(npy(times), name="a.npy").rows == split(npz(t=times), name="a.npz").rows == wanted
    assert wanted != split(npy(times.view(plain)), name="a.npy").rows
    split(npy(np.array([2**62], stepped)), name="a.npy").fails(1, "beyond the range")


def test_a_numpy_file_of_many_fields():
    names = [f"field_{n}" for n in range(700)]
    result = split(npy(np.ones(2, [(name, "i4") for name in names])), name="a.npy")
    assert (result.columns, result.rows) == (names, [[1] * 700] * 2)
    split(b"\x93NUMPY\x02\x00\xff\xff\xff\x7f{", name="a.npy").fails(1, "limit of 8 MiB")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "unused"),
    [
        (
            "t.csv",
            ["json", "lines", "parquet", "arrow", "npz", "excel", "delimited.stream", "delimited.decoder"],
        ),
        ("t.jsonl", ["lines", "parquet", "arrow", "npz", "excel", "json.stream", "delimited.reader"]),
        ("t.parquet", ["json", "lines", "arrow", "npz", "excel", "delimited.reader"]),
    ],
)
def test_reading_one_format_imports_no_other(name, unused):
    frame = pd.DataFrame({"x": [1, 2]})
    frame.to_csv("t.csv", index=False)
    frame.to_json("t.jsonl", orient="records", lines=True)
    frame.to_parquet("t.parquet")
    script = "import sys, batchcli; list(batchcli.batches(sys.argv[1])); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script, name], text=True).split()
    assert "batchcli.formats.reader" in imported
    assert not {f"batchcli.formats.{module}" for module in unused} & set(imported)
