"""Checks that a run did the whole job: `python -m benchmarks.check INPUT OUTPUT BATCH_SIZE`.

Every row must come out once, with all its values, shuffled, in batches of the right size.
"""

import gc
import sys
from pathlib import Path

import orjson
import polars as pl


def read(path, format, like=None):
    if format == ".parquet":
        return pl.read_parquet(path / "*.parquet" if path.is_dir() else path)
    if format == ".txt":
        return pl.DataFrame({"text": path.read_text().splitlines()})
    if format == ".jsonl":
        return pl.read_ndjson(path, schema=None if like is None else like.schema)
    if like is None:
        return pl.read_csv(path, schema_overrides={"zip": pl.String} if path.stem == "mixed" else None)
    # `split` names its files without a suffix, and gives them no header.
    return pl.read_csv(path, schema=like.schema, has_header=path.suffix == ".csv")


def from_lines(path, source):
    names = [name for name in source.columns if name != "label"]
    sizes, frames = set(), []
    with path.open("rb") as lines:
        while batches := list(map(orjson.loads, lines.readlines(1 << 20))):
            sizes.update(len(batch[key]) for batch in batches for key in ("features", "labels"))
            rows = [
                row.values() if isinstance(row, dict) else row
                for batch in batches
                for row in batch["features"]
            ]
            columns = dict(zip(names, zip(*rows, strict=True), strict=True))
            columns["label"] = [label for batch in batches for label in batch["labels"]]
            frames.append(pl.DataFrame(columns, strict=False).select(source.columns).cast(source.schema))
    return sizes, pl.concat(frames)


def from_shards(folder, source, source_format):
    if whole := next(folder.glob("whole.*"), None):
        return None, read(whole, whole.suffix, source)
    if (folder / "train.csv").exists():
        train, test = (read(folder / name, ".csv", source) for name in ("train.csv", "test.csv"))
        if len(train) != round(len(source) * 0.8):
            sys.exit(f"{folder}: train has {len(train)} of {len(source)} rows")
        return None, pl.concat([train, test])
    shards = [read(path, path.suffix or source_format, source) for path in sorted(folder.glob("batch-*"))]
    return set(map(len, shards)), pl.concat(shards)


def main(path, output, size):
    source = read(path, path.suffix)
    sizes, rows = from_shards(output, source, path.suffix) if output.is_dir() else from_lines(output, source)
    if path.suffix == ".txt":
        source, rows = (
            frame.with_columns(id=pl.col("text").str.extract(r"\d+", 0).cast(int)) for frame in (source, rows)
        )
    if sizes and not (max(sizes) == min(size, len(source)) and len(sizes) <= 1 + bool(len(source) % size)):
        sys.exit(f"{output}: batches of {sorted(sizes)} rows, not {size}")
    if rows["id"].is_sorted():
        sys.exit(f"{output}: the rows are not shuffled")
    if not rows.sort("id").equals(source):
        sys.exit(f"{output}: the rows differ from the input's")


if __name__ == "__main__":
    gc.disable()
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
