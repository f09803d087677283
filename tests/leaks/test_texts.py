"""--near and --overlap, against answers by brute force."""

import json
import random
import re
import string
from functools import cache
from itertools import combinations

import pytest

from tests.support import batchcli, save, tuned

RNG = random.Random(0)
LATIN = ["".join(RNG.choices(string.ascii_lowercase, k=RNG.randint(2, 8))) for _ in range(3000)]
CHINESE = [chr(0x4E00 + number) for number in range(2000)]


@cache
def pieces(text):
    text = " ".join(text.lower().split())
    return frozenset(text[start : start + 5] for start in range(max(len(text) - 4, 1)))


def similarity(first, second):
    return len(pieces(first) & pieces(second)) / len(pieces(first) | pieces(second))


def make_pairs(words, separator, count, seed):
    """Return texts, and a copy of each with a few words changed."""
    rng = random.Random(seed)
    originals = []
    copies = []
    for _ in range(count):
        text = rng.choices(words, k=rng.choice([4, 15, 60]))
        originals.append(separator.join(text))
        for _ in range(rng.randint(0, len(text) // 5)):
            text[rng.randrange(len(text))] = rng.choice(words)
        copies.append(separator.join(text))
    return originals, copies


def kept_rows(texts, *options):
    return batchcli("split", save({"text": texts}), *options).flat("indices")


@pytest.mark.parametrize("threshold", [0.5, 0.8, 0.9])
@pytest.mark.parametrize(("words", "separator"), [(LATIN, " "), (CHINESE, "")], ids=["latin", "chinese"])
def test_no_false_pair_and_nearly_every_true_one(words, separator, threshold):
    originals, copies = make_pairs(words, separator, 1000, seed=1)
    scores = list(map(similarity, originals, copies))
    kept = set(kept_rows(originals + copies, "--dedupe", "--near", f"text={threshold}"))
    assert kept >= set(range(1000)) | {1000 + row for row, score in enumerate(scores) if score < threshold}
    clear = [1000 + row for row, score in enumerate(scores) if threshold + 0.05 <= score]
    assert len(kept.intersection(clear)) <= len(clear) // 100


def test_case_spaces_and_short_texts():
    texts = ["The  cat sat", "the cat\nsat ", "ab", "AB ", "abc", "", " ", None, "é", "e\u0301"]
    table = {"text": texts, "id": range(len(texts))}
    assert batchcli("split", save(table), "--dedupe", "--near", "text").flat("indices") == [
        0,
        2,
        4,
        5,
        6,
        7,
        8,
    ]


def test_the_threshold_itself_counts():
    texts = ["abcdefghijklm", "abcdefghijklx"]
    assert similarity(*texts) == 0.8
    assert [kept_rows(texts, "--dedupe", "--near", rule) for rule in ("text", "text=.81")] == [[0], [0, 1]]


def test_the_earliest_in_time_stays():
    table = {"text": ["the same text!", "the same text"], "t": [2, 1]}
    assert batchcli("split", save(table), "--dedupe", "--near", "text", "--time", "t").flat("indices") == [1]


def test_one_result_whatever_the_workers_the_memory_and_the_kernel():
    originals, copies = make_pairs(LATIN + CHINESE + ["😀"], " ", 150, seed=2)
    table = save({"text": originals + copies + [f"template {number}" for number in range(400)]})
    for options in (["--dedupe"], ["--splits", "a=.5,b=.5", "--seed", 0]):
        expected = batchcli("split", table, "--near", "text=.6", *options, "-j", 1).stdout
        with tuned(chunk_bytes=2000, spill_bytes=5000, fast_paths=False):
            assert batchcli("split", table, "--near", "text=.6", *options, "-j", 3).stdout == expected


def test_a_holdout_keeps_similar_rows_and_groups_together():
    originals, copies = make_pairs(LATIN, " ", 120, seed=3)
    texts = originals + copies + [text + " again" for text in copies]
    users = [row // 2 for row in range(len(texts))]
    table = save({"text": texts, "user": users})
    result = batchcli(
        "split", table, "--near", "text", "--group", "user", "--splits", "a=.5,b=.5", "--seed", 0
    )
    split_of = {row: batch["split"] for batch in result.batches for row in batch["indices"]}
    assert len(split_of) == len(texts)
    assert 150 <= list(split_of.values()).count("a") <= 210
    for first, second in combinations(range(len(texts)), 2):
        if users[first] == users[second] or similarity(texts[first], texts[second]) >= 0.85:
            assert split_of[first] == split_of[second]


def test_a_pair_is_found_among_many_texts_of_one_template():
    rng = random.Random(4)
    template = " ".join(rng.choices(LATIN, k=40))
    texts = [f"{template} {' '.join(rng.choices(LATIN, k=12))}" for _ in range(1500)]
    assert kept_rows([*texts, *(text + "!" for text in texts[:100])], "--dedupe", "--near", "text") == list(
        range(1500)
    )


@pytest.mark.slow
def test_nearly_every_pair_is_found_among_texts_that_are_all_almost_similar():
    generator = random.Random(0)
    slots = range(2, 60, 12)

    def make_word():
        return "".join(generator.choices(string.ascii_lowercase, k=generator.randint(4, 8)))

    def refill(words, places):
        return [make_word() if place in places else word for place, word in enumerate(words)]

    template = [make_word() for _ in range(60)]
    forms = [refill(template, slots) for _ in range(12_000)]
    variants = [refill(form, generator.sample(slots, 3)) for form in forms[:2000]]
    texts = [" ".join(words) for words in forms + variants]
    copies = {12_000 + row for row in range(2000) if similarity(texts[row], texts[12_000 + row]) >= 0.85}
    assert len(copies) > 1000
    assert len(copies & set(kept_rows(texts, "--dedupe", "--near", "text"))) <= len(copies) / 100


def test_between_tables_repeats_within_the_input_stay():
    save({"question": ["what is the capital of france?", None]}, "bench.parquet")
    texts = ["own text", "What is the capital of France", "own text"]
    assert kept_rows(texts, "--not-in", "bench.parquet", "--near", "text:question") == [0, 2]
    result = batchcli("check", "data.parquet", "bench.parquet", "--near", "text:question", "--json")
    (found,) = json.loads(result.stdout)["checks"]
    (example,) = found["examples"]
    assert (result.code, example["row"], example["match_row"]) == (1, 0, 1)
    assert example["similarity"] == round(similarity(texts[1], "what is the capital of france?"), 4)


def share_a_passage(document, question, length):
    first, second = (re.findall("[a-z0-9]+|[\u4e00-\u9fff]", text.lower()) for text in (document, question))
    length = min(length, len(second))
    if length < 6:
        return first == second != []
    runs = {tuple(first[start : start + length]) for start in range(len(first) - length + 1)}
    return any(tuple(second[start : start + length]) in runs for start in range(len(second) - length + 1))


@pytest.mark.parametrize("length", [7, 13])
def test_overlap_finds_exactly_the_rows_that_share_a_passage(length):
    rng = random.Random(length)
    words = LATIN[:40] + CHINESE[:10]
    questions = [rng.choices(words, k=rng.randint(1, 20)) for _ in range(40)]
    documents = []
    for _ in range(150):
        question = rng.choice(questions)
        quoted = question[rng.choice([0, 0, 1]) : rng.choice([99, 99, length, length - 1])]
        around = [rng.choices(words, k=rng.choice([0, 0, 9])) for _ in range(2)]
        documents.append(rng.choice([" ", ", ", "\n- "]).join([*around[0], *quoted, *around[1]]).title())
    questions = [" ".join(question) + "?" for question in questions]
    save({"question": questions}, "bench.parquet")
    shared = [
        [share_a_passage(document, question, length) for question in questions] for document in documents
    ]
    with tuned(chunk_bytes=1000):
        kept = kept_rows(documents, "--not-in", "bench.parquet", "--overlap", f"text:question={length}")
        batchcli(
            "check",
            "data.parquet",
            "bench.parquet",
            "--overlap",
            f"text:question={length}",
            "-O",
            "found.jsonl",
        )
    assert kept == [row for row, found in enumerate(shared) if not any(found)]
    assert 20 < len(kept) < 130
    with open("found.jsonl") as lines:
        found = {record["row"]: record["match_row"] for record in map(json.loads, lines)}
    assert found == {row: own.index(True) for row, own in enumerate(zip(*shared, strict=True)) if any(own)}


def test_overlap_in_scripts_without_spaces_and_its_count_of_short_texts():
    save({"text": ["中国的首都是哪里？", "Why not?", "Don't you know who wrote it?"]}, "bench.parquet")
    texts = [
        "请问：中国的首都是哪里呢",
        "why not",
        "and why not",
        "Q:don\u2019t you know who wrote it",
        "中国的首都",
    ]
    result = batchcli("split", save({"text": texts}), "--not-in", "bench.parquet", "--overlap", "text")
    assert result.flat("indices") == [2, 4]
    assert "1 text of fewer than 6 words" in result.stderr


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--near", "text"], "needs --dedupe, --not-in or a holdout"),
        (["--overlap", "text"], "needs --not-in"),
        (["--near", "text", "--splits", "a=.5,b=.5", "--split-order", "hash"], "could join two groups"),
        (["--near", "text", "--splits", "a=.5,b=.5", "--time", "t"], "can't keep similar rows in one split"),
    ],
)
def test_calls_that_have_no_meaning(options, phrase):
    batchcli("split", save({"text": ["a"], "t": [1]}), *options).fails(2, phrase)


@pytest.mark.parametrize(("speaker", "content"), [("role", "content"), ("from", "value")])
def test_chats_are_searched_without_their_system_messages(speaker, content):
    system = {speaker: "system", content: " ".join(LATIN[:300])}
    question = " ".join(LATIN[300:320])
    prompts = [f"Answer this: {question}", "Say hello", "Name a fruit", "say  HELLO"]
    chats = [
        [system, {speaker: "user", content: prompt}, {speaker: "gpt", content: None}] for prompt in prompts
    ]
    lines = [json.dumps({"n": number, "chat": chat}) for number, chat in enumerate([*chats, None])]
    save("\n".join(lines), "chats.jsonl")
    save(json.dumps({"question": question}), "quiz.jsonl")

    def kept(*options):
        result = batchcli("split", "chats.jsonl", *options, "-f", "jsonl")
        return [json.loads(line)["n"] for line in result.stdout.splitlines()]

    assert kept("--not-in", "quiz.jsonl", "--overlap", "chat:question") == [1, 2, 3, 4]
    assert kept("--dedupe", "--near", "chat") == [0, 1, 2, 4]
