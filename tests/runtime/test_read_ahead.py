"""What is read ahead of a scan changes no byte of the output."""

import os
from pathlib import Path

import pytest

from batchcli.runtime.storage import read_ahead
from tests.support import batchcli, save, tuned

ROWS = [[row, f'say "{row}",\nthen stop'] for row in range(2000)]


@pytest.fixture
def handed_over(monkeypatch):
    """Make the pieces small, and return the list of the blocks that were taken from them."""
    monkeypatch.setattr(read_ahead, "_PIECE_BYTES", 8192)
    monkeypatch.setattr(read_ahead, "_OVERLAP_BYTES", 512)
    monkeypatch.setattr(read_ahead, "_HEAD_BYTES", 100)
    blocks = []
    take_ready = read_ahead.LocalFile.take_ready

    def take_and_count(file, before, size):
        block = take_ready(file, before, size)
        blocks.extend([size] if block else [])
        return block

    monkeypatch.setattr(read_ahead.LocalFile, "take_ready", take_and_count)
    return blocks


def save_rows(line_end):
    lines = ["id,text", *('{},"{}"'.format(row, text.replace('"', '""')) for row, text in ROWS)]
    return save(line_end.join(lines).encode(), "rows.csv")


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("memory_limit", [16 * 20_000, 10**9], ids=["part", "whole"])
def test_the_rows_are_the_files(handed_over, line_end, memory_limit):
    path = save_rows(line_end)
    read_ahead.start_reading(path, memory_limit).join()
    with tuned(chunk_bytes=1000, chunk_bytes_per_column=1):
        assert batchcli("split", path).rows == ROWS
    assert len(handed_over) > 10


def test_a_file_that_has_changed_since_is_read_anew(handed_over):
    path = save_rows("\n")
    read_ahead.start_reading(path, 10**9).join()
    Path(path).write_bytes(Path(path).read_bytes().replace(b"stop", b"stay"))
    os.utime(path, ns=(0, 0))
    with tuned(chunk_bytes=1000, chunk_bytes_per_column=1):
        assert batchcli("split", path).rows == [[row, text.replace("stop", "stay")] for row, text in ROWS]
    assert handed_over == []
    assert not read_ahead._unclaimed


def test_any_spelling_of_the_path_finds_what_was_read(handed_over):
    path = os.path.join(".", save_rows("\n"))
    read_ahead.start_reading(path, 10**9).join()
    with tuned(chunk_bytes=1000, chunk_bytes_per_column=1):
        assert batchcli("split", path).rows == ROWS
    assert len(handed_over) > 10
