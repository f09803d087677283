"""Makes a benchmark table: `python -m benchmarks.tables PATH SCALE`. The file's name says which."""

import sys
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq


def numeric(rows, random):
    floats = {f"x{nth}": random.standard_normal(rows).round(6) for nth in range(16)}
    return pl.DataFrame({"id": np.arange(rows), **floats, "label": random.integers(0, 10, rows)})


def label_first(rows, random):
    return numeric(rows, random).select("label", pl.exclude("label"))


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


# Each table's maker, and its rows at scale 1.
TABLES = {
    "numeric": (numeric, 2_000_000),
    "label-first": (label_first, 2_000_000),
    "mixed": (mixed, 1_000_000),
    "tiny": (numeric, 1000),
}


def main(path, scale):
    make, rows = TABLES[path.stem]
    table = make(max(1000, round(rows * scale / 1000) * 1000), np.random.default_rng(0))
    unfinished = path.with_suffix(".part")
    if path.suffix == ".csv":
        table.write_csv(unfinished)
    else:
        pq.write_table(table.to_arrow(), unfinished)
    unfinished.rename(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
