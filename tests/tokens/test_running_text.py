"""Text files whose tokens are joined: they keep their line breaks, however they are cut into rows."""

import gzip
import json
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from tests.support import batchcli, save
from tests.tokens.tiny import BOS, EOS, SEP, columns, encode, save_tokenizer, sentences


def make_book(count, seed=0, ends=("\n", "\n\n", "\r\n", " \n\n\n")):
    lines = sentences(count, seed)
    return "the cat sat on a mat and then slept\n" + "".join(
        line + ends[len(line) % len(ends)] for line in lines
    )


def write(*arguments, output="out.bin"):
    return batchcli("split", *arguments, "--tokenizer", "tok", "-O", output)


def read(name="out.bin"):
    return np.fromfile(name, np.uint16).tolist()


def documents(ids):
    """Return the ids between the end-of-text tokens."""
    parts = np.split(ids, np.flatnonzero(np.array(ids) == EOS) + 1)
    assert not len(parts.pop())
    return [part[:-1].tolist() for part in parts]


@pytest.fixture(autouse=True)
def tokenizer():
    save_tokenizer()


@pytest.mark.parametrize("name", ["book.txt", "book.md", "book.txt.gz"])
@pytest.mark.parametrize("count", [3, 1000])
def test_a_file_gives_the_ids_of_its_whole_text(name, count):
    book = make_book(count) + "the end"
    Path(name).write_bytes(gzip.compress(book.encode()) if name.endswith("gz") else book.encode())
    write(name)
    assert read() == [*encode(book), EOS]


def test_samples_and_streams_have_the_same_ids():
    book = make_book(1000)
    save(book, "book.txt")
    expected = [*encode(book), EOS]
    samples = columns(batchcli("split", "book.txt", "--tokenizer", "tok", "--seq-len", 100))["input_ids"]
    assert list(chain(*samples)) == expected[: len(expected) // 100 * 100]
    write("book.txt", "--stream")
    assert read() == expected


@pytest.mark.parametrize("ends", [("\n", ".\n\n", "\n\n\n", "é\n"), (" ", ". ")])
def test_tokens_that_span_borders_or_start_a_text(ends):
    """This tokeniser puts a mark before each text, as Llama 2's does, and merges across spaces and line breaks."""
    book = make_book(2000, ends=ends)
    reference = tokenizers.Tokenizer.from_file("tok/tokenizer.json")
    definition = json.loads(reference.to_str())
    merges = [["\n", "\n"], ["\n", "a"], ["\n\n", "a"], ["t", " "], ["n", " "], ["t", "\n"]]
    vocabulary = definition["model"]["vocab"]
    for pair in merges:
        vocabulary["".join(pair)] = len(vocabulary)
    definition["model"]["merges"] += merges
    definition |= {"pre_tokenizer": None, "normalizer": {"type": "Prepend", "prepend": " "}}
    save(json.dumps(definition), "tok/tokenizer.json")
    reference = tokenizers.Tokenizer.from_file("tok/tokenizer.json")
    reference = reference.compile() if hasattr(reference, "compile") else reference
    assert "passages" in write(save(book, "book.txt")).stderr
    assert read() == [*reference.encode(book).ids, EOS]


def test_a_frame_goes_around_the_whole_file():
    save_tokenizer(framed=True)
    book = make_book(1000)
    write(save(book, "book.txt"))
    assert read() == [BOS, *encode(book), SEP]


def test_a_holdout_in_file_order_cuts_the_text_once():
    book = make_book(2500)
    splits = ["--splits", "train=.9,val=.1", "--split-order", "source"]
    write(save(book, "book.txt"), *splits, output="{split}.bin")
    assert read("train.bin") + read("val.bin") == [*encode(book), EOS]
    assert len(read("val.bin")) / len(encode(book)) == pytest.approx(0.1, abs=0.04)


@pytest.mark.parametrize("options", [["--shuffle"], ["--splits", ".9,.1"], ["--dedupe"]])
def test_passages_that_may_be_parted_each_end_a_text(options):
    book = make_book(2500)
    result = write(
        save(book, "book.txt"), *options, "--seed", 0, output="{split}.bin" if len(options) > 1 else "a.bin"
    )
    assert ("--split-order source" in result.stderr) == (len(options) > 1)
    found = [document for path in Path().glob("*.bin") for document in documents(read(path))]
    passages = columns(batchcli("split", "book.txt", "--input-format", "passages"))["text"]
    assert "".join(passages) == book
    assert len(passages) > 10
    assert sorted(found) == sorted(map(encode, passages))


def test_each_of_several_files_stays_one_document():
    books = [make_book(400, seed) for seed in range(4)]
    for number, book in enumerate(books):
        save(book, f"books/{number}.txt")
    write("books", "--shuffle", "--seed", 0)
    assert sorted(documents(read())) == sorted(map(encode, books))
    write("books", "--input-format", "passages", output="cut.bin")
    assert documents(read("cut.bin")) == list(map(encode, books))


def test_files_and_lines_can_be_named():
    book = make_book(400, ends=["\n"])
    save(book, "book.txt")
    whole = batchcli("split", "book.txt", "--tokenizer", "tok", "--input-format", "files")
    assert columns(whole)["input_ids"] == [encode(book)]
    write("book.txt", "--input-format", "lines")
    assert documents(read()) == list(map(encode, book.splitlines()))


def test_a_bad_byte_is_placed_by_its_line():
    lines = make_book(2000, ends=["\n"]).encode().splitlines(keepends=True)
    lines[1500] = b"the \xff cat\n"
    Path("book.txt").write_bytes(b"".join(lines))
    write("book.txt").fails(1, "book.txt, line 1501")
