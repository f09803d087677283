"""--tokenizer on texts, pairs and completions, against an encoder that is written out in `tiny.py`."""

import hashlib
import json
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import batchcli as library
from tests.support import batchcli, manifest, save, snapshot, tuned
from tests.tokens.tiny import (
    BOS,
    EOS,
    PAD,
    SEP,
    columns,
    encode,
    save_records,
    save_tokenizer,
    sentences,
    tokenize,
)

pytest.importorskip("tokenizers")

TEXTS = ["the cat sat", "", " ", "dog\r\nran 😀 中文", *sentences(30)]


def test_ids_take_the_place_of_the_text():
    result = tokenize([{"a": 1, "text": text, "y": 2} for text in TEXTS], "-l", "-1", "-b", 5)
    assert result.columns == ["a", "input_ids"]
    assert result.rows == [[1, encode(text)] for text in TEXTS]
    assert result.flat("labels") == [2] * len(TEXTS)
    assert f"{len(TEXTS)} documents, {sum(len(encode(text)) for text in TEXTS):,} tokens" in result.stderr


@pytest.mark.parametrize(
    ("features", "names"), [("text", ["input_ids"]), ("input_ids,text", ["input_ids", "text"])]
)
def test_features_can_name_the_text_or_its_ids(features, names):
    assert tokenize([{"a": 1, "text": "cat"}], "--features", features).columns == names


def test_only_a_length_that_is_typed_asks_for_buckets():
    assert tokenize(TEXTS, "-b", 4).flat("indices") == list(range(len(TEXTS)))
    assert tokenize(TEXTS, "-b", 4, "--length", "input_ids").flat("indices") != list(range(len(TEXTS)))
    packs = tokenize(TEXTS, "--max-tokens", 60, "--sampler", "packed")
    assert packs.each("tokens") == [
        sum(len(encode(TEXTS[row])) for row in rows) for rows in packs.each("indices")
    ]


def test_a_pair_gets_its_frame_and_its_types():
    save_tokenizer(framed=True)
    found = columns(tokenize([{"a": "cat", "b": "the dog"}], "--tokenize", "a,b"))
    first, second = encode("cat"), encode("the dog")
    assert found == {
        "input_ids": [[BOS, *first, SEP, *second, SEP]],
        "token_type_ids": [[0] * (len(first) + 2) + [1] * (len(second) + 1)],
    }


def test_only_a_completion_and_its_end_are_labels():
    found = columns(tokenize([{"prompt": "the cat", "answer": " sat"}], "--completion", "answer"))
    prompt, answer = encode("the cat"), [*encode(" sat"), EOS]
    assert found == {"input_ids": [prompt + answer], "labels": [[-100] * len(prompt) + answer]}


@pytest.mark.parametrize(("name", "warns"), [("out.bin", True), ("out.parquet", False)])
def test_a_token_file_says_that_it_has_no_labels(name, warns):
    result = tokenize([{"prompt": "the cat", "answer": " sat"}], "--completion", "answer", "-O", name, "-q")
    assert (result.code, "without the 'labels'" in result.stderr) == (0, warns)


def test_an_answer_that_was_cut_does_not_teach_the_model_to_stop():
    records = [{"prompt": "a", "answer": " a a a a a"}, {"prompt": "a a a a a", "answer": " a"}]
    result = tokenize(records, "--completion", "answer", "--max-length", 4, "--oversize", "truncate")
    assert columns(result)["labels"] == [[-100, *encode(" a"), -100], [-100] * 4]
    assert "no token is a label in 1" in result.stderr


def test_the_end_of_text_comes_once():
    result = tokenize(["cat", "cat</s>", ""], "--eos", "--special-tokens", "keep")
    assert columns(result)["input_ids"] == [[*encode("cat"), EOS]] * 2 + [[EOS]]


def test_a_text_that_spells_a_special_token():
    texts = ["cat", "é", "a </s> b"]
    tokenize(texts).fails(1, "row 2", "'</s>'", "--special-tokens text")
    tokenize(["<unk>"]).fails(1, "row 0", "'<unk>'")
    for rule in ("keep", "text"):
        found = columns(tokenize(texts, "--special-tokens", rule))["input_ids"]
        assert found == [encode(text, specials=rule == "keep") for text in texts]


