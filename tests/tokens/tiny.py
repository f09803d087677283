"""A tiny byte-pair tokeniser, trained here, with a reference encoder that needs no library."""

import json
import random
import re
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path

from tests.support import batchcli, save

WORDS = [
    "the",
    "a",
    "cat",
    "dog",
    "sat",
    "ran",
    "on",
    "under",
    "mat",
    "tree",
    "and",
    "then",
    "slept",
    "quickly",
]
SPECIALS = ["<unk>", "<pad>", "<s>", "</s>", "<sep>", "<turn>", "<end>"]
UNK, PAD, BOS, EOS, SEP, TURN, END = range(len(SPECIALS))
CHAT = (
    "{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def sentences(count, seed=0, most=12):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, most))) for _ in range(count)]


def merge(symbols, pair):
    merged = []
    for symbol in symbols:
        if merged and (merged[-1], symbol) == pair:
            merged[-1] += symbol
        else:
            merged.append(symbol)
    return merged


@cache
def train():
    """Return the vocabulary and the merges: the commonest pair of symbols, twenty times over."""
    words = [list(word) for sentence in sentences(50) for word in sentence.split()]
    merges = []
    for _ in range(20):
        ((pair, _),) = Counter(pair for word in words for pair in pairwise(word)).most_common(1)
        merges.append(pair)
        words = [merge(word, pair) for word in words]
    tokens = dict.fromkeys([*SPECIALS, *"abcdefghijklmnopqrstuvwxyz<>/ \n", *map("".join, merges)])
    return {token: id for id, token in enumerate(tokens)}, merges


def encode(text, specials=True):
    """Return the ids of a text. Each white space is a token, and without `specials`, <s> is ordinary text."""
    vocabulary, merges = train()
    ids = []
    for piece in re.split(f"({'|'.join(SPECIALS)})", text) if specials else [text]:
        if specials and piece in SPECIALS:
            ids.append(vocabulary[piece])
            continue
        for word in re.findall(r"\s|\S+", piece):
            symbols = list(word)
            for pair in merges:
                symbols = merge(symbols, pair)
            ids += [vocabulary.get(symbol, UNK) for symbol in symbols]
    return ids


def save_tokenizer(folder="tok", framed=False, extra_tokens=0, **settings):
    """Write the tokeniser. A `framed` one puts special tokens around a text, as BERT's does."""
    vocabulary, merges = train()
    vocabulary = vocabulary | {f"x{number}": len(vocabulary) + number for number in range(extra_tokens)}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": token, **flags} for id, token in enumerate(SPECIALS)],
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"Regex": r"\s"},
            "behavior": "Isolated",
            "invert": False,
        },
        "post_processor": {"type": "BertProcessing", "cls": ["<s>", BOS], "sep": ["<sep>", SEP]}
        if framed
        else None,
        "decoder": None,
        "model": {"type": "BPE", "unk_token": "<unk>", "vocab": vocabulary, "merges": merges},
    }
    save(json.dumps(definition), f"{folder}/tokenizer.json")
    defaults = {"pad_token": "<pad>", "eos_token": None if framed else "</s>", "chat_template": CHAT}
    save(json.dumps(defaults | settings), f"{folder}/tokenizer_config.json")
    return folder


def save_records(records, name="data.jsonl"):
    """Write records as JSON Lines. A bare text is a record with the key `text`."""
    lines = (json.dumps(record if isinstance(record, dict) else {"text": record}) for record in records)
    return save("".join(f"{line}\n" for line in lines), name)


def tokenize(records, *arguments):
    """Run split on these records, with the tokeniser in `tok`, which is made if it is not there."""
    if not Path("tok").exists():
        save_tokenizer()
    return batchcli("split", save_records(records), "--tokenizer", "tok", *arguments)


def columns(result):
    """Return each feature's values over all batches."""
    return dict(zip(result.columns, map(list, zip(*result.rows, strict=True)), strict=True))
