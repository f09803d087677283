"""Renders conversations through a model's chat template, and finds the tokens of the assistant's turns.

An assistant's turn is what the model would generate: all that follows the template's generation prompt, up to and
including the first special token after the message. Each end is found by rendering the conversation again with a
change, and is checked against the whole text, so that nothing is guessed.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np
from jinja2 import Template
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchcli.core.arrays import Ints, Mask, bounds_of
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, quoted, reason
from batchcli.tokens.tokenizer import Ids, Tokenizer, TokenLists, alias

Message: TypeAlias = dict[str, Any]

ASSISTANT = "assistant"
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": ASSISTANT,
    "chatgpt": ASSISTANT,
    "bot": ASSISTANT,
    "model": ASSISTANT,
}
# Unicode keeps these characters for a program's own use. The first stands for a message while a template is probed.
# The second hides a special token that a message spells, until the template's own have been told apart from it.
_STAND_IN = "\ufdd1"
_HIDING_MARK = "\ufdd2"
# transformers knows these tags, which only mark a stretch of the text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class BadConversation(Exception):
    """One conversation can't be tokenised. The message says why, in words that follow the name of its row."""


class _Turn(NamedTuple):
    """Where an assistant's turn lies in a rendered conversation, in terms that survive tokenising."""

    opening: int  # the number of the last special token before the turn, or -1 if there is none
    heading: str  # the text from that token up to the turn
    closing: int  # the number of the special token that ends the turn


class _Rendered(NamedTuple):
    text: str
    special_count: int  # how many special tokens the text has, without the one for unknown words
    turns: list[_Turn]


def standardize(messages: Sequence[Any]) -> list[Message]:
    """Return a conversation's messages with `role` and `content`, whether they had those keys or ShareGPT's."""
    if not messages:
        raise BadConversation("the conversation has no messages")
    standard_messages = []
    for number, raw_message in enumerate(messages):
        # A column of messages has a null wherever one of them lacks a key that another has.
        members = raw_message if isinstance(raw_message, dict) else {}
        message = {key: value for key, value in members.items() if value is not None}
        if "role" not in message and "from" in message:
            speaker = str(message.pop("from")).lower()
            message |= {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message.pop("value", None)}
        if "tool_calls" in message:
            message.setdefault("content", "")
        if not (isinstance(message.get("role"), str) and isinstance(message.get("content"), str)):
            raise BadConversation(f"message {number} needs a role and a content that are text")
        standard_messages.append(message)
    return standard_messages


