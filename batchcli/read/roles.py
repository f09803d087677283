"""Finds the columns that the options name, and makes each a feature, a label or a key, or leaves it out."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from types import MappingProxyType

from batchcli.core.arrow_types import is_number, is_text
from batchcli.core.cell_kinds import Kind, Notation
from batchcli.core.column import Column
from batchcli.core.column_finder import ColumnFinder, KeyNames
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.forced_types import SIGN_OF_AN_AMOUNT, read_as
from batchcli.core.messages import flag, flag_of, listed, quoted
from batchcli.core.notes import Reporter
from batchcli.core.passes import RowSource
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.formats.input_options import InputOptions

_SAMPLED_ROWS = 200
# For each type that text may be meant as: what its first word must hold, and what the type would make of it.
_LIKELY_TYPES = {"json": (r"^\s*[\[{]", "lists or objects"), "amount": (SIGN_OF_AN_AMOUNT, "numbers")}


@record
class _Roles:
    """The exact names of the columns in each role."""

    features: tuple[str, ...]
    labels: tuple[str, ...]
    excluded: tuple[str, ...]
    keys: dict[str, list[str]]
    written: tuple[str, ...]  # in the order of a file's columns


def check_names(names: Sequence[str], options: InputOptions, keys: KeyNames) -> None:
    """Refuse a mistyped name as soon as the header is known, so that it does not cost a whole scan."""
    added = [name for name in options.derived_names if name not in names]
    _assign_roles([*names, *added], options, keys, unnumbered=added)


def choose_columns(table: Table, options: InputOptions, keys: KeyNames, context: Context) -> Table:
    """Return the table with just the columns that take part, each in its role."""
    by_name = {column.name: column for column in table.columns}
    roles = _assign_roles(
        list(by_name), options, keys, table.labels, table.hidden, table.unnumbered, table.stand_ins
    )
    _note_roles(roles, by_name, table.provenance.join_key, options, context)
    re_encoded_names = () if table.is_verbatim else roles.written
    used_names = list(dict.fromkeys([*re_encoded_names, *chain(*roles.keys.values())]))
    for name in used_names:
        column = by_name[name]
        if column.refusal:
            raise InputError(column.refusal)
        if note := column.note or _explain_text(column, table.source, context):
            context.note(note)
    if respelled_names := [name for name in re_encoded_names if by_name[name].is_respelled]:
        context.note(
            f"numbers in {listed(respelled_names)} are respelled: among floats, an integer such as 1 is 1.0; "
            f"{flag('--verbatim')} copies JSON Lines as they are"
        )
    originals = [by_name[name] for name in table.stand_ins]
    return replace(
        table,
        originals=dict.fromkeys(chain(*table.stand_ins.values()), originals),
        columns=[by_name[name] for name in roles.written],
        features=roles.features,
        labels=roles.labels,
        keys={
            role: [by_name[name].compared_by or by_name[name] for name in names]
            for role, names in roles.keys.items()
        },
        needed=[*table.needed, *used_names],
        exact_names={
            "label": options.label if options.labels_file else roles.labels,
            "features": roles.features if options.features else (),
            "exclude": roles.excluded,
        },
    )


def _assign_roles(
    names: Sequence[str],
    options: InputOptions,
    keys: KeyNames,
    labels_from_file: Sequence[str] = (),
    hidden: Collection[str] = (),
    unnumbered: Collection[str] = (),
    stand_ins: Mapping[str, Sequence[str]] = MappingProxyType({}),
) -> _Roles:
    """Resolve the names that the options give to features, labels, keys and excluded columns.

    `labels_from_file` are the columns of --labels-file. `hidden` columns are left out unless an option names them.
    `unnumbered` columns were added, and have no position. `stand_ins` gives the derived columns that take a
    column's place among the features.
    """
    if len(names) == len(unnumbered):
        raise InputError("the input has no columns")
    finder = ColumnFinder(names, unnumbered=unnumbered)
    key_names = {
        role: list(dict.fromkeys(finder.one(flag_of(role), name) for name in finder.parts(wanted)))
        for role, wanted in keys.items()
    }
    features = finder.all(flag("--features"), options.features)
    excluded = finder.all(flag("--exclude"), options.exclude)
    if labels_from_file:
        labels = [name for name in labels_from_file if name not in excluded]
    else:
        labels = finder.all(flag("--label"), options.label)
    # A column may be both a label and a feature only if the labels' past values are features.
    features_to_check = [name for name in features if not (options.labels_have_past and name in labels)]
    _refuse_two_roles({"label": labels, "features": features_to_check, "exclude": excluded})

    left_out = {*excluded, *hidden, *key_names.get("weights", ())}.difference(features, labels)
    stand_in_names = set(chain(*stand_ins.values()))
    added_columns = [name for name in unnumbered if name not in left_out and name not in stand_in_names]
    if features:
        # A user who names any stand-in has chosen among them, so the list then stays as it is.
        if stand_in_names.isdisjoint(features):
            features = _substitute(features, stand_ins, {*excluded, *labels})
        content = [*features, *labels]
    else:
        # Without --features, every column that has no other role is a feature.
        label_set = set(labels)
        not_content = left_out.union(unnumbered).difference(label_set, stand_ins)
        content_before_stand_ins = [name for name in names if name not in not_content]
        feature_stand_ins = {
            name: derived_names for name, derived_names in stand_ins.items() if name not in label_set
        }
        content = list(dict.fromkeys(_substitute(content_before_stand_ins, feature_stand_ins, excluded)))
        features = [name for name in content if options.labels_have_past or name not in label_set]
    if not content and excluded:
        raise OptionError(f"{flag('--exclude')} leaves no columns")
    if not content:
        raise OptionError(f"no column is left but the keys; name some with {flag('--features')}")
    written = tuple(dict.fromkeys([*added_columns, *content]))
    return _Roles(tuple(features), tuple(labels), tuple(excluded), key_names, written)


def _substitute(
    names: Sequence[str], stand_ins: Mapping[str, Sequence[str]], unwanted: Collection[str]
) -> list[str]:
    """Replace each column that has stand-ins by those of them that are wanted."""
    substituted = []
    for name in names:
        if name in stand_ins:
            substituted += [stand_in for stand_in in stand_ins[name] if stand_in not in unwanted]
        else:
            substituted.append(name)
    return substituted


def _refuse_two_roles(names_by_option: Mapping[str, Sequence[str]]) -> None:
    option_of: dict[str, str] = {}
    for option, names in names_by_option.items():
        for name in names:
            first = option_of.setdefault(name, option)
            if first != option:
                raise OptionError(
                    f"column {quoted(name)} is in both {flag_of(first)} and {flag_of(option)}; keep it in one"
                )


def _note_roles(
    roles: _Roles,
    by_name: Mapping[str, Column],
    join_key: str | None,
    options: InputOptions,
    reporter: Reporter,
) -> None:
    """Say where a key's default role may come as a surprise."""
    if options.features:
        return
    if join_key and join_key not in (*roles.written, *roles.excluded):
        reporter.note(f"leaving out the key {quoted(join_key)}; {flag('--keep-key')} keeps it")
    # With no label, a plain file is just the table again, and nobody expects a column to go.
    if options.is_plain and not roles.labels:
        return
    # In a window, the time is a feature only if an option says so.
    key_roles = ("group",) if options.makes_windows else ("length", "time", "group", "stratify")
    role_of = {name: role for role in key_roles for name in roles.keys.get(role, ())}
    for name in roles.features:
        # Text or lists that --length measures are the very thing that is being batched.
        if name in role_of and (role_of[name] != "length" or is_number(by_name[name].type)):
            reporter.note(
                f"{quoted(name)} is used by {flag_of(role_of[name])} and is also a feature; "
                f"{flag('--label')} makes it a label, and {flag('--exclude')} leaves it out"
            )


def _explain_text(column: Column, source: RowSource, context: Context) -> str | None:
    """Return a note on why a column is text, if it looks like something else."""
    if not column.stats or column.is_forced or not is_text(column.type):
        return None
    word = column.stats.examples.get(Kind.WORD)
    for type, (sign, outcome) in _LIKELY_TYPES.items():
        if word and re.search(sign, word.cell) and _first_rows_fit(column, type, source, context):
            entry = f"{column.name}={type}"
            return (
                f"{word.file}, line {word.line}: {quoted(word.cell)} makes column {quoted(column.name)} text; "
                f"{flag('--types', entry if column.name.isidentifier() else quoted(entry))} reads it as {outcome}"
            )
    return column.stats.why_text(column.name)


def _first_rows_fit(column: Column, type: str, source: RowSource, context: Context) -> bool:
    for lazy in source.chunks([column], range(min(source.rows, _SAMPLED_ROWS)), context):
        (cells,) = lazy.load().values()
        _, is_misfit = read_as(cells, type, Notation())
        if is_misfit.any():
            return False
    return True
