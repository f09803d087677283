"""A folder of files, or a column of paths, as the source of rows."""

import json
import os
import shutil
import unicodedata
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from batchcli.formats.carried import REFERENCE
from tests.files.folders import (
    AWKWARD,
    list_records,
    make_classes,
    make_folder,
    read_files,
    read_samples,
    read_tree,
    run_split,
)
from tests.support import batchcli, save, snapshot

needs_links = pytest.mark.skipif(os.name != "posix", reason="makes links")


def test_each_file_is_a_row_with_its_parents_name_in_sorted_order():
    make_folder(AWKWARD)
    assert list_records("photos") == [{"path": path, "label": path.split("/")[0]} for path in sorted(AWKWARD)]


def test_labels_stay_text_and_folders_are_sorted_before_their_files():
    make_folder(dict.fromkeys(["2/a.jpg", "10/a.jpg", "007/a.jpg", "2 b/a.jpg"], b""))
    assert [row["label"] for row in list_records("photos")] == ["007", "10", "2", "2 b"]


@pytest.mark.parametrize(
    ("paths", "note"),
    [(["a.jpg", "b.jpg"], ""), (["x/a.jpg"], ""), (["a.jpg", "x/b.jpg", "y/c.jpg"], "several depths")],
)
def test_there_is_no_label_unless_two_folders_lie_at_one_depth(paths, note):
    make_folder(dict.fromkeys(paths, b"x"))
    assert list_records("photos") == [{"path": path} for path in paths]
    assert note in run_split("photos").stderr


def test_ready_made_splits_keep_their_labels_and_get_a_warning():
    files = make_classes({"train/cat": 2, "train/dog": 1, "test/cat": 1, "test/dog": 1})
    result = run_split("photos", "-O", "all.tar", "-q")
    assert "the splits 'test', 'train' are read as one table; photos/train names one" in result.stderr
    assert read_files("all.tar") == files
    assert [sample["cls"] for sample in read_samples("all.tar")] == [b"0", b"1", b"0", b"0", b"1"]


def test_hidden_files_are_passed_over_and_other_files_are_counted():
    others = [".DS_Store", "a/._1.jpg", ".git/x.jpg", "__MACOSX/a/1.jpg", "README.md", "a/notes.doc"]
    make_folder(dict.fromkeys(["a/1.jpg", "b/1.jpg", *others], b"x"))
    result = run_split("photos")
    assert result.rows == [["a/1.jpg", "a"], ["b/1.jpg", "b"]]
    assert (
        "leaving out 2 files that are not an image, audio or video: 'README.md', 'a/notes.doc'"
        in result.stderr
    )


@pytest.mark.parametrize(
    ("suffixes", "column"),
    [(["JPG", "png"], "image"), (["wav"], "audio"), (["mp4"], "video"), (["wav", "png"], "file")],
)
def test_the_column_is_named_for_the_kind_of_its_files(suffixes, column):
    make_folder({f"{number}.{suffix}": b"x" for number, suffix in enumerate(suffixes)})
    run_split("photos", "-o", "out")
    assert pq.read_table("out/batch-000000.parquet").column_names == ["path", column]


def test_a_folder_with_a_table_stays_a_table_unless_the_format_is_named():
    make_folder({"rows.csv": "x\n1\n", "old.tar": "?", **{f"{number}.png": b"x" for number in range(9)}})
    result = run_split("photos")
    assert result.rows == [[1]]
    assert "--input-format files" in result.stderr
    assert len(list_records("photos", "--input-format", "files")) == 11
    batchcli("split", "photos/rows.csv", "--input-format", "files").fails(1, "only local folders")


def test_a_single_image_points_to_its_folder():
    batchcli("split", save(b"\x89PNG\r\n\x1a\n\0\0\0", "a.png")).fails(1, "name its folder")