class ChatEncoder:
    """Tokenises conversations as transformers' `apply_chat_template` does, and marks the assistant's tokens."""

    def __init__(self, tokenizer: Tokenizer, spells_out: bool) -> None:
        """With `spells_out`, a special token that a message spells is ordinary text."""
        files = tokenizer.files
        if files.chat_template is None:
            raise InputError(
                f"{files.name} has no chat template, so it can't tokenise a list of messages",
                f"give {flag('--tokenizer')} the chat or instruct version of the model",
            )
        self._tokenizer = tokenizer
        self._spells_out = spells_out
        self._template = _compile_template(files.chat_template, files.name)
        self._rendered: list[_Rendered] = []

    def add(self, messages: list[Message], first_labelled: int = 0) -> None:
        """Render one more conversation. The assistant's turns before message `first_labelled` get no labels."""
        if self._spells_out:
            messages = [self._hide_special_tokens(message) for message in messages]
        text = self._render(messages)
        files = self._tokenizer.files
        matches = self._tokenizer.special_pattern.finditer(text)
        special_starts = [
            match.start() for match in matches if files.special_ids[match[0]] != files.unknown_id
        ]
        turns = []
        for number, message in enumerate(messages):
            if message["role"] == ASSISTANT and number >= first_labelled:
                turns.append(self._find_turn(messages, number, text, special_starts))
        self._rendered.append(_Rendered(self._reveal(text), len(special_starts), turns))

    def _render(self, messages: list[Message], asks_for_answer: bool = False) -> str:
        try:
            text: str = self._template.render(
                messages=messages,
                add_generation_prompt=asks_for_answer,
                tools=None,
                documents=None,
                **self._tokenizer.files.named_tokens,
            )
        except Exception as error:
            # A template can raise whatever its expressions can.
            raise BadConversation(f"the chat template fails on it: {reason(error)}") from error
        return text

    def _find_turn(self, messages: list[Message], number: int, text: str, special_starts: list[int]) -> _Turn:
        """Locate the assistant's message with this number in the conversation's `text`."""
        prompt = self._render(messages[:number], asks_for_answer=True)
        if not text.startswith(prompt):
            self._refuse(number, "it renders the messages before it differently once the answer follows")
        # Rendering a marker in place of the message's text shows what the template puts before and after it.
        with_stand_in = [
            *messages[:number],
            messages[number] | {"content": _STAND_IN},
            *messages[number + 1 :],
        ]
        before, found, after = self._render(with_stand_in).partition(_STAND_IN)
        content_stop = len(text) - len(after)
        if not (found and text.endswith(after) and len(prompt) <= min(len(before), content_stop)):
            self._refuse(number, "what it puts around the message depends on the message's text")
        closing = bisect_left(special_starts, content_stop)
        if closing == len(special_starts) or _follows_next_message(
            text[content_stop : special_starts[closing]], messages[number + 1 :]
        ):
            self._refuse(number, "it ends the message with no special token")
        opening = bisect_left(special_starts, len(prompt)) - 1
        heading = text[special_starts[opening] if opening >= 0 else 0 : len(prompt)]
        return _Turn(opening, self._reveal(heading), closing)

    def _refuse(self, number: int, why: str) -> NoReturn:
        name = self._tokenizer.files.name
        raise BadConversation(
            f"the chat template of {name} does not show which tokens are message {number}: {why}"
        )

    def _hide_special_tokens(self, message: Message) -> Message:
        pattern = self._tokenizer.special_pattern
        return message | {
            "content": pattern.sub(lambda match: _HIDING_MARK.join(match[0]), message["content"])
        }

    def _reveal(self, text: str) -> str:
        """Undo `_hide_special_tokens`, once the template's own special tokens have been given their aliases."""
        if not self._spells_out:
            return text
        aliased = self._tokenizer.special_pattern.sub(lambda match: alias(match[0]), text)
        return aliased.replace(_HIDING_MARK, "")

    def finish(self) -> tuple[TokenLists, Mask, Ints]:
        """Tokenise the conversations that were added.

        Return their ids, a mask of the ids that are labels, and the id of each one's last special token, or -1.
        """
        tokenizer = self._tokenizer
        tokens = tokenizer.encode([conversation.text for conversation in self._rendered])
        headings = {turn.heading for conversation in self._rendered for turn in conversation.turns}
        heading_ids = {heading: tokenizer.encode([heading]).ids for heading in headings}
        all_special_places = tokenizer.find_special(tokens.ids)
        # The token for unknown words is special too, but comes from the messages and not from the template.
        all_special_places = all_special_places[tokens.ids[all_special_places] != tokenizer.files.unknown_id]
        is_label = np.zeros(len(tokens.ids), np.bool_)
        last_special_ids = np.full(len(self._rendered), -1)
        bounds = bounds_of(tokens.lengths).tolist()
        special_bounds = all_special_places.searchsorted(bounds).tolist()
        for number, conversation in enumerate(self._rendered):
            start, stop = bounds[number : number + 2]
            special_places = all_special_places[special_bounds[number] : special_bounds[number + 1]]
            if len(special_places) != conversation.special_count:
                raise InputError(
                    f"{tokenizer.files.name} tokenises its chat template's special tokens as text"
                )
            if len(special_places):
                last_special_ids[number] = tokens.ids[special_places[-1]]
            for turn in conversation.turns:
                opening = special_places[turn.opening] if turn.opening >= 0 else start
                # A token that joins the heading's end to the answer's start belongs to the answer.
                answer_start = opening + _count_common_start(
                    heading_ids[turn.heading], tokens.ids[opening:stop]
                )
                is_label[answer_start : special_places[turn.closing] + 1] = True
        return tokens, is_label, last_special_ids


def _follows_next_message(between: str, later: Sequence[Message]) -> bool:
    """Whether the text between an answer and the next special token holds the next message already."""
    next_text = later[0]["content"].strip() if later else ""
    return bool(next_text) and next_text in between


def _count_common_start(first: Ids, second: Ids) -> int:
    """Return how many ids at the start of two arrays are equal."""
    shorter = min(len(first), len(second))
    differing = np.flatnonzero(first[:shorter] != second[:shorter])
    return int(differing[0]) if len(differing) else shorter


@lru_cache(maxsize=2)
def _compile_template(source: str, name: str) -> Template:
    """Compile a template in jinja's sandbox, with transformers' settings.

    It gets no `strftime_now`, since today's date would change the tokens from one run to the next.
    """
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    plain = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
    try:
        return environment.from_string(plain)
    except Exception as error:
        raise InputError(
            f"the chat template of {name} is not valid jinja: {quoted(reason(error))}"
        ) from error


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Return JSON in which, unlike with jinja's own filter, no character is escaped for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)
