"""The options of one call of `split` or `run`, and how a manifest records them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from batchcli.commands.rules import check_format, check_without_tokenizer, find_option_against_copying
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.errors import InputError
from batchcli.core.messages import flag
from batchcli.core.notes import Reporter
from batchcli.core.options import Options
from batchcli.core.paths import display_path
from batchcli.core.record import record
from batchcli.derive import added_names
from batchcli.formats import FORMATS, SPARSE_FORMAT
from batchcli.formats.file_names import fields_in, fill_field
from batchcli.formats.input_options import DenseNeed, InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.leaks import list_compared_columns
from batchcli.plan.options import OrderOptions
from batchcli.plan.token_options import FINGERPRINTS
from batchcli.read.scan import Scan

_NEED_OF_HASHING = DenseNeed(
    flag("--split-order hash"), f"leave it out, and pass {flag('--seed')} to get the same holdout each time"
)


@record
class Call:
    """The options that decide what `split` emits."""

    source: InputOptions
    order: OrderOptions
    output: OutputOptions
    has_results: bool = False  # whether the output is that of `run`, which its options alone can't make again
    unknown: Sequence[str] = ()  # options in a manifest that only a newer batchcli has

    def __post_init__(self) -> None:
        object.__setattr__(self, "order", replace(self.order, is_token_file=self.output.is_token_file))

    @property
    def reading(self) -> InputOptions:
        """The input options, with what the source stage must know about the output."""
        is_plain = not (self.output.writes_lines or self.output.output)
        hashes_copied_rows = self.order.is_hashed and self.output.verbatim
        return replace(
            self.source,
            dense_need=_NEED_OF_HASHING if hashes_copied_rows else self.source.dense_need,
            compares_rows=bool(self.order.dedupe or self.order.not_in),
            is_verbatim=self.output.verbatim,
            only_used=self._list_only_used_columns(),
            is_plain=is_plain,
            row_tokens=self.order.seq_len,
            reads_documents=self.order.tokenizer is not None,
            joins_tokens=self.order.tokenizer is not None and self.order.writes_only_tokens,
            derived_names=added_names(self.source, self.order, self.output),
            makes_windows=bool(self.order.window),
            # An earlier fit decides for itself which columns are features.
            labels_have_past=bool(self.order.window and (self.order.label_rows or self.output.fit_from)),
        )

    def _list_only_used_columns(self) -> tuple[str, ...] | None:
        """Return the columns that options name, if records are copied and no option needs all their columns."""
        order = self.order
        if not self.output.verbatim or order.is_hashed:
            return None
        if (order.dedupe or order.not_in) and not self.output.is_only_copied:
            # Only LIBSVM can compare whole rows without their columns.
            return None
        named = [self.source.label, *order.key_columns.values(), list_compared_columns(order)]
        return tuple(name for wanted in named for name in ColumnFinder(()).parts(wanted))

    def for_each_fold(self, reporter: Reporter) -> list["Call"]:
        """Return a call for each fold that {fold} in the output's name stands for, or else just this call.

        Each fold is a run of its own, since it has its own fitted figures. All have one seed.
        """
        pattern = self.output.file
        if pattern is None or "fold" not in fields_in(pattern):
            return [self]
        order = self.order
        folds = order.folds
        assert folds
        if order.draws_seed:
            order = replace(order, seed=order.resolve_seed(reporter))
        calls = []
        for fold in range(folds) if order.fold is None else [order.fold]:
            number = str(fold).zfill(len(str(folds - 1)))
            manifest = self.output.manifest and self.output.manifest.replace("{fold}", number)
            output = replace(self.output, output_file=fill_field(pattern, "fold", number), manifest=manifest)
            calls.append(replace(self, order=replace(order, fold=fold), output=output))
        return calls

    @property
    def may_copy_by_default(self) -> bool:
        """Whether the output is LIBSVM if the input turns out to be."""
        if not self.output.leaves_format_to_input:
            return False
        return find_option_against_copying(self.source, self.order, self.output) is None

    @property
    def has_default_batches(self) -> bool:
        """Whether no option says where a batch ends. This is never so once the call has been resolved."""
        return not (self.order.batch_size or self.order.has_other_cut)

    def with_sparse_output(self) -> "Call":
        """Return the call with LIBSVM as its output's format."""
        return replace(self, output=replace(self.output, format=SPARSE_FORMAT.name))

    def with_implied_verbatim(self) -> "Call":
        """Return the call with --verbatim, if its output can be written in no other way."""
        return (
            replace(self, output=replace(self.output, verbatim=True)) if self.output.is_only_copied else self
        )

    def with_earlier_fit(self) -> "Call":
        """Return the call with the figures and the options of the run that --fit-from names."""
        if self.output.fit_from is None:
            return self
        from batchcli.transform.earlier_fit import inherit_options

        source, output, earlier_options = inherit_options(self.source, self.output)
        return replace(
            self, source=source, order=self.order.inherit_tokenizer(earlier_options), output=output
        )

    def with_tokenizer(self) -> "Call":
        """Return the call with the files of its tokeniser, after checking them against any recorded fingerprint."""
        order = self.order
        if order.tokenizer is None:
            if self.output.fit_from:
                check_without_tokenizer(order, self.output)
            return self
        from batchcli.tokens.loading import load_tokenizer_files

        files = load_tokenizer_files(order.tokenizer)
        found: dict[str, Any] = dict(zip(FINGERPRINTS, (files.sha256, files.settings_sha256), strict=True))
        if any(getattr(order, name) not in (None, found[name]) for name in FINGERPRINTS):
            raise InputError(
                f"the tokeniser {order.tokenizer} is not the one that the earlier run used, so it may give other ids"
            )
        output = replace(self.output, position_ids=self.output.concat)
        return replace(self, order=replace(order, tokenizer_files=files, **found), output=output)

    def resolve(self, scan: Scan, reporter: Reporter) -> "Call":
        """Return the call with nothing left to a default, a guess or chance."""
        check_format(self.order, self.output, scan.format)
        is_sparse = FORMATS[scan.format].is_sparse
        if is_sparse and self.output.leaves_format_to_input and not self.output.verbatim:
            option = find_option_against_copying(self.source, self.order, self.output)
            reporter.warn(
                f"the input is LIBSVM, but with {option} the output is CSV; "
                f"name a format with {flag('--format')} or in the file's name"
            )
        output = self.output.resolve(scan.format, reporter, self._names_index_column())
        order = self.order
        shows_batches = output.writes_lines or output.output or "batch" in fields_in(output.file or "")
        if order.keeps_groups_whole and self.has_default_batches and not shows_batches:
            # The output shows no batches, so each rank gets a single one, which no group can be too large for.
            rows = max(scan.table.rows, order.for_rows(scan.table.rows).sample_count or 0)
            order = replace(order, batch_size=max(rows // (order.world_size or 1), 1), oversize="alone")
        return Call(self.source, order.resolve(reporter), output)

    def _names_index_column(self) -> bool:
        """Whether another option names the column of --index-column, which then has a use in any output."""
        if self.output.index_column is None:
            return False
        finder = ColumnFinder([self.output.index_column], unnumbered=[self.output.index_column])
        naming = [self.source.features, self.source.label, *self.order.key_columns.values()]
        return any(finder.has(name) for wanted in naming for name in finder.parts(wanted))

    def recorded(self) -> dict[str, Any]:
        """Return the options as a manifest stores them. A URL is stored without its credentials."""
        source = self.source
        options: dict[str, Any] = {"inputs": tuple(map(display_path, source.inputs))}
        for group in (source, self.order, self.output):
            options |= _recorded_values(group)
        for name in ("labels_file", "fit_from"):
            if options[name]:
                options[name] = display_path(options[name])
        options["not_in"] = tuple(map(display_path, self.order.not_in))
        if self.order.tokenizer:
            options |= {name: getattr(self.order, name) for name in FINGERPRINTS}
        options["rejects"] = source.rejects is not None
        return options


def recorded_defaults() -> dict[str, Any]:
    """Return the default of each recorded option, which a manifest that is older than the option implies."""
    return _recorded_values(InputOptions) | _recorded_values(OrderOptions) | _recorded_values(OutputOptions)


def _recorded_values(group: Options | type[Options]) -> dict[str, Any]:
    """Return the recorded options of a group. Given the group's class, return their defaults."""
    names = [name for name, (_, option) in group.declared().items() if option.is_recorded]
    return {name: getattr(group, name) for name in names}