def test_files_that_share_a_stem_are_one_row_in_every_output():
    files = {
        "1.jpg": b"a",
        "1.txt": b"a cat",
        "1.json": b"[1]",
        "2.JPG": b"b",
        "2.jpg": b"c",
        "3.jpg": b"d",
        "3.png": b"e",
    }
    make_folder(files)
    for output in ("out/", "a.tar", "a.parquet"):
        run_split("photos", "-O", output)
    assert read_tree("out") == files
    first, *_, last = read_samples("a.tar")
    assert (first["jpg"], first["txt"], first["json.json"], last["png"]) == (b"a", b"a cat", b"[1]", b"e")
    table = pq.read_table("a.parquet")
    assert table.column_names == ["path", "image", "json", "png", "txt"]
    assert table["txt"].to_pylist() == [{"bytes": b"a cat", "path": "1.txt"}, None, None, None]
    run_split("a.tar", "-O", "back/")
    assert read_tree("back").items() >= files.items()


def test_any_folder_can_be_read_and_only_annotations_go_along():
    make_folder(dict.fromkeys(["a.c", "a.h", "b.npy", "b.txt", "Makefile"], b"x"))
    rows = list_records("photos", "--input-format", "files", "--features", "path,txt")
    assert [tuple(row.values()) for row in rows] == [
        ("Makefile", None),
        ("a.c", None),
        ("a.h", None),
        ("b.npy", "b.txt"),
    ]


def test_with_a_tokenizer_each_text_file_is_a_document():
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "one": 1, "two": 2, "é": 3}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    texts = {"a.md": "one\ntwo\n", "a.txt": "\ufeffé one", "b.txt": "two".encode("utf-16"), "c.bin": b"\0\1"}
    options = [make_folder(texts, "docs"), "--input-format", "files", "--tokenizer", "tokenizer.json"]
    assert {row["path"]: row["input_ids"] for row in list_records(*options)} == {
        "a.md": [1, 2],
        "a.txt": [3, 1],
        "b.txt": [2],
    }
    assert "leaving out 1 file that is not text: 'c.bin'" in run_split(*options).stderr
    save("two", "docs/copy.txt")
    assert [row["path"] for row in list_records(*options, "--dedupe")] == ["a.md", "a.txt", "b.txt"]
    save(b"caf\xe9", "docs/d.txt")
    batchcli("split", *options).fails(1, "d.txt: byte 3 is not valid utf-8", "--encoding")


# Metadata


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", "file_name,patient,age\nb/1.jpg,007,3\n./a/1.jpg,008,4\n"),
        (
            "metadata.jsonl",
            '{"file_name":"b\\\\1.jpg","patient":"007","age":3}\n{"file_name":"a/1.jpg","patient":"008","age":4}\n',
        ),
        ("metadata.parquet", {"file_name": ["b/1.jpg", "a/1.jpg"], "patient": ["007", "008"], "age": [3, 4]}),
    ],
)
def test_metadata_is_joined_by_file_name(name, content):
    make_folder({"a/1.jpg": b"1", "a/2.jpg": b"2", "b/1.jpg": b"3", name: content})
    assert [tuple(row.values()) for row in list_records("photos")] == [
        ("a/1.jpg", "a", "008", 4),
        ("a/2.jpg", "a", None, None),
        ("b/1.jpg", "b", "007", 3),
    ]
    assert "null for 1 file that it omits: 'a/2.jpg'" in run_split("photos").stderr


def test_each_folder_may_have_metadata_whose_label_overrules_the_folders():
    decomposed = unicodedata.normalize("NFD", "é.jpg")
    make_folder({f"x/{decomposed}": b"", "y/é.jpg": b""})
    make_folder(
        {
            "x/metadata.csv": "file_name,label\né.jpg,1\n",
            "y/metadata.csv": "file_name,label\né.jpg,2\né.jpg,3\n",
        }
    )
    assert [row["label"] for row in list_records("photos")] == [1, 2, 3]
    assert "--group path" in run_split("photos", "-q").stderr


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("file_name,x\n1.jpg,1\ngone.jpg,2\n", "it names 'gone.jpg', which is missing"),
        ("file_name,x\n../secret.jpg,1\n", "'../secret.jpg', which is missing"),
        ("name,x\n1.jpg,1\n", "no column 'file_name'"),
    ],
)
def test_bad_metadata_is_an_error(content, phrase):
    save(b"x", "secret.jpg")
    batchcli("split", make_folder({"1.jpg": b"1", "metadata.csv": content})).fails(
        1, "photos/metadata.csv", phrase
    )


# What works on rows works on files


