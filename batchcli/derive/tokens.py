"""--tokenizer: the columns `input_ids`, `labels` and `token_type_ids`, from texts or from conversations.

Each text is tokenised bare, and a row is then put together from *segments*: its texts, and the special tokens around
them. Truncation shortens the texts' segments, so the closing tokens stay and the lost tokens can be counted.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from batchcli.core import prices, text
from batchcli.core.arrays import Ints, Mask, bounds_of, positions_within
from batchcli.core.arrow_types import is_json, is_list, is_text, working_type
from batchcli.core.column import TEXT_AFTER, TEXT_BEFORE, Column
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import flag, format_bytes, listed, quoted
from batchcli.core.passes import source_bytes
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.core.value_text import unwrap_values
from batchcli.derive.derivation import Derivation, Placement
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions
from batchcli.plan.token_options import IGNORED_LABEL, INPUT_IDS, TOKEN_LABELS, TOKEN_TYPES
from batchcli.tokens.loading import TokenizerFiles, require_package
from batchcli.tokens.tokenizer import IS_COMPILED, Frame, Ids, Tokenizer, TokenLists, load_tokenizer

# For each row, how many tokens truncation has cut from it. It is null for a row that has no text.
LOST_TOKENS = Column(pa.field("\0lost tokens", pa.int64()))
# For each row that has labels, whether any of them counts in the loss.
HAS_LABELS = Column(pa.field("\0has labels", pa.bool_()))

_CHAT_COLUMNS = ("messages", "conversations")
_DEFAULT_COLUMNS = ("text", *_CHAT_COLUMNS)
# From this size on, the older and slower version of the tokenizers library is worth a note.
_LARGE_INPUT = 100 << 20


def tokenize(
    table: Table, source: InputOptions, order: OrderOptions, output: OutputOptions, context: Context
) -> Derivation:
    """Choose the columns to tokenise, and return how to compute their tokens."""
    files: TokenizerFiles = order.tokenizer_files
    if context.tuning.owns_process:
        # The run's own threads keep the cores busy, and --num-workers must be able to limit them.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    context.budget.reserve(prices.tokenizer(files.name, len(files.definition), context.threads))
    if source.union and not order.tokenize:
        _refuse_two_chat_columns(table)
    inputs = _choose_inputs(table, order)
    is_chat = _holds_messages(inputs[0])
    if is_chat:
        require_package("jinja2")
    joins_passages = _joins_passages(table, order, output, context)
    recipe = _Recipe(
        files=files,
        names=[column.name for column in inputs],
        are_json=[is_json(column.type) for column in inputs],
        is_chat=is_chat,
        joins_passages=joins_passages,
        has_completion=order.completion is not None,
        frame=_find_frame(order, len(inputs), is_chat),
        eos_id=_choose_eos(order, output),
        special_tokens=order.special_tokens,
        # Ids that go straight to a token file wait in half the room, where they fit.
        id_type="uint16" if order.is_token_file and files.vocabulary_size <= 1 << 16 else "int32",
        drops_missing=order.missing_text == "drop",
        truncates_to=order.row_token_cap if order.oversize == "truncate" else None,
        longest_text=context.budget.longest_record
        * prices.RECORD_COPIES
        // prices.tokenizing_factor(IS_COMPILED),
    )
    recipe.check_cap(order.row_token_cap)
    outputs = recipe.list_outputs()
    output_names = {column.name for column in outputs}
    if clashes := [column.name for column in table.columns if column.name in output_names]:
        raise OptionError(
            f"{flag('--tokenizer')} adds {listed(clashes)}, which the input has",
            f"give the input's column another name with {flag('--rename', f'{clashes[0]}=NAME')}",
        )
    if order.is_token_file and any(column.name == TOKEN_LABELS for column in outputs):
        context.warn(
            f"a token file holds only the ids, without the {quoted(TOKEN_LABELS)} that mask the prompts, so a model "
            "would learn the prompts too; Parquet and JSON Lines keep both"
        )
    if not IS_COMPILED and source_bytes(table.source) > _LARGE_INPUT:
        context.note("version 1 of the tokenizers package is many times faster: pip install 'tokenizers>=1'")
    if joins_passages:
        inputs += [TEXT_BEFORE, TEXT_AFTER]
    return Derivation(inputs, outputs, recipe.compute, Placement.INSTEAD, activity="tokenising")


def _joins_passages(table: Table, order: OrderOptions, output: OutputOptions, context: Context) -> bool:
    """Whether each passage of a file is followed by the next one in the output, so that nothing may come between."""
    if not (table.provenance.has_passages and order.writes_only_tokens) or order.completion is not None:
        return False
    is_in_order = order.drawer_name == "sequential" and order.cutter_name == "in_order" and not order.shuffle
    may_drop_text = order.dedupe or order.dedupe_by or order.not_in or order.near or order.row_token_cap
    # Ranks take rows in turn, and Megatron shuffles the sequences that its index lists.
    is_reordered_later = order.seq_len is None and (
        (order.world_size or 1) > 1 or output.format == "megatron"
    )
    stays_in_order = is_in_order and not (may_drop_text or is_reordered_later)
    if stays_in_order and (not order.split_names or (order.splits and order.split_order == "source")):
        return True
    other_way = (
        f"{flag('--split-order source')} cuts the text in one place instead"
        if stays_in_order and order.splits
        else f"{flag('--input-format files')} keeps each file whole"
    )
    context.note(f"passages of about 4 KB may be parted, so each is a document of its own; {other_way}")
    return False


def _refuse_two_chat_columns(table: Table) -> None:
    """Refuse inputs that name their conversations differently, since only one of the columns would be tokenised."""
    names = [column.name for column in table.columns if column.name.lower() in _CHAT_COLUMNS]
    if len(names) > 1:
        raise OptionError(
            f"the inputs have conversations in both {quoted(names[0])} and {quoted(names[1])}",
            f"{flag('--rename', f'{names[1]}={names[0]}')} makes them one column, "
            f"and {flag('--tokenize')} picks one",
        )


def _choose_inputs(table: Table, order: OrderOptions) -> list[Column]:
    """Return the columns of --tokenize and then that of --completion, after checking their types."""
    by_name = {column.name: column for column in table.columns}
    finder = ColumnFinder(list(by_name), unnumbered=table.unnumbered)
    completion = [] if order.completion is None else [finder.one(flag("--completion"), order.completion)]
    names = finder.all(flag("--tokenize"), order.tokenize)
    if not names:
        defaults = ("prompt", *_DEFAULT_COLUMNS) if completion else _DEFAULT_COLUMNS
        names = [name for default in defaults for name in by_name if name.lower() == default][:1]
    if not names and {"prompt", "completion"} <= set(map(str.lower, by_name)):
        raise OptionError(
            "the input has a 'prompt' and a 'completion', and no column 'text' or 'messages'",
            f"{flag('--completion completion')} tokenises both, and leaves the prompt out of the loss",
        )
    if not names:
        candidates = [
            column.name for column in table.columns if _holds_text(column) or _holds_messages(column)
        ]
        raise OptionError(
            f"the input has no column 'text' or 'messages', so name the one to tokenise with {flag('--tokenize')}",
            f"the columns of text are {listed(candidates)}" if candidates else "",
        )
    inputs = [by_name[name] for name in dict.fromkeys([*names, *completion])]
    # There are fewer inputs than names if one column was named twice.
    if len(inputs) > 2 or len(inputs) < len(names) + len(completion):
        raise OptionError(
            f"{flag('--tokenize')} takes two columns, or one and another as {flag('--completion')}",
            "to make one prompt of several columns, join them first" if len(inputs) > 2 else "",
        )
    for column in inputs:
        _check_input(column, may_be_chat=len(names) == 1 and _holds_messages(inputs[0]))
    return inputs


def _check_input(column: Column, may_be_chat: bool) -> None:
    """Refuse a column that can't be tokenised, or one that is named like a conversation but holds plain text."""
    name = column.name
    if column.refusal:
        raise InputError(column.refusal)
    if not (may_be_chat if _holds_messages(column) else _holds_text(column)):
        raise OptionError(
            f"column {quoted(name)} holds {column.type}, but {flag('--tokenizer')} needs text, or one list of messages",
            "" if pa.types.is_nested(column.type) else f"{flag('--types', f'{name}=text')} reads it as text",
        )
    if name.lower() in _CHAT_COLUMNS and not (_holds_messages(column) or column.is_forced):
        raise OptionError(
            f"column {quoted(name)} is text, and not a list of messages",
            f"pass {flag('--types', f'{name}=json')}, or {flag('--types', f'{name}=text')} to tokenise it as it is",
        )


