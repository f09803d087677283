"""Writes the sample tables beside this script. All of them are synthetic."""

import csv
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def write_csv(path, columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows(zip(*(np.asarray(values).tolist() for values in columns.values()), strict=True))


def regression(random):
    x1, x2 = random.standard_normal((2, 1000)).round(6)
    y = 2 * x1 - 3.4 * x2 + 4.2 + random.normal(0, 0.01, 1000)
    return {"x1": x1, "x2": x2, "y": y.round(6)}


def features_and_labels(random):
    """Two files to be joined on `id`. The labels are in another order."""
    ids = np.array([f"u{number:03d}" for number in range(200)])
    age, visits = random.randint(18, 80, 200), random.poisson(4, 200)
    order = random.permutation(200)
    return {"id": ids, "age": age, "visits": visits}, {
        "id": ids[order],
        "renewed": (visits > 3).astype(int)[order],
    }


def main(folder):
    # RandomState is frozen, so every release of NumPy makes the same tables.
    data = regression(np.random.RandomState(0))
    write_csv(folder / "data.csv", data)
    pq.write_table(pa.table(data), folder / "data.parquet")
    features, labels = features_and_labels(np.random.RandomState(1))
    write_csv(folder / "features.csv", features)
    write_csv(folder / "labels.csv", labels)


if __name__ == "__main__":
    main(Path(__file__).parent)
