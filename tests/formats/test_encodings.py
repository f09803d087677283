import json
import re
import sys
from unittest import mock

import pytest

from batchcli import InputError, batches
from tests.support import Trickle, batchcli, manifest, save, split, tuned

TABLES = {
    "cp1254": "city\nİstanbul",
    "cp1253": "πόλη\nΑθήνα",
    "cp1255": "עיר\nירושלים",
    "cp1256": "city\nالقاهرة",
    "cp1257": "city\nŠiauliai ir Panevėžys",
    "cp874": "เมือง\nกรุงเทพ",
    "cp949": "도시\n서울\n부산",
    "cp1252": "answer\nNot muchÊ",
    "cp1251": "имя,возраст\nИван,25\nОльга,30",
    "gb18030": "姓名,年龄\n张三,25\n李四,30",
    "cp932": "表,ソ\n能,1",
    "utf-16-le": "名,n\né🙂,1",
    "utf-16-be": "a,n\n2,1\n",
    "utf-32-le": "a,n\n2,1\n",
}


@pytest.mark.parametrize(("encoding", "table"), TABLES.items())
def test_another_encoding_is_never_guessed(encoding, table):
    content = table.encode(encoding)
    result = split(content)
    result.fails(1, "data.csv, line ", "--encoding")
    line, suggested, shown = re.search(
        r"line (\d+).*With --encoding (\S+), .* reads (.*)", result.stderr
    ).groups()
    assert shown == repr(content.decode(suggested).splitlines()[int(line) - 1])
    # Setting such rows aside would lose every row with an accent.
    split(content, "--rejects", "bad.jsonl").fails(1, "--encoding")
    assert split(content, "--encoding", encoding) == split(table)


def test_the_suggestion_shows_the_part_of_the_line_that_matters():
    content = "t\n" + "plain " * 30 + "Москва и Санкт-Петербург\n"
    split(content.encode("cp1251")).fails(1, "With --encoding cp1251", "plain Москва и Санкт-Петербург'")
    with pytest.raises(InputError, match='encoding="cp1251"'):
        next(batches("data.csv"))


def test_utf16_with_few_zero_bytes_is_not_set_aside():
    content = "text\n" + "今天天气很好，我们去公园散步，然后回家吃饭。\n" * 50
    split(content.encode("utf-16-le"), "--rejects", "bad.jsonl").fails(1, "UTF-8", "--encoding")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"t":"Köln"}\n'),
        ("a.json", '[{"t":"Köln"}]'),
        ("a.json", '{"columns":["Köln"],"data":[[1]]}'),
        ("a.json", '{"Köln":[1],"b":[2]}'),
        ("a.txt", "We went to Köln today\n"),
        ("a.txt", "__label__a Köln\n"),
        ("a.arff", "@relation r\n@attribute t {Köln}\n@data\nKöln\n"),
        ("a.tsv", "a\tb\n" + "1\tx\n" * 300 + '2\t"big" disk\n3\tKöln\n'),
    ],
)
@pytest.mark.parametrize("streaming", [[], ["--stream"]])
def test_every_text_format_asks_for_the_encoding(name, content, streaming):
    split(content.encode("cp1252"), *streaming, name=name).fails(1, "0xf6", "With --encoding")
    result = split(content.encode("cp1252"), "--encoding", "cp1252", *streaming, name=name)
    assert result.batches == split(content, *streaming, name=name).batches


def test_a_stream_stops_at_a_late_line_in_another_encoding():
    lines = [b"t\nplain\n", "Москва и Санкт-Петербург\n".encode("cp1251")]
    result = batchcli("split", "-", "--stream", "-b", 1, "--rejects", "bad.jsonl", stdin=Trickle(lines))
    assert result.code == 1
    assert "stdin, line 3" in result.stderr
    assert "--encoding cp1251" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_outranks_the_option(encoding):
    files = save("t\nKöln\n".encode("cp1252"), "a.csv"), save("t\n猫\n".encode(encoding), "b.csv")
    assert batchcli("split", files[1]).rows == [["猫"]]
    result = batchcli("split", *files, "--encoding", "cp1252")
    assert (result.rows, result.stderr) == ([["Köln"], ["猫"]], "")


def test_utf8_that_is_read_in_a_code_page_gets_a_warning():
    files = save("t\nKöln\n".encode("cp1252"), "a.csv"), save("t\nKöln\n", "b.csv")
    assert (
        "warning: b.csv: it is valid UTF-8" in batchcli("split", *files, "--encoding", "cp1252", "-q").stderr
    )


def test_characters_that_straddle_blocks():
    rows = [[n, "汉字𠀀"] for n in range(40_000)]
    with tuned(chunk_bytes=100_001):
        result = split(
            ("n,t\n" + "".join(f"{n},{t}\n" for n, t in rows)).encode("gb18030"), "--encoding", "gb18030"
        )
    assert result.rows == rows


def test_the_first_foreign_byte_may_come_late():
    content = b"n,t\n" + b"1,plain\n" * 50_000 + "2,café\n".encode("cp1252")
    split(content).fails(1, "line 50002", "With --encoding cp1252, the line reads '2,café'")


@pytest.mark.parametrize(
    ("good", "bad", "encoding", "message"),
    [
        ("1,é\n", b"2,caf\xe9\n", "utf-8", "byte 0xe9 is not valid UTF-8"),
        ("1,a\n", b"2,\xff\n", "utf-8", "byte 0xff is not valid UTF-8"),
        ("1,北京\n", b"2,\xff\n", "gb18030", "byte 0xff is not valid GB18030"),
        ("1,a\n", b"2\0,\0\0\xd8\n\0", "utf-16-le", "is not valid UTF-16"),
    ],
)
def test_a_bad_byte_late_in_the_file_is_never_replaced(good, bad, encoding, message):
    content = ("n,t\n" + good * 50_000).encode(encoding) + bad
    named = [] if good == "1,é\n" else ["--encoding", encoding]
    split(content, *named).fails(1, "line 50002", message, "--encoding")
    assert len(split(content, *named, "--rejects", "bad.jsonl", "-b", 10**6).rows) == 50_000


def test_a_rejected_bad_byte_can_be_recovered():
    split("n,t\n1,é\n".encode() + b"2,\xe9\n", "--rejects", "bad.jsonl")
    with open("bad.jsonl", encoding="utf-8") as file:
        assert json.load(file)["record"].encode(errors="surrogateescape") == b"2,\xe9"


def test_json_lines_in_utf16():
    assert split('{"a":"猫"}\r\n'.encode("utf-16"), name="data").rows == [["猫"]]


def test_utf8_needs_no_detector():
    with mock.patch.dict(sys.modules, {"chardet": None}):
        assert split("t\n" + "猫\n" * 40_000).code == 0


def test_the_manifest_records_the_encodings():
    files = save("a\né\n".encode("cp1252"), "a.csv"), save("a\nü\n".encode("utf-16"), "b.csv")
    assert batchcli("split", *files, "--encoding", "cp1252", "-o", "out").code == 0
    assert manifest()["encodings"] == ["cp1252", "utf-16-le"]
    assert batchcli("verify", "out", "--source").code == 0
    batchcli("verify", "out", "--source", "--encoding", "cp1252").fails(2, "leave out --encoding")
    batchcli("verify", "out", "--encoding", "cp1252").fails(2, "needs --source")
