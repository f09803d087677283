"""Finds the way out of the slips that people make on a command line."""

import difflib
import os
from collections import Counter
from collections.abc import Iterator, Sequence

import click

from batchcli.core.errors import InputError
from batchcli.core.messages import quoted
from batchcli.core.paths import display_path

# What other tools call our options.
_SYNONYMS = {
    "--splits": ("--test-size", "--train-size", "--val-size", "--split", "--ratio"),
    "--seed": ("--random-state", "--random-seed"),
    "--delimiter": ("--sep", "--separator"),
    "--label": ("--target", "--labels"),
    "--features": ("--columns", "--select", "--usecols"),
    "--num-batches": ("--parts", "--chunks", "--num-shards", "--shards"),
    "--num-samples": ("--sample", "--samples", "-n"),
    "--max-bytes": ("--max-size", "--bytes"),
    "--batch-size": ("--rows", "--chunk-size", "--size"),
    "--output-file": ("--out", "--outfile"),
    "--overwrite": ("--force",),
}


def nearest_flag(typed: str, options: Sequence[click.Option]) -> list[str]:
    """One, or none."""
    known = [name for it in options for name in (*it.opts, *it.secondary_opts) if name.startswith("--")]
    typed = typed.lower().replace("_", "-")
    return [it for it in known if typed in _SYNONYMS.get(it, ())] or difflib.get_close_matches(
        typed, known, 1
    )


def repeated_flags(given: Sequence[click.Parameter], values: dict[str, object]) -> Iterator[str]:
    """A later value wins, so that a script may override its own. But the user may have meant both."""
    for option, times in Counter(given).items():
        if times > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
            yield (
                f"warning: {option.opts[-1]} is given {'twice' if times == 2 else f'{times} times'}, "
                f"and only the last counts: {quoted(display_path(str(values[option.name or ''])))}"
            )


def stray_word(
    error: InputError, arguments: Sequence[str], inputs: Sequence[str], options: Sequence[click.Option]
) -> str:
    """For an input that could not be read: what it was likely meant to be, if anything."""
    by_flag = {name: it for it in options for name in (*it.opts, *it.secondary_opts)}
    for at, word in enumerate(arguments):
        if word not in inputs or not error.problem.startswith(f"{word}: ") or os.path.isfile(word):
            continue
        before, earlier = (arguments[at - it] if at >= it else "" for it in (1, 2))
        if (
            before in by_flag
            and by_flag[before].is_flag
            and word.lower() in ("true", "false", "yes", "no", "1", "0")
        ):
            return f"{before} takes no value: give it alone, or leave it out"
        if earlier in by_flag and by_flag[earlier].multiple and not os.path.splitext(word)[1] and inputs[1:]:
            return f"if it belongs to {earlier}, join them with a comma: {earlier} {before},{word}"
        if (
            word == inputs[-1]
            and inputs[1:]
            and "-O" in by_flag
            and not {"-o", "-O", "--output", "--output-file"} & set(arguments)
        ):
            option = "-O" if os.path.splitext(word)[1] else "-o"
            return f"every plain word is an input; to write there, use {option} {word}"
    return ""
