"""Finding and preventing leaks, beside the library that does each job, and at ten times the size.

A peer runs as `python -m benchmarks.leaks FUNCTION OUTPUT INPUT...`, and imports only its own libraries.
"""

import json
import sys
from pathlib import Path

THRESHOLD = 0.8
LABELS = 50
_PERMUTATIONS = 128
_TEXTS = 200_000
# One text in this many is an earlier one with a word added.
_COPY_EVERY = 10


def race(bench):
    from benchmarks.race import HEADING, print_runs
    from benchmarks.running import python, split

    def run_script(function, *arguments):
        return python("benchmarks.leaks", function, *arguments)

    def compare(job, commands, check=None):
        for command in commands.values():
            bench.measure(command, True, check=check)
        print_runs(job, list(commands), bench.in_turns(list(commands.values()), True))

    print(HEADING)
    tables = [_make_table(bench, name, 1_000_000) for name in ("train.csv", "test.csv")]
    output = bench.output / "rows.jsonl"
    compare(
        "`check` of two tables",
        {"batchcli": python("batchcli", "check", *tables, "-q"), "polars": run_script("semi_join", *tables)},
    )
    texts = _make_table(bench, "posts.jsonl", _TEXTS)
    commands = {"batchcli": split(texts, "--dedupe", "--near", "text", "-O", output)}
    commands |= {name: run_script(name, output, texts) for name in ("datasketch", "rensa")}
    compare("`--dedupe --near`", commands, run_script("has_no_copies", output, texts))
    tagged = _make_table(bench, "tagged.jsonl", _TEXTS)
    holdout = split(tagged, "--splits", ".8,.2", "--stratify", "tags", "-O", bench.output / "{split}.jsonl")
    compare(
        "a multi-label holdout",
        {"batchcli": holdout, "iterative-stratification": run_script("stratify", bench.output, tagged)},
        run_script("has_even_labels", bench.output, tagged),
    )
    _print_growth(bench)


def _print_growth(bench):
    from benchmarks.running import split

    near = ["--dedupe", "--near", "text", "-O", bench.output / "rows.jsonl"]
    stratify = ["--splits", ".8,.2", "--stratify", "tags", "-O", bench.output / "{split}.jsonl"]
    overlap = ["--not-in", _make_table(bench, "forms.jsonl", 10_000), "--overlap", "text", *near[-2:]]
    jobs = {
        "`--near`, varied texts": ("posts.jsonl", near),
        "`--near`, one template": ("forms.jsonl", near),
        "`--overlap`": ("posts.jsonl", overlap),
        "a multi-label holdout": ("tagged.jsonl", stratify),
    }
    print("\n| job | processor seconds | with ten times the rows | ratio |\n|---|--:|--:|--:|")
    for job, (name, options) in jobs.items():
        commands = [split(_make_table(bench, name, rows), *options) for rows in (100_000, 1_000_000)]
        small, large = (bench.measure(command, True).processor_seconds for command in commands)
        print(f"| {job} | {small:.2f} | {large:.2f} | {large / small:.1f} |", flush=True)


def _make_table(bench, name, rows):
    import subprocess

    from benchmarks.running import ROOT, python

    rows = max(1000, round(rows * bench.scale))
    path = bench.tables / f"{rows}-{name}"
    if not path.exists():
        subprocess.check_call(python("benchmarks.leaks", "write_table", path, rows), cwd=ROOT)
    return path


def write_table(path, rows):
    import numpy as np
    import polars as pl

    from benchmarks.tables import numeric

    rows = int(rows)
    name = Path(path).stem.split("-")[1]
    random = np.random.default_rng(list(name.encode()))
    if name in ("train", "test"):
        numeric(rows, random).write_csv(path)
    elif name == "tagged":
        has_label = random.random((rows, LABELS)) < 0.5 / np.arange(1, LABELS + 1) ** 1.3
        tags = [np.flatnonzero(row).tolist() for row in has_label]
        pl.DataFrame({"id": np.arange(rows), "tags": tags}).write_ndjson(path)
    else:
        pl.DataFrame({"id": np.arange(rows), "text": _make_texts(name, rows, random)}).write_ndjson(path)


