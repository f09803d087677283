"""Files in Parquet, in tar shards and as copies: every byte arrives, and nothing else is touched."""

import gzip
import json
import os
import tarfile
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchcli as library
from batchcli.core.notes import Reporter
from batchcli.formats.carried import CarriedFile
from tests.files.folders import (
    AWKWARD,
    list_records,
    make_classes,
    make_folder,
    make_tar,
    read_files,
    read_samples,
    read_tree,
    run_split,
)
from tests.support import batchcli, save, snapshot, start, tuned, wait_for

OUTPUTS = ["out.tar", "out.parquet", "out/"]


@pytest.mark.parametrize("output", OUTPUTS)
def test_every_file_comes_out_byte_for_byte_whatever_the_blocks(output):
    make_folder(AWKWARD)
    source = snapshot("photos")
    results = []
    for settings in ({}, {"block_bytes": 600, "whole_bytes": 100}, {"spill_bytes": 1000, "chunk_bytes": 500}):
        with tuned(**settings):
            run_split("photos", "--shuffle", "--seed", 0, "-O", output, "--overwrite")
        assert read_files(output) == AWKWARD
        results.append(snapshot())
    assert results[0] == results[1] == results[2]
    assert snapshot("photos") == source


def test_a_sample_has_its_file_its_code_and_its_other_columns():
    make_folder({"dog/b.c.JPG": b"woof", "cat/a.jpg": b"meow"})
    run_split("photos", "-O", "a.tar")
    with tarfile.open("a.tar") as archive:
        assert archive.getnames() == [
            f"00000{row}.{suffix}" for row in (0, 1) for suffix in ("jpg", "cls", "json")
        ]
        assert {(member.mtime, member.uid, member.gid, member.uname, member.mode) for member in archive} == {
            (0, 0, 0, "", 0o644)
        }
    assert read_samples("a.tar")[1] == {
        "jpg": b"woof",
        "cls": b"1",
        "json": {"path": "dog/b.c.JPG", "label": "dog"},
    }


def test_a_class_has_one_code_in_every_split_and_after_shards_are_cut_anew():
    make_classes({"a": 1, "b": 1, "c": 4})
    run_split("photos", "--splits", "train=2,val=4", "--split-order", "source", "-O", "{split}.tar")
    run_split("val.tar", "--shuffle", "-O", "again.tar")
    for name in ("val.tar", "again.tar"):
        assert {(sample["cls"], sample["json"]["label"]) for sample in read_samples(name)} == {(b"2", "c")}


@pytest.mark.parametrize("pattern", ["{batch}.tar", "{batch}.parquet", "{batch}.arrow", "{batch}/"])
def test_no_output_exceeds_the_byte_cap(pattern):
    make_classes({"a": 20, "b": 20}, size=9000)
    run_split("photos", "--max-bytes", 50_000, "--shuffle", "-O", f"out/{pattern}")
    parts = sorted(Path("out").glob("0*"))
    sizes = [
        sum(map(len, read_tree(part).values())) if part.is_dir() else part.stat().st_size for part in parts
    ]
    assert max(sizes) <= 50_000
    assert min(sizes[:-1]) > 35_000


def test_a_row_that_is_drawn_again_gets_a_name_of_its_own():
    make_classes({"a": 3, "b": 1})
    for output in ("a.tar", "out/"):
        run_split("photos", "-l", "label", "--sampler", "balanced", "-O", output)
    assert Counter(sample["cls"] for sample in read_samples("a.tar")) == {b"0": 3, b"1": 3}
    assert sorted(os.listdir("out/b")) == ["000.jpg", "000~2.jpg", "000~3.jpg"]


