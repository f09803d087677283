"""--journal: a file for each finished batch, named by a hash of the command, the epoch and the batch's bytes.

A file is the output, and then the SHA-256 of its name and that output. So a torn one needs no other care.
"""

import hashlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from batchcli.core.errors import OutputError
from batchcli.core.messages import reason
from batchcli.runtime.storage import files
from batchcli.runtime.storage.lock import Locked, locked
from batchcli.runtime.storage.spool import HELD_BYTES

# What counting one batch takes.
COUNTED_BYTES = 150
_CHECKSUM_BYTES = 32
_SEED, _LOCK = "seed", ".batchcli-lock"


class Journal:
    def __init__(self, folder: str, command: bytes, fsync: bool) -> None:
        self._folder, self._command, self._fsync = folder, hashlib.sha256(command), fsync
        self._seen, self._seeding = Counter[bytes](), threading.Lock()
        self.new_seed: int | None = (
            None  # kept with the first entry, so that a run which does nothing loses none
        )

    @contextmanager
    def held(self) -> Iterator[None]:
        with ExitStack() as cleanup:
            with self._writing():
                if os.path.isfile(self._folder):
                    raise OutputError(f"{self._folder} is a file, and a journal is a folder")
                os.makedirs(self._folder, exist_ok=True)
                try:
                    cleanup.enter_context(locked(Path(self._folder, _LOCK)))
                except Locked:
                    raise OutputError(f"{self._folder}: another batchcli run is using this journal") from None
            yield

    def key(self, batch: Iterable[bytes], epoch: int) -> str:
        """For the run's batches in their order. Equal batches are counted, since each is owed its own command."""
        digest = self._command.copy()
        digest.update(b"\0%d\0" % epoch)
        for block in batch:
            digest.update(block)
        self._seen[name := digest.digest()[:16]] += 1
        return f"{name.hex()}-{self._seen[name]}"

    def read(self, key: str, take: Callable[[bytes], object]) -> bool:
        """Whether what `take` was given is a whole entry."""
        checksum = hashlib.sha256(key.encode())
        try:
            with open(os.path.join(self._folder, key), "rb") as file:
                left = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
                while left > 0 and (block := file.read(min(left, HELD_BYTES))):
                    left -= len(block)
                    checksum.update(block)
                    take(block)
                return file.read() == checksum.digest()
        except OSError:
            return False

    def write(self, key: str, output: Iterable[bytes]) -> None:
        with self._seeding:
            # Writing the same one again would leave an instant in which a kill loses it.
            if self.new_seed is not None and self.new_seed != self.seed():
                self._write(_SEED, [b"%d\n" % self.new_seed])
            self.new_seed = None
        self._write(key, output)

    def _write(self, key: str, output: Iterable[bytes]) -> None:
        checksum = hashlib.sha256(key.encode())
        with self._writing(), open(os.path.join(self._folder, key), "wb") as file:
            for block in output:
                checksum.update(block)
                file.write(block)
            file.write(checksum.digest())
            if self._fsync:
                file.flush()
                files.sync_file(file.fileno())
                files.sync_folder(self._folder)

    def seed(self) -> int | None:
        found = bytearray()
        return int(found) if self.read(_SEED, found.extend) else None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutputError(f"{self._folder}: can't write the journal: {reason(error)}") from error
