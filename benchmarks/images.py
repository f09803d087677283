"""A folder of images into tar shards, into a holdout of copies and into Parquet, beside the usual tools.

`python -m benchmarks.images FUNCTION ARGUMENT...` runs one peer or one check. Each imports only its own libraries.
"""

import os
import random
import subprocess
import sys
from pathlib import Path
from statistics import median_low

from benchmarks.running import ROOT, python, split

FILES = 20_000
CLASSES = 20
SHARD_BYTES = 100_000_000


def make(folder, count):
    """Writes files of about 50 kB. No tool decodes them, and noise is as hard to compress as JPEG is."""
    generator = random.Random(0)
    for number in range(int(count)):
        path = Path(folder, f"class{number % CLASSES:02}", f"{number:06}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"\xff\xd8\xff" + generator.randbytes(generator.randrange(30_000, 70_000)))


def shard_writer(folder, output):
    import webdataset

    classes = sorted(os.listdir(folder))
    rows = [
        (code, f"{name}/{file}")
        for code, name in enumerate(classes)
        for file in os.listdir(f"{folder}/{name}")
    ]
    random.Random(0).shuffle(rows)
    with webdataset.ShardWriter(f"{output}/%06d.tar", maxsize=SHARD_BYTES, verbose=0) as writer:
        for number, (code, path) in enumerate(rows):
            content = Path(folder, path).read_bytes()
            record = {"path": path, "label": classes[code]}
            writer.write({"__key__": f"{number:06}", "jpg": content, "cls": code, "json": record})


def split_folders(folder, output):
    import splitfolders

    splitfolders.ratio(folder, output, seed=0, ratio=(0.8, 0.2))


def imagefolder(folder, output):
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    import datasets
    from datasets.table import embed_table_storage

    images = datasets.load_dataset(
        "imagefolder", data_dir=folder, split="train", cache_dir=f"{output}/.cache"
    )
    embedded = images.with_format("arrow").map(embed_table_storage, batched=True, keep_in_memory=True)
    embedded.to_parquet(f"{output}/all.parquet")


def check(folder, output):
    """Exits with 1 unless the output holds the bytes of each image once."""
    import tarfile

    import pyarrow.parquet as pq

    found = [hash(path.read_bytes()) for path in Path(output).rglob("*.jpg")]
    for path in Path(output).glob("*.tar"):
        with tarfile.open(path) as archive:
            found += (
                hash(archive.extractfile(member).read()) for member in archive if member.name.endswith(".jpg")
            )
    for path in Path(output).glob("*.parquet"):
        for batch in pq.ParquetFile(path).iter_batches(500, columns=["image"]):
            found += (hash(image["bytes"]) for image in batch["image"].to_pylist())
    sys.exit(sorted(found) != sorted(hash(path.read_bytes()) for path in Path(folder).rglob("*.jpg")))


def race(bench):
    folder = bench.tables / "images"
    if not folder.exists():
        subprocess.check_call(python(__name__, "make", folder, max(int(FILES * bench.scale), 100)), cwd=ROOT)
    output = bench.output
    holdout = ["--splits", "train=.8,val=.2", "--stratify", "label"]
    jobs = {
        "shuffled tar shards": {
            "batchcli": split(folder, "--shuffle", "--max-bytes", SHARD_BYTES, "-O", output / "{batch}.tar"),
            "webdataset": python(__name__, "shard_writer", folder, output),
            "tar, unshuffled and unlabelled": ["tar", "-cf", output / "all.tar", "-C", folder, "."],
        },
        "a stratified copy": {
            "batchcli": split(folder, *holdout, "-O", f"{output}/{{split}}/"),
            "split-folders": python(__name__, "split_folders", folder, output),
        },
        "one Parquet file": {
            "batchcli": split(folder, "--encode-labels", "-O", output / "all.parquet"),
            "datasets": python(__name__, "imagefolder", folder, output),
        },
    }
    print(
        "| job | tool | seconds | processor seconds | peak MB | batchcli is faster by |\n|---|---|--:|--:|--:|--:|"
    )
    for job, commands in jobs.items():
        for command in commands.values():
            bench.measure(command, True, check=python(__name__, "check", folder, output))
        by_tool = bench.in_turns(list(commands.values()), True)
        for tool, runs in zip(commands, by_tool, strict=True):
            typical = median_low(runs)
            ratio = "" if tool == "batchcli" else f"{typical.seconds / median_low(by_tool[0]).seconds:.2f}×"
            peak = max(run.peak for run in runs)
            figures = f"{typical.seconds:.2f} | {typical.processor_seconds:.2f} | {peak / 1e6:,.0f}"
            print(f"| {'' if ratio else job} | {tool} | {figures} | {ratio} |", flush=True)


if __name__ == "__main__":
    os.environ["TQDM_DISABLE"] = "1"
    globals()[sys.argv[1]](*sys.argv[2:])
