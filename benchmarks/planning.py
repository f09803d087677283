"""Times planning alone, in one process: `python -m benchmarks.planning SCALE`."""

import sys
import time

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from batchcli.core.notes import Reporter
from batchcli.plan.epochs import plan_epochs
from batchcli.plan.holdouts import hold_out
from batchcli.plan.keys import Categories, Keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.selection import Selection

SPLITS = "train=.8,validation=.1,test=.1"
PLANS = {
    "random": {"sampler": "random"},
    "weighted": {"sampler": "weighted", "weights": "w"},
    "weighted, no replacement": {"sampler": "weighted", "weights": "w", "replacement": False},
    "balanced (twice the rows)": {"sampler": "balanced"},
    "stratified": {"sampler": "stratified"},
    "grouped": {"sampler": "grouped", "group": "g", "oversize": "alone"},
    "bucketed": {"sampler": "bucketed", "length": "n"},
    "bucketed, padded budget": {
        "sampler": "bucketed",
        "length": "n",
        "max_tokens": 16384,
        "budget": "padded",
    },
    "stratified, grouped holdout": {"sampler": "random", "splits": SPLITS, "stratify": "y", "group": "g"},
    "--rng torch": {"sampler": "random", "rng": "torch"},
    "--rng python": {"sampler": "random", "rng": "python"},
}


def make_keys(rows, groups):
    """1% positives, groups of log-normal sizes, and log-normal lengths."""
    random = np.random.default_rng(0)
    sizes = random.lognormal(0, 1, groups)
    extra = np.repeat(np.arange(groups), random.multinomial(rows - groups, sizes / sizes.sum()))
    return Keys(
        rows,
        classes=Categories(random.permutation(np.arange(rows) < rows // 100).astype(np.int64), 2, str),
        groups=Categories(random.permutation(np.append(np.arange(groups), extra)), groups, str),
        weights=random.random(rows),
        lengths=np.minimum(random.lognormal(4, 0.8, rows), 8192).astype(np.int64),
    )


def timed(work, runs=3):
    results = []
    for _ in range(runs):
        start = time.perf_counter()
        result = work()
        results.append(time.perf_counter() - start)
    return min(results), result


def plan_seconds(keys, settings):
    options = OrderOptions(batch_size=256, shuffle=True, seed=0, **settings).resolve(Reporter())
    seconds, plans = timed(
        lambda: next(plan_epochs(Selection.of(keys, options, Reporter()), options, Reporter())), runs=2
    )
    if sum(len(plan.batches.rows) for plan in plans) < keys.rows:
        sys.exit(f"rows are missing from the plan for {settings}")
    return seconds


def print_plans(scale):
    counts = [max(2000, int(rows * scale)) for rows in (1_000_000, 10_000_000)]
    inputs = [make_keys(rows, rows // 18) for rows in counts]
    print(
        f"| one epoch's plan | {counts[0]:,} rows, seconds | {counts[1]:,} rows | growth |\n|---|--:|--:|--:|"
    )
    for name, settings in PLANS.items():
        small, large = (plan_seconds(keys, settings) for keys in inputs)
        print(f"| {name} | {small:.3f} | {large:.2f} | {large / small:.0f}× |", flush=True)


def print_holdout():
    keys = make_keys(20_000, 1100)
    labels, groups = keys.classes.codes, keys.groups.codes
    options = OrderOptions(seed=0, splits=",".join(f"s{n}=.2" for n in range(5)), stratify="y", group="g")
    peer = StratifiedGroupKFold(5, shuffle=True, random_state=0)
    tools = {
        "batchcli": lambda: list(hold_out(keys, options, Reporter()).values()),
        "StratifiedGroupKFold": lambda: [rows for _, rows in peer.split(labels, labels, groups)],
    }
    print(
        "\n| five equal splits | seconds | worst share, points off | worst positives, rows off |\n|---|--:|--:|--:|"
    )
    for name, tool in tools.items():
        seconds, splits = timed(tool)
        if sum(len(np.unique(groups[rows])) for rows in splits) != keys.groups.count:
            sys.exit(f"{name} lost a group, or put one in two splits")
        share = max(abs(len(rows) / 200 - 20) for rows in splits)
        positives = max(abs(labels[rows].sum() - 40) for rows in splits)
        print(f"| {name} | {seconds:.3f} | {share:.2f} | {positives} |")


if __name__ == "__main__":
    print_plans(float(sys.argv[1]))
    print_holdout()
