"""Writes a job's shards into a folder, keeping under --resume what an interrupted run has finished."""

import json
from dataclasses import replace
from typing import Any

import pyarrow as pa

from batchcli.commands.flow import Job
from batchcli.core.context import Context
from batchcli.core.errors import BatchcliError, InputError, IntegrityError, OptionError, OutputError
from batchcli.core.messages import Reporter, counted
from batchcli.core.options import flag_of
from batchcli.core.version import VERSION
from batchcli.plan.options import OrderOptions
from batchcli.runtime.options import RunOptions
from batchcli.shards.folder import ShardFolder, note_fresh_start, writing
from batchcli.shards.manifest import Manifest, ShardRecord

# Other releases may write the same rows as other bytes.
_WRITERS = f"batchcli {VERSION} and pyarrow {pa.__version__}"

Call = dict[str, Any]


class Resumption:
    def __init__(self, folder: ShardFolder, run: RunOptions) -> None:
        self._folder, self._overwrite = folder, run.overwrite
        with writing(folder.name):
            call = folder.journal.call()
            self._interrupted, self._discards = (call, False) if run.resume else (None, bool(call))
            self._finished = folder.finished() if run.resume else None

    def seeded(self, order: OrderOptions) -> OrderOptions:
        """With the earlier run's seed, where none is given."""
        options = (
            self._interrupted["options"]
            if self._interrupted
            else self._finished.options
            if self._finished
            else {}
        )
        return replace(order, seed=options.get("seed")) if order.seed is None else order

    def write(self, job: Job, context: Context, reporter: Reporter) -> tuple[Manifest, bool]:
        """Also says whether there was anything to do."""
        folder, kept = self._folder, list[ShardRecord]()
        call = json.loads(
            json.dumps({"options": job.recorded_options, "inputs": list(map(vars, job.inputs))})
        )
        if self._finished:
            refusal: BatchcliError | None = _difference(
                self._finished.as_dict(), call, f"{folder.name} is finished, but"
            )
            with writing(folder.name):
                refusal = refusal or _damage(self._finished, folder)
            if not refusal:
                folder.settle()
                return self._finished, False
            if not self._overwrite and not self._interrupted:
                raise type(refusal)(f"{refusal}; {folder.way_to_replace}")
        if self._interrupted:
            self._check_same(self._interrupted, call)
            with writing(folder.name):
                kept = folder.intact(folder.journal.shards(), context)
            reporter.note(f"{folder.name}: resuming, with {counted(len(kept), 'shard')} already finished")
        elif self._discards:
            note_fresh_start(folder.name, reporter)
        sink = folder.begin({it.path for it in kept}, context)
        if not self._interrupted:
            with writing(folder.name):
                folder.journal.begin(call | {"writers": _WRITERS})

        def written(shards: list[ShardRecord]) -> None:
            with writing(folder.name):
                folder.journal.add(shards)

        manifest = job.shards(sink, finished=kept, written=written)
        folder.commit(manifest)
        return manifest, True

    def _check_same(self, earlier: Call, call: Call) -> None:
        start, way_out = f"can't resume {self._folder.name}:", "leave out --resume to start afresh"
        if refusal := _difference(earlier, call, start):
            raise type(refusal)(f"{refusal}; {way_out}")
        if earlier.get("writers") != _WRITERS:
            raise OutputError(
                f"{start} it was begun with {earlier.get('writers')}, and this is {_WRITERS}; {way_out}"
            )


def _damage(manifest: Manifest, folder: ShardFolder) -> IntegrityError | None:
    sizes = folder.sizes()
    for shard in (it for it in manifest.shards if sizes.get(it.path) != it.bytes):
        return IntegrityError(f"{folder.name} was finished, but {shard.path} is now missing or changed")
    return None


def _difference(earlier: Call, call: Call, start: str) -> InputError | OptionError | None:
    before, now = earlier["options"], call["options"]
    for name in sorted(before.keys() | now.keys(), key=lambda it: (it in ("sampler", "seed"), it)):
        if before.get(name) != now.get(name):
            flag = "INPUT" if name == "inputs" else flag_of(name)
            return OptionError(
                f"{start} its {flag} was {_spelled(before.get(name))}, not {_spelled(now.get(name))}"
            )
    inputs = earlier["inputs"], call["inputs"]
    for record in (
        it
        for it in (*inputs[1], *inputs[0])
        if inputs[0] != inputs[1] and (it in inputs[0]) != (it in inputs[1])
    ):
        return InputError(
            f"{start} the input {record.get('path') if isinstance(record, dict) else ''} has changed since"
        )
    return None


def _spelled(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))[:200] or "not given"
    return (
        "not given"
        if value is None
        else ("off", "on")[value]
        if isinstance(value, bool)
        else str(value)[:200]
    )