@pytest.mark.parametrize("output", OUTPUTS)
def test_bytes_are_read_once_and_not_at_all_for_a_plan(output, monkeypatch):
    files = make_classes({"a": 5, "b": 5})
    opened = Counter()
    real_open = os.open

    def count_open(path, *arguments, **settings):
        opened[os.path.relpath(path, "photos")] += 1
        return real_open(path, *arguments, **settings)

    monkeypatch.setattr(os, "open", count_open)
    command = [
        "photos",
        "--shuffle",
        "--max-bytes",
        "9KB",
        "-O",
        "{batch}" + output,
        "--manifest",
        "run.json",
    ]
    run_split(*command, "--dry-run")
    assert not any(opened[path] for path in files)
    run_split(*command)
    assert {opened[path] for path in files} == {1}


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("change", ["grow", "rewrite", "vanish"])
def test_a_file_that_changes_during_the_run_is_an_error_and_leaves_no_output(output, change, monkeypatch):
    make_classes({"a": 3})
    victim = Path("photos/a/001.jpg")
    os.utime(victim, (1, 1))

    def begin(self, stage, total, unit):
        if stage == "encoding" and change == "vanish":
            victim.unlink()
        elif stage == "encoding":
            victim.write_bytes(bytes(100 if change == "rewrite" else 101))

    monkeypatch.setattr("batchcli.cli.console.Console.begin", begin)
    monkeypatch.setattr("batchcli.cli.console.Console.advance", Reporter.advance)
    with tuned(kept_share=0.4):
        batchcli("split", "photos", "-O", output).fails(1, "001.jpg")
    assert os.listdir() == ["photos"]


def test_the_progress_bar_counts_bytes():
    make_classes({"a": 4}, size=50_000)
    assert "200k" in run_split("photos", "-O", "a.tar", "--progress").stderr


@pytest.mark.parametrize(
    "options",
    [
        ["-O", "photos/{split}.tar"],
        ["-O", "photos/{split}/"],
        ["-o", "photos/out"],
        ["-O", "{split}/a.tar"],
        ["-O", "{split}.tar", "--manifest", "photos/m.json"],
    ],
)
def test_an_output_inside_the_input_is_refused(options):
    make_classes({"a": 4})
    before = snapshot()
    batchcli("split", "photos", "--splits", "photos=.5,val=.5", *options, "--overwrite").fails(
        1, "inside the input photos"
    )
    assert snapshot() == before


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs sparse files and wait4")
@pytest.mark.parametrize("output", ["out.tar", "out/"])
def test_a_file_may_be_larger_than_the_memory_limit_and_a_kill_leaves_no_output(output):
    make_folder({"a.mp4": b"small", "b.mp4": b""})
    os.truncate("photos/b.mp4", 300_000_000)
    command = ["photos", "-O", output, "--memory-limit", "200MB"]
    with start(*command) as killed:
        wait_for(".batchcli-staging*/partial/*/*/b.mp4" if output == "out/" else ".batchcli-staging*/new/*")
        killed.kill()
    assert not os.path.exists(output)
    with start(*command) as finished:
        peak = 0
        while finished.poll() is None and os.path.exists("/proc/self"):
            status = Path(f"/proc/{finished.pid}/status").read_text().partition("VmHWM:")[2].split()
            peak = int(status[0]) * 1024 if status else peak
    assert finished.returncode == 0
    assert peak < 200_000_000
    large = Path("out/b.mp4" if output == "out/" else output)
    assert large.stat().st_size >= 300_000_000
    large.unlink()


def test_a_file_too_large_for_a_table_is_refused():
    make_folder({"a.mp4": b""})
    os.truncate("photos/a.mp4", 300_000_000)
    batchcli("split", "photos", "-O", "a.parquet", "--memory-limit", "200MB").fails(2, "can't fit")


def test_a_member_of_8_gib_has_a_size_that_tar_can_read():
    from batchcli.formats.tar import _make_header

    assert tarfile.TarInfo.frombuf(_make_header(b"0.mp4", 9 << 30), "utf-8", "strict").size == 9 << 30
    assert CarriedFile("", 12, content=b"RIFF\0\0\0\0WAVE").suffix == "wav"


# Copies


def test_links_share_the_files_and_copies_do_not():
    make_classes({"a": 1})
    run_split("photos", "-O", "linked/", "--link")
    run_split("photos", "-O", "copied/")
    assert os.path.samefile("photos/a/000.jpg", "linked/a/000.jpg")
    assert not os.path.samefile("photos/a/000.jpg", "copied/a/000.jpg")


def test_a_second_run_replaces_all_that_the_first_wrote_and_only_when_told():
    files = make_classes({"a": 10, "b": 10})
    run_split("photos", "--splits", "train=.5,val=.3,test=.2", "--seed", 0, "-O", "out/{split}/")
    command = ["photos", "--splits", "train=.5,val=.5", "--seed", 1, "-O", "out/{split}/"]
    batchcli("split", *command).fails(1, "--overwrite")
    run_split(*command, "--overwrite")
    assert not os.path.exists("out/test")
    assert sorted([*read_tree("out/train"), *read_tree("out/val")]) == sorted(files)


