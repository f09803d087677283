"""Writes the sample tables beside this script. All of them are synthetic."""

import csv
import json
import struct
import zlib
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


def churn(random):
    """Imbalanced, with several rows a user."""
    user = np.sort(random.randint(0, 250, 1000))
    spend = random.lognormal(3, 1, 1000).round(2)
    churned = random.random_sample(1000) < np.where(spend < 10, 0.15, 0.02)
    plan = np.array(["free", "basic", "pro"])[user % 3]
    return {
        "user": [f"u{number:03d}" for number in user],
        "plan": plan,
        "spend": spend,
        "churned": churned.astype(int),
    }


def texts(random):
    """Words at random, with log-normal lengths."""
    words = ["the", "model", "learns", "from", "each", "batch", "of", "rows", "in", "a", "new", "order"]
    for length in np.clip(random.lognormal(2, 0.6, 200), 1, 60).astype(int):
        tokens = random.randint(1, len(words) + 1, length).tolist()
        yield {
            "text": " ".join(words[token - 1] for token in tokens),
            "tokens": tokens,
            "long": bool(length > 10),
        }


def chats(random):
    """Sums as conversations of one to three questions."""
    for turns in random.randint(1, 4, 40):
        messages = []
        for first, second in random.randint(2, 100, (turns, 2)).tolist():
            messages.append({"role": "user", "content": f"What is {first} plus {second}?"})
            messages.append({"role": "assistant", "content": f"{first} plus {second} is {first + second}."})
        yield {"messages": messages}


def write_jsonl(path, records):
    path.write_bytes("".join(json.dumps(record) + "\n" for record in records).encode())


def sales(random):
    """Three shops over 200 days, shop by shop. A few prices are missing."""
    day, shop = np.tile(np.arange(200), 3), np.repeat(np.arange(3), 200)
    price = random.uniform(4, 6, 600).round(2)
    sold = random.poisson(60 + 20 * shop - 6 * price + day / 20)
    return {
        "day": (np.datetime64("2024-01-01") + day.astype("timedelta64[D]")).astype(str),
        "shop": np.array(["north", "south", "west"])[shop],
        "price": np.where(random.random_sample(600) < 0.03, "", price.astype(str)),
        "sold": sold,
    }


def encode_png(pixels):
    """A grey image. Its pixels are not compressed, so that every release of zlib gives the same bytes."""

    def make_chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    height, width = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    rows = b"".join(b"\0" + row.tobytes() for row in pixels)
    stored = b"\x78\x01\x01" + struct.pack("<HH", len(rows), len(rows) ^ 0xFFFF) + rows
    data = stored + struct.pack(">I", zlib.adler32(rows))
    return (
        b"\x89PNG\r\n\x1a\n"
        + make_chunk(b"IHDR", header)
        + make_chunk(b"IDAT", data)
        + make_chunk(b"IEND", b"")
    )


def write_photos(folder, random):
    """Ten noisy images of 8 by 8 pixels with a horizontal bar, and five with a vertical one."""
    for label, count in [("across", 10), ("upright", 5)]:
        (folder / label).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = random.randint(0, 60, (8, 8)).astype(np.uint8)
            pixels[3:5] += 190
            (folder / label / f"{number}.png").write_bytes(
                encode_png(pixels if label == "across" else pixels.T)
            )


def main(folder):
    # RandomState is frozen, so every release of NumPy makes the same tables.
    data = regression(np.random.RandomState(0))
    write_csv(folder / "data.csv", data)
    pq.write_table(pa.table(data), folder / "data.parquet")
    features, labels = features_and_labels(np.random.RandomState(1))
    write_csv(folder / "features.csv", features)
    write_csv(folder / "labels.csv", labels)
    write_csv(folder / "churn.csv", churn(np.random.RandomState(2)))
    write_csv(folder / "sales.csv", sales(np.random.RandomState(4)))
    write_jsonl(folder / "texts.jsonl", texts(np.random.RandomState(3)))
    write_jsonl(folder / "chats.jsonl", chats(np.random.RandomState(5)))
    write_photos(folder / "photos", np.random.RandomState(6))


if __name__ == "__main__":
    main(Path(__file__).parent)
