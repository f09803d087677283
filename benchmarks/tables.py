"""Makes a benchmark table: `python -m benchmarks.tables PATH SCALE`. The file's name says which."""

import gzip
import sys
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq


def numeric(rows, random, digits=6):
    floats = {f"x{nth}": random.standard_normal(rows).round(digits) for nth in range(16)}
    return pl.DataFrame({"id": np.arange(rows), **floats, "label": random.integers(0, 10, rows)})


def label_first(rows, random):
    return numeric(rows, random).select("label", pl.exclude("label"))


def partitioned(rows, random):
    return numeric(rows, random).with_columns(part=pl.col("id") % max(rows // 200, 1))


def mixed(rows, random):
    words = ["batch", "shard", "label", "epoch", "sample", "train", "model", "tensor", "weight", "random"] * 4
    words += ['"quoted"', "comma,", "line\nbreak", "naïve"]
    picks = [pl.Series(words).gather(random.integers(0, len(words), rows)) for _ in range(27)]
    cities = pl.Series(["Lisbon", "São Paulo", "New York", "Kraków", "Nairobi", "Washington, D.C."])
    prices = pl.Series(random.lognormal(3, 1, rows).round(2))
    return pl.DataFrame(
        {
            "id": np.arange(rows),
            "zip": pl.Series(random.integers(0, 100_000, rows)).cast(pl.String).str.zfill(5),
            "city": cities.gather(random.integers(0, len(cities), rows)),
            "price": prices.set(pl.Series(random.random(rows) < 0.05), None),
            "date": pl.Series(random.integers(18_000, 20_000, rows)).cast(pl.Date),
            "active": random.random(rows) < 0.5,
            "text": pl.select(pl.concat_str(picks, separator=" ")).to_series(),
            "label": random.integers(0, 10, rows),
        }
    )


def prose(rows, random):
    """Sentences of a dozen words. About two in three have a comma or a quote."""
    words = ["batch", "shard", "label", "epoch", "sample", "train", "model", "tensor", "weight", "random"] * 3
    words += ['"quoted"', "comma,", "clause,", "naïve"]
    picks = [pl.Series(words).gather(random.integers(0, len(words), rows)) for _ in range(12)]
    return pl.select(text=pl.concat_str([pl.int_range(rows), *picks], separator=" "))


def wide(rows, random):
    """Like MNIST's pixels, four in five are 0."""
    pixels = random.integers(0, 256, (783, rows)) * (random.random((783, rows)) < 0.2)
    columns = {f"pixel{nth}": column for nth, column in enumerate(pixels)}
    return pl.DataFrame({"id": np.arange(rows), **columns, "label": random.integers(0, 10, rows)})


def texts(lengths, random):
    letters = random.integers(ord("a"), ord("z"), 2 * max(lengths), np.uint8).tobytes().decode()
    starts = random.integers(0, max(lengths), len(lengths)).tolist()
    return pl.DataFrame(
        {"text": [letters[at : at + length] for at, length in zip(starts, lengths, strict=True)]}
    ).with_row_index("id")


def skewed(rows, random):
    return texts([200] * (rows - rows // 100) + [200_000] * (rows // 100), random)


def tokens(rows, random):
    """Log-normal lengths, with a mean of a tenth of 2,048."""
    bounds = np.append(0, random.lognormal(5, 0.8, rows).astype(int).clip(1, 2048).cumsum())
    ids = (50_000 ** random.random(bounds[-1], np.float32)).astype(np.int32)
    return pl.from_arrow(pa.table({"input_ids": pa.LargeListArray.from_arrays(bounds, ids)}))


def source(name, rows, random):
    return prose(rows, random).with_columns(source=pl.lit(name))


def census(rows, random):
    """Six columns of numbers with gaps, and four of categories."""
    numbers = {
        f"x{nth}": pl.Series(random.lognormal(3, 1, rows).round(2)).set(
            pl.Series(random.random(rows) < 0.05), None
        )
        for nth in range(6)
    }
    words = {
        f"kind{categories}": pl.Series([f"value-{nth}" for nth in range(categories)]).gather(
            random.integers(0, categories, rows)
        )
        for categories in (2, 5, 9, 16)
    }
    return pl.DataFrame({**numbers, **words, "label": random.integers(0, 2, rows)})


def repeating(rows, random):
    """One row in ten is a copy of another."""
    distinct = rows * 9 // 10
    return numeric(distinct, random)[random.permutation(rows) % distinct]


# Each table's maker, its rows at scale 1, and how it is saved.
def series(rows, random):
    """Series of 1,000 days each, with all the rows of a day together, as a log has them."""
    count = rows // 1000
    days = (np.datetime64("2020-01-01") + np.arange(1000).astype("timedelta64[D]")).astype(str)
    return pl.DataFrame(
        {
            "day": np.repeat(days, count),
            "shop": np.tile([f"shop-{number}" for number in range(count)], 1000),
            "price": random.uniform(1, 20, rows).round(2),
            "temperature": random.normal(12, 8, rows).round(1),
            "sold": random.poisson(30, rows),
        }
    )


def users(rows, random):
    names = "user" + pl.Series(random.integers(0, rows // 4, rows)).cast(pl.String)
    return pl.DataFrame(
        {"user": names, **{f"x{number}": random.random(rows).round(5) for number in range(8)}}
    )


def sparse(rows, random):
    """Lines of LIBSVM, each with 100 of 50,000 features."""
    indices = 500 * np.arange(100) + random.integers(1, 501, (rows, 100))
    values = random.integers(1, 10_000, (rows, 100)) / 10_000
    pairs = [
        pl.Series(indices[:, place]).cast(pl.String) + ":" + pl.Series(values[:, place]).cast(pl.String)
        for place in range(100)
    ]
    return pl.select(line=pl.concat_str([pl.Series(random.integers(0, 2, rows)), *pairs], separator=" "))


TABLES = {
    "numeric": (numeric, 2_000_000, {}),
    "tenfold": (numeric, 20_000_000, {}),
    "short": (numeric, 200_000, {}),
    "parts": (numeric, 100_000, {}),
    "tiny": (numeric, 1000, {}),
    "label-first": (label_first, 2_000_000, {}),
    "partitioned": (partitioned, 2_000_000, {}),
    "precise": (lambda *arguments: numeric(*arguments, digits=18), 1_000_000, {}),
    "exponents": (numeric, 2_000_000, {"float_scientific": True, "float_precision": 6}),
    "crlf": (numeric, 2_000_000, {"line_terminator": "\r\n"}),
    "semicolons": (numeric, 2_000_000, {"separator": ";"}),
    "quoted": (numeric, 2_000_000, {"quote_style": "always"}),
    "one-group": (numeric, 5_000_000, {"row_group_size": 10**9}),
    "long-labels": (lambda rows, random: texts([150] * rows, random).drop("id"), 2_000_000, {}),
    "mixed": (mixed, 1_000_000, {}),
    "prose": (prose, 4_000_000, {"include_header": False, "quote_style": "never"}),
    "wide": (wide, 140_000, {}),
    "long-rows": (lambda rows, random: texts([2_000_000] * (rows // 1000), random), 400_000, {}),
    "skewed": (skewed, 400_000, {}),
    "tokens": (tokens, 1_000_000, {"row_group_size": 50_000}),
    "web": (partial(source, "web"), 600_000, {}),
    "code": (partial(source, "code"), 300_000, {}),
    "chat": (partial(source, "chat"), 100_000, {}),
    "series": (series, 1_000_000, {}),
    "census": (census, 1_000_000, {}),
    "users": (users, 4_000_000, {}),
    "sparse": (sparse, 20_000, {"include_header": False, "quote_style": "never"}),
    "repeating": (repeating, 2_000_000, {}),
}


def save_as_spark_does(table, folder):
    """Write a folder with a Parquet file for every 10 rows."""
    folder.mkdir(exist_ok=True)
    for number, start in enumerate(range(0, len(table), 10)):
        name = f"part-{number:05d}-0a1b2c3d-1111-2222-3333-444455556666-c000.snappy.parquet"
        pq.write_table(table.slice(start, 10), folder / name, store_schema=False)
    (folder / "_SUCCESS").touch()


def main(path, scale):
    name, format = path.name.split(".", 1)
    make, rows, settings = TABLES[name]
    table = make(max(1000, round(rows * scale / 1000) * 1000), np.random.default_rng(0))
    unfinished = path.with_suffix(".part")
    if name == "parts":
        save_as_spark_does(table.to_arrow(), unfinished)
    elif format == "parquet":
        # A page holds whole groups of so many values, and must fit in memory.
        pq.write_table(
            table.to_arrow(), unfinished, **settings, **{"write_batch_size": 16} if name == "skewed" else {}
        )
    elif format == "jsonl":
        table.write_ndjson(unfinished)
    else:
        with gzip.open(unfinished, "wb", 1) if format == "csv.gz" else unfinished.open("wb") as file:
            file.write(table.write_csv().encode()) if format == "csv.gz" else table.write_csv(
                file, **settings
            )
    unfinished.rename(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
