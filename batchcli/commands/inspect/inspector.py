"""`inspect` from end to end."""

from dataclasses import dataclass, replace

from batchcli.cli.views.screen import Screen
from batchcli.cli.views.text import show_folder, show_table
from batchcli.commands.inspect.facts import FolderFacts, TableFacts
from batchcli.commands.inspect.folder import FirstEpoch, inspect_folder
from batchcli.commands.inspect.labels import MOST_CLASSES, Sample
from batchcli.commands.inspect.table import inspect_table
from batchcli.commands.replay import Folder
from batchcli.commands.split import scanned
from batchcli.core.context import threads
from batchcli.core.errors import OptionError
from batchcli.core.messages import Reporter
from batchcli.formats.input_options import InputOptions
from batchcli.read.inputs import list_inputs
from batchcli.runtime.options import RunOptions


@dataclass(frozen=True)
class Inspection:
    facts: TableFacts | FolderFacts
    sample: Sample
    epoch: FirstEpoch | None = None

    def show(self, screen: Screen) -> None:
        if isinstance(self.facts, TableFacts):
            show_table(screen, self.facts, self.sample)
        else:
            show_folder(screen, self.facts, self.sample)

    def plot(self, path: str, format: str, reporter: Reporter) -> None:
        from batchcli.cli.views.plot import write_plot

        if not (self.epoch or self.sample.labels):
            raise OptionError(
                f"--plot: there is no class mix to draw, since the label has over {MOST_CLASSES:,} values"
            )
        write_plot(path, format, self.facts, self.sample, self.epoch, reporter)


def inspect_input(source: InputOptions, run: RunOptions, will_plot: bool, reporter: Reporter) -> Inspection:
    """A shard folder is seen as a table if any option but --label says how to read one."""
    # Listing the inputs says nothing here, because a table's scan lists them again.
    if replace(source, label=()) == InputOptions(source.inputs) and (
        folder := Folder.among(list_inputs(source.inputs, Reporter()))
    ):
        with threads(run.num_workers, run.memory_bytes()) as context:
            return Inspection(*inspect_folder(folder, source.label, context, reporter))
    if will_plot and not (source.label or source.labels_file):
        raise OptionError("--plot draws a table's class mix, so it needs --label")
    # A dry run leaves the file of --rejects alone.
    with scanned(source, replace(run, dry_run=True), reporter) as (table, context):
        return Inspection(*inspect_table(table, context, reporter))