def _holds_text(column: Column) -> bool:
    type = unwrap_values(pa.nulls(0, working_type(column.type))).type
    return is_text(type) or bool(pa.types.is_null(type))


def _holds_messages(column: Column) -> bool:
    """Whether a column holds conversations. Messages that differ in their keys have no Arrow type, and stay JSON."""
    if is_json(column.type):
        return column.name.lower() in _CHAT_COLUMNS
    return is_list(column.type) and pa.types.is_struct(column.type.value_type)


def _choose_eos(order: OrderOptions, output: OutputOptions) -> int | None:
    """Return the id that must end each row, or None if none must."""
    files: TokenizerFiles = order.tokenizer_files
    by_default = order.writes_only_tokens or output.concat or order.completion is not None
    if not (by_default if order.eos is None else order.eos):
        return None
    eos_id = files.id_of("eos")
    # A tokeniser such as BERT's ends each text with a separator of its own.
    is_closed_anyway = order.eos is None and order.completion is None and _load(order).frame(1).pieces[-1]
    if eos_id is None and not is_closed_anyway:
        raise OptionError(
            f"{files.name} names no end-of-text token to end each text with",
            f"set eos_token in its tokenizer_config.json, or pass {flag('--no-eos')}",
        )
    return eos_id


def count_framing_tokens(table: Table, order: OrderOptions, output: OutputOptions) -> tuple[int, int]:
    """Return how many special tokens start and end a tokenised row, if each piece of a split row needs them too."""
    if TOKEN_LABELS in next(iter(table.stand_ins.values()), ()):
        return 0, 0
    if len(table.stand_ins) > 1:
        raise OptionError(f"{flag('--oversize split')} can't divide a pair of texts; use truncate or drop")
    opening, closing = _load(order).frame(1).pieces
    ends_with_frame = _choose_eos(order, output) in (None, *closing[-1:])
    return len(opening), len(closing) if ends_with_frame else 0


