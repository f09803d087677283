"""The programs that train on files read what batchcli writes."""

import gzip
import io
import os
import shutil
import subprocess
import wave
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from batchcli import DataLoader, TableDataset
from tests.files.folders import AWKWARD, make_classes, make_folder, read_tree, run_split
from tests.support import SAMPLES, save

PHOTOS = SAMPLES / "photos"


@pytest.fixture
def load_dataset(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    pytest.importorskip("PIL")
    datasets = pytest.importorskip("datasets")
    return lambda *arguments, **settings: datasets.load_dataset(*arguments, cache_dir="cache", **settings)


def decode(content):
    from PIL import Image

    return np.asarray(Image.open(io.BytesIO(content)))


def test_datasets_decodes_the_images_and_names_the_classes_alike_in_every_split(load_dataset):
    run_split(
        PHOTOS,
        "--encode-labels",
        "--splits",
        "train=10,val=5",
        "--split-order",
        "source",
        "-O",
        "{split}.parquet",
    )
    splits = load_dataset("parquet", data_files={"train": "train.parquet", "val": "val.parquet"})
    for split in splits.values():
        assert type(split.features["image"]).__name__ == "Image"
        assert split.features["label"].names == ["across", "upright"]
        for row in split:
            assert row["path"].startswith(split.features["label"].int2str(row["label"]))
            assert (np.asarray(row["image"]) == decode((PHOTOS / row["path"]).read_bytes())).all()


def test_datasets_takes_sounds_for_audio(load_dataset):
    with wave.open("a.wav", "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(160))
    run_split(save("clip,y\na.wav,1\n"), "--embed", "clip", "-O", "a.parquet")
    dataset = load_dataset("parquet", data_files="a.parquet", split="train")
    assert type(dataset.features["audio"]).__name__ == "Audio"
    assert dataset.data["audio"].to_pylist() == [{"bytes": Path("a.wav").read_bytes(), "path": "a.wav"}]


def test_coded_labels_of_any_table_are_a_class_label_and_keep_their_names_when_coded_again(load_dataset):
    table = save({"pet": ["dog", "cat", "emu"], "tags": [["b"], [], ["a", "b"]], "x": [1, 2, 3]})
    run_split(table, "-l", "pet,tags", "--encode-labels", "-O", "a.parquet")
    features = load_dataset("parquet", data_files="a.parquet", split="train").features
    assert (features["pet"].names, features["tags"].feature.names) == (["cat", "dog", "emu"], ["a", "b"])
    run_split("a.parquet", "-l", "pet", "--encode-labels", "-O", "b.parquet")
    assert b'["cat", "dog", "emu"]' in pq.read_schema("b.parquet").metadata[b"huggingface"]


@pytest.mark.parametrize("has_metadata", [False, True])
def test_datasets_loads_the_copies_as_an_imagefolder(load_dataset, has_metadata):
    shutil.copytree(PHOTOS, "photos")
    if has_metadata:
        save(
            "file_name,note\n" + "".join(f"{path},of {path}\n" for path in read_tree("photos")),
            "photos/metadata.csv",
        )
    run_split("photos", "--splits", "train=.8,val=.2", "--stratify", "label", "-O", "out/{split}/")
    splits = load_dataset("imagefolder", data_dir="out")
    assert splits.num_rows == {"train": 12, "validation": 3}
    for row in splits["validation"]:
        label = row["label"] if has_metadata else splits["validation"].features["label"].int2str(row["label"])
        assert label == ("across" if np.asarray(row["image"])[3, 0] > 100 else "upright")
        assert not has_metadata or row["note"].startswith(f"of {label}")


def test_datasets_loads_the_shards(load_dataset):
    run_split(PHOTOS, "-O", "a.tar")
    dataset = load_dataset("webdataset", data_files="a.tar", split="train")
    assert list(dataset["cls"]) == [0] * 10 + [1] * 5
    assert dataset[0]["png"].size == (8, 8)


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_webdataset_reads_the_shards_and_batchcli_reads_its_own():
    webdataset = pytest.importorskip("webdataset")
    make_folder(AWKWARD)
    run_split("photos", "--shuffle", "-b", 4, "-O", "{batch}.tar")
    samples = list(
        webdataset.WebDataset("{000000..000002}.tar", shardshuffle=False).decode(only=["cls", "json"])
    )
    assert len(samples) == len(AWKWARD)
    for sample in samples:
        path = sample["json"]["path"]
        assert sample[path.rpartition(".")[2].lower()] == AWKWARD[path]
        assert path.startswith(["cat", "chien âgé", "猫"][sample["cls"]])
    with webdataset.TarWriter("theirs.tar") as writer:
        writer.write({"__key__": "a", "jpg": b"bytes", "cls": 3, "json": {"age": 7}})
    run_split("theirs.tar", "-O", "a.parquet")
    assert pq.read_table("a.parquet").to_pylist() == [
        {"path": "a.jpg", "age": 7, "label": 3, "image": {"bytes": b"bytes", "path": "a.jpg"}}
    ]


@pytest.mark.skipif(not shutil.which("tar"), reason="needs tar")
def test_tar_unpacks_all_the_shards_into_one_folder():
    make_folder(AWKWARD)
    run_split("photos", "--shuffle", "-b", 4, "-O", "{batch}.tar")
    os.mkdir("unpacked")
    for shard in Path().glob("*.tar"):
        assert not subprocess.run(
            ["tar", "-xf", shard, "-C", "unpacked"], check=True, capture_output=True
        ).stderr
    members = read_tree("unpacked")
    assert [members[name] for name in sorted(members) if not name.endswith(("cls", "json"))] == [
        AWKWARD[path] for path in sorted(AWKWARD)
    ]


def test_the_order_and_the_codes_are_those_of_torchvision():
    vision = pytest.importorskip("torchvision.datasets")
    make_classes({"b": 2, "B": 1, "10": 11, "2": 1, "a b": 1, "a": 1, "é": 1})
    theirs = vision.ImageFolder("photos")
    ours = TableDataset("photos", label="label", features="path", encode_labels=True, quiet=True)
    assert ours.label_classes["label"] == theirs.classes
    assert [
        (f"photos/{path}", code) for path, code in zip(ours.column("path"), ours.column("label"), strict=True)
    ] == theirs.samples


def test_a_dataset_reads_a_file_only_when_its_row_is_asked_for():
    files = make_classes({"a": 2, "b": 2})
    dataset = TableDataset("photos", label="label", encode_labels=True, as_dict=True, quiet=True)
    os.remove("photos/a/000.jpg")
    assert dataset[2] == {"path": "b/000.jpg", "image": files["b/000.jpg"], "label": 1}
    assert dataset[1:]["image"] == list(files.values())[1:]
    with pytest.raises(Exception, match=r"000\.jpg: can't read it"):
        dataset[0]


def test_a_dataset_of_a_compressed_shard_outlasts_its_temporary_copy():
    files = make_classes({"a": 2, "b": 2})
    run_split("photos", "-O", "a.tar")
    dataset = TableDataset(
        save(gzip.compress(Path("a.tar").read_bytes()), "a.tar.gz"), "cls", "image", quiet=True
    )
    ((features, labels),) = DataLoader(dataset, batch_size=4)
    assert (features["image"], labels.tolist()) == (list(files.values()), [0, 0, 1, 1])


def decode_batch(batch):
    features, labels = batch
    pixels = np.stack([decode(content) for content in features["image"]]).astype(np.float32) / 255
    return pixels, labels, np.full(len(labels), os.getpid())


@pytest.mark.slow
def test_a_network_trains_on_images_that_two_workers_decode():
    torch = pytest.importorskip("torch")
    pytest.importorskip("PIL")
    from batchcli import torch as ours

    torch.manual_seed(0)
    dataset = ours.TableDataset(PHOTOS, label="label", encode_labels=True, transform=decode_batch, quiet=True)
    loader = ours.DataLoader(dataset, batch_size=5, shuffle=True, num_workers=2, persistent_workers=True)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.3)
    decoders = set()
    for _ in range(8):
        for pixels, labels, processes in loader:
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(
                model(torch.as_tensor(pixels)), torch.as_tensor(labels)
            ).backward()
            optimiser.step()
            decoders.update(processes.tolist())
    pixels, labels, _ = dataset[:]
    assert model(torch.as_tensor(pixels)).argmax(1).tolist() == labels.tolist()
    assert len(decoders - {os.getpid()}) == 2
