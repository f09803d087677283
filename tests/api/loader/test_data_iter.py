import inspect
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import batchcli as bc
from tests.support import ids, split

ROWS = list(range(10))
KINDS = {
    "array": (np.array, np.ndarray.tolist),
    "text array": (lambda numbers: np.array(numbers).astype(str), lambda batch: list(map(int, batch))),
    "masked array": (lambda numbers: np.ma.masked_equal(numbers, 3), lambda batch: batch.filled(3).tolist()),
    "column of a matrix": (
        lambda numbers: np.array([numbers, numbers]).T[:, :1],
        lambda batch: batch[:, 0].tolist(),
    ),
    "list": (list, list),
    "tuple": (tuple, list),
    "Series": (lambda numbers: pd.Series(numbers, index=numbers[::-1]), list),
    "DataFrame": (
        lambda numbers: pd.DataFrame({"a": numbers, "b": "x"}, index=list("abcdefghij")),
        lambda batch: list(batch.a),
    ),
    "Table": (
        lambda numbers: pa.table({"a": pa.chunked_array([numbers[:4], numbers[4:]])}),
        lambda batch: batch["a"].to_pylist(),
    ),
    "Table of views": (
        lambda numbers: pa.table({"a": pa.array(map(str, numbers), pa.string_view())}),
        lambda batch: list(map(int, batch["a"].to_pylist())),
    ),
    "RecordBatch": (lambda numbers: pa.record_batch({"a": numbers}), lambda batch: batch["a"].to_pylist()),
    "Array": (pa.array, lambda batch: batch.to_pylist()),
    "ChunkedArray": (
        lambda numbers: pa.chunked_array([numbers[:4], numbers[4:]]),
        lambda batch: batch.to_pylist(),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_comes_back_as_itself_in_the_order_of_the_command(kind):
    make, values = KINDS[kind]
    pairs = list(bc.data_iter(4, make(ROWS), np.array(ROWS), seed=42))
    assert {type(features) for features, _ in pairs} == {type(make(ROWS))}
    assert (
        [values(features) for features, _ in pairs]
        == [labels.tolist() for _, labels in pairs]
        == [[3, 4, 9, 7], [5, 1, 8, 2], [0, 6]]
    )


@pytest.mark.parametrize("rng", ["native", "torch", "python", "numpy", "sklearn"])
def test_rng_epoch_and_drop_last(rng):
    wanted = split(
        ids(10), "-b", 4, "--shuffle", "--seed", 1, "--rng", rng, "--start-epoch", 2, "--drop-last"
    )
    found = bc.data_iter(4, ROWS, ROWS, seed=1, rng=rng, epoch=2, drop_last=True)
    assert [features for features, _ in found] == wanted.each("indices")


def test_without_a_seed_python_follows_random_shuffle():
    random.seed(3)
    found = [next(bc.data_iter(10, ROWS, ROWS, rng="python"))[0] for _ in range(2)]
    source, wanted = random.Random(3), [ROWS.copy(), ROWS.copy()]
    for order in wanted:
        source.shuffle(order)
    assert found == wanted


def test_it_is_a_generator_that_shuffles_unless_told_not_to():
    rows = list(range(50))
    assert inspect.isgenerator(bc.data_iter(50, rows, rows))
    assert next(bc.data_iter(50, rows, rows)) != next(bc.data_iter(50, rows, rows))
    assert list(bc.data_iter(99, rows, rows, shuffle=False)) == [(rows, rows)]
    assert list(bc.data_iter(2, [], np.empty(0))) == []


def test_changing_a_batch_leaves_the_source_alone():
    nested, array, frame = [[0], [1]], np.zeros(2), pd.DataFrame({"a": [0, 1]})
    for rows, values in bc.data_iter(1, nested, array, shuffle=False):
        rows[0][0] = values[0] = 9
    for rows, _ in bc.data_iter(2, frame, array, shuffle=False):
        rows.iloc[0, 0] = 9
    assert (nested, array.tolist(), list(frame.a)) == ([[0], [1]], [0, 0], [0, 1])


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ((2, ROWS, ROWS[1:]), "features has 10 rows, but labels has 9"),
        ((0, ROWS, ROWS), "batch_size must be"),
        ((ROWS, ROWS, 2), "batch_size must be"),
        ((2, {"a": ROWS}, ROWS), "not a dict"),
        ((2, ROWS, None), "labels must be"),
    ],
)
def test_mistakes_are_refused_at_the_call(arguments, phrase):
    with pytest.raises(bc.OptionError, match=phrase):
        bc.data_iter(*arguments)
