"""Padded and packed tokens, as transformers reads them."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchcli as library
from tests.support import Trickle, batchcli, save, split

TEXTS = [[5, 6, 7, 3], [8, 9], [4, 2, 11]]
PACK = ["--length", "input_ids", "--max-tokens", 16, "--concat", "--position-ids"]


def tokenised(texts=TEXTS):
    rows = [{"input_ids": text, "attention_mask": [1] * len(text), "labels": text} for text in texts]
    return "".join(json.dumps(row) + "\n" for row in rows)


def written(*options, texts=TEXTS):
    result = split(tokenised(texts), *options, "-O", "out.parquet", "--overwrite", name="data.jsonl")
    assert result.code == 0, result.stderr
    return pq.read_table("out.parquet").to_pydict()


@pytest.fixture(scope="module")
def run_llama():
    """A function that gives a tiny Llama's output for lists by argument name."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.5,
    )
    model = transformers.LlamaForCausalLM(config).eval()

    def run(columns):
        names = {"input_ids", "attention_mask", "labels", "position_ids"} & set(columns)
        with torch.no_grad():
            return model(**{name: torch.as_tensor(columns[name]) for name in names}, use_cache=False)

    return run


def loss_of_texts_alone(run_llama):
    losses = [run_llama({"input_ids": [text], "labels": [text]}).loss.item() for text in TEXTS]
    return np.average(losses, weights=[len(text) - 1 for text in TEXTS])


def test_padding_is_left_out_of_attention_and_loss(run_llama):
    output = run_llama(written("--pad", 1))
    assert output.loss.item() == pytest.approx(loss_of_texts_alone(run_llama), abs=1e-4)


def test_the_texts_of_a_pack_get_the_logits_that_they_get_alone(run_llama):
    output = run_llama(written(*PACK))
    alone = np.concatenate([run_llama({"input_ids": [text]}).logits[0] for text in TEXTS])
    np.testing.assert_allclose(output.logits[0], alone, atol=1e-4)
    assert output.loss.item() == pytest.approx(loss_of_texts_alone(run_llama), abs=1e-4)


def test_padded_packs_are_one_array_with_the_same_loss(run_llama):
    packs = written("--length", "input_ids", "--max-tokens", 7, "--concat", "--position-ids", "--pad", 1)
    assert packs["input_ids"] == [[5, 6, 7, 3, 8, 9, 1], [4, 2, 11, 1, 1, 1, 1]]
    assert packs["seq_lengths"] == [[4, 2], [3]]
    assert run_llama(packs).loss.item() == pytest.approx(loss_of_texts_alone(run_llama), abs=1e-4)


def test_packs_as_npz():
    options = [
        "-l",
        "labels",
        "--length",
        "input_ids",
        "--max-tokens",
        7,
        "--concat",
        "--position-ids",
        "--pad",
        1,
    ]
    assert split(tokenised(), *options, "-O", "packs.npz", name="data.jsonl").code == 0
    with np.load("packs.npz") as arrays:
        tokens, positions = np.split(arrays["features"], 2, axis=1)
        assert tokens.tolist() == [[5, 6, 7, 3, 8, 9, 1], [4, 2, 11, 1, 1, 1, 1]]
        assert positions.tolist() == [[0, 1, 2, 3, 0, 1, 0], [0, 1, 2, 0, 0, 0, 0]]
        labels = arrays["labels"].tolist()
    assert labels == [[-100, 6, 7, 3, -100, 9, -100], [-100, 2, 11, -100, -100, -100, -100]]
    assert batchcli("split", "data.jsonl", *options, "-f", "npz", "-o", "out").code == 0
    assert batchcli("verify", "out", "--source").code == 0
    assert batchcli("cat", "out").flat("labels") == labels
    batchcli("split", "data.jsonl", *options[:-2], "-O", "ragged.npz").fails(2, "--pad")


@pytest.mark.parametrize("options", [[7], [7, "--pad", 1], [3, "--oversize", "truncate"]], ids=str)
def test_a_stream_packs_as_a_file_does(options):
    options = [
        "--length",
        "input_ids",
        "--concat",
        "--position-ids",
        "--max-tokens",
        *options,
    ]
    lines = tokenised(TEXTS * 3)
    streamed = batchcli(
        "split", "-", "--stream", *options, stdin=Trickle(lines.encode().splitlines(keepends=True))
    )
    assert streamed.batches == split(lines, *options, name="data.jsonl").batches


@pytest.mark.parametrize(
    ("late_row", "phrase"),
    [
        ({"input_ids": [1, 2], "attention_mask": [1, 0], "labels": [1, 2]}, "'attention_mask', row 3"),
        ({"input_ids": [1, 2], "attention_mask": [1, 1], "labels": [1]}, "row 3 has 1 items"),
    ],
)
def test_a_streams_later_rows_are_checked_before_they_are_packed(late_row, phrase):
    lines = [*tokenised().encode().splitlines(keepends=True), json.dumps(late_row).encode() + b"\n"]
    batchcli("split", "-", "--stream", *PACK, stdin=Trickle(lines)).fails(1, phrase)


def test_a_pack_is_what_the_flattening_collator_gives():
    transformers = pytest.importorskip("transformers")
    collate = transformers.DataCollatorWithFlattening(return_tensors="np")
    wanted = collate([{"input_ids": text, "labels": text} for text in TEXTS])
    found = written(*PACK)
    assert found.pop("seq_lengths") == [[4, 2, 3]]
    assert found == {name: values.tolist() for name, values in wanted.items()}


def test_a_bare_value_pads_only_the_tokens():
    columns = {
        name: [[7, 7], [7]]
        for name in (
            "input_ids",
            "attention_mask",
            "token_type_ids",
            "position_ids",
            "labels",
            "special_tokens_mask",
        )
    }
    result = split(columns, "--pad", 1)
    assert result.rows[1] == [[7, 1], [7, 0], [7, 0], [7, 0], [7, -100], [7, 1]]
    assert "'labels' with -100" in result.stderr


def test_a_named_value_decides():
    found = written("--pad", 1, "--pad", "labels=0", texts=[[5, 6], [8]])
    assert (found["attention_mask"][1], found["labels"][1]) == ([1, 0], [8, 0])


def test_a_dataset_pads_as_the_command_does():
    dataset = library.TableDataset(save(tokenised([[5, 6], [8]]), "data.jsonl"), pad=1)
    ((features, _),) = library.DataLoader(dataset, batch_size=2)
    assert np.asarray(features["attention_mask"]).tolist() == [[1, 1], [1, 0]]
    assert np.asarray(features["labels"]).tolist() == [[5, 6], [8, -100]]


def test_a_stream_pads_as_a_file_does():
    result = batchcli("split", "-", "--stream", "--pad", 1, stdin=tokenised([[5, 6], [8]]).encode())
    assert result.rows[1] == [[8, 1], [1, 0], [8, -100]]


def test_unsigned_labels_cannot_be_ignored():
    labels = pa.array([[5, 6], [8]], pa.list_(pa.uint16()))
    split({"input_ids": labels, "labels": labels}, "--pad", 1).fails(2, "'labels'", "labels=int64")


def test_without_position_ids_a_pack_keeps_its_mask_and_labels():
    found = written(*PACK[:-1], texts=[[5, 6], [8]])
    assert (found["attention_mask"], found["labels"]) == ([[1, 1, 1]], [[5, 6, 8]])


def test_rows_that_are_padded_already_are_not_packed():
    columns = {"input_ids": [[5, 6], [8, 0]], "attention_mask": [[1, 1], [1, 0]]}
    split(columns, *PACK).fails(1, "'attention_mask', row 1")
