"""Where the files of a run go: how they wait out of sight, how they are committed, and how a later run resumes."""

import json
import os
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import pyarrow as pa

from batchcli.core.context import Context
from batchcli.core.errors import BatchcliError, InputError, IntegrityError, OptionError, OutputError
from batchcli.core.messages import counted, flag, flag_of, reason
from batchcli.core.notes import Reporter
from batchcli.core.paths import display_path, is_url, join_path
from batchcli.core.version import VERSION
from batchcli.runtime.options import RunOptions
from batchcli.runtime.storage import files
from batchcli.runtime.storage.files import Pieces
from batchcli.runtime.storage.scratch import unique_name
from batchcli.shards.manifest import Manifest, ShardRecord, parse_shard, visible_files

NOT_EMPTY = "is not empty; choose another folder"
IN_USE = "another batchcli run is writing to this folder"
# Other releases may write the same rows as other bytes.
_WRITERS = f"batchcli {VERSION} and pyarrow {pa.__version__}"
# The keys of a manifest whose values --fit-from supplies.
_FIGURES = ("fitted", "label_classes")
# An object can't be appended to, so a journal at a URL saves its entries in groups.
_REMOTE_SAVE_SECONDS = 1.0

# What a run was asked to do, as JSON: the `options` and `inputs` of its manifest, and the figures of --fit-from.
Request = dict[str, Any]


@contextmanager
def writing_folder(name: str) -> Iterator[None]:
    """Turn a failure of the system into an error that names the shard folder."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"{name}: can't write shards there: {reason(error)}") from error


@contextmanager
def writing_file(path: str) -> Iterator[None]:
    """Turn a failure of the system into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"{display_path(path)}: can't write it: {reason(error)}") from error


def find_input_folders(inputs: Sequence[str]) -> dict[str, str]:
    """Return the inputs that are folders of files, by their real paths with a final slash."""
    return {os.path.join(os.path.realpath(path), ""): path for path in inputs if os.path.isdir(path)}


def refuse_inside(output: str | None, input_folders: Mapping[str, str]) -> None:
    """Refuse an output inside a folder of files, where the next run would take it for more of them."""
    if not (output and input_folders) or is_url(output):
        return
    place = os.path.join(os.path.realpath(output), "")
    for real_path, folder in input_folders.items():
        if place.startswith(real_path):
            raise OutputError(
                f"{output} is inside the input {folder}, which is never changed; choose another place"
            )


class FileStore:
    """Takes the bytes of files, on whichever worker makes them. This base class discards them."""

    can_append = True

    def put(self, path: str, pieces: Pieces) -> None:
        """Store a whole file. If `pieces` is a list, the file is all in memory."""
        deque(pieces, maxlen=0)

    @contextmanager
    def make_folder(self, path: str) -> Iterator[str | None]:
        """Yield an empty local folder to fill, and store it afterwards. A store that keeps nothing yields None."""
        yield None

    def append(self, path: str, pieces: Pieces, is_last: bool) -> None:
        """Add to a file that grows as a stream does. Only a store that `can_append` is asked to."""
        deque(pieces, maxlen=0)


class Destination:
    """A way to commit the files of a run. This base class keeps nothing, and so serves for stdout.

    A run calls `opened`, and within it `start`, then `expect` and `mark_finished` for each file, and last `commit`.
    """

    needs_manifest = False  # whether `commit` must be given a manifest, with checksums
    spill_folder: str | None = None  # a place that the workers of a cluster can see
    earlier_seed: int | None = None  # of the run that --resume continues
    kept_files: Sequence[ShardRecord] = ()  # that an interrupted run has finished
    kept_output: Manifest | None = None  # if --resume has found the whole output finished

    @contextmanager
    def opened(self, reporter: Reporter) -> Iterator[None]:
        """Refuse a place that must not be written, and lock it. Without a `commit`, the place is left as it was."""
        yield

    def start(self, describe: Callable[[], Manifest], context: Context) -> FileStore | None:
        """Return the store for the files, or None if they are all there. `describe` gives the options and inputs."""
        return FileStore()

    def expect(self, path: str, fields: Mapping[str, str]) -> None:
        """Check the name of a file that the run will write. `fields` are the values that the name was made of."""

    def mark_finished(self, records: Sequence[ShardRecord]) -> None:
        """Remember that these files are whole, and that the inputs were unchanged when they were made."""

    def commit(self, manifest: Manifest | None, context: Context) -> None:
        """Make all the files appear."""


