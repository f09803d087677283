"""Folders of files for the tests, and independent readers of what batchcli makes of them."""

import io
import json
import os
import random
import tarfile
from pathlib import Path

import pyarrow.parquet as pq

from tests.support import batchcli, save

# Nothing is decoded, so any bytes do.
AWKWARD = {
    path: random.Random(path).randbytes(size)
    for path, size in {
        "cat/1.jpg": 700,
        "cat/_DSC0001.JPG": 512,
        "cat/a.b.c.jpeg": 513,
        "cat/empty.png": 0,
        f"cat/{'long' * 50}.png": 30,
        "cat/two words.png": 511,
        "chien âgé/1.jpg": 90,
        "chien âgé/été.webp": 1,
        '猫/-写真 "1".PNG': 3000,
    }.items()
}


def make_folder(files, folder="photos"):
    for path, content in files.items():
        save(content, f"{folder}/{path}")
    return folder


def make_classes(counts, size=100, folder="photos"):
    """Makes so many files of each class, all with different bytes, and returns them by their paths."""
    paths = [f"{label}/{number:03}.jpg" for label, count in counts.items() for number in range(count)]
    files = {path: random.Random(path).randbytes(size) for path in paths}
    make_folder(files, folder)
    return files


def run_split(*arguments, **settings):
    result = batchcli("split", *arguments, **settings)
    assert result.code == 0, result.stderr
    return result


def list_records(*arguments):
    return [json.loads(line) for line in run_split(*arguments, "-f", "jsonl").stdout.splitlines()]


def read_tree(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file()
    }


def read_samples(path):
    """Returns each sample of a tar as a dict by its members' suffixes."""
    samples = {}
    with tarfile.open(path) as archive:
        for member in archive:
            key, suffix = member.name.split(".", 1)
            assert suffix not in samples.setdefault(key, {})
            assert key == next(reversed(samples))
            content = archive.extractfile(member).read()
            samples[key][suffix] = json.loads(content) if suffix == "json" else content
    return list(samples.values())


def read_files(output):
    """Returns the bytes of each main file in a tar, a Parquet file or a folder, by its path."""
    if os.path.isdir(output):
        return read_tree(output)
    if str(output).endswith(".tar"):
        return {sample["json"]["path"]: next(iter(sample.values())) for sample in read_samples(output)}
    return {image["path"]: image["bytes"] for image in pq.read_table(output)["image"].to_pylist()}


def make_tar(members, name="data.tar", mode="w"):
    with tarfile.open(name, mode) as archive:
        for member, content in members:
            info = tarfile.TarInfo(member)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return name
