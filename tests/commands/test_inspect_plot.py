"""`inspect --plot`."""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.support import batchcli, ids, process, save, tuned

matplotlib = pytest.importorskip("matplotlib")
Figure = pytest.importorskip("matplotlib.figure").Figure

SORTED = "y\n" + "a\n" * 30 + "b\n" * 35


def drawn(*arguments):
    """The panels of the figure, and the notes."""
    with mock.patch.object(Figure, "savefig", autospec=True, side_effect=Figure.savefig) as savefig:
        result = batchcli("inspect", *arguments, "--plot", "plot.png")
    assert result.code == 0, result.stderr
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
    return savefig.call_args.args[0].axes, result.stderr


def test_the_three_panels_show_the_batches_of_the_first_epoch():
    call = [save(SORTED), "-l", "y", "-b", 10, "--shuffle", "--seed", 0, "--world-size", 2]
    batchcli("split", *call, "--epochs", 2, "--index-column", "row", "-o", "out")
    stream = batchcli("split", *call)
    (mix, sizes, sources), _ = drawn("out")
    shares = [labels.count("a") / len(labels) for labels in stream.each("labels")]
    assert list(mix.patches[0].get_data().values) == pytest.approx(shares)
    assert [text.get_text() for text in mix.get_legend().get_texts()] == ['"b"', '"a"']
    assert list(sizes.patches[0].get_data().values) == stream.each("size")
    points = sorted(sources.collections[0].get_offsets().tolist())
    wanted = [(batch, row) for batch, rows in enumerate(stream.each("indices")) for row in rows]
    assert [(int(x), int(y)) for x, y in points] == wanted


def test_100_000_batches_are_pooled_and_the_short_one_still_shows():
    batchcli(
        "split",
        save(ids(199_999)),
        "-b",
        2,
        "--batches-per-shard",
        50_000,
        "--index-column",
        "i",
        "-o",
        "out",
    )
    with tuned(sampled_rows=1000):
        (sizes, sources), _ = drawn("out")
    band = sizes.patches[0].get_data()
    assert (set(band.values), list(band.baseline)) == ({2}, [2] * 399 + [1])
    x, y = np.array(sources.collections[0].get_offsets()).T
    assert 900 < len(x) < 1100
    assert y == pytest.approx(2 * x, abs=1)


def test_a_tables_mix_runs_in_file_order():
    (mix,), _ = drawn(save(SORTED), "-l", "y")
    assert list(mix.patches[0].get_data().values) == [1] * 10 + [0] * 12


def test_nothing_to_draw_gives_empty_panels():
    batchcli("split", save("a,b\n"), "-l", "b", "-o", "out")
    for arguments in (["out"], ["data.csv", "-l", "b"]):
        panels, _ = drawn(*arguments)
        assert not any(panel.patches for panel in panels)


def test_rare_and_missing_classes_fill_the_rest():
    (mix,), _ = drawn(save({"y": [None, *"abcdefghijkl"]}), "-l", "y")
    assert [text.get_text() for text in mix.get_legend().get_texts()][:2] == ["missing", "other classes"]
    assert set(mix.patches[-1].get_data().values) == {1}


def test_names_stay_text_whatever_the_fonts_and_settings():
    save({"$\\oops{$": ["$\\bad{$", "_x\x1b\u202e", "\U00013000", "猫"]})
    ttflist = [font for font in matplotlib.font_manager.fontManager.ttflist if "DejaVu" in font.name]
    with (
        matplotlib.rc_context({"text.usetex": True}),
        mock.patch.object(matplotlib.font_manager.fontManager, "ttflist", ttflist),
    ):
        (mix,), notes = drawn("data.parquet", "-l", "0")
    assert {text.get_text() for text in mix.get_legend().get_texts()} == {
        '"$\\\\bad{$"',
        '"_x\\u001b\\u202e"',
        '"\\U00013000"',
        '"\\u732b"',
    }
    assert "no installed font has '猫'" in notes


def test_a_font_is_found_for_what_the_usual_one_lacks():
    # Of the fonts that come with matplotlib, only STIX has this letter.
    (mix,), notes = drawn(save({"y": ["\U0001d49c"]}), "-l", "y")
    assert (mix.get_legend().get_texts()[0].get_text(), notes) == ('"\U0001d49c"', "")


def test_as_a_process_and_as_svg():
    result = process("inspect", save(SORTED), "-l", "y", "--plot", "plot.SVG", "--json")
    assert (result.each("rows"), b"<svg" in Path("plot.SVG").read_bytes()) == ([65], True)


def test_what_stops_a_plot():
    save(SORTED)
    batchcli("inspect", "data.csv", "--plot", "a.png").fails(2, "needs --label")
    batchcli("inspect", "data.csv", "-l", "y", "--plot", "data.csv").fails(2, ".png")
    batchcli("inspect", "data.csv", "-l", "y", "--plot", "no/a.png").fails(2, "no folder 'no'")
    Path("folder.png").mkdir()
    batchcli("inspect", "data.csv", "-l", "y", "--plot", "folder.png").fails(1, "can't write the plot")
    with mock.patch.dict(sys.modules, matplotlib=None):
        batchcli("inspect", "data.csv", "-l", "y", "--plot", "a.png").fails(2, "pip install matplotlib")


def test_the_plots_faults_come_with_the_others():
    result = batchcli("inspect", save(SORTED), "--plot", "no/a.gif", "--keep-key")
    assert result.code == 2
    for fault in ("ends in .png", "no folder 'no'", "needs --label", "--keep-key needs --on"):
        assert fault in result.stderr
