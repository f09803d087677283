"""--seq-len, --mix-by and token files."""

import json
import struct
from itertools import chain
from pathlib import Path

import numpy as np
import pytest

import batchcli as library
from tests.support import batchcli, save, snapshot, tuned
from tests.tokens.tiny import EOS, PAD, columns, encode, save_records, save_tokenizer, sentences, tokenize

pytest.importorskip("tokenizers")

TEXTS = [*sentences(60), "", " ".join(sentences(40, seed=1))]
DOCUMENTS = [[*encode(text), EOS] for text in TEXTS]
SHUFFLED = ["--shuffle", "--seed", 5, "--splits", "train=.8,val=.2"]


def join(rows):
    return list(chain.from_iterable(DOCUMENTS[row] for row in rows))


def by_sequence(result, key):
    """Return one key's values for each epoch and split."""
    found = {}
    for batch in result.batches:
        found.setdefault((batch.get("epoch"), batch.get("split")), []).extend(batch[key])
    return found


@pytest.mark.parametrize("tuning", [{}, {"chunk_bytes": 300, "block_bytes": 300, "spill_bytes": 1000}])
def test_samples_are_the_planned_rows_joined_and_cut(tuning):
    orders = by_sequence(tokenize(TEXTS, *SHUFFLED, "--epochs", 2), "indices")
    with tuned(**tuning):
        result = tokenize(TEXTS, *SHUFFLED, "--epochs", 2, "--seq-len", 16, "-b", 3)
    samples = by_sequence(result, "features")
    first_rows = by_sequence(result, "indices")
    assert list(samples) == list(orders)
    for key, rows in orders.items():
        ids = join(rows)
        starts = range(0, len(ids) - 15, 16)
        assert samples[key] == [[ids[start : start + 16]] for start in starts]
        row_of_token = [row for row in rows for _ in DOCUMENTS[row]]
        assert first_rows[key] == [row_of_token[start] for start in starts]
    assert f"dropped the last {len(join(orders[0, 'train'])) % 16} token" in result.stderr
    assert max(result.each("size")) == 3


def test_padding_keeps_the_last_piece():
    ids = join(range(len(TEXTS)))
    missing = -len(ids) % 50
    found = columns(tokenize(TEXTS, "--seq-len", 50, "--pad", "auto", "-b", 1))
    assert list(chain(*found["input_ids"])) == ids + [PAD] * missing
    assert list(chain(*found["attention_mask"])) == [1] * len(ids) + [0] * missing


def test_ranks_and_resuming_count_samples():
    options = ["--shuffle", "--seed", 1, "--seq-len", 8, "-b", 4]
    whole = tokenize(TEXTS, *options, "--epochs", 2).batches
    resumed = tokenize(TEXTS, *options, "--start-epoch", 1, "--start-batch", 3).batches
    assert resumed == [batch for batch in whole if batch["epoch"] == 1 and batch["batch"] >= 3]
    samples = tokenize(TEXTS, *options).rows
    assert tokenize(TEXTS, *options, "--start-sample", 6).rows == samples[6:]
    ranks = [tokenize(TEXTS, *options, "--world-size", 3, "--rank", rank) for rank in range(3)]
    assert len({len(rank.batches) for rank in ranks}) == 1
    assert sorted(chain(*(rank.rows for rank in ranks))) == sorted(samples)


@pytest.mark.parametrize("format", ["parquet", "npz", "jsonl"])
def test_shards_of_samples_replay_and_verify(format):
    options = [*SHUFFLED, "--seq-len", 8, "--epochs", 2, "--dedupe"]
    assert tokenize(TEXTS, *options, "-o", "out", "-f", format).code == 0
    assert batchcli("verify", "out", "--source").code == 0
    assert batchcli("inspect", "out").code == 0
    assert batchcli("cat", "out").rows == tokenize(TEXTS, *options).rows


def test_ready_lists_are_cut_together_and_other_columns_left_out():
    records = [{"url": "u", "ids": [row] * row, "labels": [-row] * row, "tags": [0]} for row in range(5)]
    result = batchcli("split", save_records(records), "--length", "ids", "--seq-len", 4)
    assert columns(result) == {
        "ids": [[1, 2, 2, 3], [3, 3, 4, 4]],
        "labels": [[-1, -2, -2, -3], [-3, -3, -4, -4]],
    }
    assert "leaves out 'tags'" in result.stderr


def test_a_dataset_of_samples():
    data = library.TableDataset({"text": TEXTS}, tokenizer=save_tokenizer(), seq_len=10, quiet=True)
    ids = join(range(len(TEXTS)))
    assert data[:].tolist() == [ids[start : start + 10] for start in range(0, len(ids) - 9, 10)]


