"""Plain files that appear together, and whole: each is written out of sight, and renamed once all are done."""

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from batchcli.core.context import Context
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag, quoted, reason
from batchcli.core.record import record
from batchcli.core.urls import is_url, shown
from batchcli.runtime.options import RunOptions
from batchcli.runtime.storage import files
from batchcli.runtime.storage.files import Pieces
from batchcli.runtime.storage.lock import Locked, locked, uninterrupted
from batchcli.runtime.storage.origin import identity
from batchcli.runtime.storage.scratch import Scratch, unique_name
from batchcli.shards.manifest import STAGING_NAME
from batchcli.shards.partitions import LONGEST_NAME, folded


@contextmanager
def writing_file(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"{shown(path)}: can't write it: {reason(error)}") from error


def _hashed(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:32]


@record
class StagedWriter:
    """Runs on any worker. A cluster may run a task twice, so each attempt has a file of its own."""

    folder: str
    fsync: bool

    def place(self, path: str) -> str:
        return os.path.join(self.folder, _hashed(path))

    def __call__(self, path: str, pieces: Pieces) -> None:
        with writing_file(path):
            self._write(own := os.path.join(self.folder, unique_name()), "xb", pieces)
            os.replace(own, self.place(path))

    def append(self, path: str, pieces: Pieces) -> None:
        with writing_file(path):
            self._write(self.place(path), "ab", pieces)

    def _write(self, place: str, mode: str, pieces: Pieces) -> None:
        with open(place, mode) as file:
            file.writelines(pieces)
            if self.fsync:
                file.flush()
                files.sync_file(file.fileno())


class Staging:
    """For the files that one PATH names, all of them within `folder`."""

    def __init__(self, pattern: str, folder: str, run: RunOptions, inputs: Iterable[str]) -> None:
        self._pattern, self._folder, self._run = pattern, folder, run
        self._inputs = (set(map(identity, inputs)) - {None}) | {it for it in inputs if is_url(it)}
        self.paths: dict[str, str] = {}  # by their folded form

    def check(self, path: str) -> None:
        with writing_file(path):
            if is_url(path):
                exists = files.size_of(path) is not None
            else:
                for name in (it for it in Path(path).parts if len(os.fsencode(it)) > LONGEST_NAME):
                    raise OutputError(
                        f"the name {quoted(name)} is longer than the limit of {LONGEST_NAME} bytes"
                    )
                exists = os.path.exists(path)
                if os.path.isdir(path) or path.endswith(("/", os.sep)):
                    raise OutputError(
                        f"{path} is a folder; name a file, or write shards there with {flag('-o')}"
                    )
                if exists and not os.path.isfile(path):
                    raise OutputError(
                        f"{path} is not a regular file; {flag('--output-file -')} writes to stdout"
                    )
        if exists and (path if is_url(path) else identity(path)) in self._inputs:
            raise OutputError(f"{shown(path)} is an input, and is never overwritten; choose another name")
        if exists and not self._run.overwrite:
            raise OutputError(f"{shown(path)} exists; choose another name, or pass {flag('--overwrite')}")

    def expect(self, path: str) -> None:
        self.check(path)
        if folded(path) in self.paths:
            raise OutputError(f"two files would be named {shown(path)}; put a sign between the fields")
        self.paths[folded(path)] = path

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Unless `commit` is reached, nothing is left of it."""
        with ExitStack() as cleanup:
            with writing_file(self._pattern), uninterrupted():
                if is_url(self._pattern):
                    self._own = cleanup.enter_context(Scratch(None)).new_folder()
                else:
                    self._own = self._claim(cleanup)
            self.put = StagedWriter(self._own, self._run.fsync)
            yield

    def _claim(self, cleanup: ExitStack) -> str:
        """The next run with this PATH clears what a killed one has left."""
        staging = Path(
            os.path.abspath(self._folder), f"{STAGING_NAME}-{_hashed(os.path.abspath(self._pattern))}"
        )
        _make_folders(staging, cleanup)
        if staging.is_symlink():
            raise OutputError(f"{staging} is a link, where batchcli keeps its unfinished files; remove it")
        try:
            cleanup.enter_context(locked(staging / "lock"))
        except Locked:
            raise OutputError(f"{self._pattern}: another batchcli run is writing to it") from None
        own = staging / "new"
        files.remove_tree(str(own))
        own.mkdir()
        cleanup.callback(files.remove_tree, str(own))
        return str(own)

    @property
    def spill_folder(self) -> str:
        return os.path.join(self._own, "spill")

    def check_shared(self, context: Context) -> None:
        if context.cluster:
            self.put("", [b"?"])
            context.cluster.check_sees({self.put.place(""): 1}, f"give {flag('-O')} a folder that they share")

    def move_in(self, undo: ExitStack) -> None:
        for path in self.paths.values():
            with writing_file(path):
                (_upload if is_url(path) else self._rename)(self.put.place(path), path, undo)
        with writing_file(self._pattern):
            folders = {it for path in self.paths.values() for it in Path(path).absolute().parents}
            for folder in folders if self._run.fsync and not is_url(self._pattern) else ():
                with suppress(PermissionError):
                    files.sync_folder(folder)

    def _rename(self, staged: str, path: str, undo: ExitStack) -> None:
        _make_folders(Path(path).absolute().parent, undo)
        if not os.path.lexists(path):
            os.replace(staged, path)
            undo.callback(os.unlink, path)
            return
        with suppress(FileNotFoundError):
            shutil.copymode(path, staged)
        try:
            # The name is then never without a whole file.
            os.link(path, old := f"{staged}-old", follow_symlinks=False)
        except (OSError, NotImplementedError):
            os.replace(path, old)
        undo.callback(os.replace, old, path)
        os.replace(staged, path)


def commit(stagings: Sequence[Staging]) -> None:
    """If one file can't take its place, the old ones all get theirs back."""
    for staging in stagings:
        for path in staging.paths.values():
            staging.check(path)
    with uninterrupted(), ExitStack() as undo:
        for staging in stagings:
            staging.move_in(undo)
        undo.pop_all()


def _upload(staged: str, url: str, undo: ExitStack) -> None:
    with open(staged, "rb") as file:
        files.write_private(url, iter(lambda: file.read(1 << 20), b""))


def _make_folders(folder: Path, undo: ExitStack) -> None:
    """Those that are still empty are removed again."""

    def remove(made: Path) -> None:
        with suppress(OSError):
            made.rmdir()

    for level in reversed([folder, *(it for it in folder.parents if not it.exists())]):
        if not level.is_dir() or level.name.startswith(STAGING_NAME):
            level.mkdir(exist_ok=True)
            undo.callback(remove, level)