@pytest.mark.parametrize("more", [[], ["--stream"]])
def test_a_null_text_is_an_error_or_is_dropped_and_counted(more):
    texts = ["cat", None, "dog"]
    tokenize(texts, *more).fails(1, "column 'text', row 1", "--missing-text drop")
    result = tokenize(texts, "--missing-text", "drop", *more)
    assert (result.flat("indices"), result.rows) == ([0, 2], [[encode("cat")], [encode("dog")]])
    assert "dropped 1 row with no text" in result.stderr


def test_a_long_row_is_refused_by_default():
    tokenize(["a", "a a a", "a a a a"], "--max-length", 3).fails(1, "row 1 has 5 tokens", "2 rows in all")


@pytest.mark.parametrize("more", [[], ["--stream"]])
def test_truncation_keeps_the_closing_token_and_counts_the_loss(more):
    save_tokenizer(framed=True)
    result = tokenize(TEXTS, "--max-length", 8, "--oversize", "truncate", *more)
    assert columns(result)["input_ids"] == [[BOS, *encode(text)[:6], SEP] for text in TEXTS]
    losses = [len(encode(text)) - 6 for text in TEXTS if len(encode(text)) > 6]
    assert f"truncated {len(losses)}, which lost {sum(losses)} tokens" in result.stderr


@pytest.mark.parametrize("cap", [8, 9])
def test_a_pair_is_truncated_as_the_library_does_it(cap):
    import tokenizers

    save_tokenizer(framed=True)
    pairs = [("z" * first, "q" * second) for first in range(9) for second in range(9)]
    reference = tokenizers.Tokenizer.from_file("tok/tokenizer.json")
    if hasattr(reference, "compile"):
        encodings = reference.compile().encode_batch(pairs, truncation=tokenizers.Truncation(cap))
    else:
        reference.enable_truncation(cap)
        encodings = reference.encode_batch(pairs)
    records = [{"a": first, "b": second} for first, second in pairs]
    found = columns(tokenize(records, "--tokenize", "a,b", "--max-length", cap, "--oversize", "truncate"))
    assert found["input_ids"] == [encoding.ids for encoding in encodings]


def test_dropping_long_rows_moves_no_other_row_to_another_split():
    holdout = ["--splits", "train=.7,test=.3", "--seed", 1, "--only", "test"]
    result = tokenize(TEXTS, *holdout, "--max-length", 15, "--oversize", "drop")
    held_out = tokenize(TEXTS, *holdout).flat("indices")
    kept = [row for row in held_out if len(encode(TEXTS[row])) <= 15]
    assert result.flat("indices") == kept
    assert f"test: {len(kept)} documents" in result.stderr
    assert f"dropped {len(held_out) - len(kept)} more as too long" in result.stderr


@pytest.mark.parametrize("tuning", [{}, {"chunk_bytes": 200, "spill_bytes": 500}])
def test_the_pieces_of_a_split_row_are_framed_and_stay_in_one_split(tuning):
    save_tokenizer(framed=True)
    records = [{"text": text, "row": row} for row, text in enumerate(TEXTS)]
    with tuned(**tuning):
        result = tokenize(
            records, "--max-length", 6, "--oversize", "split", "--splits", "train=.5,b=.5", "--seed", 0
        )
    pieces = {}
    for batch in result.batches:
        for (ids, row), index in zip(batch["features"], batch["indices"], strict=True):
            assert row == index
            pieces.setdefault((row, batch["split"]), []).append(ids)
    assert len(pieces) == len(TEXTS)
    for (row, _), found in pieces.items():
        ids = encode(TEXTS[row])
        assert found == [[BOS, *ids[start : start + 4], SEP] for start in range(0, max(len(ids), 1), 4)]


def test_ready_lists_are_split_to_fill_packs():
    records = [{"ids": list(range(count)), "labels": list(range(count))} for count in (2, 11, 4)]
    options = ["--length", "ids", "--max-tokens", 4, "--sampler", "packed", "--oversize", "split", "--concat"]
    found = columns(batchcli("split", save_records(records), *options))
    assert found["ids"] == found["labels"]
    assert max(map(len, found["ids"])) == 4
    assert sorted(chain(*found["ids"])) == sorted([*range(2), *range(11), *range(4)])