def test_a_folder_with_someone_elses_files_is_never_replaced():
    make_classes({"a": 2})
    os.mkdir("out")
    run_split("photos", "-O", "out/")
    save("mine", "out/a/.notes")
    save("mine", "other/notes")
    before = snapshot()
    for output, phrase in [
        ("out/", "has been changed"),
        ("other/", "did not write it"),
        ("./", "the current folder"),
    ]:
        batchcli("split", "photos", "-O", output, "--overwrite").fails(1, phrase)
    batchcli("split", "out/a", "-O", "out/", "--overwrite").fails(1, "holds out/a")
    assert snapshot() == before


def test_a_folder_that_holds_embedded_files_is_never_replaced():
    make_classes({"a": 1})
    run_split("photos", "-O", "out/")
    index = save("path,y\nout/a/000.jpg,1\n")
    batchcli("split", index, "--embed", "path", "-O", "out/", "--overwrite").fails(1, "holds the input")
    assert read_tree("out") == read_tree("photos")


def test_two_files_never_share_a_name():
    make_classes({"a": 1}, folder="one")
    make_classes({"a": 1}, folder="two")
    batchcli("split", "one", "two", "-O", "out/").fails(1, "two different files would be named out/a/000.jpg")
    assert not os.path.exists("out")


def test_copies_can_be_verified_and_resumed():
    make_classes({"a": 4, "b": 4})
    command = ["photos", "--splits", "train=.5,val=.5", "-O", "out/{split}/", "--manifest", "run.json"]
    run_split(*command)
    assert batchcli("verify", "run.json", "--source").code == 0
    assert "already finished" in run_split(*command, "--resume").stderr
    next(Path("out/val").rglob("*.jpg")).write_bytes(bytes(100))
    batchcli("verify", "run.json").fails(1, "out/val", "differ")


