"""What the command can do, from Python: frames, holdouts, fitting, padding, mixing, and tables beyond memory."""

import copy
import gc
import json
import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import batchcli as bc
from batchcli.read.shard_reader import ShardReader
from tests.api.support import described
from tests.support import SAMPLES, save

SALES, TEXTS = SAMPLES / "sales.csv", SAMPLES / "texts.jsonl"
FITTING = {"label": "sold", "exclude": "day", "fill": "median", "scale": "standard", "categories": "onehot"}
COLUMNS = {"id": [3, 1, 2], "name": ["007", None, "c"], "v": [[1.5], [], [2.0, 3.0]]}


def hugging_face(columns):
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({name: column[::-1] for name, column in columns.items()}).select(
        [2, 1, 0]
    )


@pytest.mark.parametrize(
    "kind",
    [
        dict,
        pd.DataFrame,
        pa.table,
        pa.record_batch,
        lambda columns: pytest.importorskip("polars").DataFrame(columns),
        hugging_face,
    ],
)
def test_a_table_in_memory_is_an_input(kind, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    table, options = kind(COLUMNS), {"batch_size": 2, "shuffle": True, "seed": 1, "label": "id"}
    assert list(bc.batches(table, **options)) == list(bc.batches(save(COLUMNS), **options))
    assert list(bc.batches(table, stream=True)) == list(bc.batches("data.parquet"))
    manifest = bc.split([table, table], mix=[1, 1], output="out", format="parquet", **options)
    assert (manifest["rows"], manifest["options"]["inputs"][0]) == (6, f"the {type(table).__name__}")
    assert bc.TableDataset(table, features="id")[:].tolist() == [[3], [1], [2]]


def test_a_dict_of_tables_is_refused():
    with pytest.raises(bc.InputError, match="holds the tables 'train', 'test'"):
        bc.TableDataset({"train": pa.table(COLUMNS), "test": pa.table(COLUMNS)})


@pytest.mark.parametrize(
    "holdout", [{"stratify": "shop", "seed": 2}, {"time": "day", "gap": "3d"}, {"group": "day", "seed": 0}]
)
def test_splits_are_the_commands(holdout):
    options = FITTING | holdout | {"splits": {"train": 0.7, "test": 0.3}}
    parts, manifest = (
        bc.TableDataset.splits(SALES, **options),
        bc.split(SALES, output_file="{split}.npz", **options),
    )
    assert list(parts) == ["train", "test"]
    for name, part in parts.items():
        with np.load(f"{name}.npz") as arrays:
            wanted = described([arrays["features"], arrays["labels"]])
        assert described(list(part[:])) == described(next(iter(bc.DataLoader(part, 1000)))) == wanted
        assert described(bc.default_collate([part[index] for index in range(len(part))])) == wanted
        assert part.manifest["fitted"] == manifest["fitted"]


def test_a_datasets_figures_apply_to_new_rows():
    train = bc.TableDataset(SALES, **FITTING)
    manifest, new = json.loads(json.dumps(train.manifest)), pd.read_csv(SALES)[5:8]
    assert described(bc.TableDataset(new, fit_from=manifest)[:]) == described(train[5:8])
    assert next(bc.batches(new, fit_from=manifest))["features"] == train[5:8][0].tolist()
    with pytest.raises(bc.OptionError, match=r"fit_from=first\.manifest"):
        train + bc.TableDataset(new, **FITTING)


def test_labels_get_one_coding():
    train = bc.TableDataset({"x": [1, 2, 3], "y": ["ant", "bee", "cat"]}, "y", encode_labels=True)
    test = {"x": [4, 5], "y": ["cat", "bee"]}
    with pytest.raises(bc.OptionError, match=r"code 'y' differently.*label_classes"):
        bc.Subset(train, [0]) + bc.TableDataset(test, "y", encode_labels=True)
    for given in (
        {"label_classes": train.label_classes},
        {"label_classes": ["ant", "bee", "cat"]},
        {"fit_from": train.manifest},
    ):
        both = train + bc.TableDataset(test, "y", encode_labels=True, **given)
        assert [both[index][1] for index in range(5)] == [0, 1, 2, 2, 1]
    with pytest.raises(bc.OptionError, match="distinct"):
        bc.TableDataset(test, "y", label_classes=["cat", "cat"])


def test_tables_that_disagree_are_not_joined():
    coded = [
        bc.TableDataset({"x": [1] * len(labels), "y": labels}, "y", encode_labels=True)
        for labels in (["a", "c"], ["a"], ["a", "d"])
    ]
    with pytest.raises(bc.OptionError, match="code 'y' differently"):
        bc.ConcatDataset(coded)
    with pytest.raises(bc.OptionError, match="'a', 'b' in different orders"):
        bc.TableDataset({"a": [1], "b": [2]}) + bc.TableDataset({"b": [2], "a": [1]})


def test_a_transform_gets_each_batch():
    sizes = []

    def centred(batch):
        sizes.append(len(batch[1]))
        return {"x": batch[0] - batch[0].mean(), "y": batch[1]}

    data = bc.TableDataset({"x": [1, 3, 10], "y": [0, 1, 0]}, "y", transform=centred)
    for collate in (None, lambda samples: bc.default_collate(samples)):
        assert [batch["x"].tolist() for batch in bc.DataLoader(data, 2, collate_fn=collate)] == [
            [[-1], [1]],
            [[0]],
        ]
    assert (data[1]["y"], sizes) == (1, [2, 1, 2, 1, 1])
    with pytest.raises(bc.OutputError, match="transform must return"):
        bc.TableDataset({"x": [1, 3]}, transform=np.sum)[0]


def test_mixing_packing_and_padding_are_the_commands():
    frame = pd.read_json(TEXTS, lines=True)
    sources, columns = [frame[:150], frame[150:]], {"features": "tokens", "label": "long", "pad": 0}
    members = [bc.TableDataset(source, **columns) for source in sources]
    lengths = np.concatenate([member.column("tokens") for member in members])
    sampler = bc.MixedBatchSampler([150, 50], [0.5, 0.5], lengths=lengths, max_tokens=64, seed=1)
    loader = bc.DataLoader(members[0] + members[1], batch_sampler=sampler)
    order = {
        "mix": [1, 1],
        "sampler": "packed",
        "length": "tokens",
        "max_tokens": 64,
        "shuffle": True,
        "seed": 1,
    }
    wanted = bc.batches(sources, epochs=2, orient="columns", **columns, **order)
    assert [[array.tolist() for array in batch] for _ in range(2) for batch in loader] == [
        [line["features"]["tokens"], line["labels"], line["lengths"]] for line in wanted
    ]
    order = {name: value for name, value in order.items() if name != "mix"}
    assert list(bc.PackedBatchSampler(lengths, 64, seed=1)) == [
        batch["indices"] for batch in bc.batches(frame, **order)
    ]


ROWS = 3000
LARGE = {
    "x": np.arange(ROWS) / 4,
    "gaps": [row if row % 7 else None for row in range(ROWS)],
    "word": [f"w{row}" for row in range(ROWS)],
    "tokens": [list(range(row % 5)) for row in range(ROWS)],
    "y": np.arange(ROWS) % 3,
}


def on_disk(**options):
    with mock.patch("batchcli.api.data.storage._COPIES", 10**9):
        return bc.TableDataset(
            [pa.table(LARGE)[:1000], pa.table(LARGE)[1000:]], "y", temp_dir="spill", **options
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"features": "x,gaps"},
        {"exclude": "tokens"},
        {},
        {"features": "tokens"},
        {"features": "tokens", "pad": -1},
    ],
    ids=str,
)
def test_beyond_memory_it_gives_the_same(options):
    held, spilled = bc.TableDataset(LARGE, "y", **options), on_disk(**options)
    assert any(Path("spill").rglob("*"))
    for index in (0, -1, slice(990, 1010), [2999, 5, 5]):
        assert described(spilled[index]) == described(held[index])
    with pytest.raises(IndexError):
        spilled[ROWS]
    is_ragged = options in ({}, {"features": "tokens"})
    for settings in ({}, {"num_workers": 2}, {"collate_fn": list}, {"output": "arrow"}):
        settings = {"collate_fn": list} | settings if is_ragged and "output" not in settings else settings
        found, wanted = (
            list(bc.DataLoader(dataset, 500, True, seed=0, **settings)) for dataset in (spilled, held)
        )
        assert found == wanted if "output" in settings else described(found) == described(wanted)