@pytest.mark.parametrize("more", [[], ["--stream"]])
def test_ready_lists_are_truncated(more):
    records = [{"input_ids": list(range(count))} for count in (2, 9, 4)]
    result = batchcli(
        "split", save_records(records), "--max-length", 3, "--oversize", "truncate", "--max-tokens", 8, *more
    )
    assert (result.rows, result.each("tokens")) == ([[[0, 1]], [[0, 1, 2]], [[0, 1, 2]]], [8])
    assert "truncated 2, which lost 7 tokens" in result.stderr


@pytest.mark.parametrize(("settings", "pad"), [({}, PAD), ({"pad_token": None}, EOS)])
def test_automatic_padding(settings, pad):
    save_tokenizer(**settings)
    found = columns(tokenize([{"text": "z", "tags": [1]}, {"text": "zzz", "tags": []}], "--pad", "auto"))
    (z,) = encode("z")
    assert found == {
        "input_ids": [[z, pad, pad], [z, z, z]],
        "tags": [[1], []],
        "attention_mask": [[1, 0, 0], [1, 1, 1]],
    }


def test_packs_have_positions_and_labels_for_their_padding_but_no_mask():
    found = columns(tokenize(["z", "zz"], "--max-tokens", 7, "--concat", "--pad", "auto"))
    (z,) = encode("z")
    assert found == {
        "input_ids": [[z, EOS, z, z, EOS, PAD, PAD]],
        "labels": [[-100, EOS, -100, z, EOS, -100, -100]],
        "seq_lengths": [[2, 3]],
        "position_ids": [[0, 1, 0, 1, 2, 0, 0]],
    }


def test_a_cap_on_text_says_that_it_counts_characters():
    result = batchcli("split", save_records(["cat"]), "--length", "text", "--max-tokens", 9)
    assert "--max-tokens counts its characters" in result.stderr


def test_one_result_whatever_the_workers_and_the_memory():
    options = [
        "--shuffle",
        "--seed",
        3,
        "--pad",
        "auto",
        "-b",
        7,
        "-f",
        "parquet",
        "--overwrite",
        "-o",
        "out",
    ]
    tokenize(sentences(300), *options, "-j", 1)
    expected = snapshot("out")
    with tuned(chunk_bytes=500, spill_bytes=2000):
        assert tokenize(sentences(300), *options, "-j", 3).code == 0
    assert snapshot("out") == expected
    assert batchcli("cat", "out").rows == tokenize(sentences(300), *options[:7]).rows


def test_the_tokenizer_is_recorded_and_checked():
    records = [{"text": text, "y": "ab"[row % 2]} for row, text in enumerate(TEXTS)]
    options = ["-l", "y", "--encode-labels", "--max-length", 5, "--oversize", "truncate", "--pad", "auto"]
    assert tokenize(records, *options, "-o", "out").code == 0
    stored = Path("tok/tokenizer.json").read_bytes()
    assert manifest()["options"]["tokenizer_sha256"] == hashlib.sha256(stored).hexdigest()
    assert batchcli("verify", "out", "--source").code == 0
    later = ["split", save_records(["the cat sat on the mat"], "new.jsonl"), "--fit-from", "out"]
    assert batchcli(*later).rows == [[encode("the cat sat on the mat")[:5]]]
    assert batchcli(*later, "--pad", "auto").columns == ["input_ids", "attention_mask"]

    for change in ({"extra_tokens": 1}, {"pad_token": "<sep>"}):
        save_tokenizer(**change)
        batchcli("verify", "out", "--source").fails(1, "the tokeniser tok is not the one")
        batchcli(*later).fails(1, "the tokeniser tok is not the one")
        tokenize(records, *options, "-o", "out", "--resume").fails(1, "the tokeniser tok has changed")


def test_the_python_functions_and_the_dataset():
    save_tokenizer()
    batch = next(library.batches(save_records(TEXTS), tokenizer=Path("tok/tokenizer.json"), quiet=True))
    assert batch["features"][0] == [encode(TEXTS[0])]
    data = library.TableDataset({"text": ["z", "zzz"]}, tokenizer="tok", pad="auto", as_dict=True, quiet=True)
    assert data[:]["attention_mask"].tolist() == [[1, 0, 0], [1, 1, 1]]
    assert data[:]["input_ids"].dtype == np.int64


def test_a_table_without_rows():
    save_tokenizer()
    assert (
        batchcli("split", save("text\n"), "--tokenizer", "tok", "--max-length", 4, "-O", "a.parquet").code
        == 0
    )
    assert pq.read_table("a.parquet").column_names == ["input_ids"]


