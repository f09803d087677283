"""TableDataset and ShardDataset."""

import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import batchcli as bc
from tests.api.support import described
from tests.support import SAMPLES, batchcli, save, shards

BIG = 2**53 + 1
MIXED = {
    "id": [BIG, None, 3],
    "day": [datetime.date(2024, 1, day) for day in (1, 2, 3)],
    "price": [Decimal("0.10"), None, Decimal("7.25")],
    "ids": [[BIG, None], [], None],
    "y": ["a", None, "b"],
}


def values(batches):
    return [[array.tolist() for array in batch] for batch in batches]


@pytest.mark.parametrize(
    "source",
    [SAMPLES / "data.csv", [str(SAMPLES / "data.parquet")], pd.read_parquet(SAMPLES / "data.parquet")],
    ids=["csv", "list", "frame"],
)
def test_a_table_gives_the_batches_of_the_command(source, caplog):
    lines = batchcli("split", SAMPLES / "data.csv", "-l", "y", "-b", 64, "--shuffle", "--seed", 3).batches
    dataset = bc.TableDataset(source, label="y")
    assert values(bc.DataLoader(dataset, 64, True, seed=3)) == [
        [line["features"], line["labels"]] for line in lines
    ]
    assert (len(dataset), dataset.columns, caplog.messages) == (1000, ["x1", "x2"], [])


def test_input_and_collation_options():
    dataset = bc.TableDataset(
        save("1;k;2,5\n3;j;4\n"),
        -1,
        ["a"],
        names=["a", "y", "b"],
        header=False,
        dtype={"a": np.int16, "b": "float32"},
    )
    assert described(dataset[:]) == described(
        (np.array([[1], [3]], np.int16), np.array([2.5, 4], np.float32))
    )
    coded = bc.TableDataset(save("x,y\n1,spam\n2,ham\n"), "y", encode_labels=True)
    assert (coded[:][1].tolist(), coded.label_classes) == ([1, 0], {"y": ["ham", "spam"]})
    assert bc.TableDataset(save("a,b\n1,2\n"))[0].tolist() == [1, 2]
    assert list(bc.DataLoader(bc.TableDataset(save("a,b\n"), "b"))) == []


def test_integers_become_floats_only_exactly_and_with_a_note(caplog):
    features, labels = bc.TableDataset(save("n,x,y\n1,0.5,7\n2,1.5,\n"), "y")[:]
    assert described([features, labels]) == described([np.array([[1, 0.5], [2, 1.5]]), np.array([7, np.nan])])
    assert "'n' are given as float64" in caplog.messages[0]
    assert "'y' are given as float64, with NaN" in caplog.messages[1]


@pytest.mark.parametrize(
    ("content", "first", "phrase"),
    [(f"a,x\n{BIG},0.5\n", BIG, "would be rounded"), ("a,x\n007,0.5\n", "007", "'a' is string")],
)
def test_what_no_array_holds_stays_apart_and_exact(content, first, phrase, caplog):
    assert bc.TableDataset(save(content))[0] == {"a": first, "x": 0.5}
    assert phrase in caplog.text
    caplog.clear()
    assert bc.TableDataset(save(content), quiet=True).columns == ["a", "x"]
    assert not caplog.text


@pytest.mark.parametrize("label", [None, "plan", "churned", ["plan", "churned"], ["spend", "churned"]])
@pytest.mark.parametrize("exclude", [None, "user"])
def test_gathering_a_table_equals_collating_it(label, exclude):
    dataset = bc.Subset(bc.TableDataset(SAMPLES / "churn.csv", label, exclude=exclude), range(0, 1000, 37))
    gathered, collated = (
        bc.DataLoader(dataset, 5, True, seed=0, collate_fn=collate)
        for collate in (None, lambda samples: bc.default_collate(samples))
    )
    assert described(list(gathered)) == described(list(collated))


