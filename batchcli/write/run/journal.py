"""--journal: a folder with a file, called an entry, for each finished batch.

An entry is named by a hash of all that the command is given. It holds the output, and then the SHA-256 of its name
and that output, so a torn entry reads as a missing one. The seed and the fingerprints of each command's
dependencies are stored in the same way.
"""

import hashlib
import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from batchcli.core.errors import CommandError, OutputError
from batchcli.core.messages import flag, reason
from batchcli.core.notes import Reporter
from batchcli.core.record import record
from batchcli.runtime.storage import files
from batchcli.runtime.storage.lock import Locked, locked
from batchcli.runtime.storage.spool import HELD_BYTES, Spool
from batchcli.write.run.batches import CommandBatch
from batchcli.write.run.dependencies import ABSENT, FILE, SCRIPT, Fingerprints
from batchcli.write.run.work import Work

_CHECKSUM_BYTES = 32
_SEED = "seed"
_LOCK = ".batchcli-lock"
# Looking at the dependencies again takes at most this share of a run's time.
_WATCHING_SHARE = 0.02
_MOST_NAMED_CHANGES = 3


@record
class EntryKey:
    name: str
    # The entry's name in a journal of version 0.1, which did not go by the batch's number, split or rank.
    old_name: str


class _JournalFiles:
    """Reads and writes the journal's checksummed files."""

    def __init__(self, path: str, fsync: bool) -> None:
        self.path = path
        self._fsync = fsync

    def read(self, name: str, take: Callable[[bytes], object]) -> bool:
        """Pass a file's content to `take`, and return whether it was whole."""
        checksum = hashlib.sha256(name.encode())
        try:
            with open(os.path.join(self.path, name), "rb") as file:
                left = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
                while block := file.read(min(max(left, 0), HELD_BYTES)):
                    left -= len(block)
                    checksum.update(block)
                    take(block)
                return file.read() == checksum.digest()
        except OSError:
            return False

    def read_small(self, name: str) -> bytes | None:
        content = bytearray()
        return bytes(content) if self.read(name, content.extend) else None

    def write(self, name: str, content: Iterable[bytes], replaces: bool = False) -> None:
        """With `replaces`, the file is renamed into place, so that a kill can't lose its earlier content."""
        checksum = hashlib.sha256(name.encode())
        path = os.path.join(self.path, name)
        with self.writing():
            with open(f"{path}.new" if replaces else path, "wb") as file:
                for block in content:
                    checksum.update(block)
                    file.write(block)
                file.write(checksum.digest())
                if self._fsync:
                    file.flush()
                    files.sync_file(file.fileno())
            if replaces:
                os.replace(file.name, path)
            if self._fsync:
                files.sync_folder(self.path)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutputError(f"{self.path}: can't write the journal: {reason(error)}") from error


class _DependencyRecord:
    """Records what a command depends on, and refuses to go on after any of that has changed.

    What changes while the command runs, such as a log or a counter, counts as its output from then on.
    """

    def __init__(self, folder: _JournalFiles, work: Work, reporter: Reporter) -> None:
        self._folder = folder
        self._work = work
        self._reporter = reporter
        self._name = f"dependencies-{hashlib.sha256(work.identity).hexdigest()[:16]}"
        self._saved = folder.read_small(self._name)
        stored = json.loads(self._saved or b"{}")
        self._outputs: set[str] = set(stored.get("outputs", ()))
        self._at_start = work.fingerprint_dependencies(self._outputs)
        earlier: Fingerprints = stored.get("fingerprints", {})
        self._refuse_changes(earlier)
        self._fingerprints = self._at_start | earlier
        self._next_look = 0.0

    @property
    def is_saved(self) -> bool:
        return self._saved is not None

    def _refuse_changes(self, earlier: Fingerprints) -> None:
        # What is gone is no change: it was a lock, a switch or a queue, or else the command will fail without it.
        changed = [
            name for name, now in self._at_start.items() if now != ABSENT and earlier.get(name, now) != now
        ]
        if not changed:
            return
        names = " and ".join(changed[:_MOST_NAMED_CHANGES])
        if len(changed) > _MOST_NAMED_CHANGES:
            names += f" and {len(changed) - _MOST_NAMED_CHANGES:,} more"
        raise CommandError(
            f"{names} {'has' if len(changed) == 1 else 'have'} changed "
            f"since the journal {self._folder.path} got its results",
            f"to keep those results and run only the rest, delete {os.path.join(self._folder.path, self._name)}; "
            f"to start again, delete the folder or name another {flag('--journal')}",
        )

    def save(self) -> None:
        """Store the fingerprints, less those that have changed during this run."""
        if time.monotonic() >= self._next_look:
            self._look_for_outputs()
        watched = {name: value for name, value in self._fingerprints.items() if name not in self._outputs}
        content = json.dumps({"fingerprints": watched, "outputs": sorted(self._outputs)}, sort_keys=True)
        if content.encode() != self._saved:
            self._saved = content.encode()
            self._folder.write(self._name, [self._saved], replaces=True)

    def save_at_end(self) -> None:
        """Look for outputs a last time. A command with no entry needs no record."""
        if self.is_saved:
            self._next_look = 0.0
            self.save()

    def _look_for_outputs(self) -> None:
        started = time.monotonic()
        now = self._work.fingerprint_dependencies(self._outputs)
        for name in sorted((now.keys() | self._at_start.keys()) - self._outputs):
            if now.get(name) == self._at_start.get(name) or name.startswith(SCRIPT):
                continue
            self._outputs.add(name)
            if name.startswith(FILE) and name in now and name in self._at_start:
                self._reporter.note(
                    f"{name} changed during the run, so the journal takes it for an output and stops checking it"
                )
        self._next_look = started + (time.monotonic() - started) / _WATCHING_SHARE


