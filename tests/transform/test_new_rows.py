"""--fit-from gives new rows the numbers that the training rows would have got."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchcli as library
from tests.support import batchcli, same, save, split


def fit(content, *options, name="train.csv"):
    result = split(content, *options, "-o", "fitted", "--overwrite", name=name)
    assert result.code == 0, result.stderr


def predict(content, *options, name="new.csv"):
    return split(content, "--fit-from", "fitted", *options, name=name)


NEW_ROWS = {
    "csv": ("x\n-200\n3\n", "new.csv"),
    "jsonl": ('{"x":-200}\n{"x":3}\n', "new.jsonl"),
    "parquet": ({"x": [-200, 3]}, "new.parquet"),
    "floats": ({"x": [-200.0, 3.0]}, "new.parquet"),
}


@pytest.mark.parametrize("kind", NEW_ROWS)
def test_missing_values_come_along(kind):
    fit("x\n1\n-200\n3\n", "--na-values", -200, "--fill", "median", "--scale", "standard")
    content, name = NEW_ROWS[kind]
    assert predict(content, name=name).rows == [[0.0], [pytest.approx(1.5**0.5)]]


@pytest.mark.parametrize("cells", [("1", "0", ""), ("1.0", "0.0", "NaN")])
def test_ones_and_zeros_are_the_booleans_that_were_fitted(cells):
    fit("x,on\n1,True\n2,True\n3,False\n", "--fill", "mode", "--categories", "onehot")
    content = "x,on\n" + "".join(f"5,{cell}\n" for cell in cells)
    assert predict(content).rows == [[5, 0, 1], [5, 1, 0], [5, 0, 1]]
    predict("x,on\n5,2\n").fails(1, "'on' was fitted as true or false", "row 0 has 2")


def test_a_feature_in_another_case_is_given_a_renaming_that_can_be_typed():
    fit("unit price,y\n1,1\n3,3\n", "--scale", "minmax")
    content = "Unit Price,Y\n2,3\n"
    predict(content).fails(1, "--rename 'Unit Price=unit price,Y=y'")
    assert predict(content, "--rename", "Unit Price=unit price,Y=y").rows == [[0.5, 1.0]]


@pytest.mark.parametrize("option", [("--features", "x"), ("--exclude", "y")])
def test_an_option_that_leaves_out_a_fitted_feature_is_named(option):
    fit("x,y\n1,1\n3,3\n", "--scale", "minmax")
    predict("x,y\n2,3\n", *option).fails(1, f"'y', which {option[0]} leaves out")


def test_missing_values_come_along_to_a_stream_and_a_dataset():
    fit("x\n1\n-200\n3\n", "--na-values", -200, "--fill", "median", "--scale", "standard")
    assert predict("x\n-200\n", "--stream").rows == [[0.0]]
    assert library.TableDataset("new.csv", fit_from="fitted")[0].tolist() == [0.0]


def test_types_trimming_names_and_dtypes_come_along():
    options = ["--rename", "Zip=zip", "--types", "zip=text", "--trim", "--categories", "codes"]
    fit("Zip,town,x\n10,a,0.1\n20, b,0.2\n", *options, "--dtype", "x=float32")
    result = predict("Zip,town,x\n20,b ,0.1\n10,a,0.1\n", "-O", "new.parquet")
    assert result.code == 0, result.stderr
    table = pq.read_table("new.parquet")
    assert table.select(["zip", "town"]).to_pydict() == {"zip": [1, 0], "town": [1, 0]}
    assert table["x"].type == pa.float32()


def test_new_rows_may_lack_the_label_that_an_option_named():
    fit("x,Y\n1,7\n3,8\n", "--rename", "Y=y", "--types", "y=text", "-l", "y", "--scale", "minmax")
    assert predict("x\n2\n").rows == [[0.5]]


def test_a_run_with_inherited_options_passes_verify():
    fit("X\n1\n-200\n3\n", "--na-values", -200, "--rename", "X=x", "--fill", "median")
    assert predict("X\n-200\n", "-o", "out").code == 0
    assert batchcli("verify", "out", "--source").code == 0


@pytest.mark.parametrize("stream", [[], ["--stream"]])
def test_unseen_labels_are_refused_unless_a_rule_lets_them_pass(stream):
    fit("x,y\n1,no\n2,yes\n", "-l", "y", "--encode-labels")
    rows = "x,y\n1,no.\n2,yes\n3,yes.\n"
    predict(rows, *stream).fails(1, "'no.'", "'yes.'", "--unmatched")
    assert predict(rows, *stream, "--unmatched", "null").flat("labels") == [None, 1, None]
    dropped = predict(rows, *stream, "--unmatched", "drop")
    assert (dropped.flat("indices"), dropped.flat("labels")) == ([1], [1])


def test_a_dataset_refuses_labels_beyond_its_classes():
    path = save("x,y\n1,no\n2,maybe\n")
    with pytest.raises(library.InputError, match="'maybe'"):
        library.TableDataset(path, label="y", label_classes=["no", "yes"])
    assert len(library.TableDataset(path, label="y", label_classes=["no", "yes"], unmatched="drop")) == 1


def test_an_index_that_a_sparse_file_never_mentions_is_zero():
    datasets = pytest.importorskip("sklearn.datasets")
    fit("1 1:0.5 3:1\n0 1:1.5 3:2\n", "-l", "label", "--encode-labels", name="train.svm")
    result = predict("1 1:0.5 2:1.5\n", name="new.svm")
    wanted, _ = datasets.load_svmlight_file("new.svm", n_features=3, zero_based=False)
    by_index = dict(zip("123", wanted.toarray()[0].tolist(), strict=True))
    assert "3" in result.columns
    assert same(result.rows, [[by_index[name] for name in result.columns]])


def test_a_missing_label_is_counted():
    result = split("x,y\n1,a\n2,\n3,b\n", "-l", "y", "--encode-labels", "-O", "y.npz")
    assert "1 missing" in result.stderr
    assert np.isnan(np.load("y.npz")["labels"][1])


@pytest.mark.parametrize("name", ["train", "Training", "TRAIN"])
def test_figures_come_from_the_split_that_trains(name):
    splits = ["--splits", f"test=1,{name}=rest", "--split-order", "source"]
    result = split("x\n100\n0\n10\n", *splits, "--scale", "minmax")
    assert result.rows == [[10.0], [0.0], [1.0]]


def test_fitting_needs_a_split_that_trains():
    split("x\n100\n0\n10\n", "--splits", "a=1,b=rest", "--scale", "minmax").fails(2, "train")


def test_a_stray_cell_does_not_make_numbers_categories():
    cells = "p\n1.5\n2.5\n-\n4.5\n"
    split(cells, "--categories", "onehot").fails(2, "'-'", "--na-values")
    assert split(cells, "--categories", "onehot", "--na-values", "-").columns == ["p"]
    assert len(split(cells, "--categories", "p=onehot").columns) == 4


def test_dates_do_not_become_categories():
    split("day\n2024-01-01\n2024-01-02\n", "--categories", "onehot").fails(2, "'day'", "--exclude")


def test_lookalike_categories_get_the_note_that_classes_get():
    cells = 'c,x\nNORTH,1\nnorth,2\n"north ",3\n'
    (note,) = (line for line in split(cells, "--stratify", "c").stderr.splitlines() if "NORTH" in line)
    assert note in split(cells, "--categories", "onehot").stderr


CODED = [
    ["-l", "code", "--encode-labels"],
    ["--stratify", "code"],
    ["--group", "code"],
    ["--categories", "code=codes"],
    ["--partition-by", "code"],
]


@pytest.mark.parametrize("options", CODED, ids=lambda options: options[-2])
def test_two_codes_never_become_one_number(options):
    cells = "code,x\n250.1,1\n250.10,2\n401.9,3\n"
    split(cells, *options).fails(1, "250.10", "--types code=text", "code=float")
    for type in ("text", "float"):
        assert split(cells, *options, "--types", f"code={type}").code == 0
    assert split("code,x\n1,1\n1.0,2\n2.5,3\n", *options).code == 0