def test_the_files_last_as_long_as_the_dataset():
    dataset = on_disk(features="x")
    pickled, twin = pickle.dumps(dataset), copy.deepcopy(dataset)
    assert len(pickled) < 10_000
    assert pickle.loads(pickled)[8][0].tolist() == [2]
    del dataset
    gc.collect()
    assert twin[8][0].tolist() == [2]
    del twin
    gc.collect()
    assert not any(Path("spill").iterdir())
    with pytest.raises(bc.InputError, match="lasts only as long"):
        pickle.loads(pickled)[8]


def test_spawned_workers_share_a_large_table():
    dataset = bc.TableDataset({"x": np.arange(2_200_000)}, temp_dir=Path("spill").absolute())
    loader = bc.DataLoader(
        dataset, batch_sampler=[[5, 2_100_000]], num_workers=1, multiprocessing_context="spawn"
    )
    assert next(iter(loader)).tolist() == [[5], [2_100_000]]
    assert any(Path("spill").rglob("*"))


def test_a_shuffle_decodes_a_shard_at_most_twice():
    bc.split(SAMPLES / "data.csv", batch_size=10, batches_per_shard=25, output="out", format="parquet")
    wanted, dataset = [batch.tolist() for batch in bc.ShardDataset("out")], bc.ShardDataset("out")
    with mock.patch.object(
        ShardReader, "read_whole", autospec=True, side_effect=ShardReader.read_whole
    ) as read:
        loader = bc.DataLoader(dataset, None, True, seed=0)
        for _ in range(2):
            assert sorted(batch.tolist() for batch in loader) == sorted(wanted)
    assert read.call_count <= 8
