"""`run`: the flow, into a command for each batch."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

from batchcli.commands.call import Call
from batchcli.commands.flow import FileSource, flow
from batchcli.commands.plain import PlainRun, make_staging, open_staging
from batchcli.core.budget import Budget
from batchcli.core.context import Context
from batchcli.core.notes import Reporter
from batchcli.core.plan import Plan
from batchcli.formats import FORMATS
from batchcli.formats.file_names import STDOUT, named_by
from batchcli.runtime.lending import lend
from batchcli.runtime.options import RunOptions
from batchcli.shards.staging import commit
from batchcli.write.files import FileNames, files_in, hold_files
from batchcli.write.run.journal import Journal
from batchcli.write.run.options import CommandOptions
from batchcli.write.run.outputs import into_files, joined
from batchcli.write.run.sink import CommandSink, Output, SharedBar
from batchcli.write.run.work import Work
from batchcli.write.sink import Job


class CommandRun:
    """`sink` has the counts, once it has begun."""

    sink: CommandSink

    def __init__(self, call: Call, options: CommandOptions, run: RunOptions, reporter: Reporter) -> None:
        self._options, self._run = replace(options, jobs=options.jobs or run.cores()), run
        self._call, self._bar = call, SharedBar(reporter)
        output = call.output
        _, _, codec = named_by(output.file or "")
        self.makes_table = options.makes_table(output)
        self._codec = output.compression or codec or "none"

    @property
    def is_binary(self) -> bool:
        """Whether we know that of what goes to stdout."""
        return self._codec != "none" or not FORMATS[self._call.output.format or "jsonl"].is_text

    def output(self, work: Work) -> Generator[bytes | memoryview, None, None]:
        """What goes to stdout."""
        with self._journal(work) as journal:
            if self.makes_table:
                yield from self._table(work, journal)
                return
            with self._running(work, journal) as (outputs, context):
                yield from joined(outputs, self._codec, context) if self._prints else ()

    def each(self, work: Work) -> Iterator[bytes]:
        """Each batch's output, where no file is named."""
        with self._journal(work) as journal, self._running(work, journal) as (outputs, _):
            yield from (b"".join(output.blocks()) for _, output in outputs)

    @property
    def _prints(self) -> bool:
        return not (self._call.output.file or self._run.dry_run)

    def _check_names(self, job: Job, first_epoch: list[Plan], budget: Budget) -> None:
        """Check the names of the output now, so that a file in the way does not come to light after the commands."""
        pattern = self._call.output.file
        if not pattern:
            return
        names = FileNames.of(pattern, job.schedule)
        staging = make_staging(pattern, self._call, self._run, [origin.path for origin in job.origins])
        epochs = job.schedule.epochs if "epoch" in names.used else job.schedule.epochs[:1]
        hold_files(files_in(first_epoch, names.used) * len(epochs), budget)
        plans = [part for plan in first_epoch for rank in plan.by_rank() for part in rank.by_partition()]
        if "batch" in names.used:
            plans = [batch for plan in plans for batch in plan.cut(1)]
        for file in {names.identify(plan): plan for plan in plans}.values():
            for epoch in epochs:
                names.expect(replace(file, epoch=epoch), staging)
        staging.find_stale_files()

    def _batching(self) -> Call:
        """As if each batch were a file, or a JSON line."""
        return replace(self._call, output=self._options.batch_output(self._call.output))

    @contextmanager
    def _journal(self, work: Work) -> Iterator[Journal | None]:
        """Open the journal, if there is one, and take the seed from it if none is given."""
        if self._options.journal is None:
            yield None
            return
        journal = Journal(self._options.journal, work, self._run.fsync, self._run.dry_run, self._bar)
        with journal.opened():
            order = self._call.order
            if order.is_random:
                seed = journal.seed()
                if order.seed is None and not order.is_hashed and seed is not None:
                    self._bar.note(f"using the journal's seed, {seed}")
                    order = replace(order, seed=seed)
                self._call = replace(self._call, order=order.resolve(self._bar))
                journal.new_seed = self._call.order.seed
            yield journal

    @contextmanager
    def _running(self, work: Work, journal: Journal | None) -> Iterator[tuple[Iterator[Output], Context]]:
        """The outputs that the caller leaves go to the files of --output-file."""
        call = self._batching()
        run = self._run
        source = FileSource(call.source, self._bar, dry_run=run.dry_run)
        inputs = source.paths
        self.sink = CommandSink(work, self._options, journal, self._bar, run.dry_run, self._check_names)
        with ExitStack() as cleanup:
            pattern = self._call.output.file
            staging = open_staging(pattern, call, run, inputs, cleanup) if pattern else None
            context = cleanup.enter_context(lend(run, self._bar, [*inputs, pattern]))
            outputs = flow(call, source, self.sink, context, run.dry_run)
            yield cleanup.enter_context(closing(outputs)), context
            if pattern and staging and not run.dry_run:
                into_files(outputs, self.sink, pattern, self._codec, staging, context)
                commit([staging], context)
            deque(outputs, maxlen=0)

    def _table(self, work: Work, journal: Journal | None) -> Iterator[memoryview]:
        from batchcli.commands.attach import ResultsSource, TableCommandSink
        from batchcli.commands.split import split_to_shards

        self.sink = TableCommandSink(
            work, self._options, journal, self._bar, self._run.dry_run, self._check_names
        )
        output = self._call.output
        files = FileSource(self._call.source, self._bar, output.output, self._run.dry_run)
        results = ResultsSource(self._batching(), files, self.sink, self._run.dry_run)
        place: dict[str, Any] = {} if output.output else {"output_file": output.output_file or STDOUT}
        call = replace(self._call, output=replace(output, **place))
        if output.output:
            split_to_shards(call, self._run, self._bar, results)
        else:
            yield from PlainRun(call, self._run, self._bar, source=results).output()
