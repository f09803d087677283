import runpy

import numpy as np
import pandas as pd

from tests.support import SAMPLES, batchcli


def test_a_linear_model_trained_on_the_stream_recovers_the_parameters():
    result = batchcli(
        "split", SAMPLES / "data.csv", "-b", 10, "--shuffle", "--seed", 0, "-l", "y", "--epochs", 3
    )
    weights, bias = np.zeros(2), 0.0
    for batch in result.batches:
        features = np.array(batch["features"])
        error = features @ weights + bias - batch["labels"]
        weights -= 0.03 * features.T @ error / batch["size"]
        bias -= 0.03 * error.mean()
    np.testing.assert_allclose([*weights, bias], [2, -3.4, 4.2], atol=0.01)


def test_the_script_makes_the_committed_tables(tmp_path):
    runpy.run_path(str(SAMPLES / "make.py"))["main"](tmp_path)
    assert {path.name for path in tmp_path.rglob("*.*")} == {
        path.name for path in [*SAMPLES.glob("*.*"), *SAMPLES.glob("photos/*/*")]
    } - {"make.py"}
    for made in tmp_path.rglob("*.*"):
        if made.suffix == ".parquet":
            assert pd.read_parquet(made).equals(pd.read_parquet(SAMPLES / made.name))
        else:
            assert made.read_bytes() == (SAMPLES / made.relative_to(tmp_path)).read_bytes()
