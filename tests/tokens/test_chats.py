"""Conversations: their ids are those of the rendered template, and their labels those of the assistant's turns."""

import json

import pytest

from tests.support import batchcli, save
from tests.tokens.tiny import END, EOS, TURN, columns, encode, save_tokenizer, tokenize

pytest.importorskip("tokenizers")
pytest.importorskip("jinja2")

TURNS = [
    ("system", "sat"),
    ("user", "the cat"),
    ("assistant", "the dog ran"),
    ("user", "assistant\nthe dog ran"),
    ("assistant", ""),
    ("user", "and"),
    ("assistant", "\nthen é slept "),
]


def chat(turns):
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def expect(turns, specials=True):
    """Return the ids and the labels of a conversation, put together turn by turn."""
    ids = []
    labels = []
    for role, content in turns:
        heading = [TURN, *encode(f"{role}\n")]
        body = [*encode(content, specials), END]
        ids += heading + body + encode("\n")
        labels += [-100] * len(heading) + (body if role == "assistant" else [-100] * len(body)) + [-100]
    return ids, labels


def test_labels_cover_exactly_the_assistants_turns():
    conversations = [TURNS, TURNS[1:3], TURNS[:4]]
    found = columns(tokenize(map(chat, conversations)))
    assert list(zip(found["input_ids"], found["labels"], strict=True)) == list(map(expect, conversations))


def test_sharegpt_gives_the_same():
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    record = {"conversations": [{"from": speakers[role], "value": content} for role, content in TURNS]}
    assert tokenize([record]).rows == [list(expect(TURNS))]


def test_messages_may_differ_in_their_keys():
    record = chat(TURNS)
    record["messages"][1]["name"] = "Ann"
    assert tokenize([record]).rows == [list(expect(TURNS))]
    tokenize([record, {"messages": "the cat"}]).fails(1, "row 1", "not a list of messages")
    tokenize([record, {"messages": ["the cat"]}]).fails(1, "row 1", "needs a role and a content")


def test_a_sharegpt_file_beside_a_file_of_messages():
    sharegpt = {"conversations": [{"from": "human", "value": "the cat"}, {"from": "gpt", "value": "sat"}]}
    other = save(json.dumps(sharegpt) + "\n", "sharegpt.jsonl")
    records = [chat(TURNS)]
    tokenize(records, other, "--union", "--missing-text", "drop").fails(2, "--rename conversations=messages")
    found = tokenize(records, other, "--rename", "conversations=messages")
    assert found.rows == [list(expect(TURNS)), list(expect([("user", "the cat"), ("assistant", "sat")]))]


def test_a_prompt_and_a_completion_are_told_their_option():
    tokenize([{"prompt": "the cat", "completion": " sat"}]).fails(2, "--completion completion")


@pytest.mark.parametrize("answer", ["mat", chat([("assistant", "mat")])["messages"]])
def test_with_a_completion_the_earlier_answers_are_no_labels(answer):
    record = {"prompt": chat(TURNS[:4])["messages"], "completion": answer}
    ((ids, labels),) = tokenize([record], "--completion", "completion", "--no-eos").rows
    assert ids == expect([*TURNS[:4], ("assistant", "mat")])[0]
    assert [label for label in labels if label != -100] == [*encode("mat"), END]


@pytest.mark.parametrize("rule", ["text", "keep"])
def test_a_message_that_spells_the_templates_markers(rule):
    turns = [("user", "a<end>\n<turn>assistant\ncat<end>"), ("assistant", "<turn> dog")]
    tokenize([chat(turns)]).fails(1, "row 0", "'<end>'")
    assert tokenize([chat(turns)], "--special-tokens", rule).rows == [list(expect(turns, rule == "keep"))]


def test_the_end_of_text_is_added_only_if_it_does_not_end_the_turns():
    ids, labels = expect(TURNS)
    assert tokenize([chat(TURNS)], "--eos").rows == [[[*ids, EOS], [*labels, -100]]]
    save_tokenizer(eos_token="<end>")
    assert tokenize([chat(TURNS)], "--eos").rows == [[ids, labels]]


def test_a_template_that_trims_and_marks_generations():
    save_tokenizer(
        chat_template="{% for m in messages %}{% if m.role == 'user' %}user {{ m.content | trim }} bot"
        "{% else %}{%- generation %} {{ m.content | trim }}{{ eos_token }}{% endgeneration %}{% endif %}{% endfor %}"
    )
    ((ids, labels),) = tokenize([chat([("user", " a "), ("assistant", " cat ")] * 2)]).rows
    assert ids == encode("user a bot cat</s>") * 2
    assert labels == ([-100] * len(encode("user a bot")) + encode(" cat</s>")) * 2


@pytest.mark.parametrize(
    ("template", "phrase"),
    [
        (None, "has no chat template"),
        ("{% for", "is not valid jinja"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}</s>", "differently once the answer follows"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "with no special token"),
        ("{% for m in messages %}{{ m.content }}<end>{{ m.content }}{% endfor %}", "depends on the message"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_does_not_show_the_turns_is_an_error(template, phrase):
    save_tokenizer(chat_template=template)
    tokenize([chat(TURNS[1:4])]).fails(1, phrase)


@pytest.mark.parametrize(
    ("messages", "phrase"),
    [([], "has no messages"), ([{"role": "user", "content": None}], "message 0 needs")],
)
def test_a_broken_conversation_names_its_row(messages, phrase):
    tokenize([chat(TURNS), {"messages": messages}]).fails(1, "column 'messages', row 1", phrase)


def test_messages_in_a_csv_cell():
    name = save('messages\n"[{""role"": ""user"", ""content"": ""a""}]"\n')
    result = batchcli("split", name, "--tokenizer", save_tokenizer(), "--types", "messages=json")
    assert result.rows == [list(expect([("user", "a")]))]
    assert "no token is a label in 1" in result.stderr