def _load(order: OrderOptions) -> Tokenizer:
    return load_tokenizer(order.tokenizer_files, spells_out=order.special_tokens == "text")


def _find_frame(order: OrderOptions, column_count: int, is_chat: bool) -> Frame:
    """Return the special tokens that go around each row's texts. A chat template writes its own."""
    if is_chat:
        return Frame([[], []], [[], []], [0])
    if order.completion is None:
        return _load(order).frame(column_count)
    frame = _load(order).frame(1)
    # A completion continues its prompt, so nothing comes between them.
    return Frame([frame.pieces[0], [], []], [frame.piece_types[0], [], []], [0, 0])


@record
class _Segment:
    """One stretch of each row of a chunk."""

    tokens: TokenLists
    is_label: Mask | bool = False  # for each token, or for all
    types: Ids | int = 0

    @classmethod
    def repeat(cls, ids: Sequence[int], types: Sequence[int], is_in_row: Mask) -> "_Segment":
        """Return a segment with the same special tokens in each of the marked rows."""
        count = int(is_in_row.sum())
        tokens = TokenLists(np.tile(np.array(ids, np.int32), count), is_in_row * len(ids))
        return cls(tokens, types=np.tile(np.array(types, np.int32), count))

    def truncate(self, lengths: Ints) -> "_Segment":
        """Return the segment with only the first `lengths` tokens of each row."""
        is_kept = positions_within(self.tokens.lengths) < np.repeat(lengths, self.tokens.lengths)
        is_label = self.is_label if isinstance(self.is_label, bool) else self.is_label[is_kept]
        return replace(self, tokens=TokenLists(self.tokens.ids[is_kept], lengths), is_label=is_label)

    def drop_first(self, counts: Ints) -> "_Segment":
        """Return a segment that has no labels of its own without the first `counts` tokens of each row."""
        lengths = self.tokens.lengths
        is_kept = positions_within(lengths) >= np.repeat(counts, lengths)
        return replace(self, tokens=TokenLists(self.tokens.ids[is_kept], np.maximum(lengths - counts, 0)))

    def ends_with(self, id: int) -> Mask:
        """Return, for each row, whether this id is its last."""
        lengths = self.tokens.lengths
        ends = np.zeros(len(lengths), np.bool_)
        ends[lengths > 0] = self.tokens.ids[np.cumsum(lengths)[lengths > 0] - 1] == id
        return ends


