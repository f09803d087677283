"""The native order. A failure here means that published seeds no longer give their batches."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchcli.plan.rng import stable_argsort
from tests.support import ids, manifest, shards, split


def test_the_pinned_order():
    result = split(ids(10), "--shuffle", "--seed", 42, "--epochs", 2)
    assert result.each("indices") == [[3, 4, 9, 7, 5, 1, 8, 2, 0, 6], [8, 6, 3, 4, 1, 5, 2, 0, 9, 7]]


@pytest.mark.parametrize("seed", [0, 1, 2**32, 2**64 - 1])
def test_the_order_follows_its_definition(seed):
    keys = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(0, 0))).random_raw(5000)
    result = split(ids(5000), "--shuffle", "--seed", seed)
    assert result.flat("indices") == np.argsort(keys, kind="stable").tolist()
    assert result.rows == [[row] for row in result.flat("indices")]


@given(st.lists(st.tuples(st.sampled_from([0, 1, 2**57 - 1]), st.integers(0, 127)), max_size=100))
def test_keys_that_tie_in_their_high_bits_are_settled_by_the_rest(parts):
    keys = np.array([high << 7 | low for high, low in parts], np.uint64)
    assert stable_argsort(keys).tolist() == np.argsort(keys, kind="stable").tolist()


def test_each_epoch_has_its_own_order():
    result = split(ids(20), "--shuffle", "--seed", 1, "--epochs", 3)
    assert (result.each("epoch"), result.each("batch")) == ([0, 1, 2], [0, 0, 0])
    assert len(set(map(tuple, result.each("indices")))) == 3
    assert all(sorted(order) == list(range(20)) for order in result.each("indices"))


def test_the_random_sampler_is_what_shuffle_means():
    assert split(ids(20), "--sampler", "random", "--seed", 0) == split(ids(20), "--shuffle", "--seed", 0)


def test_a_seed_alone_changes_nothing_and_gets_no_note():
    assert split(ids(20), "--seed", 5) == split(ids(20))


def test_a_drawn_seed_is_shown_and_repeats_the_run():
    first = split(ids(50), "--shuffle")
    seed = int(re.search(r"--seed (\d+)", first.stderr)[1])
    assert seed < 2**32
    assert (
        split(ids(50), "--shuffle", "--seed", seed).stdout
        == first.stdout
        != split(ids(50), "--shuffle").stdout
    )


def test_a_drawn_seed_is_in_the_manifest():
    written = shards(ids(50), "--shuffle")[0].read_bytes()
    assert shards(ids(50), "--shuffle", "--seed", manifest()["options"]["seed"])[0].read_bytes() == written


@pytest.mark.parametrize(("size", "sizes"), [(3, [3, 3]), (4, [4, 2]), (10, [6]), (2**62, [6])])
def test_the_last_batch(size, sizes):
    assert split(ids(6), "-b", size).each("size") == sizes
    assert [len(path.read_text().split()) - 1 for path in shards(ids(6), "-b", size)] == sizes


def test_drop_last_says_what_it_leaves_out():
    result = split(ids(6), "-b", 4, "--drop-last")
    assert result.each("indices") == [[0, 1, 2, 3]]
    assert "--drop-last leaves out 2 rows" in result.stderr
    result = split(ids(6), "-b", 10, "--drop-last")
    assert result.batches == []
    assert "no batches" in result.stderr