def _make_texts(name, rows, random):
    """Return texts of 50 words: unrelated ones with some near copies, or for "forms", one text with a number."""
    letters = random.integers(ord("a"), ord("z") + 1, (20_000, 9), "uint8")
    words = [row.tobytes().decode()[: 2 + number % 8] for number, row in enumerate(letters)]
    if name == "forms":
        return [f"{' '.join(words[:50])} {number}" for number in random.integers(0, 10**12, rows)]
    texts = [
        " ".join(words[pick] for pick in row) for row in random.integers(0, len(words), (rows, 50)).tolist()
    ]
    for row in range(_COPY_EVERY - 1, rows, _COPY_EVERY):
        texts[row] = f"{texts[row - 5]} again"
    return texts


def _read_rows(path):
    with open(path) as lines:
        return [json.loads(line) for line in lines]


def _write_rows(path, rows):
    with open(path, "w") as lines:
        lines.writelines(json.dumps(row) + "\n" for row in rows)


def _cut_into_pieces(text):
    text = " ".join(text.lower().split())
    return [text[start : start + 5] for start in range(len(text) - 4)]


def semi_join(first, second):
    import polars as pl

    train, test = pl.scan_csv(first), pl.scan_csv(second)
    shared = test.join(train, train.collect_schema().names(), "semi")
    return shared.select(pl.len()).collect().item() == 0


def datasketch(output, path):
    from datasketch import MinHash, MinHashLSH

    rows = _read_rows(path)
    index = MinHashLSH(THRESHOLD, _PERMUTATIONS)
    pieces = ([piece.encode() for piece in _cut_into_pieces(row["text"])] for row in rows)
    kept = []
    for number, signature in enumerate(MinHash.generator(pieces, num_perm=_PERMUTATIONS)):
        if not index.query(signature):
            index.insert(number, signature)
            kept.append(rows[number])
    _write_rows(output, kept)


def rensa(output, path):
    from rensa import RMinHash, RMinHashLSH

    index = RMinHashLSH(THRESHOLD, _PERMUTATIONS, 16)
    kept = []
    for number, row in enumerate(_read_rows(path)):
        signature = RMinHash(_PERMUTATIONS, 0)
        signature.update(_cut_into_pieces(row["text"]))
        if not index.query(signature):
            index.insert(number, signature)
            kept.append(row)
    _write_rows(output, kept)


def has_no_copies(output, path):
    kept = len(_read_rows(output)) / len(_read_rows(path))
    return abs(kept - (1 - 1 / _COPY_EVERY)) < 0.002


def stratify(folder, path):
    import numpy as np
    from iterstrat.ml_stratifiers import MultilabelStratifiedShuffleSplit

    rows = _read_rows(path)
    has_label = np.zeros((len(rows), LABELS), bool)
    for number, row in enumerate(rows):
        has_label[number, row["tags"]] = True
    splitter = MultilabelStratifiedShuffleSplit(1, test_size=0.2, random_state=0)
    for name, numbers in zip(("train", "test"), next(splitter.split(has_label, has_label)), strict=True):
        _write_rows(f"{folder}/{name}.jsonl", (rows[number] for number in numbers))


def has_even_labels(folder, path):
    from collections import Counter

    test, whole = (
        Counter(tag for row in _read_rows(name) for tag in row["tags"])
        for name in (f"{folder}/test.jsonl", path)
    )
    return all(abs(test[tag] - 0.2 * count) <= max(3, count / 100) for tag, count in whole.items())


if __name__ == "__main__":
    sys.exit(globals()[sys.argv[1]](*sys.argv[2:]) is False)
