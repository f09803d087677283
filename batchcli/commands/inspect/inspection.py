"""`inspect` from end to end."""

from dataclasses import replace
from typing import NamedTuple

from batchcli.commands.cat import StoredFolder
from batchcli.commands.inspect.facts import FolderFacts, TableFacts
from batchcli.commands.inspect.folder import FirstEpoch, inspect_folder
from batchcli.commands.inspect.labels import Sample
from batchcli.commands.inspect.table import inspect_table
from batchcli.core.errors import OptionError
from batchcli.core.messages import flag
from batchcli.core.notes import Reporter
from batchcli.derive import derive
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions
from batchcli.read.inputs import list_inputs
from batchcli.read.roles import choose_columns
from batchcli.read.scan import Files, read
from batchcli.runtime.options import RunOptions
from batchcli.runtime.resources import create_context


class Inspection(NamedTuple):
    facts: TableFacts | FolderFacts
    sample: Sample
    epoch: FirstEpoch | None = None


def inspect_input(source: InputOptions, run: RunOptions, will_plot: bool, reporter: Reporter) -> Inspection:
    """A shard folder is seen as a table if any option but --label says how to read one."""
    # Listing the inputs says nothing here, because a table's scan lists them again.
    if replace(source, label=()) == InputOptions(source.inputs) and (
        folder := StoredFolder.among(list_inputs(source.inputs, Reporter()), run.tuning)
    ):
        with create_context(run, reporter) as context:
            return Inspection(*inspect_folder(folder, source.label, context))
    if will_plot and not (source.label or source.labels_file):
        raise OptionError(f"{flag('--plot')} draws a table's class mix, so it needs {flag('--label')}")
    files = replace(Files.of(source, reporter), are_apart=True)
    with create_context(run, reporter, files.paths) as context:
        # A dry run leaves the file of --rejects alone.
        scan = read(files, source, {}, context, dry_run=True)
        table = derive(scan.table, source, OrderOptions(), OutputOptions(), context)
        table = choose_columns(table, source, {}, context)
        found = Inspection(*inspect_table(replace(scan, table=table), context))
    if will_plot and not found.sample.labels:
        most = run.tuning.most_classes
        raise OptionError(
            f"{flag('--plot')}: there is no class mix to draw, since the label has over {most:,} values"
        )
    return found
