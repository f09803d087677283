"""Holdouts, samples and --dedupe neither favour some rows nor lose any."""

from collections import Counter

import numpy as np
import pytest

import batchcli as library
from tests.support import batchcli, ids, save, split


def rows_by_split(result):
    found = {}
    for batch in result.batches:
        found.setdefault(batch["split"], set()).update(batch["indices"])
    return found


@pytest.mark.slow
@pytest.mark.parametrize("grouping", [[], ["--group", "id"]], ids=["rows", "groups"])
def test_every_row_of_a_small_class_can_be_tested(grouping):
    path = save("id,c\n" + "".join(f"{row},{name}\n" for row, name in enumerate("aabbcdefgh")))
    tested = Counter()
    seeds = 200
    for seed in range(seeds):
        options = ["--stratify", "c", "--splits", "train=.8,test=.2", "--seed", seed, *grouping]
        rows = rows_by_split(batchcli("split", path, *options))["test"]
        assert len(rows) == 2
        tested.update(rows)
    # The bounds are 3.5 standard deviations from a fifth.
    assert all(0.1 < tested[row] / seeds < 0.3 for row in range(10)), tested


def test_small_classes_still_get_their_share_within_one_row():
    classes = np.repeat(np.arange(40), np.arange(40) % 7 + 1)
    for seed in range(10):
        options = ["--stratify", "c", "--splits", "train=.7,val=.2,test=.1", "--seed", seed]
        for rows in rows_by_split(split({"c": classes}, *options)).values():
            counts = np.bincount(classes[sorted(rows)], minlength=40)
            assert np.abs(counts - np.bincount(classes) * len(rows) / len(classes)).max() < 1


@pytest.mark.parametrize("splits", ["test=.2,train=.8", "val=.2,training=.6,test=.2"])
def test_a_cut_in_time_never_trains_on_the_future(splits):
    split(ids(10), "--time", "id", "--splits", splits).fails(2, "--time", "train")
    with pytest.raises(library.OptionError, match="future"):
        library.TableDataset.splits("data.csv", time="id", splits=splits)


def test_a_stray_cell_moves_no_row_of_a_hash_holdout_with_decimal_commas():
    rows = "v;w\n" + "".join(f"{row},5;{row},25\n" for row in range(40))
    options = ["--splits", "train=.5,test=.5", "--split-order", "hash"]
    before = rows_by_split(split(rows, *options))
    after = rows_by_split(split(rows + "99,5;k.A.\n", *options))
    assert {name: rows - {40} for name, rows in after.items()} == before


@pytest.mark.parametrize("replacement", [[], ["--no-replacement"]])
def test_a_sample_never_repeats_rows_unasked(replacement):
    split(ids(2), "--num-samples", 5, *replacement).fails(2, "--replacement", "--epochs")


@pytest.mark.parametrize("options", [["--replacement"], ["--rng", "torch"], ["--mix", 1]])
def test_a_sample_may_be_larger_than_the_table_where_repeats_are_expected(options):
    assert len(split(ids(2), "--num-samples", 5, "--seed", 0, *options).rows) == 5


def test_rows_with_no_key_are_no_duplicates():
    rows = "n,email,phone\n0,,\n1,a,\n2,,\n3,a,\n4,,\n"
    assert split(rows, "--dedupe-by", "email").flat("indices") == [0, 1, 2, 4]
    assert split(rows, "--dedupe-by", "email,phone").flat("indices") == [0, 1, 2, 4]


def test_of_duplicates_in_time_the_earliest_stays():
    rows = "t,u\n5,a\n1,b\n2,a\n3,b\n"
    assert split(rows, "--time", "t", "--dedupe-by", "u").flat("indices") == [1, 2]


@pytest.mark.parametrize("options", [["--dedupe"], ["--dedupe-by", "m"]])
def test_the_order_of_an_objects_keys_makes_no_difference(options):
    rows = '{"m":{"a":1,"b":2}}\n{"m":{"b":2,"a":1}}\n{"m":{"c":"x"}}\n'
    assert split(rows, *options, name="data.jsonl").flat("indices") == [0, 2]