def test_too_few_tokens_for_one_sample():
    result = tokenize(["cat"], "--seq-len", 100)
    assert (result.batches, "0 samples of 100 tokens" in result.stderr) == ([], True)


def mix(*options):
    """Mix short rows of ones with long rows of twos. A row's first item after that is its number."""
    save_records([{"input_ids": [1, row]} for row in range(100)], "short.jsonl")
    save_records([{"input_ids": [2, row, *[2] * 18]} for row in range(40)], "long.jsonl")
    return batchcli("split", "short.jsonl", "long.jsonl", "--mix", "1,3", "--seed", 0, *options)


@pytest.mark.parametrize("drawing", [[], ["--shuffle"], ["--replacement"]])
def test_a_mix_by_tokens_holds_its_shares_all_along(drawing):
    rows = [ids for (ids,) in mix("--mix-by", "tokens", *drawing).rows]
    short = np.cumsum([len(ids) * (ids[0] == 1) for ids in rows])
    total = np.cumsum([len(ids) for ids in rows])
    assert np.abs(short - total / 4).max() <= 20
    assert 1000 <= total[-1] < 1022


def test_each_input_goes_on_from_epoch_to_epoch():
    result = mix("--mix-by", "tokens", "--shuffle", "--epochs", 4)
    long_rows = [ids[1] for (ids,) in result.rows if ids[0] == 2]
    assert [sorted(long_rows[start : start + 40]) for start in (0, 40, 80)] == [list(range(40))] * 3
    later = mix("--mix-by", "tokens", "--shuffle", "--epochs", 4, "--start-epoch", 2)
    assert later.batches == [batch for batch in result.batches if batch["epoch"] >= 2]


def test_joined_tokens_are_mixed_by_tokens_unless_rows_are_asked_for():
    assert "24.8% of its tokens" in mix("--seq-len", 10).stderr
    assert "24.8% of its tokens" in mix("-O", "a.bin").stderr
    assert "25.0% of the epoch" in mix("--seq-len", 10, "--mix-by", "rows").stderr


@pytest.mark.parametrize(("extra_tokens", "type"), [(0, "<u2"), (66_000, "<u4")])
def test_a_bin_file_is_the_ids_end_to_end(extra_tokens, type):
    save_tokenizer(extra_tokens=extra_tokens)
    orders = by_sequence(tokenize(TEXTS, *SHUFFLED), "indices")
    records = [{"url": "u", "text": text} for text in TEXTS]
    result = tokenize(records, *SHUFFLED, "-O", "{split}.bin", "--manifest", "run.json")
    assert f"little-endian {np.dtype(type).name}" in result.stderr
    assert np.dtype(type).name in Path("run.json").read_text()
    for (_, split), rows in orders.items():
        assert np.memmap(f"{split}.bin", type, "r").tolist() == join(rows)
        assert list(chain(*columns(batchcli("split", f"{split}.bin"))["input_ids"])) == join(rows)
    assert batchcli("verify", "run.json", "--source").code == 0
    save(Path("val.bin").read_bytes()[::-1], "val.bin")
    batchcli("verify", "run.json").fails(1, "val.bin", "checksum")


def test_equal_texts_are_duplicates_in_a_token_file_whatever_their_other_columns():
    assert tokenize([{"url": url, "text": "cat"} for url in "ab"], "--dedupe", "-O", "a.bin").code == 0
    assert np.fromfile("a.bin", "<u2").tolist() == [*encode("cat"), EOS]


def read_megatron(prefix):
    """Read a pair of files by the published layout."""
    index = Path(f"{prefix}.idx").read_bytes()
    assert index[:17] == b"MMIDIDX\0\0" + struct.pack("<Q", 1)
    code, count, bound_count = struct.unpack_from("<BQQ", index, 17)
    numbers = struct.unpack(f"<{count}i{count}q{bound_count}q", index[34:])
    assert numbers[2 * count :] == tuple(range(count + 1))
    data = Path(f"{prefix}.bin").read_bytes()
    letter = {4: "i", 8: "H"}[code]
    spans = zip(numbers[:count], numbers[count : 2 * count], strict=True)
    return code, [list(struct.unpack_from(f"<{length}{letter}", data, offset)) for length, offset in spans]