class ResumeJournal:
    """Records what an unfinished run was asked to do, and which files it has finished.

    Nothing in it is trusted: a torn entry is passed over, and a listed file is checked before it is kept.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._request_path = join_path(folder, "call.json")
        self._entries_path = join_path(folder, f"done-{unique_name()}")
        self._unsaved: list[bytes] = []
        self._saved_at = 0.0

    def read_request(self) -> Request | None:
        try:
            request = json.loads(files.read(self._request_path))
        except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
            return None
        match request:
            case {"options": dict(), "inputs": list()}:
                return dict(request)
        return None

    def begin(self, request: Request) -> None:
        self.remove()
        if not is_url(self.folder):
            os.mkdir(self.folder)
        files.write_private(self._request_path, [json.dumps(request).encode()])

    def read_records(self) -> list[ShardRecord]:
        by_path = {}
        for name in visible_files(self.folder):
            if not name.startswith("done-"):
                continue
            for line in files.read(join_path(self.folder, name)).splitlines():
                with suppress(ValueError, RecursionError):
                    record = parse_shard(json.loads(line))
                    by_path[record.path] = record
        return list(by_path.values())

    def add(self, records: Sequence[ShardRecord]) -> None:
        self._unsaved += (json.dumps(record.as_dict()).encode() + b"\n" for record in records)
        if not is_url(self.folder) or time.monotonic() - self._saved_at >= _REMOTE_SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        entries = self._unsaved
        self._unsaved = []
        if entries and is_url(self.folder):
            files.write_private(join_path(self.folder, f"done-{unique_name()}"), entries)
        elif entries:
            with open(self._entries_path, "ab") as file:
                file.writelines(entries)
        self._saved_at = time.monotonic()

    def remove(self) -> None:
        files.remove_tree(self.folder)


class StagedDestination(Destination, ABC):
    """A destination that keeps files. It holds the rules of --resume and --dry-run, which are the same for all."""

    needs_manifest = True
    _journal: ResumeJournal
    _file_noun = "shard"
    _way_to_replace = f"choose another folder, or pass {flag('--overwrite')}"

    def __init__(self, name: str, run: RunOptions, defaults: Mapping[str, Any]) -> None:
        """`defaults` stand for the options that the manifest of an older release leaves out."""
        self.name = name
        self._run = run
        self._defaults = _as_json(defaults)
        self._has_journal = True
        self._has_begun = False
        self._is_complete = False  # whether the output is in place, so that nothing staged is worth keeping
        self._unfinished: Request | None = None
        self._finished: Manifest | None = None

    @abstractmethod
    def _check(self) -> object:
        """Refuse a place that must not be written."""

    @abstractmethod
    def _claim(self, cleanup: ExitStack, reporter: Reporter) -> None:
        """Check and lock the place until `cleanup` ends. What an interrupted run has staged stays until `_begin`."""

    @abstractmethod
    def _find_intact(self, records: list[ShardRecord], context: Context) -> list[ShardRecord]:
        """Return the records of the staged files that are still as an interrupted run wrote them."""

    @abstractmethod
    def _begin(self, context: Context) -> FileStore:
        """Remove every staged file but the `kept_files`, and return the store for the others."""

    @abstractmethod
    def _commit(self, manifest: Manifest | None, context: Context) -> None: ...

    def _read_finished(self) -> Manifest | None:
        """Return the manifest of the output that is in place, if there is one."""
        return None

    def _list_sizes(self) -> dict[str, int]:
        """Return the size of each file of the output that is in place, by its path in the manifest."""
        return {}

    def _writing(self) -> AbstractContextManager[None]:
        return writing_folder(self.name)

    @contextmanager
    def opened(self, reporter: Reporter) -> Iterator[None]:
        with ExitStack() as cleanup:
            if self._run.dry_run:
                self._check()
                self.spill_folder = None
            else:
                self._claim(cleanup, reporter)
            with self._writing():
                self._unfinished = self._journal.read_request()
                self._finished = self._read_finished() if self._run.resume else None
            if self._is_resuming and self._unfinished:
                self.earlier_seed = self._unfinished["options"].get("seed")
            elif self._finished:
                self.earlier_seed = self._finished.options.get("seed")
            yield

    @property
    def _is_resuming(self) -> bool:
        return self._run.resume and self._unfinished is not None

    @property
    def _may_replace(self) -> bool:
        return self._run.overwrite or self._is_resuming

    @property
    def keeps_older_output(self) -> bool:
        """Whether --resume has found an output that an older release finished, and may not replace it."""
        if self._finished is None or self._may_replace or self._run.dry_run:
            return False
        return self._finished.is_from_older_release

    def start(self, describe: Callable[[], Manifest], context: Context) -> FileStore | None:
        if self._run.dry_run:
            return FileStore()
        request = _make_request(describe()) if self._has_journal else {}
        if self._finished and self._is_wanted_output(self._finished, request):
            self.kept_output = self._finished
            self._is_complete = True
            return None
        if self._is_resuming:
            self._resume(request, context)
        elif self._unfinished:
            self._note_fresh_start(context)
        store = self._begin(context)
        with self._writing():
            if not self._has_journal:
                self._journal.remove()
            elif not self._is_resuming:
                self._journal.begin(request | {"writers": _WRITERS})
        return store

    def mark_finished(self, records: Sequence[ShardRecord]) -> None:
        if self._has_journal and not self._run.dry_run:
            with self._writing():
                self._journal.add(records)

    def commit(self, manifest: Manifest | None, context: Context) -> None:
        if not (self._run.dry_run or self._is_complete):
            self._commit(manifest, context)
            self._is_complete = True

    def _note_fresh_start(self, reporter: Reporter) -> None:
        was_stream = self._unfinished and self._unfinished["options"].get("stream")
        advice = "" if was_stream else f"; {flag('--resume')} would have kept them"
        reporter.note(f"{self.name}: removing the {self._file_noun}s of an interrupted run{advice}")

    def _resume(self, request: Request, context: Context) -> None:
        """Keep the intact files of the interrupted run, unless that run was asked for something else."""
        assert self._unfinished
        opening = f"can't resume {self.name}:"
        way_out = f"leave out {flag('--resume')} to start afresh"
        if difference := self._find_difference(self._unfinished, request):
            raise type(difference)(f"{opening} {difference.marked}", way_out)
        writers = self._unfinished.get("writers")
        if writers != _WRITERS:
            raise OutputError(f"{opening} it was begun with {writers}, and this is {_WRITERS}", way_out)
        with self._writing():
            self.kept_files = self._find_intact(self._journal.read_records(), context)
        kept = counted(len(self.kept_files), self._file_noun)
        context.note(f"{self.name}: resuming, with {kept} already finished")

    def _is_wanted_output(self, finished: Manifest, request: Request) -> bool:
        """Whether the finished output is whole, and the one asked for. If not, refuse unless it may be replaced."""
        if finished.is_from_older_release and self._may_replace:
            return False
        earlier = finished.as_dict()
        if finished.lacks_encoding:
            # Its rows are about to be compared, which shows whether this is the encoding that was guessed.
            earlier["options"] = finished.options | {"encoding": request["options"]["encoding"]}
        fault = self._find_difference(earlier, request) or self._find_damage(finished)
        if fault and not self._may_replace:
            raise type(fault)(f"{self.name} is finished, but {fault.marked}", self._way_to_replace)
        return fault is None

    def _find_damage(self, finished: Manifest) -> IntegrityError | None:
        with self._writing():
            sizes = self._list_sizes()
        for shard in finished.shards:
            if sizes.get(shard.path) != shard.bytes:
                return IntegrityError(f"{shard.path} is now missing or changed")
        return None

    def _find_difference(self, earlier: Request, request: Request) -> BatchcliError | None:
        """Return an error that says how two requests differ, or None if they don't."""
        before = self._defaults | earlier["options"]
        now = self._defaults | request["options"]
        # The sampler and the seed come last, since they may differ only because another option does.
        for name in sorted(before.keys() | now.keys(), key=lambda name: (name in ("sampler", "seed"), name)):
            if name.endswith("_sha256") and before.get(name) != now.get(name):
                return InputError(f"the tokeniser {now['tokenizer']} has changed since")
            if before.get(name) != now.get(name):
                option = "INPUT" if name == "inputs" else flag_of(name)
                return OptionError(
                    f"its {option} was {_spell_value(before.get(name))}, not {_spell_value(now.get(name))}"
                )
        if any(earlier.get(key) != request[key] for key in _FIGURES if key in request):
            return InputError(f"the figures of {flag('--fit-from')} have changed since")
        path = _find_changed_input(earlier["inputs"], request["inputs"])
        if path is not None:
            return InputError(f"the input {path} has changed since")
        return None


def _make_request(manifest: Manifest) -> Request:
    described = manifest.as_dict()
    keys = ["options", "inputs"]
    if manifest.options.get("fit_from"):
        # The manifest that it names may have changed under its name.
        keys += _FIGURES
    return _as_json({key: described[key] for key in keys})


def _find_changed_input(earlier: Sequence[Any], now: Sequence[Any]) -> str | None:
    """Return the path of an input whose record is in only one of the two lists."""
    earlier_records = {json.dumps(record, sort_keys=True): record for record in earlier}
    new_records = {json.dumps(record, sort_keys=True): record for record in now}
    for key, record in (new_records | earlier_records).items():
        if (key in earlier_records) != (key in new_records):
            return str(record.get("path")) if isinstance(record, dict) else ""
    return None


def _as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values as they would be read back from JSON, with lists for tuples."""
    stored: dict[str, Any] = json.loads(json.dumps(values))
    return stored


def _spell_value(value: object) -> str:
    """Return the value of an option as a message shows it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    items = value if isinstance(value, list) else [value]
    return ",".join(str(item) for item in items if item is not None)[:200] or "not given"
