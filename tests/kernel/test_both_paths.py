"""A short run of the fuzzer, without sanitizers."""

import pytest

from batchcli.kernel.library import is_available
from tests.kernel.fuzz import compare
from tests.support import shards, tuned


@pytest.mark.slow
@pytest.mark.skipif(not is_available(), reason="there is no kernel")
def test_valid_mangled_and_cut_off_inputs_give_the_same_bytes_or_the_same_error():
    assert 10 < compare(seed=0, cases=range(60)) < 60


@pytest.mark.parametrize(
    "values", [["a", None, "", " \t", " b", '"'], [1, None], [0.5, None, float("nan")], [True, None], [None]]
)
def test_one_column_leaves_no_blank_line(values):
    (shard,) = shards({"v": values}, "-f", "csv")
    written = shard.read_bytes()
    with tuned(fast_paths=False):
        assert shards({"v": values}, "-f", "csv")[0].read_bytes() == written
    assert all(map(bytes.strip, written.splitlines()))
