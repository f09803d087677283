"""The command that remakes a shard folder, as arguments and as text for a shell."""

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from batchcli.commands.call import Call
from batchcli.core.messages import flag_of, with_flags
from batchcli.core.options import Options
from batchcli.formats import FORMATS
from batchcli.plan.options import OrderOptions


def remake_command(call: Call) -> list[str]:
    """It leaves out the options that were at their defaults, or that the others imply."""
    output = call.output
    if output.format and output.compression == FORMATS[output.format].codecs[0]:
        output = replace(output, compression=None)
    # The folder is the first of its group, and reads best last.
    name, folder, *others = _flags(output)
    flags = [*_flags(call.source), *_flags(_without_implied_sampler(call.order)), *others, name, folder]
    inputs = call.source.inputs
    if call.has_results:
        # The command is not recorded, since its arguments may hold a key.
        return ["batchcli", "run", *inputs, *flags, with_flags(flag_of("attach")), "--", "COMMAND"]
    if any(it.startswith("-") and it != "-" for it in inputs):
        return ["batchcli", "split", *flags, "--", *inputs]
    return ["batchcli", "split", *inputs, *flags]


def _without_implied_sampler(order: OrderOptions) -> OrderOptions:
    shorter = replace(order, sampler=None)
    is_implied = (shorter.sampler_name, shorter.cutter_name) == (order.sampler_name, order.cutter_name)
    return shorter if is_implied else order


def _flags(options: Options) -> Iterator[str]:
    for name in filter(options.is_given, options.declared()):
        value, typed = getattr(options, name), with_flags(flag_of(name))
        if isinstance(value, bool):
            yield typed if value else with_flags(flag_of(f"no_{name}"))
            continue
        # Repeated, because names that are joined by commas could be read as one that holds a comma.
        for item in value if isinstance(value, tuple) else [value]:
            yield from (typed, str(item))


def shell_phrases(arguments: Sequence[str], can_show: Callable[[str], bool]) -> list[str]:
    """The arguments quoted for bash or zsh, and each flag together with its value."""
    phrases: list[str] = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        word = _quoted(argument, can_show)
        if before.startswith("--") and not argument.startswith("--"):
            phrases[-1] += f" {word}"
        else:
            phrases.append(word)
    return phrases


def _quoted(argument: str, can_show: Callable[[str], bool]) -> str:
    if not can_show(argument):
        escaped = (it if can_show(it) and it not in "'\\!" else _as_bytes(it) for it in argument)
        return f"$'{''.join(escaped)}'"
    # To zsh, a leading = names a program.
    return (
        f"'{argument}'"
        if argument.startswith("=") and shlex.quote(argument) == argument
        else shlex.quote(argument)
    )


def _as_bytes(character: str) -> str:
    try:
        encoded = os.fsencode(character)
    except UnicodeError:
        encoded = character.encode(errors="surrogatepass")
    return "".join(f"\\x{byte:02x}" for byte in encoded)
