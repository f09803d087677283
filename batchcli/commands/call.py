"""A call of `split`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from batchcli.core.notes import Reporter
from batchcli.core.options import Options
from batchcli.core.record import record
from batchcli.core.urls import shown
from batchcli.formats.file_names import fields_in
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions
from batchcli.read.scan import Scan

# Every manifest has these. A later option is there only if it was given, so that an earlier release can tell
# whether it knows all that a folder was made with.
_ALWAYS_RECORDED = frozenset(
    """label features exclude labels_file on input_format delimiter encoding header names skip_rows quoting
    decimal sheet types na_values trim rejects batch_size shuffle seed drop_last sampler weights stratify group
    length replacement num_samples max_tokens budget oversize splits folds fold only split_order epochs
    start_epoch start_batch max_batches world_size rank uneven rng format compression batches_per_shard orient
    index_column dtype encode_labels pad non_finite escape_formulas""".split()  # noqa: SIM905
)


@record
class Call:
    """The options that decide what `split` emits."""

    source: InputOptions
    order: OrderOptions
    output: OutputOptions
    has_results: bool = False  # of `run --attach`, which no option could make again
    unknown: Sequence[str] = ()  # options in a manifest that only a newer batchcli has

    @property
    def reading(self) -> InputOptions:
        is_plain = not (self.output.writes_lines or self.output.output)
        return replace(self.source, is_verbatim=self.output.verbatim, is_plain=is_plain)

    def settled(self, scan: Scan, reporter: Reporter) -> "Call":
        """With nothing left to a default, a guess or chance."""
        output = self.output.settled(scan.format, reporter)
        order = self.order
        is_uncut = not (output.writes_lines or output.output or "batch" in fields_in(output.file or ""))
        if is_uncut and order.sampler_kind.key == "group" and not (order.batch_size or order.has_other_cut):
            # No batch shows in the output, so none may be too small for a group.
            order = replace(
                order, batch_size=max(scan.table.rows // (order.world_size or 1), 1), oversize="alone"
            )
        return Call(scan.options, order.settled(reporter), output)

    def recorded(self) -> dict[str, Any]:
        source, groups = self.source, (self.source, self.order, self.output)
        values = {
            name: getattr(it, name)
            for it in groups
            for name in _recorded(type(it))
            if name in _ALWAYS_RECORDED or it.is_given(name)
        }
        return (
            {"inputs": tuple(map(shown, source.inputs))}
            | values
            | {
                "labels_file": source.labels_file and shown(source.labels_file),
                "rejects": source.rejects is not None,
            }
            | ({"fit_from": shown(self.output.fit_from)} if self.output.fit_from else {})
        )


def recorded_defaults() -> dict[str, Any]:
    return {
        name: getattr(it, name)
        for it in (InputOptions, OrderOptions, OutputOptions)
        for name in _recorded(it)
    }


def _recorded(group: type[Options]) -> list[str]:
    return [name for name, (_, declared) in group.declared().items() if declared.is_recorded]