@pytest.mark.parametrize(("extra_tokens", "code"), [(0, 8), (65_450, 4)])
@pytest.mark.parametrize("more", [[], ["--stream"]])
def test_megatrons_pair(extra_tokens, code, more):
    save_tokenizer(extra_tokens=extra_tokens)
    with tuned(block_bytes=300, whole_bytes=300):
        assert tokenize(TEXTS, "-O", "a.bin", "-f", "megatron", "--manifest", "run.json", *more).code == 0
    assert read_megatron("a") == (code, DOCUMENTS)
    assert columns(batchcli("split", "a.bin"))["input_ids"] == DOCUMENTS
    assert [file["path"] for file in json.loads(Path("run.json").read_text())["files"]] == ["a.bin", "a.idx"]
    assert f"OK: {len(DOCUMENTS)} rows in 2 files" in batchcli("verify", "run.json", "--source").stderr


@pytest.mark.parametrize("format", ["bin", "megatron"])
def test_token_files_of_ready_lists_are_verified(format):
    source = save_records([{"ids": [number, 2]} for number in range(6)])
    options = ["--length", "ids", "-b", 3, "-f", format, "-O", "{batch}.bin", "--manifest", "run.json"]
    assert batchcli("split", source, *options).code == 0
    assert "OK: 6 rows" in batchcli("verify", "run.json", "--source").stderr
    assert batchcli("inspect", "run.json").code == 0


def test_an_index_is_never_left_beside_another_bin():
    options = ["--seed", 0, "-O", "out/{split}.bin", "--overwrite"]
    assert tokenize(TEXTS, *options, "--splits", "train=.5,val=.5", "-f", "megatron").code == 0
    assert tokenize(TEXTS, *options, "--splits", "train=.5,test=.5", "-f", "megatron").code == 0
    assert sorted(path.name for path in Path("out").glob("[tv]*")) == [
        "test.bin",
        "test.idx",
        "train.bin",
        "train.idx",
    ]
    assert tokenize(TEXTS, *options, "--splits", "train=.5,test=.5").code == 0
    assert not list(Path("out").glob("*.idx"))


def test_a_bin_for_each_batch_is_the_same_with_any_memory():
    options = [
        "--shuffle",
        "--seed",
        2,
        "--max-bytes",
        2000,
        "-f",
        "megatron",
        "--overwrite",
        "-O",
        "o/{batch}.bin",
    ]
    assert tokenize(TEXTS, *options).code == 0
    expected = snapshot("o")
    assert max(len(content) for name, content in expected.items() if name.endswith(".bin")) <= 2000
    with tuned(chunk_bytes=300, spill_bytes=1000):
        assert tokenize(TEXTS, *options).code == 0
    assert snapshot("o") == expected


def test_a_bare_file_is_read_in_rows_of_the_sample_length():
    ids = np.arange(640, 740, dtype="<u2")
    result = batchcli("split", save(ids.tobytes(), "a.bin"), "--seq-len", 10, "--shuffle", "--seed", 0)
    assert sorted(columns(result)["input_ids"]) == ids.reshape(10, 10).tolist()


def test_files_that_are_not_what_their_name_says():
    assert batchcli("split", save("a\n1\n", "text.bin")).rows == [[1]]
    tiny = save(np.array([1, 2, 3, 4], "<u2").tobytes(), "tiny.bin")
    batchcli("split", tiny).fails(1, "16 or of 32 bits", "--input-format uint16")
    assert batchcli("split", tiny, "--input-format", "uint16").rows == [[[1, 2, 3, 4]]]
    save(b"MMIDIDX\0\0", "tiny.idx")
    batchcli("split", tiny).fails(1, "tiny.idx is damaged")


@pytest.mark.parametrize(
    ("ids", "phrase"),
    [([1, -1], "uint16 can't hold -1"), ([1, None], "can't hold a null"), (None, "can't hold a null")],
)
def test_what_is_no_id_is_refused(ids, phrase):
    name = save_records([{"input_ids": [5]}, {"input_ids": ids}])
    batchcli("split", name, "-O", "a.bin").fails(1, "row 1", phrase)
    assert not Path("a.bin").exists()


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["-o", "out", "-f", "bin"], "a shard folder can't hold"),
        (["-f", "megatron"], "needs -O NAME.bin"),
        (["-O", "a.bin", "--pad", 0], "holds only the ids"),
        (["--seq-len", 4, "--concat"], "can't take --concat"),
        (["--seq-len", 4, "--sampler", "bucketed"], "makes batches of samples"),
        (["--seq-len", 4, "-l", "y"], "has no sample to go with"),
    ],
)
def test_combinations_that_have_no_meaning(options, phrase):
    tokenize([{"text": "cat", "y": 1}], *options).fails(2, phrase)
