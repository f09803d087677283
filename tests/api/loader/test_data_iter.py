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
    "text array": (lambda it: np.array(it).astype(str), lambda it: list(map(int, it))),
    "masked array": (lambda it: np.ma.masked_equal(it, 3), lambda it: it.filled(3).tolist()),
    "column of a matrix": (lambda it: np.array([it, it]).T[:, :1], lambda it: it[:, 0].tolist()),
    "list": (list, list),
    "tuple": (tuple, list),
    "Series": (lambda it: pd.Series(it, index=it[::-1]), list),
    "DataFrame": (
        lambda it: pd.DataFrame({"a": it, "b": "x"}, index=list("abcdefghij")),
        lambda it: list(it.a),
    ),
    "Table": (lambda it: pa.table({"a": pa.chunked_array([it[:4], it[4:]])}), lambda it: it["a"].to_pylist()),
    "Table of views": (
        lambda it: pa.table({"a": pa.array(map(str, it), pa.string_view())}),
        lambda it: list(map(int, it["a"].to_pylist())),
    ),
    "RecordBatch": (lambda it: pa.record_batch({"a": it}), lambda it: it["a"].to_pylist()),
    "Array": (pa.array, lambda it: it.to_pylist()),
    "ChunkedArray": (lambda it: pa.chunked_array([it[:4], it[4:]]), lambda it: it.to_pylist()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_comes_back_as_itself_in_the_order_of_the_command(kind):
    make, values = KINDS[kind]
    pairs = list(bc.data_iter(4, make(ROWS), np.array(ROWS), seed=42))
    assert {type(it) for it, _ in pairs} == {type(make(ROWS))}
    assert (
        [values(it) for it, _ in pairs]
        == [it.tolist() for _, it in pairs]
        == [[3, 4, 9, 7], [5, 1, 8, 2], [0, 6]]
    )


@pytest.mark.parametrize("rng", ["native", "torch", "python", "numpy", "sklearn"])
def test_rng_epoch_and_drop_last(rng):
    wanted = split(
        ids(10), "-b", 4, "--shuffle", "--seed", 1, "--rng", rng, "--start-epoch", 2, "--drop-last"
    )
    found = bc.data_iter(4, ROWS, ROWS, seed=1, rng=rng, epoch=2, drop_last=True)
    assert [it for it, _ in found] == wanted.each("indices")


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
