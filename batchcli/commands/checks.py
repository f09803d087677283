"""Applies option rules to a call, and collects its faults for one error. The rules are in `commands/rules.py`."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from string import Formatter
from typing import Any, NamedTuple, Self

from batchcli.core.messages import counted, flag, flag_of, options_in, quoted
from batchcli.core.options import Options, raise_faults
from batchcli.core.paths import display_path, is_url
from batchcli.core.record import record
from batchcli.core.split_roles import is_evaluation_name, training_split
from batchcli.formats import FORMATS, Format
from batchcli.formats.file_names import fields_in, is_named_like_a_file, parse_ending
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import STATISTICS, OutputOptions
from batchcli.plan import CUTTERS
from batchcli.plan.options import OrderOptions
from batchcli.runtime.options import RunOptions
from batchcli.write.run.options import CommandOptions


@record
class GivenOptions:
    """All the options of one call, and the facts about them that rules test and messages quote."""

    source: InputOptions = InputOptions(())
    order: OrderOptions = OrderOptions()
    output: OutputOptions = OutputOptions()
    run: RunOptions = RunOptions()
    command: CommandOptions = CommandOptions()
    is_run: bool = False  # whether the call is one of `run`
    is_dataset: bool = False
    label_classes: object = None  # the argument of a TableDataset
    plot: str | None = None  # the option of `inspect`
    plots_bare_table: bool = False  # whether --plot is asked of a table that has no label
    input_format: str | None = None  # known only once the input is open

    def __post_init__(self) -> None:
        object.__setattr__(self, "order", replace(self.order, is_token_file=self.output.is_token_file))

    @property
    def groups(self) -> dict[str, Options]:
        return {name: getattr(self, name) for name in ("source", "order", "output", "run", "command")}

    def _group_of(self, option: str) -> Options:
        return next(group for group in self.groups.values() if option in group.declared())

    def has(self, option: str) -> bool:
        """Whether an option differs from its default."""
        return self._group_of(option).is_given(option)

    def value_of(self, option: str) -> object:
        return getattr(self._group_of(option), option)

    def first_flag(self, options: Iterable[str]) -> str | None:
        """Return the flag of the first of these options that is given."""
        return next((flag_of(option) for option in options if self.has(option)), None)

    # Holdouts

    @property
    def periods(self) -> int:
        """The number of splits that --split-at makes."""
        return len(self.order.split_times) + 1

    @property
    def split_list(self) -> str:
        return ", ".join(self.order.split_names)

    @property
    def training_split(self) -> str | None:
        return training_split(self.order.split_names)

    @property
    def split_before_training(self) -> str | None:
        """The first held-out split that --time would fill with rows older than the training rows."""
        names = self.order.split_names
        if self.order.time is None or self.training_split is None:
            return None
        earlier = names[: names.index(self.training_split)]
        if self.training_split != names[-1]:
            earlier = [name for name in earlier if is_evaluation_name(name)]
        return earlier[0] if earlier else None

    @property
    def holdout_flag(self) -> str:
        """The option that chooses the holdout rule, as it is typed."""
        return flag("--time") if self.has("time") else flag("--split-order", self.order.split_order)

    def holdout_ignores(self, key: str) -> bool:
        """Whether --stratify or --group is given beside a holdout, and neither it nor the sampler uses the column."""
        order = self.order
        is_used_by_sampler = order.uses_classes if key == "stratify" else order.keeps_groups_whole
        is_used = key in order.holdout_rule.heeds or is_used_by_sampler
        return bool(order.split_names) and self.has(key) and not is_used

    @property
    def groups_similar_rows(self) -> bool:
        """Whether --near must keep similar rows in one split, since --dedupe does not leave them out."""
        return self.has("near") and bool(self.order.split_names) and not self.has("dedupe")

    # Drawing and cutting

    @property
    def reordering_option(self) -> str | None:
        """The first flag that asks for anything but each row once in file order, if one is given."""
        order = self.order
        options = ["shuffle", "weights", *order.cutting_keys]
        if order.replacement:
            options.append("replacement")
        if order.mix is None:
            options.append("num_samples")
        return self.first_flag(options)

    @property
    def regrouping_options(self) -> list[str]:
        """The flags that each ask for another cutter."""
        order = self.order
        if order.sampler not in CUTTERS:
            return [flag_of(key) for key in order.cutting_keys]
        own_key = {"stratified": "stratify", "grouped": "group"}.get(order.cutter_name, "length")
        return [
            flag("--sampler", order.sampler),
            *(flag_of(key) for key in order.cutting_keys if key != own_key),
        ]

    @property
    def cap_option(self) -> str | None:
        return self.first_flag(["max_tokens", "max_bytes"])

    @property
    def cut_option(self) -> str | None:
        """The flag that ends batches by something other than their number of rows, if one is given."""
        return self.cap_option or self.first_flag(["num_batches", "partition_by"])

    @property
    def size_option(self) -> str | None:
        """The flag that leaves batches without a fixed size, if one is given."""
        return self.cap_option if self.has("batch_size") else self.cut_option

    @property
    def weight_count(self) -> str:
        return counted(len(self.order.mix_shares), "weight")

    @property
    def input_count(self) -> str:
        return counted(len(self.source.inputs), "input")

    # Columns

    @property
    def fill_statistic(self) -> str | None:
        """The first rule of --fill that has to be computed from the training rows."""
        general, named = self.output.rules("fill")
        rules = [general, *(rule for _, rule in named)]
        return next((rule for rule in rules if rule in STATISTICS), None)

    @property
    def has_fixed_classes(self) -> bool:
        """Whether the label's classes are given beforehand, so that a row may have an unknown one."""
        return self.has("fit_from") or self.label_classes is not None

    @property
    def may_have_unmatched_rows(self) -> bool:
        """Whether --unmatched has a use. It can also drop the rows whose own label is missing."""
        has_label = self.has("label") or self.has("labels_file")
        drops_unlabelled = self.value_of("unmatched") == "drop" and has_label and not self.has("window")
        return self.has("on") or self.has_fixed_classes or drops_unlabelled

    @property
    def or_label_classes(self) -> str:
        return " or label_classes" if self.is_dataset else ""

    # The output's format

    @property
    def format(self) -> Format | None:
        """The output's format, if it is known yet."""
        name = self.output.choose_format(self.input_format)
        return None if name is None else FORMATS[name]

    @property
    def codec_list(self) -> str:
        return ", ".join(self.format.codecs if self.format else ())

    @property
    def file_suffix(self) -> str:
        return parse_ending(self.output.file or "").suffix

    @property
    def file_codec(self) -> str | None:
        """The compression that the name of --output-file ends in."""
        return parse_ending(self.output.file or "").codec

    @property
    def copies_lines(self) -> bool:
        """Whether the output, or what `run` gives its command, is in a format that implies --verbatim."""
        return (self.command.batch_output(self.output) if self.is_run else self.output).is_only_copied

    @property
    def can_copy_records(self) -> bool:
        """Whether the input's records are valid in the output as they are."""
        return (
            self.format is not None and self.format.can_be_verbatim and self.format.name == self.input_format
        )

    @property
    def makes_table(self) -> bool:
        return self.command.makes_table(self.output)

    @property
    def asks_for_table(self) -> bool:
        """Whether the output is one that can't be made by joining the commands' bytes end to end."""
        if self.has("output") or self.has("format"):
            return True
        return self.format is not None and not self.format.is_text and "batch" not in self.fields

    # The plot of `inspect`

    @property
    def plot_format(self) -> str:
        return os.path.splitext(self.plot or "")[1][1:].lower()

    @property
    def missing_plot_folder(self) -> str | None:
        folder = os.path.dirname(self.plot or "") or os.curdir
        return None if os.path.isdir(folder) else folder

    # Tokens

    @property
    def lacks_tokenizer(self) -> bool:
        """Whether the call has no tokeniser, and can't get one through --fit-from."""
        return not (self.has("tokenizer") or self.has("fit_from"))

    @property
    def lacks_lengths(self) -> bool:
        return self.order.length_column is None and not self.has("fit_from")

    # Places

    @property
    def uses_stdout(self) -> bool:
        return self.output.output is None and self.output.file is None

    @property
    def fields(self) -> set[str]:
        """The fields, such as {split}, in the name of --output-file."""
        return fields_in(self.output.file or "")

    @property
    def writes_all_folds(self) -> bool:
        return self.has("folds") and not self.has("fold") and "fold" in self.fields

    @property
    def how_to_name(self) -> str:
        return "put" if self.output.file else f"write files, with {flag('-O')} and"

    @property
    def writes_plain_rows(self) -> bool:
        """Whether rows go to plain files or stdout, with nothing that tells their batch, split or rank."""
        if self.has("output"):
            return False
        return self.has("attach") if self.is_run else not self.output.writes_lines

    @property
    def must_keep_apart(self) -> bool:
        """Whether each split and each rank needs files of its own."""
        return self.writes_plain_rows or "batch" in self.fields

    @property
    def has_several_splits(self) -> bool:
        return len(self.order.split_names) > 1 and not self.has("only")

    @property
    def has_several_ranks(self) -> bool:
        return (self.order.world_size or 1) > 1 and not self.has("rank")

    @property
    def writes_one_file_twice(self) -> bool:
        paths = [path for path in (self.output.file, self.output.manifest, self.source.rejects) if path]
        return len(set(map(os.path.realpath, paths))) < len(paths)

    @property
    def folder_named_like_a_file(self) -> str | None:
        """The path of -o, if it ends like a file's name and is not a folder already."""
        path = self.output.output
        return display_path(path) if path and is_named_like_a_file(path) and not _is_folder(path) else None


