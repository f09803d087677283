"""Finds the way out of the slips that people make on a command line."""

import os
import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import click

from batchcli.core.errors import InputError
from batchcli.core.messages import quoted
from batchcli.core.paths import display_path

_TRUTH_WORDS = ("true", "false", "yes", "no", "1", "0")
_OUTPUT_FLAGS = {"-o", "-O", "--output", "--output-file"}
_COMMAND_SYNONYMS = {
    "shuffle": "split",
    "sample": "split",
    "shard": "split",
    "batch": "split",
    "info": "inspect",
}


def describe_unknown_flag(typed: str, options: Sequence[click.Option]) -> str:
    from batchcli.core.spelling import suggest_option

    names = [
        name for option in options if not option.hidden for name in (*option.opts, *option.secondary_opts)
    ]
    suggestion = suggest_option(typed, [name for name in names if name.startswith("--")])
    return f"there is no option {quoted(typed)}" + (f"; did you mean {suggestion}?" if suggestion else "")


def describe_unknown_command(typed: str, commands: Collection[str]) -> str:
    from batchcli.core.spelling import find_close_matches

    if os.path.exists(typed) or "." in typed:
        return f"name a command before the input, as in: batchcli split {shlex.quote(typed)}"
    matches = (
        [_COMMAND_SYNONYMS[typed]] if typed in _COMMAND_SYNONYMS else find_close_matches(typed, commands)
    )
    hint = f"did you mean {matches[0]}?" if matches else f"the commands are {', '.join(commands)}"
    return f"there is no command {quoted(typed)}; {hint}"


def warn_of_repeats(given: Sequence[click.Parameter], values: dict[str, object]) -> Iterator[str]:
    """Yield a warning for each flag that takes one value but was given several times.

    The last value wins, so that a script may override its own. But the user may have meant both.
    """
    for option, count in Counter(given).items():
        if count > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
            times = "twice" if count == 2 else f"{count} times"
            last_value = quoted(display_path(str(values[option.name or ""])))
            yield f"warning: {option.opts[-1]} is given {times}, and only the last counts: {last_value}"


def explain_stray_word(
    error: InputError, arguments: Sequence[str], inputs: Sequence[str], options: Sequence[click.Option]
) -> str | None:
    """Return the way out for an input that could not be read, if it was likely meant as something else."""
    by_flag = {name: option for option in options for name in (*option.opts, *option.secondary_opts)}
    padded = ["", "", *arguments]
    for second_before, before, word in zip(padded, padded[1:], arguments, strict=False):
        if word not in inputs or not error.problem.startswith(f"{word}: ") or os.path.isfile(word):
            continue
        has_suffix = bool(os.path.splitext(word)[1])
        if before in by_flag and by_flag[before].is_flag and word.lower() in _TRUTH_WORDS:
            return f"{before} takes no value: give it alone, or leave it out"
        if len(inputs) < 2:
            continue
        if second_before in by_flag and by_flag[second_before].multiple and not has_suffix:
            return (
                f"if it belongs to {second_before}, join them with a comma: {second_before} {before},{word}"
            )
        if word == inputs[-1] and "-O" in by_flag and _OUTPUT_FLAGS.isdisjoint(arguments):
            return f"every plain word is an input; to write there, use {'-O' if has_suffix else '-o'} {word}"
    return None
