"""Loader states that a release saved still load. They were made by loader/make.py in the release's folder."""

import gzip
import json
import runpy

import pytest

import batchcli as bc
from tests.release.make import HERE

FOLDER = HERE / "0.1.0-75b905a" / "loader"
CASES = json.loads(gzip.decompress((FOLDER / "states.json.gz").read_bytes()))
SCRIPT = runpy.run_path(str(FOLDER / "make.py"))

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def is_of_a_dropped_order(case):
    """Tell whether the release's later epochs had an order that depended on how the loader was driven."""
    if case["state"].get("torch", {}).get("by_epoch"):
        return True
    ignored_seed = "collate_fn" in case["call"] or "SubsetRandomSampler" in case["call"]
    return case["history"] == "shared out" and "seed=3" in case["call"] and ignored_seed


@pytest.mark.parametrize(
    "case",
    CASES,
    ids=lambda case: "-".join(str(case[key]) for key in ("module", "call", "history", "batches")),
)
def test_a_state_resumes_as_it_did_in_the_release(case):
    if case["module"] == "batchcli.torch" or "generator" in case["call"]:
        pytest.importorskip("lightning" if case["history"] == "shared out" else "torch")
    if case["resumed"] is None:
        with pytest.raises(bc.OptionError, match=r"an earlier release drew this epoch.*set_epoch\(2\)"):
            SCRIPT["resume"](case)
        return
    resumed = SCRIPT["resume"](case)
    if not is_of_a_dropped_order(case):
        assert resumed == case["resumed"]
        return
    if case["batches"]:
        assert resumed[0] == case["resumed"][0]
    assert [list(map(len, epoch)) for epoch in resumed] == [
        list(map(len, epoch)) for epoch in case["resumed"]
    ]