class Journal:
    def __init__(self, folder: str, work: Work, fsync: bool, is_dry: bool, reporter: Reporter) -> None:
        self._folder = _JournalFiles(folder, fsync)
        self._work = work
        self._is_dry = is_dry
        self._reporter = reporter
        self._command = hashlib.sha256(work.identity)
        self._times_seen = Counter[bytes]()
        self._saving = threading.Lock()
        self._has_noted_migration = False
        # It is stored with the first entry, so that a run which does nothing leaves the earlier seed.
        self.new_seed: int | None = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Lock the journal, unless the run is dry, and check that its results still stand."""
        with ExitStack() as cleanup:
            if not self._is_dry:
                self._lock(cleanup)
            self._dependencies = _DependencyRecord(self._folder, self._work, self._reporter)
            if not self._is_dry:
                cleanup.callback(self._dependencies.save_at_end)
            yield

    def _lock(self, cleanup: ExitStack) -> None:
        path = self._folder.path
        with self._folder.writing():
            if os.path.isfile(path):
                raise OutputError(f"{path} is a file, and a journal is a folder")
            os.makedirs(path, exist_ok=True)
            try:
                cleanup.enter_context(locked(Path(path, _LOCK)))
            except Locked:
                raise OutputError(f"{path}: another batchcli run is using this journal") from None

    def key(self, batch: CommandBatch) -> EntryKey:
        """Name a batch's entry. Call this in the order of the batches: equal ones are counted, and each is run."""
        digest = self._command.copy()
        digest.update(b"\0%d\0" % batch.plan.epoch)
        for block in batch.data.blocks():
            digest.update(block)
        content = digest.digest()[:16]
        self._times_seen[content] += 1
        occurrence = self._times_seen[content]
        told = json.dumps(self._work.variables(batch) or occurrence, sort_keys=True)
        name = hashlib.sha256(content + told.encode()).hexdigest()[:32]
        return EntryKey(name, f"{content.hex()}-{occurrence}")

    def read(self, key: EntryKey, output: Spool) -> bool:
        """Fill `output` from an entry, and return whether the journal has that entry whole."""
        if self._folder.read(key.name, output.add):
            self._save_record()
            return True
        output.clear()
        if self._folder.read(key.old_name, output.add):
            self._migrate(key, output)
            return True
        return False

    def _migrate(self, key: EntryKey, output: Spool) -> None:
        with self._saving:
            is_first = not self._has_noted_migration
            self._has_noted_migration = True
        if is_first:
            self._reporter.note(
                f"{self._folder.path}: batchcli 0.1 recorded neither batch numbers nor scripts and variables, "
                "so its entries are taken as they are; later runs check both"
            )
        if not self._is_dry:
            self.write(key, output)
            with self._folder.writing(), suppress(FileNotFoundError):
                os.unlink(os.path.join(self._folder.path, key.old_name))

    def write(self, key: EntryKey, output: Spool) -> None:
        with self._saving:
            if self.new_seed is not None and self.new_seed != self.read_seed():
                self._folder.write(_SEED, [b"%d\n" % self.new_seed], replaces=True)
            self.new_seed = None
            self._dependencies.save()
        self._folder.write(key.name, output.blocks())

    def _save_record(self) -> None:
        """Record the dependencies again if the user has deleted their record in order to keep the entries."""
        with self._saving:
            if not (self._is_dry or self._dependencies.is_saved):
                self._dependencies.save()

    def read_seed(self) -> int | None:
        """Return the seed of the last run that stored an entry."""
        content = self._folder.read_small(_SEED)
        return None if content is None else int(content)
