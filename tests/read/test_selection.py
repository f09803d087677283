import pytest

from tests.support import shards, split

TABLE = 'id,Age ,"a,b",1,y\n0,10,20,30,40\n'


@pytest.mark.parametrize(
    ("wanted", "value"), [("y", 40), ("AGE", 10), ("a,b", 20), ("1", 30), ("0", 0), ("-1", 40), ("2", 20)]
)
def test_a_column_is_found_by_name_then_loosely_then_by_position(wanted, value):
    result = split(TABLE, "--label", wanted)
    assert result.flat("labels") == [value]
    assert result.rows == [[number for number in (0, 10, 20, 30, 40) if number != value]]


def test_lists_are_comma_separated_or_repeated():
    result = split(TABLE, "--features", "y,id", "--features", "age")
    assert (result.columns, result.rows) == (["y", "id", "Age "], [[40, 0, 10]])
    assert split(TABLE, "--exclude", "id,y", "--exclude", "1").columns == ["Age ", "a,b"]


def test_shards_keep_the_input_order_or_that_of_features():
    table = "y,a,b\n1,2,3\n"
    assert shards(table, "-l", "y")[0].read_text() == table
    assert shards(table, "-l", "y", "--features", "b,a")[0].read_text() == "b,a,y\n3,2,1\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--label", "prise"], "there is no column 'prise'; did you mean 'price'?"),
        (["--features", "zzz"], "the columns are 'price', 'Name', 'NAME'"),
        (["--exclude", "name"], "could be any of 'Name', 'NAME'"),
        (["--label", "3"], "positions run from 0 to 2"),
        (["--label", "price", "--features", "0"], "'price' is in both --label and --features"),
        (["--exclude", "0,1,2"], "leaves no columns"),
    ],
)
def test_wrong_columns_are_usage_errors(arguments, message):
    split("price,Name,NAME\n1,a,b\n", *arguments).fails(2, message)
