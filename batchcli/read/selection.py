"""Finds the columns that the options name, and gives each its role."""

from collections.abc import Collection, Sequence

from batchcli.core.column_finder import ColumnFinder
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import flag, quoted
from batchcli.core.record import record
from batchcli.formats.input_options import InputOptions


@record
class Selection:
    features: tuple[str, ...]
    labels: tuple[str, ...]
    columns: tuple[str, ...]  # both, in the order of a shard's columns
    excluded: tuple[str, ...]


def select(
    names: Sequence[str], options: InputOptions, joined: Sequence[str] = (), hidden: Collection[str] = ()
) -> Selection:
    """`joined` are the labels that a labels file gave. `hidden` columns are features only if --features says so."""
    if not names:
        raise InputError("the input has no columns")
    finder = ColumnFinder(names)
    features = finder.all(flag("--features"), options.features)
    excluded = finder.all(flag("--exclude"), options.exclude)
    labels = (
        [it for it in joined if it not in excluded] if joined else finder.all(flag("--label"), options.label)
    )
    role_of: dict[str, str] = {}
    for option, columns in (
        (flag("--label"), labels),
        (flag("--features"), features),
        (flag("--exclude"), excluded),
    ):
        for name in columns:
            if role_of.setdefault(name, option) != option:
                raise OptionError(
                    f"column {quoted(name)} is in both {role_of[name]} and {option}; keep it in one"
                )
    if features:
        return Selection(tuple(features), tuple(labels), (*features, *labels), tuple(excluded))
    role_of = dict.fromkeys(hidden, "key") | role_of
    kept = tuple(name for name in names if role_of.get(name, flag("--label")) == flag("--label"))
    if not kept:
        raise OptionError(
            f"{flag('--exclude')} leaves no columns"
            if excluded
            else f"no column is left but the keys; name some with {flag('--features')}"
        )
    return Selection(
        tuple(name for name in kept if name not in role_of), tuple(labels), kept, tuple(excluded)
    )