@record
class _Recipe:
    """How to tokenise a chunk. It holds no library object, so that it can be sent to a cluster."""

    files: TokenizerFiles
    names: Sequence[str]  # of the input columns
    are_json: Sequence[bool]  # for each input column, whether its values are JSON text
    is_chat: bool
    joins_passages: bool  # whether the input columns end with `TEXT_BEFORE` and `TEXT_AFTER`
    has_completion: bool
    frame: Frame
    eos_id: int | None
    special_tokens: str | None
    id_type: str
    drops_missing: bool
    truncates_to: int | None
    longest_text: int  # in bytes, that can be tokenised within the memory limit

    @property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.files, spells_out=self.special_tokens == "text")

    @property
    def _has_labels(self) -> bool:
        return self.is_chat or self.has_completion

    @property
    def _has_types(self) -> bool:
        if self.files.has_token_types is None:
            return any(self.frame.text_types)
        return self.files.has_token_types and len(self.names) == 2 and not self._has_labels

    @property
    def _adds_eos(self) -> bool:
        return self.eos_id is not None and list(self.frame.pieces[-1][-1:]) != [self.eos_id]

    def list_outputs(self) -> list[Column]:
        types = {INPUT_IDS: self.id_type}
        if self._has_types:
            types[TOKEN_TYPES] = "int32"
        if self._has_labels:
            types[TOKEN_LABELS] = "int32"
        lists = [Column(pa.field(name, pa.list_(pa.type_for_alias(type)))) for name, type in types.items()]
        return [*lists, LOST_TOKENS, HAS_LABELS]

    def check_cap(self, cap: int | None) -> None:
        """Refuse a cap on a row's tokens that the special tokens alone would fill."""
        special_count = sum(map(len, self.frame.pieces)) + self._adds_eos
        if cap is not None and cap <= special_count:
            raise OptionError(
                f"a cap of {cap} tokens leaves no room for text beside {special_count} special tokens"
            )

    def compute(self, arrays: list[pa.Array], row_ids: Ints) -> list[pa.Array]:
        """Return the output columns for a chunk. A row that has no text, and may be dropped, gets empty lists."""
        # After the columns of `names`, passages have two more: the text before them and the text after.
        arrays = list(map(unwrap_values, arrays))
        has_text = self._find_rows_with_text(arrays[: len(self.names)], row_ids)
        if not has_text.all():
            arrays = [array.filter(pa.array(has_text)) for array in arrays]
        if self.joins_passages:
            segments = self._encode_passages(arrays, row_ids[has_text])
            lost_counts = np.zeros(len(arrays[0]), np.int64)
        else:
            encode = self._encode_conversations if self.is_chat else self._encode_texts
            segments, lost_counts = self._add_special_tokens(*encode(arrays, row_ids[has_text]))

        row_lengths = sum(segment.tokens.lengths for segment in segments)
        bounds = bounds_of(_spread(row_lengths, has_text))
        ids = _interleave(segments, [segment.tokens.ids for segment in segments], self.id_type)
        flat_columns = [ids]
        has_labels = np.ones(len(has_text), np.bool_)
        if self._has_types:
            flat_columns.append(_interleave(segments, [segment.types for segment in segments], np.int32))
        if self._has_labels:
            is_label = _interleave(segments, [segment.is_label for segment in segments], np.bool_)
            flat_columns.append(np.where(is_label, ids, np.int32(IGNORED_LABEL)))
            has_labels = np.diff(bounds_of(is_label)[bounds]) > 0
        columns = [
            pa.LargeListArray.from_arrays(text.from_numpy(bounds), text.from_numpy(items))
            for items in flat_columns
        ]
        # These match `list_outputs`: the lists, then LOST_TOKENS, which is null for a row with no text, and
        # HAS_LABELS.
        return [*columns, pa.array(_spread(lost_counts, has_text), mask=~has_text), pa.array(has_labels)]

    def _find_rows_with_text(self, arrays: list[pa.Array], row_ids: Ints) -> Mask:
        """Return a mask of the rows that have a value in every input.

        Any other row is an error, unless it may be dropped.
        """
        has_text = np.ones(len(row_ids), np.bool_)
        for name, array in zip(self.names, arrays, strict=True):
            if not array.null_count:
                continue
            has_text &= text.as_mask(array.is_valid())
            if not self.drops_missing:
                raise InputError(
                    f"column {quoted(name)}, row {row_ids[has_text.argmin()]}: there is no text to tokenise",
                    f"{flag('--missing-text drop')} leaves such rows out",
                )
        return has_text

    def _encode_texts(self, arrays: list[pa.Array], row_ids: Ints) -> tuple[list[_Segment], Mask]:
        """Return a segment for each column of text, and which rows end with the end-of-text token already."""
        segments = []
        for position, (name, array) in enumerate(zip(self.names, arrays, strict=True)):
            array = array.cast(text.TEXT)
            self._check_sizes(text.byte_lengths(array), name, row_ids)
            texts = array.to_pylist()
            if self.are_json[position]:
                texts = _decode_json_texts(texts, name, row_ids)
            tokens = self._tokenizer.encode(texts)
            if self.special_tokens is None:
                self._refuse_special_tokens(tokens, texts, name, row_ids)
            is_completion = self.has_completion and position == 1
            segments.append(_Segment(tokens, is_completion, self.frame.text_types[position]))
        if self.eos_id is None or self.frame.pieces[-1]:
            return segments, np.zeros(len(row_ids), np.bool_)
        return segments, segments[-1].ends_with(self.eos_id)

    def _encode_passages(self, arrays: list[pa.Array], row_ids: Ints) -> list[_Segment]:
        """Return the segments of passages, which together have the ids of their whole file.

        A token may span a border, or depend on the text beyond it. So a passage is tokenised along with some text on
        each side. It starts after as many tokens as the text before it has alone, and ends where the next one starts.
        """
        passages, before, after = arrays
        (with_context,), has_eos = self._encode_texts([text.concat(before, passages, after)], row_ids)
        next_heads = after.to_pylist()
        # A passage's tail is the text that the next passage has before it.
        tails = [
            passage[-len(head) :] if head else ""
            for passage, head in zip(passages.to_pylist(), next_heads, strict=True)
        ]
        starts = self._tokenizer.encode(before.to_pylist()).lengths
        across_borders = self._tokenizer.encode(
            [tail + head for tail, head in zip(tails, next_heads, strict=True)]
        )
        stops = with_context.tokens.lengths - across_borders.lengths + self._tokenizer.encode(tails).lengths
        is_first = text.byte_lengths(before) == 0
        is_last = text.byte_lengths(after) == 0
        opening, closing = self.frame.pieces
        opening_types, closing_types = self.frame.piece_types
        segments = [
            _Segment.repeat(opening, opening_types, is_first),
            with_context.truncate(np.minimum(stops, with_context.tokens.lengths)).drop_first(starts),
            _Segment.repeat(closing, closing_types, is_last),
        ]
        if self.eos_id is not None and self._adds_eos:
            segments.append(_Segment.repeat([self.eos_id], self.frame.text_types, is_last & ~has_eos))
        return segments

    def _check_sizes(self, sizes: Ints, name: str, row_ids: Ints) -> None:
        if sizes.max(initial=0) > self.longest_text:
            row = int(sizes.argmax())
            raise OptionError(
                f"column {quoted(name)}, row {row_ids[row]}: a text of {format_bytes(int(sizes[row]))} can't be "
                f"tokenised within {flag('--memory-limit')}, which has room for {format_bytes(self.longest_text)}",
                f"raise the limit, or cut the text into several rows; {flag('--input-format passages')} cuts a .txt",
            )

    def _refuse_special_tokens(
        self, tokens: TokenLists, texts: Sequence[str], name: str, row_ids: Ints
    ) -> None:
        """Refuse a text that spells a special token. Only texts that got a special id are searched for one."""
        places = self._tokenizer.find_special(tokens.ids)
        rows = bounds_of(tokens.lengths).searchsorted(places, "right") - 1
        for row in np.unique(rows).tolist():
            if match := self._tokenizer.special_pattern.search(texts[row]):
                _refuse_special_token(match[0], name, row_ids[row])
        token_of = {id: token for token, id in self.files.special_ids.items()}
        # A normaliser can make a special token of another spelling, such as one in capitals.
        known = np.flatnonzero(tokens.ids[places] != self.files.unknown_id)
        if len(known):
            _refuse_special_token(token_of[tokens.ids[places[known[0]]]], name, row_ids[rows[known[0]]])

    def _encode_conversations(self, arrays: list[pa.Array], row_ids: Ints) -> tuple[list[_Segment], Mask]:
        """Return the conversations as one segment, and which of them close with the end-of-text token."""
        from batchcli.tokens.chat import ASSISTANT, BadConversation, ChatEncoder, standardize

        encoder = ChatEncoder(self._tokenizer, spells_out=self.special_tokens == "text")
        name = self.names[0]
        sizes = np.zeros(len(row_ids), np.int64)
        columns = [
            list(map(json.loads, array.to_pylist())) if holds_json else array.to_pylist()
            for array, holds_json in zip(arrays, self.are_json, strict=True)
        ]
        for row, (prompt, *completion) in enumerate(zip(*columns, strict=True)):
            answer = completion[0] if completion else []
            if isinstance(answer, str):
                answer = [{"role": ASSISTANT, "content": answer}]
            try:
                if not (isinstance(prompt, list) and isinstance(answer, list)):
                    raise BadConversation("it is not a list of messages")
                messages = standardize([*prompt, *answer])
                encoder.add(messages, first_labelled=len(prompt) if completion else 0)
            except BadConversation as error:
                raise InputError(f"column {quoted(name)}, row {row_ids[row]}: {error}") from error
            contents = "\n".join(message["content"] for message in messages)
            sizes[row] = len(contents)
            if self.special_tokens is None and (match := self._tokenizer.special_pattern.search(contents)):
                _refuse_special_token(match[0], name, row_ids[row])
        self._check_sizes(sizes, name, row_ids)
        tokens, is_label, last_special_ids = encoder.finish()
        return [_Segment(tokens, is_label)], last_special_ids == self.eos_id

    def _add_special_tokens(self, texts: list[_Segment], has_eos: Mask) -> tuple[list[_Segment], Ints]:
        """Truncate the texts, and put the frame and the end-of-text token around them. Also count the lost tokens."""
        frame = self.frame
        needs_eos = ~has_eos & self._adds_eos
        lost_counts = np.zeros(len(has_eos), np.int64)
        if self.truncates_to is not None:
            lengths = [segment.tokens.lengths for segment in texts]
            room = self.truncates_to - sum(map(len, frame.pieces))
            is_cut = sum(lengths) + needs_eos > room
            # A row that loses its own end-of-text token gets another, so that token does not count as lost.
            needs_eos |= is_cut & self._adds_eos
            kept_lengths = _share_room(lengths, room - needs_eos, cuts_the_end=self._has_labels)
            lost_counts = sum(lengths) - sum(kept_lengths) - (has_eos & needs_eos)
            texts = list(map(_Segment.truncate, texts, kept_lengths))
        every_row = np.ones(len(has_eos), np.bool_)
        segments = [_Segment.repeat(frame.pieces[0], frame.piece_types[0], every_row)]
        for segment, ids, types in zip(texts, frame.pieces[1:], frame.piece_types[1:], strict=True):
            segments += [segment, _Segment.repeat(ids, types, every_row)]
        if self.eos_id is not None:
            eos = _Segment.repeat([self.eos_id], frame.text_types[-1:], needs_eos)
            # A model must not learn to stop where an answer was cut short.
            teaches_stopping = (lost_counts == 0) & self.has_completion & (not self.is_chat)
            segments.append(replace(eos, is_label=teaches_stopping[needs_eos]))
        return segments, lost_counts


