"""The options that turn text into tokens, and tokens into samples. They are a part of `OrderOptions`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from batchcli.core.messages import flag_of
from batchcli.core.options import TOKENS, Options, Takes, option, refuse
from batchcli.core.record import record

# These are the names that transformers gives to a model's inputs.
INPUT_IDS = "input_ids"
TOKEN_LABELS = "labels"
TOKEN_TYPES = "token_type_ids"
ATTENTION_MASK = "attention_mask"
# The label that cross entropy leaves out of the loss.
IGNORED_LABEL = -100
# The value of --pad that stands for the tokeniser's own padding.
AUTO_PAD = "auto"
# The options that decide a text's ids, which --fit-from takes over from an earlier run.
_TOKENIZING = ("tokenizer", "tokenize", "completion", "eos", "special_tokens", "max_length")
FINGERPRINTS = ("tokenizer_sha256", "tokenizer_settings_sha256")
_LONGEST = 2**31 - 1


def _check_tokenizer_name(name: str, value: str) -> None:
    refuse(not value.strip(), f"{flag_of(name)} needs a model's name, a folder or a tokenizer.json")


@record
class TokenOptions(Options):
    """How texts become tokens, and how many tokens a sample has."""

    tokenizer: str | None = option(
        "NAME",
        "Turn text into input_ids with this tokeniser: a Hugging Face name[@REVISION], a folder or a tokenizer.json.",
        is_path=True,
        heading=TOKENS,
        parse=_check_tokenizer_name,
    )
    tokenize: tuple[str, ...] = option(
        "COLS",
        "What to tokenise: a text column, a pair of them, or a list of chat messages. Default: text or messages.",
        (),
        takes=Takes.INTEGER,
        heading=TOKENS,
    )
    completion: str | None = option(
        "COL",
        "The answer that follows the prompt of --tokenize. Adds labels, which leave the prompt out of the loss.",
        takes=Takes.INTEGER,
        heading=TOKENS,
    )
    eos: bool | None = option(
        None,
        "End each text with the end-of-text token. Default: only where texts are joined.",
        heading=TOKENS,
    )
    special_tokens: str | None = option(
        "RULE",
        "For a text that spells a special token: text (tokenise it as any other) or keep. Default: an error.",
        choices=("text", "keep"),
        heading=TOKENS,
    )
    missing_text: str = option(
        "RULE",
        "For a row whose text is null: error (the default) or drop.",
        "error",
        choices=("error", "drop"),
        heading=TOKENS,
    )
    max_length: int | None = option(
        "N", "Cap the tokens of one row. --oversize says how.", least=1, most=_LONGEST, heading=TOKENS
    )
    seq_len: int | None = option(
        "N",
        "Join the rows' tokens in their planned order, and cut them into samples of exactly N.",
        least=1,
        most=_LONGEST,
        heading=TOKENS,
    )
    mix_by: str | None = option(
        "UNIT",
        "What the weights of --mix count: rows or tokens. Default: tokens with --seq-len or a token file, else rows.",
        choices=("rows", "tokens"),
        heading=TOKENS,
    )

    # No flag sets these. `Call` fills them in from the output and the tokeniser.
    is_token_file: bool = False
    tokenizer_files: Any = None  # a `TokenizerFiles`, once they have been read
    tokenizer_sha256: str | None = None
    tokenizer_settings_sha256: str | None = None

    @property
    def writes_only_tokens(self) -> bool:
        """Whether the rows' tokens are written end to end, so that other columns have no place."""
        return self.is_token_file or self.seq_len is not None

    @property
    def counts_tokens(self) -> bool:
        """Whether an option of this group needs each row's tokens, so that --length asks for no bucketing."""
        return self.writes_only_tokens or self.max_length is not None or self.mix_by == "tokens"

    @property
    def mixes_by_tokens(self) -> bool:
        return self.mix_by == "tokens" if self.mix_by else self.writes_only_tokens

    def inherit_tokenizer(self, earlier: Mapping[str, Any]) -> Self:
        """Return the options with the tokeniser of an earlier run, given that run's recorded options.

        Where this run gives an option too, its own word counts. The tokeniser's files must be the same in any case.
        """
        if not earlier.get("tokenizer"):
            return self
        names = [*_TOKENIZING, *(["oversize"] if earlier.get("max_length") else []), *FINGERPRINTS]
        inherited = {name: earlier[name] for name in names if name in earlier and not self.is_given(name)}
        if "tokenize" in inherited:
            inherited["tokenize"] = tuple(inherited["tokenize"])
        return replace(self, **inherited).check_values()
