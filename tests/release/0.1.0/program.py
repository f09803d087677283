"""A user's program, run beside sample_data. Given the states.json that it once saved, it resumes its loaders."""

import hashlib
import json
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np

import batchcli as bc

DATA, CHURN, TEXTS = "sample_data/data.csv", "sample_data/churn.csv", "sample_data/texts.jsonl"


def plain(value):
    return {str(value.dtype): value.tolist()}


def show(name, value):
    print(name, json.dumps(value, default=plain))


def order(name, values):
    """The start for a reader, and a digest for the rest."""
    text = json.dumps(list(values), default=plain)
    print(name, text[:60], hashlib.sha256(text.encode()).hexdigest()[:16])


class Squares(bc.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, key):
        return {"n": key, "square": float(key**2)}


class Count(bc.IterableDataset):
    def __iter__(self):
        worker = bc.get_worker_info()
        return iter(range(worker.id, 7, worker.num_workers) if worker else range(7))


class Backwards(bc.Sampler):
    def __iter__(self):
        return iter([5, 3, 1])


def loaders():
    rows = np.arange(14)
    return {
        "shuffled": bc.DataLoader(rows, batch_size=3, shuffle=True, seed=11),
        "torch's order": bc.DataLoader(rows, 3, True, drop_last=True, seed=11, rng="torch"),
        "ranks": bc.DataLoader(rows, 2, sampler=bc.DistributedSampler(rows, num_replicas=2, rank=1, seed=11)),
        "balanced": bc.DataLoader(rows, batch_sampler=bc.BalancedBatchSampler(rows % 5 == 0, 4, seed=11)),
        "iterable": bc.DataLoader(Count(), batch_size=2),
    }


def train():
    states = {}
    for name, loader in loaders().items():
        show(f"{name}, epoch 0", list(loader))
        show(f"{name}, epoch 1", list(islice(loader, 2)))
        states[name] = loader.state_dict()
    Path("states.json").write_text(json.dumps(states, indent=1) + "\n")


def resume(path):
    states = json.loads(Path(path).read_text())
    for name, loader in loaders().items():
        loader.load_state_dict(states[name])
        for epoch in range(states[name]["epoch"], 3):
            loader.set_epoch(epoch)
            show(f"{name}, epoch {epoch}", list(loader))


def datasets():
    table = bc.TableDataset(CHURN, label="plan", features=["spend", "churned"], encode_labels=True)
    show("table", [len(table), table.columns, table.label_classes, table[:2]])
    for part in bc.random_split(table, [0.8, 0.2], seed=1):
        order("random_split", bc.DataLoader(part, batch_size=2, shuffle=True, seed=2))
    pairs = bc.TensorDataset(np.arange(8, dtype="float32").reshape(4, 2), [0, 1, 0, 1])
    show("concat", list(bc.DataLoader(bc.ConcatDataset([bc.Subset(pairs, [3, 0]), pairs]), 4)))
    show("chain", list(bc.DataLoader(bc.ChainDataset([Count(), Count()]), 5, collate_fn=sum)))
    show("workers", list(bc.DataLoader(Count(), 2, num_workers=2, prefetch_factor=1, timeout=60)))
    show("own sampler", list(bc.DataLoader(Squares(), 2, sampler=Backwards())))
    show("arrow", next(iter(bc.DataLoader(Squares(), 2, output="arrow"))).to_pydict())
    show("collate", bc.default_collate([(1, 0.5, "a"), (2, 1.5, "b")]))
    order("data_iter", bc.data_iter(4, np.arange(30), list(range(30)), seed=3, epoch=1, drop_last=True))


