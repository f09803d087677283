"""A short run of the fuzzer, without sanitizers."""

import pytest

from batchcli.kernel.library import is_available
from tests.kernel.fuzz import compare


@pytest.mark.skipif(not is_available(), reason="there is no kernel")
def test_valid_mangled_and_cut_off_inputs_give_the_same_bytes_or_the_same_error():
    assert 10 < compare(seed=0, cases=range(60)) < 60