def test_a_holdout_keeps_the_class_mix_and_each_patient_whole_and_its_metadata_goes_along():
    files = make_classes({"ill": 20, "well": 60})
    save(
        "file_name,patient\n" + "".join(f"{path},{row // 4}\n" for row, path in enumerate(files)),
        "photos/metadata.csv",
    )
    run_split(
        "photos",
        "--splits",
        "train=.8,val=.2",
        "--stratify",
        "label",
        "--group",
        "patient",
        "-O",
        "out/{split}/",
    )
    train, val = (list_records(f"out/{split}") for split in ("train", "val"))
    assert Counter(row["label"] for row in val) == {"ill": 4, "well": 12}
    assert {row["patient"] for row in train}.isdisjoint(row["patient"] for row in val)
    assert sorted(train + val, key=lambda row: row["path"]) == list_records("photos")


@pytest.mark.parametrize("options", [["--dedupe"], ["--dedupe-by", "image"]])
def test_duplicates_are_found_by_their_contents_whatever_their_names_and_labels(options):
    make_folder(
        {"a/1.jpg": b"same", "a/2.jpg": b"diff", "a/3.jpg": b"longer", "b/9.png": b"same", "b/9.txt": b"x"}
    )
    assert [row["path"] for row in list_records("photos", *options)] == ["a/1.jpg", "a/2.jpg", "a/3.jpg"]


def test_grouping_by_the_files_keeps_copies_in_one_split():
    make_folder({f"{number}.jpg": b"%d" % (number % 10) for number in range(40)})
    run_split("photos", "--splits", "train=.5,test=.5", "--group", "image", "-O", "{split}.parquet")
    train, test = (set(read_files(f"{split}.parquet").values()) for split in ("train", "test"))
    assert len(train) == len(test) == 5
    assert train.isdisjoint(test)


def test_a_command_gets_the_paths_and_inspect_counts_the_classes():
    make_classes({"a": 2, "b": 1})
    result = batchcli("run", "photos", "--features", "path", "--batch-format", "lines", "--", "cat")
    assert result.stdout == b"a/000.jpg\na/001.jpg\nb/000.jpg\n", result.stderr
    facts = json.loads(batchcli("inspect", "photos", "-l", "label", "--json").stdout)
    assert (facts["rows"], facts["inputs"][0]["format"]) == (3, "files")


def test_a_stream_gives_paths_but_no_bytes():
    make_classes({"a": 2})
    assert run_split("photos", "--stream").rows == [["a/000.jpg"], ["a/001.jpg"]]
    batchcli("split", "photos", "--stream", "-O", "a.tar").fails(2, "leave out --stream")


# Links and odd files


@needs_links
@pytest.mark.parametrize(
    ("link", "target", "phrase"),
    [
        ("photos/a/out.jpg", "../../other/x.jpg", "leads out of the folder"),
        ("photos/b", "../other", "leads out of the folder"),
        ("photos/a/up", "..", "loop"),
        ("photos/a/self.jpg", "self.jpg", "can't read it"),
        ("photos/a/gone.jpg", "nothing.jpg", "can't read it"),
    ],
)
def test_a_link_that_leaves_or_loops_is_named(link, target, phrase):
    make_classes({"a": 1})
    save(b"secret", "other/x.jpg")
    os.symlink(target, link)
    batchcli("split", "photos", "-O", "a.tar").fails(1, link, phrase)
    assert not os.path.exists("a.tar")


@needs_links
def test_two_folders_that_link_to_each_other_are_a_loop():
    make_classes({"a": 1, "b": 1})
    os.symlink("../b", "photos/a/next")
    os.symlink("../a", "photos/b/next")
    batchcli("split", "photos").fails(1, "photos/a/next/next", "loop")


@needs_links
def test_links_may_stay_inside_or_lead_into_the_named_root():
    make_folder({"x": b"blob"}, "blobs")
    make_folder({"1.jpg": b"one"})
    os.symlink("1.jpg", "photos/2.jpg")
    os.symlink("../blobs/x", "photos/3.jpg")
    os.mkfifo("photos/pipe.jpg")
    assert "'pipe.jpg'" in run_split("photos", "--embed-root", "blobs", "--link", "-O", "out/").stderr
    assert read_tree("out") == {"1.jpg": b"one", "2.jpg": b"one", "3.jpg": b"blob"}
    assert not Path("out/2.jpg").is_symlink()


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_text_is_named():
    batchcli("split", make_folder({os.fsdecode(b"caf\xe9.jpg"): b""})).fails(1, "caf", "not valid UTF-8")