def _is_folder(path: str) -> bool:
    if not is_url(path):
        return os.path.isdir(path)
    from batchcli.runtime.storage import remote
    from batchcli.shards.destination import writing_folder

    with writing_folder(display_path(path)):
        return bool(remote.list_files(path))


def is_inside(path: str | None, folder: str | None) -> bool:
    """Whether both places are given, and the first is the second or lies within it."""
    if not (path and folder):
        return False
    inner, outer = (Path(place if is_url(place) else os.path.realpath(place)) for place in (path, folder))
    return inner.is_relative_to(outer)


Condition = Callable[[GivenOptions], object]


class Rule(NamedTuple):
    """A combination of options that is refused.

    In the message, an option stands in backticks, so that the library can show it as a keyword. A field such as
    {order.epochs} is an attribute of `GivenOptions`, and !q after it quotes a user's text.
    """

    option: str  # the option that the user has to add, change or leave out
    is_broken: Condition
    message: str
    follows: Sequence[
        str
    ] = ()  # options that the condition depends on, though the message does not name them


class _MessageFormatter(Formatter):
    def get_value(self, key: int | str, args: Sequence[Any], kwargs: Any) -> Any:
        return getattr(args[0], str(key))

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        return quoted(value) if conversion == "q" else value


class Checker:
    """Collects the faults of one call, starting with its bad values.

    Only one fault is reported for each option, and none that mentions an option which is already at fault: the user
    is about to change that option, and the second fault most likely follows from the first.
    """

    def __init__(self, call: GivenOptions) -> None:
        self._faults: dict[str, str] = {}
        for name, group in call.groups.items():
            if bad_values := group.find_bad_values():
                self._faults |= bad_values
                call = replace(call, **{name: group.reset(bad_values)})  # type: ignore[arg-type]
        self.call = call  # with its bad values back at their defaults, so that every condition can be tested

    def apply(self, rules: Iterable[Rule], call: GivenOptions | None = None) -> Self:
        """Test the rules on the call, or on a variant of it."""
        call = call or self.call
        for rule in rules:
            if not rule.is_broken(call):
                continue
            template = re.sub("`(.*?)`", lambda match: flag(match[1]), rule.message)
            message = _MessageFormatter().format(template, call)
            involved = {rule.option, *rule.follows, *options_in(message)}
            if involved.isdisjoint(self._faults):
                self._faults[rule.option] = message
        return self

    def raise_faults(self) -> None:
        raise_faults(list(self._faults.values()))