def samplers():
    rows = range(60)
    classes, groups, lengths = [n % 7 // 5 for n in rows], [n // 3 for n in rows], [n % 11 + 1 for n in rows]
    for rng in ("native", "torch", "python", "numpy", "sklearn"):
        order(rng, bc.RandomSampler(rows, seed=4, rng=rng))
    for sampler in (
        bc.BatchSampler(bc.SequentialSampler(rows), batch_size=7, drop_last=True),
        bc.RandomSampler(rows, replacement=True, num_samples=90, seed=4),
        bc.SubsetRandomSampler(rows[::2], seed=4),
        bc.WeightedRandomSampler(lengths, num_samples=40, replacement=False, seed=4),
        bc.DistributedSampler(rows, num_replicas=7, rank=2, shuffle=True, seed=4, drop_last=True),
        bc.BalancedBatchSampler(classes, 6, num_samples=48, seed=4),
        bc.StratifiedBatchSampler(classes, 7, seed=4, world_size=2, rank=1, uneven="pad"),
        bc.GroupedBatchSampler(groups, 7, oversize="alone", seed=4),
        bc.BucketedBatchSampler(lengths, max_tokens=30, budget="padded", seed=4),
    ):
        order(type(sampler).__name__, sampler)


def functions():
    show("batches", next(bc.batches(DATA, batch_size=2, shuffle=True, seed=5, label="y", orient="records")))
    for options in (
        {"shuffle": True, "epochs": 3, "start_epoch": 1, "start_batch": 2, "world_size": 3},
        {"shuffle": True, "stream": True, "buffer_size": 50},
        {"replacement": True, "num_samples": 99, "drop_last": True},
        {"weights": "spend"},
        {"sampler": "balanced", "label": "churned"},
        {"stratify": "plan", "shuffle": True},
        {"group": "user", "shuffle": True},
        {"folds": 4, "fold": 2, "only": "validation"},
        {"splits": {"a": 0.7, "b": 0.3}, "split_order": "source", "only": "b"},
    ):
        order(",".join(options), (it["indices"] for it in bc.batches(CHURN, seed=5, quiet=True, **options)))
    made = bc.split(DATA, label="y", batch_size=400, shuffle=True, seed=6, output="made", format="npz")
    show("split", [made["rows"], made["batches"], [it["path"] for it in made["shards"]]])
    show("verify", bc.verify("made", source=True, num_workers=1, memory_limit="1GiB", quiet=True) == made)
    order("shards", (labels for _, labels in bc.DataLoader(bc.ShardDataset("made"), batch_size=None)))
    Path("made/batch-000001.npz").unlink()
    for kind, call in (
        (bc.OptionError, lambda: bc.split(DATA, output="other", batch_size=0)),
        (bc.InputError, lambda: bc.TableDataset("missing.csv")),
        (bc.OutputError, lambda: bc.split(DATA, output="made")),
        (bc.IntegrityError, lambda: bc.verify("made")),
    ):
        try:
            call()
        except bc.BatchcliError as error:
            show(kind.__name__, isinstance(error, kind))
    show("ClusterError", issubclass(bc.ClusterError, bc.BatchcliError))


def command(line, stdin=b""):
    done = subprocess.run([sys.executable, "-m", "batchcli", *line.split()], input=stdin, capture_output=True)
    print(f"$ batchcli {line}: exit code {done.returncode}")
    return done.stdout.decode()


def commands():
    reading = "--input-format csv -d ; --encoding cp1252 --no-header --names a,b,c --skip-rows 1 --decimal ,"
    reading += " --quoting none --types c=text --na-values ? --trim --rejects bad.jsonl"
    print(command(f"split - {reading} --orient columns", b"title\n1,5; caf\xe9 ;07\n?;b;8\n1;2;3;4\n"))
    show("rejects", len(Path("bad.jsonl").read_text().splitlines()))
    print(command(f"split {TEXTS} --exclude text -l long -b 2 --pad 0 --shuffle --seed 7 --max-batches 1"))
    writing = "--output out --format tsv --escape-formulas --non-finite string --overwrite --fsync --quiet"
    running = "--num-workers 1 --memory-limit 1GiB --temp-dir temp --no-progress"
    command(
        f"split {CHURN} --label churned --batch-size 2 --shuffle --seed 7 --splits train=.8,test=.2 "
        f"--epochs 2 --world-size 2 --max-batches 2 {writing} {running}"
    )
    show("shard", Path("out/test/epoch-001/rank-001/batch-000001.tsv").read_bytes().decode())
    print(command("cat out --only test --rank 1 --start-epoch 1 --start-batch 1 --orient records"))
    command(f"verify out --source {running}")
    show("rows", json.loads(command(f"inspect {CHURN} --label churned --json"))["rows"])
    command("verify made")
    command(f"split {DATA} --batch-size 0 --dry-run")


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8", newline="\n")
    if sys.argv[1:]:
        resume(sys.argv[1])
    else:
        for part in (train, datasets, samplers, functions, commands):
            part()