def _decode_json_texts(documents: Sequence[str], column: str, row_ids: Ints) -> list[str]:
    """Return the texts of a JSON column that mixes strings with numbers, without JSON's quotes and escapes."""
    texts = []
    for document, row_id in zip(documents, row_ids, strict=True):
        value = json.loads(document)
        if isinstance(value, list | dict):
            raise InputError(
                f"column {quoted(column)}, row {row_id}: it holds a list or an object, and not text",
                f"{flag('--rename', f'{column}=messages')} reads the column as conversations, "
                f"and {flag('--types', f'{column}=text')} tokenises the JSON itself",
            )
        texts.append(value if isinstance(value, str) else document)
    return texts


def _refuse_special_token(token: str, column: str, row_id: int) -> NoReturn:
    raise InputError(
        f"column {quoted(column)}, row {row_id}: the text spells the special token {quoted(token)}",
        f"{flag('--special-tokens text')} tokenises that as ordinary text, "
        f"and {flag('--special-tokens keep')} as the token",
    )


def _share_room(lengths: list[Ints], room: Ints, cuts_the_end: bool) -> list[Ints]:
    """Return how many tokens of each text stay, so that a row's texts fit `room` together.

    A pair loses tokens from its longer text first, as in the tokenizers library. With `cuts_the_end`, the row simply
    ends early.
    """
    first = np.minimum(lengths[0], room)
    if len(lengths) == 1:
        return [first]
    if not cuts_the_end:
        # If both must be cut, the longer text gets the odd token, and of equal ones the second.
        half = (room + (lengths[0] > lengths[1])) // 2
        first = np.minimum(first, np.maximum(room - lengths[1], half))
    return [first, np.minimum(lengths[1], room - first)]


def _interleave(segments: Sequence[_Segment], values: Sequence[Any], dtype: Any) -> Any:
    """Put the segments' values together row by row. Each segment has an array for its tokens, or one value for all."""
    lengths = np.stack([segment.tokens.lengths for segment in segments], axis=1)
    starts = bounds_of(lengths.ravel())[:-1].reshape(lengths.shape)
    interleaved: Any = np.empty(lengths.sum(), dtype)
    # The largest segment takes the places that the others leave, which spares computing the place of each token.
    largest = int(lengths.sum(axis=0).argmax())
    is_left = np.ones(len(interleaved), np.bool_)
    for number, segment_values in enumerate(values):
        if number != largest:
            places = np.repeat(starts[:, number], lengths[:, number]) + positions_within(lengths[:, number])
            interleaved[places] = segment_values
            is_left[places] = False
    interleaved[is_left] = np.asarray(values[largest]).astype(dtype, copy=False)
    return interleaved


def _spread(values: Any, is_in_row: Mask) -> Ints:
    """Return a value for every row, with 0 in the rows that the mask leaves out."""
    spread = np.zeros(len(is_in_row), np.int64)
    spread[is_in_row] = values
    return spread
