"""The scripts that people would write instead: `python -m benchmarks.peers NAME INPUT SIZE FORM FOLDER`.

Each is the fastest way that we found with its library, and imports only that library.
"""

import sys
from functools import partial
from pathlib import Path


def _shuffled_by_polars(path):
    import polars as pl

    if path.suffix == ".parquet":
        table = pl.read_parquet(path / "*.parquet" if path.is_dir() else path)
    elif path.suffix == ".jsonl":
        table = pl.read_ndjson(path)
    else:
        table = pl.read_csv(path, schema_overrides={"zip": pl.String} if path.stem == "mixed" else None)
    return table.with_row_index("indices").sample(fraction=1, shuffle=True, seed=0)


def polars(path, size, form, folder):
    import polars as pl

    table = _shuffled_by_polars(path)
    if form.endswith(".csv"):
        rows, cut = table.drop("indices"), round(len(table) * 0.8)
        parts = {"train": rows[:cut], "test": rows[cut:]} if "{split}" in form else {"": rows}
        for name, part in parts.items():
            part.write_csv(folder / form.format(split=name))
        return
    if form.endswith(".parquet"):
        table.drop("indices").write_parquet(folder / form, compression="snappy")
        return
    if form != "lines":
        write = {
            "csv": pl.DataFrame.write_csv,
            "jsonl": pl.DataFrame.write_ndjson,
            "parquet": partial(pl.DataFrame.write_parquet, compression="snappy"),
        }[form]
        for nth, shard in enumerate(table.drop("indices").iter_slices(size)):
            write(shard, folder / f"batch-{nth:06d}.{form}")
        return
    names = [name for name in table.columns if name not in ("indices", "label")]
    # A polars list has one type, so rows of mixed types must be objects.
    numbers = all(table.schema[name].is_numeric() for name in names)
    common = pl.Float64 if any(table.schema[name].is_float() for name in names) else pl.Int64
    row = pl.concat_arr(pl.col(names).cast(common)) if numbers else pl.struct(names)
    table.select(
        pl.col("indices").reshape((-1, size)),
        features=row.reshape((-1, size, len(names)) if numbers else (-1, size)),
        labels=pl.col("label").reshape((-1, size)),
    ).write_ndjson(sys.stdout.buffer)


def duckdb(path, size, form, folder):
    import duckdb

    duckdb.sql("SET enable_progress_bar = false")
    table = duckdb.read_parquet(str(path)) if path.suffix == ".parquet" else duckdb.read_csv(str(path))
    table.select("*, row_number() OVER () - 1 AS source_row").order("random()").to_table("shuffled")
    names = ", ".join(f'"{name}"' for name in table.columns if name != "label")
    row = f"struct_pack({names})" if path.stem == "mixed" else f"[{names}]"
    duckdb.sql(
        f"""COPY (SELECT list(source_row) AS indices, list({row}) AS features, list(label) AS labels
        FROM shuffled GROUP BY rowid // {size}) TO '/dev/stdout' (FORMAT json, USE_TMP_FILE false)"""
    )


def duckdb_limited(path, megabytes, form, folder):
    """Into one file, which is quicker for it than shards."""
    import duckdb

    duckdb.sql(f"SET enable_progress_bar = false; SET memory_limit = '{megabytes}MB'")
    duckdb.execute("SET temp_directory = ?", [str(folder / "spill")])
    duckdb.read_csv(str(path)).order("random()").write_csv(str(folder / "whole.csv"))


def pandas(path, size, form, folder):
    import pandas as pd

    table = pd.read_parquet(path).sample(frac=1, random_state=0)
    for nth, start in enumerate(range(0, len(table), size)):
        table.iloc[start : start + size].to_parquet(folder / f"batch-{nth:06d}.parquet", index=False)


if __name__ == "__main__":
    name, path, size, form, folder = sys.argv[1:]
    peer = {"polars": polars, "duckdb": duckdb, "duckdb-limited": duckdb_limited, "pandas": pandas}[name]
    peer(Path(path), int(size), form, Path(folder))