def test_sequences_go_to_a_collate_fn_as_arrays_of_its_own():
    dataset = bc.TableDataset(save({"ids": [[1, 2], [3]], "y": [0, 1]}), "y")
    (samples,) = bc.DataLoader(dataset, 2, collate_fn=list)
    samples[0][0][0] = 9
    assert [(ids.tolist(), y) for ids, y in dataset] == [([1, 2], 0), ([3], 1)]
    with pytest.raises(RuntimeError, match="pads them"):
        list(bc.DataLoader(dataset, 2))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("from_shards", [False, True])
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_arrow_and_pandas_keep_every_value_and_name(workers, from_shards):
    shards(MIXED, "-l", "y")
    dataset, size = (
        (bc.ShardDataset("out"), None) if from_shards else (bc.TableDataset(pa.table(MIXED), "y"), 3)
    )
    ((table, labels),) = bc.DataLoader(dataset, size, output="arrow", num_workers=workers)
    assert table.to_pydict() | {"y": labels.to_pylist()} == MIXED
    ((frame, series),) = bc.DataLoader(dataset, size, output="pandas", num_workers=workers)
    assert pa.Table.from_pandas(frame.join(series), preserve_index=False).to_pydict() == MIXED


def test_a_dataset_does_not_share_its_frames_memory():
    frame = pd.DataFrame({0: [1.0, 2.0], 1: [3.0, 4.0]}, index=[7, 5])
    dataset = bc.TableDataset(frame, label=1)
    frame.iloc[0, 0] = dataset[0][0][0] = 9
    assert values([dataset[:]]) == [[[[1], [2]], [3, 4]]]


@pytest.mark.parametrize(
    ("call", "kind", "phrase"),
    [
        (
            lambda: bc.TableDataset(SAMPLES / "data.csv", "z"),
            bc.OptionError,
            "^label: there is no column 'z'",
        ),
        (lambda: bc.TableDataset(SAMPLES / "data.csv", shuffle=True), TypeError, "no option 'shuffle'"),
        (lambda: bc.TableDataset("absent.csv"), bc.InputError, "absent.csv"),
        (lambda: bc.TableDataset(pd.DataFrame({"a": [1, "b"]})), bc.InputError, "column a"),
        (lambda: bc.TableDataset(save("a\n300\n"), dtype="int8"), bc.OutputError, "int8 can't hold 300"),
        (lambda: bc.TableDataset({"a": ["x"]}, types={"a": int}), bc.InputError, "^the dict, row 0"),
        (lambda: bc.TensorDataset(pd.DataFrame({"a": [1]})), TypeError, "TableDataset"),
        (lambda: bc.ShardDataset("absent"), bc.IntegrityError, "no such folder"),
    ],
)
def test_refusals(call, kind, phrase):
    with pytest.raises(kind, match=phrase):
        call()


ORDER = ["-l", "y", "-b", 40, "--shuffle", "--seed", 2]
LEVELS = ["--splits", "train=.8,test=.2", "--epochs", 2, "--world-size", 2]


@pytest.mark.parametrize("format", ["csv", "tsv", "jsonl", "parquet", "arrow", "npz"])
def test_shards_give_back_the_batches_of_the_command(format, caplog):
    call = ["split", SAMPLES / "data.csv", *ORDER, *LEVELS]
    lines = batchcli(*call).batches
    batchcli(*call, "-o", "out", "-f", format, "--batches-per-shard", 3)
    dataset = bc.ShardDataset("out", split="train", epoch=1, rank=1)
    wanted = [
        [line["features"], line["labels"]]
        for line in lines
        if (line["split"], line["epoch"], line["rank"]) == ("train", 1, 1)
    ]
    assert (len(dataset), values(dataset), caplog.messages) == (len(wanted), wanted, [])
    assert values(dataset[index] for index in (-1, 0, 4)) == [wanted[index] for index in (-1, 0, 4)]
    assert len(bc.ShardDataset(Path("out"))) == len(lines)
    assert "the splits 'train', 'test' are read in turn" in caplog.text
    with pytest.raises(bc.OptionError, match="no batch of split 'dev'; its splits are 'train', 'test'"):
        bc.ShardDataset("out", split="dev")


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_workers_give_each_batch_once_and_a_state_skips_shards_unread():
    batchcli("split", SAMPLES / "data.csv", *ORDER, "-o", "out")
    wanted = values(bc.ShardDataset("out"))
    loader = bc.DataLoader(bc.ShardDataset("out"), None, num_workers=2)
    assert values(loader) == wanted
    next(iter(loader))
    Path("out/batch-000000.csv").write_text("damaged")
    loader.load_state_dict(loader.state_dict())
    assert values(loader) == wanted[1:]
    with pytest.raises(bc.InputError, match="differs from what the manifest lists"):
        list(loader)


