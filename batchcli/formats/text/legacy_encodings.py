"""Guesses the encoding of text that has no byte order mark and is not UTF-8. This file must not grow.

Turning bytes into text should be one library call, but files that read rightly through this guess must go on doing so,
and no library reads them all: chardet and chardetng take a Windows-1252 column of £5.00 for another code page, and
charset-normalizer needs a few sentences where a table may have three words. So each likely encoding is scored by how
odd its reading is, and charset-normalizer settles close calls once there is enough text.
"""

import io
import re
from collections.abc import Callable
from functools import partial

# The share of odd characters above which no reading is believed.
_TOO_ODD = 0.6
_CLOSE_CALL = 0.05
_SAMPLE_BYTES = 1 << 15
_BYTES_FOR_THE_LIBRARY = 100
_OTHER_SCRIPTS = ["cp1253", "cp1255", "cp1256", "cp874", "iso8859_5"]

_FOREIGN = "[^\x00-\x7f]"
_SIGNS = "€£¥¢§©®™°±²³µ¼½¾×÷·•…–—‘’‚“”„«»¡¿ºª´№‰\xa0\xad"
_WESTERN = "àáâãäåæçèéêëìíîïñòóôõöøùúûüßœšžðþý"
_CENTRAL = "áäąâăćčçďéęěíîĺľłńňóôöőŕřśšşßťţúůüűýźžż"
_CYRILLIC = "абвгдеёжзийклмнопрстуфхцчшщъыьэюяіїєґўђјљњћџ"


def _double_byte(
    encoding: str, common: tuple[range, ...], rarer: range, least_trail: int, text: str
) -> float:
    """These encodings put punctuation and their commonest characters under known lead bytes."""
    odd = 0.0
    for character in re.findall(_FOREIGN, text):
        lead, *trail = character.encode(encoding, errors="replace")
        if len(trail) != 1 or trail[0] < least_trail:
            odd += 0.25 if "ｦ" <= character <= "ﾟ" else 1
        elif not any(lead in leads for leads in common):
            odd += 0.4 if lead in rarer else 1
    # An accent and the Latin letter after it may pair up into one character, in the middle of a word.
    return odd + 0.3 * len(re.findall(f"[a-z]{_FOREIGN}[a-z]", text))


def _alphabet(letters: str, is_latin: bool, text: str) -> float:
    odd = sum(it.lower() not in letters and it not in _SIGNS for it in re.findall(_FOREIGN, text)) + 0.0
    odd += len(re.findall(r"(?<=[^\W\d_])[£¥¢§©±³¼½¾×÷¡¿º«»‰ƒ](?=[^\W\d_])", text))
    odd += len(re.findall(r"(?<![^\W\d_])[”‰…•][^\W\d_]", text))
    odd += sum(len(it) for it in re.findall(f"[{_SIGNS.replace(chr(0xA0), '')}]{{2,}}", text))
    if not is_latin:
        # Capitals in one Cyrillic code page are other, rarer, small letters in the next.
        odd += 0.3 * len(re.findall("[цщъэюфшжх]|\\b[ыьй]|[бвгджзклмнпрстфхцчшщ]й", text.lower()))
        if not re.search(f"[{letters}]{{2}}", text.lower()):
            odd += len(re.findall(_FOREIGN, text))
    for word in re.findall(r"[^\W\d_]+", text):
        foreign = sum(it.lower() in letters for it in word)
        if not (word.islower() or word.istitle()):
            odd += foreign * (0.02 if word.isupper() else 0.5)
        # Accents sit among plain Latin letters. Other alphabets do not mix with them.
        if foreign == len(word) > 1 if is_latin else foreign < len(word):
            odd += foreign
    return odd


# In order of preference.
_ODDNESS: dict[str, Callable[[str], float]] = {
    "cp1252": partial(_alphabet, _WESTERN, True),
    "gb18030": partial(
        _double_byte, "gb18030", (range(0xA1, 0xA4), range(0xB0, 0xD8)), range(0xD8, 0xF8), 0xA1
    ),
    "cp932": partial(_double_byte, "cp932", (range(0x81, 0x84), range(0x88, 0x99)), range(0x99, 0xEB), 0x40),
    "cp1251": partial(_alphabet, _CYRILLIC, False),
    "koi8_u": partial(_alphabet, _CYRILLIC, False),
    "cp866": partial(_alphabet, _CYRILLIC, False),
    "cp950": partial(_double_byte, "cp950", (range(0xA1, 0xC7),), range(0xC9, 0xFA), 0x40),
    "cp949": partial(_double_byte, "cp949", (range(0xA1, 0xA4), range(0xB0, 0xC9)), range(0xCA, 0xFE), 0xA1),
    "euc_jp": partial(
        _double_byte, "euc_jp", (range(0xA1, 0xA6), range(0xB0, 0xD0)), range(0xD0, 0xF5), 0xA1
    ),
    "cp1250": partial(_alphabet, _CENTRAL, True),
}


def guess_encoding(stream: io.BufferedIOBase) -> str | None:
    """Decides by the lines that are not ASCII, however late they come. None if no guess beats UTF-8."""
    lines: list[bytes] = []
    while sum(map(len, lines)) < _SAMPLE_BYTES and (block := stream.read(1 << 16) + stream.readline(1 << 20)):
        if not block.isascii():
            lines += re.findall(rb"[\t -~]{0,20}[\x80-\xff][^\r\n]*", block)
    # A line in another encoding is seldom valid UTF-8, though one of a Chinese character or two may be.
    valid = sum(line.decode(errors="ignore").encode() == line for line in lines)
    guess = None if 2 * valid > len(lines) else _likeliest([line[:_SAMPLE_BYTES] for line in lines])
    return guess if 3 * valid < len(lines) or guess == "gb18030" else None


def utf16_by_nuls(head: bytes) -> str | None:
    """Digits and separators put a NUL in every other byte."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if 20 * max(even, odd) <= len(head) or 4 * min(even, odd) > max(even, odd):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _likeliest(lines: list[bytes]) -> str | None:
    """The likeliest encoding of some lines that are not ASCII, or None if no reading is plausible."""
    sample = b"\n".join(lines)
    scores = {}
    for encoding, oddness in _ODDNESS.items():
        # One damaged byte in a long sample should be reported as that, not change the guess.
        text = sample.decode(encoding, errors="replace")
        foreign, damaged = len(re.findall(_FOREIGN, text)), text.count("\ufffd")
        if 100 * damaged <= foreign:
            scores[encoding] = oddness(text.replace("\ufffd", "")) / max(foreign, 1)
    best = min(scores, key=scores.__getitem__, default=None)
    distinct_bytes = sum(map(len, set(re.findall(b"[\x80-\xff]+", sample))))
    # The library takes much Western text for Central European.
    if best not in ("cp1252", "cp1250") and distinct_bytes >= _BYTES_FOR_THE_LIBRARY:
        from charset_normalizer import from_bytes

        close = [it for it, score in scores.items() if best and score <= scores[best] + _CLOSE_CALL]
        by_alphabet = best in (None, "cp1251", "koi8_u", "cp866") or scores[best or ""] > 0.2
        match = from_bytes(sample, cp_isolation=close + _OTHER_SCRIPTS * by_alphabet).best()
        if match and (match.encoding in close or match.coherence > 0.2):
            return match.encoding
    return best if best and scores[best] <= _TOO_ODD else None
