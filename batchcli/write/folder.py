"""Writes shards into a folder, keeping under --resume what an interrupted run has finished."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from batchcli.core.errors import BatchcliError, InputError, IntegrityError, OptionError, OutputError
from batchcli.core.messages import counted, flag, flag_of
from batchcli.core.version import VERSION
from batchcli.runtime.options import RunOptions
from batchcli.shards.fingerprints import fingerprints
from batchcli.shards.folder import ShardFolder, note_fresh_start, writing
from batchcli.shards.manifest import Manifest, ShardRecord
from batchcli.write.assembler import PutFile
from batchcli.write.manifest import describe
from batchcli.write.shards import ShardSink

# Other releases may write the same rows as other bytes.
_WRITERS = f"batchcli {VERSION} and pyarrow {pa.__version__}"
_FIGURES = ("fitted", "label_classes")


class FolderSink(ShardSink):
    def __init__(self, folder: ShardFolder, run: RunOptions, defaults: Mapping[str, Any]) -> None:
        """`defaults` stand for the options that a manifest leaves out."""
        super().__init__()
        self._folder, self._overwrite, self._defaults = folder, run.overwrite, _as_stored(defaults)
        with writing(folder.name):
            call = folder.journal.call()
            self._interrupted, self._discards = (call, False) if run.resume else (None, bool(call))
            self._finished = folder.finished() if run.resume else None

    @property
    def earlier_seed(self) -> Any:
        if self._interrupted:
            return self._interrupted["options"].get("seed")
        return self._finished and self._finished.options.get("seed")

    @property
    def keeps_older_folder(self) -> bool:
        """Whether --resume has found a folder that an older release finished, and may not replace it."""
        return bool(self._finished and self._finished.is_from_older_release and not self._may_replace)

    @property
    def _may_replace(self) -> bool:
        return bool(self._overwrite or self._interrupted)

    def begin(self) -> PutFile | None:
        folder, context = self._folder, self.context
        self.inputs = fingerprints(self.job.origins, context)
        call = _as_stored({"options": self.job.options, "inputs": list(map(vars, self.inputs))})
        if self.job.output.fit_from:
            # That manifest may have changed under its name.
            described = describe(self.job).as_dict()
            call |= _as_stored({key: described.get(key) for key in _FIGURES})
        if self._finished and self._is_done(self._finished, call):
            self.manifest, self.was_finished = self._finished, True
            folder.settle()
            return None
        if self._interrupted:
            self._check_same(self._interrupted, call)
            with writing(folder.name):
                self.kept = folder.intact(folder.journal.shards(), context)
            context.note(f"{folder.name}: resuming, with {counted(len(self.kept), 'shard')} already finished")
        elif self._discards:
            note_fresh_start(folder.name, context)
        put = folder.begin({it.path for it in self.kept}, context)
        if not self._interrupted:
            with writing(folder.name):
                folder.journal.begin(call | {"writers": _WRITERS})
        return put

    def written(self, shards: list[ShardRecord]) -> None:
        with writing(self._folder.name):
            self._folder.journal.add(shards)

    def write(self, outputs: Iterator[list[ShardRecord]]) -> Iterator[Manifest]:
        for manifest in super().write(outputs):
            self._folder.commit(manifest)
            yield manifest

    def _is_done(self, finished: Manifest, call: dict[str, Any]) -> bool:
        folder = self._folder
        if finished.is_from_older_release and self._may_replace:
            return False
        earlier = finished.as_dict()
        if finished.lacks_encoding:
            # Its rows are about to be compared, which shows whether this is the encoding that was guessed.
            earlier["options"] = finished.options | {"encoding": call["options"]["encoding"]}
        with writing(folder.name):
            refusal = self._difference(earlier, call, f"{folder.name} is finished, but")
            refusal = refusal or _damage(finished, folder)
        if refusal and not self._may_replace:
            raise type(refusal)(refusal.marked, folder.way_to_replace)
        return not refusal

    def _check_same(self, earlier: dict[str, Any], call: dict[str, Any]) -> None:
        start, way_out = f"can't resume {self._folder.name}:", f"leave out {flag('--resume')} to start afresh"
        if refusal := self._difference(earlier, call, start):
            raise type(refusal)(refusal.marked, way_out)
        if earlier.get("writers") != _WRITERS:
            raise OutputError(
                f"{start} it was begun with {earlier.get('writers')}, and this is {_WRITERS}", way_out
            )

    def _difference(self, earlier: dict[str, Any], call: dict[str, Any], start: str) -> BatchcliError | None:
        before, now = self._defaults | earlier["options"], self._defaults | call["options"]
        # These two are last, since they may only follow from another difference.
        for name in sorted(before.keys() | now.keys(), key=lambda it: (it in ("sampler", "seed"), it)):
            if before.get(name) != now.get(name):
                option = "INPUT" if name == "inputs" else flag_of(name)
                return OptionError(
                    f"{start} its {option} was {_spelled(before.get(name))}, not {_spelled(now.get(name))}"
                )
        if any(earlier.get(key) != call[key] for key in _FIGURES if key in call):
            return InputError(f"{start} the figures of {flag('--fit-from')} have changed since")
        was, is_now = (
            {json.dumps(it, sort_keys=True): it for it in own["inputs"]} for own in (earlier, call)
        )
        for input in (it for key, it in (is_now | was).items() if (key in was) != (key in is_now)):
            return InputError(
                f"{start} the input {input.get('path') if isinstance(input, dict) else ''} has changed since"
            )
        return None


def _as_stored(values: Mapping[str, Any]) -> dict[str, Any]:
    stored: dict[str, Any] = json.loads(json.dumps(values))
    return stored


def _damage(manifest: Manifest, folder: ShardFolder) -> IntegrityError | None:
    sizes = folder.sizes()
    for shard in (it for it in manifest.shards if sizes.get(it.path) != it.bytes):
        return IntegrityError(f"{folder.name} was finished, but {shard.path} is now missing or changed")
    return None


def _spelled(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    values = value if isinstance(value, list) else [value]
    return ",".join(str(it) for it in values if it is not None)[:200] or "not given"
