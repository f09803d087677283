"""`TableDataset(as_dict=True)`, by itself and with transformers' collators."""

import numpy as np
import pyarrow as pa
import pytest

import batchcli as bc
from tests.api.support import described

TABLE = {"x": [0.5, 1.5, 2.5], "name": ["a", "b", "c"], "pair": [[1, 2], [3, 4], [5, 6]], "y": [0, 1, 0]}
IDS = [[5, 6, 7], [8], [9, 4]]
# The types in which Hugging Face's datasets stores tokens.
TOKENS = pa.table(
    {
        "input_ids": pa.array(IDS, pa.list_(pa.int32())),
        "attention_mask": pa.array([[1] * len(ids) for ids in IDS], pa.list_(pa.int8())),
    }
)


def test_a_sample_is_a_dict_of_the_features_and_labels(caplog):
    data = bc.TableDataset(TABLE, label="y", as_dict=True)
    assert described(data[1]) == described(
        {"x": np.float64(1.5), "name": "b", "pair": np.array([3, 4]), "y": np.int64(1)}
    )
    assert (data.columns, caplog.text) == (["x", "name", "pair"], "")
    (batch,) = bc.DataLoader(data, 3)
    assert {name: np.asarray(column).tolist() for name, column in batch.items()} == TABLE
    (frame,) = bc.DataLoader(data, 3, output="arrow")
    assert frame.to_pydict() == TABLE


@pytest.mark.parametrize("options", [{}, {"dtype": "y=int8"}, {"splits": {"train": 2, "test": 1}, "seed": 0}])
def test_gathered_batches_equal_collated_samples(options):
    table = pa.table(TABLE | {"small": np.arange(3, dtype=np.int16)})
    make = bc.TableDataset.splits if "splits" in options else bc.TableDataset
    data = make(table, label="y", as_dict=True, **options)
    data = data["train"] if "splits" in options else data
    (batch,) = bc.DataLoader(data, 3)
    assert described(batch) == described(bc.default_collate([data[row] for row in range(len(data))]))
    assert (batch["small"].dtype, batch["y"].dtype) == (np.int64, np.int8 if "dtype" in options else np.int64)


def test_padding_adds_the_lengths_by_name():
    data = bc.TableDataset(TOKENS.select([0]), pad=0, as_dict=True)
    (batch,) = bc.DataLoader(data + data, 4, drop_last=True)
    assert {name: column.tolist() for name, column in batch.items()} == {
        "input_ids": [[5, 6, 7], [8, 0, 0], [9, 4, 0], [5, 6, 7]],
        "lengths": [3, 1, 2, 3],
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", ["batchcli", "batchcli.torch"])
@pytest.mark.parametrize(
    ("collator", "labels"),
    [
        ("DataCollatorWithPadding(tokenizer)", {"label": [0, 1, 0]}),
        ("DataCollatorForLanguageModeling(tokenizer, mlm=False)", {}),
        ("DataCollatorForSeq2Seq(tokenizer)", {"labels": IDS}),
        ("DataCollatorForTokenClassification(tokenizer)", {"labels": IDS}),
        ("DataCollatorWithFlattening()", {"labels": IDS}),
    ],
)
def test_collators_give_what_they_give_for_python_lists(library, collator, labels):
    pytest.importorskip("torch")
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0}, "pad"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad")
    collate = eval(f"transformers.{collator}", {"transformers": transformers, "tokenizer": tokenizer})
    table = TOKENS
    for name, values in labels.items():
        table = table.append_column(name, [values])
    data = pytest.importorskip(library).TableDataset(table, as_dict=True)
    assert described(collate([data[row] for row in range(3)])) == described(collate(table.to_pylist()))
