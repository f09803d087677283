import json
import sys
from unittest import mock

import pytest

from tests.support import split, tuned

TABLES = {
    "gb18030": [
        "姓名,年龄\n张三,25\n李四,30",
        "性别\n男\n女",
        "x,y\n1,猫\n2,狗",
        "名,分\n王,1",
        "name\n朱镕基\n陶喆",
    ],
    "cp932": [
        "名前,年齢\n田中,25\n鈴木,30",
        "都市\n東京\n大阪",
        "id,t\n1,テスト",
        "n\nﾀﾅｶ\nｽｽﾞｷ",
        "日付,ｺｰﾄﾞ,売上\n1,ｱｲｳ,100\n2,ｶｷｸ,200",
        "表,ソ\n能,1",
    ],
    "cp1251": [
        "имя,возраст\nИван,25\nОльга,30",
        "a,b\n1,да\n2,нет",
        "ім'я,місто\nЄва,Львів",
        "ГОРОД\nМОСКВА\nКАЗАНЬ",
        "id,пол\n1,м\n2,ж",
    ],
    "koi8_r": ["имя,возраст\nИван,25\nОльга,30"],
    "cp866": ["город\nМосква\nКиев"],
    "cp1252": [
        "name,city\nJosé,São Paulo\nMüller,Köln",
        "p\n5 €",
        "t,T (°C)\n1,2",
        "q\n“hi” – it’s",
        "n\nAção",
    ],
    "big5": ["姓名,年齡\n張三,25\n李四,30"],
    "cp1250": ["imię,miasto\nŁukasz,Łódź"],
    "cp949": [
        "t\n대한민국의 수도는 서울이며 많은 사람들이 그곳에서 일하고 생활하고 "
        "있습니다 오늘 날씨가 정말 좋아서 공원에 산책을 하러 갔습니다"
    ],
    **{f"utf-{it}": ["名,n\né🙂,1"] for it in ("16", "16-le", "16-be", "32")},
}


@pytest.mark.parametrize(
    ("encoding", "table"), [(name, it) for name, tables in TABLES.items() for it in tables]
)
def test_short_tables_in_other_encodings(encoding, table):
    result = split(table.encode(encoding))
    assert result.stdout == split(table).stdout
    assert "--encoding" in result.stderr
    assert split(table.encode(encoding), "--encoding", encoding) == split(table)


def test_characters_that_straddle_blocks():
    rows = [[n, "汉字𠀀"] for n in range(40_000)]
    with tuned(chunk_bytes=100_001):
        result = split(
            ("n,t\n" + "".join(f"{n},{t}\n" for n, t in rows)).encode("gb18030"), "--encoding", "gb18030"
        )
    assert result.rows == rows


def test_the_first_foreign_byte_may_come_late():
    result = split(b"n,t\n" + b"1,plain\n" * 50_000 + "2,café\n".encode("cp1252"), "-b", 10**6)
    assert result.rows[-1] == [2, "café"]
    assert "cp1252" in result.stderr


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
    split(content).fails(1, "line 50002", message, "--encoding")
    assert len(split(content, "--rejects", "bad.jsonl", "-b", 10**6).rows) == 50_000


def test_a_rejected_bad_byte_can_be_recovered():
    split("n,t\n1,é\n".encode() + b"2,\xe9\n", "--rejects", "bad.jsonl")
    with open("bad.jsonl", encoding="utf-8") as file:
        assert json.load(file)["record"].encode(errors="surrogateescape") == b"2,\xe9"


def test_json_lines_in_utf16():
    assert split('{"a":"猫"}\r\n'.encode("utf-16"), name="data").rows == [["猫"]]


def test_utf8_needs_no_detector():
    with mock.patch.dict(
        sys.modules, {"charset_normalizer": None, "batchcli.formats.text.legacy_encodings": None}
    ):
        assert split("t\n" + "猫\n" * 40_000).code == 0