def test_a_batch_of_shards_is_the_same_however_it_is_reached():
    shards("n,m,y\n1,2,0\n3,4,1\n5,6,\n7,,1\n", "-l", "y", "-b", 1, "--batches-per-shard", 2)
    dataset = bc.ShardDataset("out")
    in_turn = list(dataset)
    assert described(in_turn) == described([bc.ShardDataset("out")[index] for index in range(4)])
    assert [features.dtype.kind for features, _ in in_turn] == list("iiif")
    dataset[0][0].fill(9)
    assert dataset[0][0].tolist() == [[1, 2]]


@pytest.mark.parametrize("format", ["parquet", "jsonl", "npz"])
def test_padded_shards_come_with_their_lengths(format):
    shards({"ids": [[1, 2], [3], [4, 5, 6]], "y": [0, 1, 0]}, "-l", "y", "-b", 2, "--pad", 0, "-f", format)
    assert values(bc.ShardDataset("out")) == [[[[1, 2], [3, 0]], [0, 1], [2, 1]], [[[4, 5, 6]], [0], [3]]]


def test_images_keep_their_shape():
    images = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    np.savez("images.npz", x=images, y=np.arange(2))
    turned = images.transpose(0, 2, 1)
    tensors = save({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(turned), "y": [0, 1]})
    for source, wanted in (("images.npz", images), (tensors, turned)):
        bc.split(source, label="y", output="out", format="arrow", overwrite=True)
        for features, _ in (bc.TableDataset(source, "y")[:], bc.ShardDataset("out")[0]):
            assert described(features) == described(wanted)
    with pytest.raises(bc.OptionError, match="batch_size=None"):
        bc.DataLoader(bc.ShardDataset("out"))


def test_shards_that_no_array_holds():
    shards("word,n,y\n007,1,a\nb,2,b\n", "-l", "y")
    assert described(bc.ShardDataset("out")[0]) == described(
        ({"word": ["007", "b"], "n": np.array([1, 2])}, ["a", "b"])
    )
    shards(f"id,x\n{BIG},0.5\n")
    with pytest.raises(bc.OutputError, match=f"batch 0: column 'id', row 0: {BIG} would be rounded"):
        list(bc.ShardDataset("out"))


def test_a_table_takes_the_memory_limit_that_its_errors_name():
    with pytest.raises(bc.OptionError, match=r"memory_limit.* would do"):
        bc.TableDataset(SAMPLES / "data.csv", memory_limit="1MB")
    assert len(bc.TableDataset(SAMPLES / "data.csv", memory_limit="1GB", temp_dir=Path())) == 1000


def test_one_level_of_a_shard_folder_is_a_dataset():
    batchcli("split", SAMPLES / "data.csv", "--splits", "a=.9,b=.1", "--epochs", 2, "--shuffle", "-o", "out")
    wanted = described(list(bc.ShardDataset("out", split="b", epoch=1)))
    assert described(list(bc.ShardDataset("out/b", epoch=1))) == wanted
    assert described(list(bc.ShardDataset(Path("out/b/epoch-001")))) == wanted
    with pytest.raises(bc.OptionError, match="its splits are 'b'"):
        bc.ShardDataset("out/b", split="a")
