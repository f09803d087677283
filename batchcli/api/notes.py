"""Notes and errors as a Python caller gets them: logged or raised, and naming keywords instead of flags."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from batchcli.api.keywords import names_of
from batchcli.core.errors import BatchcliError
from batchcli.core.messages import Reporter
from batchcli.formats import input_options as input
from batchcli.formats import output_options as output
from batchcli.plan import options as order
from batchcli.runtime.options import RunOptions

LOGGER = logging.getLogger("batchcli")

_KEYWORDS = {"source", *names_of(input.InputOptions, order.OrderOptions, output.OutputOptions, RunOptions)}
_CHOICES = {
    "sampler": order.SAMPLERS,
    "budget": order.BUDGETS,
    "oversize": order.OVERSIZE,
    "split_order": order.SPLIT_ORDERS,
    "uneven": order.UNEVEN,
    "rng": order.RNGS,
    "format": output.FORMATS,
    "non_finite": output.NON_FINITE,
    "quoting": input.QUOTINGS,
}
_SHORT = {"-b": "batch_size", "-o": "output"}
# Quoted text is the user's own, and is matched only to be passed over.
_FLAG = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|(?<![^\s(])(--[a-z-]+|-[bo]\b)(?:/--no-[a-z]+)?(?: (\w+))?""")


class Notes(Reporter):
    """Where logging is not configured, Python shows a warning on stderr."""

    def __init__(self, quiet: bool = False, level: int = logging.WARNING) -> None:
        self._quiet, self._level = quiet, level

    def note(self, message: str) -> None:
        if not self._quiet:
            LOGGER.log(self._level, "%s", _FLAG.sub(_keyword, message))


@contextmanager
def naming_keywords() -> Iterator[None]:
    try:
        yield
    except BatchcliError as error:
        error.args = (_FLAG.sub(_keyword, str(error)),)
        raise


def _keyword(found: re.Match[str]) -> str:
    flag, word = found.groups()
    if flag is None:
        return found[0]
    name, rest = _SHORT.get(flag, flag[2:].replace("-", "_")), f" {word}" if word else ""
    if name.startswith("no_") and name[3:] in _KEYWORDS:
        return f"{name[3:]}=False{rest}"
    if name not in _KEYWORDS:
        return found[0]
    if word in _CHOICES.get(name, ()):
        return f'{name}="{word}"'
    return f"{name}={word}" if word and (word.isdigit() or word.isupper()) else name + rest