def test_inspect_shows_the_spread_of_lengths():
    name = save_records([*("z" * length for length in range(1, 101)), None])
    facts = json.loads(batchcli("inspect", name, "--tokenizer", save_tokenizer(), "--json").stdout)["tokens"]
    assert facts == {
        "tokenizer": "tok",
        "documents": 100,
        "tokens": 5050,
        "without_text": 1,
        "percentiles": {"0": 1, "50": 50, "90": 90, "95": 95, "99": 99, "100": 100},
        "over": {"64": 36},
    }
    assert b"36 documents, 36.0%" in batchcli("inspect", name, "--tokenizer", "tok").stdout


@pytest.mark.parametrize(
    ("records", "options", "phrase"),
    [
        ([{"review": "a"}], [], "the columns of text are 'review'"),
        ([{"text": 1}], [], "--types text=text"),
        ([{"messages": "[]"}], [], "--types messages=json"),
        ([{"text": "a", "input_ids": [1]}], [], "--rename"),
        ([{"a": "a", "b": "b", "c": "c"}], ["--tokenize", "a,b,c"], "takes two columns"),
        (["a"], ["--eos", "--max-length", 1], "leaves no room"),
        (["a"], ["--oversize", "split"], "needs --max-length"),
    ],
)
def test_calls_that_cannot_work(records, options, phrase):
    tokenize(records, *options).fails(2, phrase)


def test_options_that_need_a_tokenizer():
    for option in (["--eos"], ["--pad", "auto"], ["--tokenize", "text"]):
        batchcli("split", save_records(["a"]), *option).fails(2, "needs --tokenizer")
    batchcli("inspect", "data.jsonl", "--eos").fails(2, "needs --tokenizer")


def test_tokenizers_that_cannot_be_read():
    def run(name):
        return batchcli("split", save_records(["a"]), "--tokenizer", name)

    run("./nothing").fails(1, "no file or folder")
    run(".").fails(1, "has no tokenizer.json")
    run(save("{", "broken.json")).fails(1, "damaged")
    run(save('{"model": {"type": "New", "vocab": {"a": 0}}}', "new.json")).fails(1, "can't load new.json")


def test_a_number_among_json_texts_puts_no_quotes_around_the_others():
    records = [{"text": 'the "cat"\nsat'}, {"text": 42}]
    assert columns(tokenize(records))["input_ids"] == [encode('the "cat"\nsat'), encode("42")]
    tokenize([*records, {"text": ["the"]}]).fails(1, "row 2", "not text", "--types text=text")


def test_a_text_file_is_told_that_its_lines_are_the_documents():
    save_tokenizer()
    book = save("The cat sat on the mat.\nThen the dog ran off.\n", "book.txt")
    assert "--input-format files" in batchcli("split", book, "--tokenizer", "tok").stderr
    assert "--input-format files" not in batchcli("split", book).stderr


def test_commas_in_prose_make_no_table_of_a_text_file():
    save_tokenizer()
    lines = [
        "The cat bought a mat for $80,000 and then the dog ran off with $50,000 of it.",
        "The cost came to 80,000+50,000",
        "So the mat is 120,000+80,000",
        "So the cat made 200,000-130,000",
    ]
    book = save("\n".join(lines) + "\n", "book.txt")
    assert columns(batchcli("split", book, "--tokenizer", "tok"))["input_ids"] == list(map(encode, lines))


def test_texts_that_differ_only_beyond_the_cap_are_no_duplicates():
    records = [{"text": f"the cat sat on the {last}"} for last in ("mat", "tree", "mat")]
    result = tokenize(records, "--dedupe", "--max-length", 4, "--oversize", "truncate")
    assert result.flat("indices") == [0, 1]


@pytest.mark.parametrize("options", ["", "--eos", "--max-length 4 --oversize truncate"])
def test_tokenising_moves_no_row_of_a_hash_holdout(options):
    records = [{"text": sentence} for sentence in sentences(40)]
    holdout = ["--split-order", "hash", "--splits", "train=.5,test=.5", "--only", "test"]
    plain = batchcli("split", save_records(records), *holdout)
    assert tokenize(records, *holdout, *options.split()).flat("indices") == plain.flat("indices")