# --embed


def test_embed_adds_the_files_beside_their_paths_from_each_tables_own_folder():
    for folder in ("one", "two"):
        make_folder({"pics/a.jpg": folder, "index.csv": "path,y\npics/a.jpg,1\n,2\n"}, folder)
    run_split("one/index.csv", "two/index.csv", "--embed", "path", "-O", "a.parquet")
    table = pq.read_table("a.parquet")
    assert table.column_names == ["path", "y", "image"]
    assert [image and image["bytes"] for image in table["image"].to_pylist()] == [b"one", None, b"two", None]
    assert list_records("one/index.csv", "--embed", "path")[0] == {"path": "pics/a.jpg", "y": 1}


def test_several_embedded_columns_keep_their_names():
    make_folder({"a.png": b"photo", "masks/a.png": b"mask", "index.csv": "image,mask\na.png,masks/a.png\n"})
    for output in ("a.tar", "out/"):
        run_split("photos/index.csv", "--embed", "image,mask", "-O", output)
    assert read_samples("a.tar") == [
        {"png": b"photo", "mask.png": b"mask", "json": {"image": "a.png", "mask": "masks/a.png"}}
    ]
    assert json.loads(Path("out/metadata.jsonl").read_bytes()) == {
        "file_name": "a.png",
        "mask_file_name": "masks/a.png",
    }
    run_split("a.tar", "-O", "a.parquet")
    assert pq.read_table("a.parquet").to_pylist() == [
        {"image": {"bytes": b"photo", "path": "a.png"}, "mask": {"bytes": b"mask", "path": "masks/a.png"}}
    ]


@needs_links
@pytest.mark.parametrize("path", ["../pics/x.jpg", "link.jpg", "linked/x.jpg", "{here}/pics/x.jpg"])
def test_an_embedded_path_may_leave_the_folder_only_for_the_named_root(path):
    save(b"x", "pics/x.jpg")
    save(f"path,y\n{path.format(here=os.getcwd())},1\n", "lists/index.csv")
    os.symlink("../pics/x.jpg", "lists/link.jpg")
    os.symlink("../pics", "lists/linked")
    command = ["lists/index.csv", "--embed", "path", "-O", "out/"]
    batchcli("split", *command).fails(1, "row 0", "leads out of", "--embed-root")
    run_split(*command, "--embed-root", "pics")
    copy = json.loads(Path("out/metadata.jsonl").read_bytes())["file_name"]
    assert Path("out", copy).read_bytes() == b"x"
    assert ".." not in copy


@pytest.mark.parametrize(
    ("cell", "code", "phrase"),
    [
        ("gone.jpg", 1, "row 0: 'gone.jpg' can't be read"),
        ("a", 1, "not a regular file"),
        ("3", 2, "not paths"),
    ],
)
def test_a_bad_path_is_an_error_before_anything_is_written(cell, code, phrase):
    make_folder({"a/1.jpg": b"", "index.csv": f"path,y\n{cell},1\n"})
    before = snapshot()
    batchcli("split", "photos/index.csv", "--embed", "path", "-O", "a.tar").fails(code, phrase)
    assert snapshot() == before


def test_a_column_that_only_looks_like_references_is_never_followed():
    import pyarrow as pa

    secret = os.path.abspath(save(b"secret", "secret.jpg"))
    column = pa.array([("secret.jpg", 6, secret, -1, -1, False, None)], REFERENCE)
    run_split(save({"image": column}), "-O", "a.tar")
    assert list(read_samples("a.tar")[0]) == ["json"]


def test_a_copy_of_the_source_still_verifies_and_a_changed_one_does_not():
    make_classes({"a": 3, "b": 3})
    run_split("photos", "-o", "out", "-b", 2, "--shuffle")
    os.rename("photos", "moved")
    shutil.copytree("moved", "photos", copy_function=shutil.copy)
    assert batchcli("verify", "out", "--source").code == 0
    save(bytes(100), "photos/a/000.jpg")
    batchcli("verify", "out", "--source").fails(1, "differs")
    batchcli("split", "photos", "-o", "out", "-b", 2, "--shuffle", "--resume").fails(1, "photos has changed")