@pytest.mark.parametrize(
    ("options", "code", "phrase"),
    [
        (["--link", "-O", "a.tar"], 2, "--link needs -O DIR/"),
        (["-f", "files", "-O", "out"], 2, "with the slash"),
        (["-O", "out/", "--features", "path"], 1, "no files to copy"),
        (["-O", "a.tar.gz"], 2, "does not fit tar"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, code, phrase):
    make_classes({"a": 1})
    batchcli("split", "photos", *options).fails(code, phrase)


# Shard folders, and tar as an input


@pytest.mark.parametrize("format", ["tar", "parquet", "arrow"])
def test_a_shard_folder_of_files_verifies_and_reads_back(format):
    make_folder(AWKWARD | {"cat/1.txt": b"caption"})
    library.split(
        "photos",
        output="out",
        format=format,
        batch_size=4,
        shuffle=True,
        seed=0,
        encode_labels=True,
        quiet=True,
    )
    assert batchcli("verify", "out", "--source").code == 0
    run_split("out", "-O", "back/")
    copies = read_tree("back")
    records = list(map(json.loads, copies.pop("metadata.jsonl").splitlines()))
    assert copies == AWKWARD | {"cat/1.txt": b"caption"}
    assert {(record["file_name"][0], record["label"]) for record in records} == {
        ("c", 0),
        ("c", 1),
        ("猫", 2),
    }


@pytest.mark.parametrize("way", ["file", "gzip", "stdin", "folder"])
def test_shards_are_an_input(way):
    make_folder(AWKWARD)
    run_split("photos", "-b", 4 if way == "folder" else 99, "-O", "shards/{batch}.tar")
    content = Path("shards/000000.tar").read_bytes()
    source = {
        "file": "shards/000000.tar",
        "gzip": save(gzip.compress(content), "a.tgz"),
        "stdin": "-",
        "folder": "shards",
    }
    run_split(source[way], "-O", "a.parquet", stdin=content)
    assert read_files("a.parquet") == AWKWARD
    rows = pq.read_table("a.parquet").to_pylist()
    assert {(row["path"].split("/")[0], row["label"], row["cls"]) for row in rows} == {
        (name, name, code) for code, name in enumerate(["cat", "chien âgé", "猫"])
    }


def test_any_table_can_be_a_tar_and_come_back():
    table = pa.table({"x": [1.5, None], "words": [["a"], []], "y": [3, 7]})
    run_split(save(table), "-l", "y", "-o", "out", "-f", "tar")
    assert [sample["cls"] for sample in read_samples("out/batch-000000.tar")] == [b"3", b"7"]
    assert list_records("out") == table.to_pylist()


def test_another_programs_shard_gives_paths_labels_and_columns():
    members = [
        ("x/a.jpg", b"1"),
        ("x/a.cls", b"4\n"),
        ("x/a.json", b'{\n "w": 3}'),
        ("x/._b.jpg", b""),
        ("x/b.JPG", b"2"),
    ]
    assert list_records(make_tar(members)) == [
        {"path": "x/a.jpg", "w": 3, "label": 4},
        {"path": "x/b.JPG", "w": None, "label": None},
    ]


def test_a_members_name_never_decides_where_a_file_goes():
    os.mkdir("deep")
    make_tar([("../evil.jpg", b"1"), (f"{os.getcwd()}/evil.jpg", b"2"), ("fine/name.jpg", b"3")])
    run_split("data.tar", "-O", "deep/out/")
    assert sorted(path.as_posix() for path in Path().rglob("*.jpg")) == [
        f"deep/out/00000{row}.jpg" for row in range(3)
    ]


@pytest.mark.parametrize("path", ["../evil.jpg", "a/../../evil.jpg", "{here}/evil.jpg"])
def test_a_path_in_the_data_never_leads_out_of_the_output(path):
    path = path.format(here=os.getcwd())
    tar = make_tar([("0.jpg", b"1"), ("0.json", json.dumps({"path": path}).encode())])
    for source in (tar, save({"image": [{"bytes": b"1", "path": path}]})):
        batchcli("split", source, "-O", "out/").fails(1, "does not stay inside")
    assert not list(Path().rglob("*.jpg"))


@pytest.mark.parametrize("length", [600, 1024, 1100, 2048])
def test_a_shard_that_is_cut_short_is_an_error(length):
    content = Path(make_tar([("a.jpg", bytes(500)), ("b.jpg", bytes(500))])).read_bytes()
    batchcli("split", save(content[:length], "cut.tar")).fails(1, "cut.tar", "can't read this tar")


@pytest.mark.parametrize(
    ("members", "phrase"),
    [
        ([("rows.csv", b"a,b\n1,2\n")], "archive of tables"),
        ([("a.jpg", b""), ("b.jpg", b""), ("a.txt", b"")], "not next to"),
        ([("a.jpg", b""), ("a.cls", b"cat")], "number of a class"),
        ([(f"img.{number}.jpg", b"") for number in range(99)], "no WebDataset shard"),
    ],
)
def test_an_archive_that_is_no_shard_is_refused(members, phrase):
    batchcli("split", make_tar(members)).fails(1, "data.tar", phrase)


def test_a_link_in_an_archive_is_not_followed():
    link = tarfile.TarInfo("a.jpg")
    link.type = tarfile.SYMTYPE
    link.linkname = save(b"secret", "secret.jpg")
    with tarfile.open("data.tar", "w") as archive:
        archive.addfile(link)
    batchcli("split", "data.tar").fails(1, "'a.jpg' is a link")


def test_partitions_of_a_tar_are_named_for_their_classes():
    make_classes({"cat": 2, "dog": 1})
    run_split("photos", "--partition-by", "label", "-O", "{partition}.tar")
    assert [sample["cls"] for name in ("cat", "dog") for sample in read_samples(f"{name}.tar")] == [
        b"0",
        b"0",
        b"1",
    ]


def test_a_tar_of_mixed_suffixes_gets_a_note():
    mixed = make_folder({"a/1.JPG": b"1", "a/2.jpg": b"2", "b/3.png": b"3"}, "mixed")
    assert run_split(mixed, "-O", "mixed.tar").stderr.count("'jpg;png'") == 1
    alike = make_folder({"a/1.JPG": b"1", "b/2.jpg": b"2"}, "alike")
    assert "suffixes" not in run_split(alike, "-O", "alike.tar").stderr
