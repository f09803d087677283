"""Plain files that appear together, and whole: each is written out of sight, and renamed once all are done."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import xxhash

from batchcli.core.context import Context
from batchcli.core.errors import OutputError
from batchcli.core.messages import counted, flag, listed, quoted, reason
from batchcli.core.notes import Reporter
from batchcli.core.paths import display_path, is_url
from batchcli.runtime.options import RunOptions
from batchcli.runtime.storage import files
from batchcli.runtime.storage.files import Pieces
from batchcli.runtime.storage.lock import Locked, locked, uninterrupted
from batchcli.runtime.storage.origin import identity
from batchcli.runtime.storage.scratch import Scratch, unique_name
from batchcli.shards.file_list import Fields, FileList, ListedFile
from batchcli.shards.fingerprints import fingerprint_file
from batchcli.shards.manifest import STAGING_NAME
from batchcli.shards.partitions import LONGEST_NAME, folded


@contextmanager
def writing_file(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"{display_path(path)}: can't write it: {reason(error)}") from error


def _hashed(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:32]


class StagedWriter:
    """Writes files into the staging folder, on any worker."""

    def __init__(self, folder: str, fsync: bool, takes_fingerprints: bool) -> None:
        self._folder = folder
        self._fsync = fsync
        self._takes_fingerprints = takes_fingerprints
        # By final path, for the files that this process wrote in one go.
        self.fingerprints: dict[str, str] = {}

    def place(self, path: str) -> str:
        """Return where the file with this final path waits."""
        return os.path.join(self._folder, _hashed(path))

    def __call__(self, path: str, pieces: Pieces) -> None:
        # A cluster may run a task twice, so each attempt has a file of its own.
        attempt = os.path.join(self._folder, unique_name())
        with writing_file(path):
            self._write(
                attempt, "xb", self._fingerprint(path, pieces) if self._takes_fingerprints else pieces
            )
            os.replace(attempt, self.place(path))

    def append(self, path: str, pieces: Pieces) -> None:
        with writing_file(path):
            self._write(self.place(path), "ab", pieces)

    def _fingerprint(self, path: str, pieces: Pieces) -> Pieces:
        digest = xxhash.xxh3_128()
        for piece in pieces:
            digest.update(piece)
            yield piece
        self.fingerprints[path] = digest.hexdigest()

    def _write(self, place: str, mode: str, pieces: Pieces) -> None:
        with open(place, mode) as file:
            file.writelines(pieces)
            if self._fsync:
                file.flush()
                files.sync_file(file.fileno())


class Staging:
    """Stages the files that one pattern names, and replaces what an earlier run wrote under that pattern."""

    def __init__(
        self,
        pattern: str,
        folder: str,
        run: RunOptions,
        inputs: Sequence[str],
        other_outputs: Iterable[str] = (),
        is_other_part: Callable[[Fields], bool] | None = None,
    ) -> None:
        """`folder` holds all the files. `other_outputs` are paths that the run writes by other means.

        A pattern with a field needs `is_other_part`, which tells by its fields whether an earlier file belongs to a
        part of the output that this run leaves alone.
        """
        self._pattern = pattern
        self._folder = folder
        self._run = run
        self._inputs = (set(map(identity, inputs)) - {None}) | set(filter(is_url, inputs))
        self._resolve_folder = lru_cache(maxsize=1024)(os.path.realpath)
        self._other_outputs = set(map(self._place_key, other_outputs))
        self._places: set[str] = set()
        self._fields: dict[str, Fields] = {}  # by the path of each file that this run writes
        self._list = FileList(pattern) if is_other_part else None
        self._is_other_part = is_other_part
        self._kept: list[ListedFile] = []
        self._stale: list[ListedFile] = []
        self._overwritten: set[str] = set()

    def _place_key(self, path: str) -> str:
        """Return what is the same for two paths that lead to one file, on any disk."""
        if is_url(path):
            return folded(path)
        folder, name = os.path.split(path)
        return folded(os.path.join(self._resolve_folder(folder), name))

    def _is_input(self, path: str) -> bool:
        return (path if is_url(path) else identity(path)) in self._inputs

    def check(self, path: str) -> bool:
        """Refuse a path that must not be written, and return whether a file would be replaced."""
        with writing_file(path):
            exists = files.size_of(path) is not None if is_url(path) else _check_local(path)
        if self._other_outputs and self._place_key(path) in self._other_outputs:
            raise OutputError(
                f"two files would be named {display_path(path)}",
                f"give {flag('--manifest')} and {flag('--rejects')} names that {flag('-O')} does not make",
            )
        if exists and self._is_input(path):
            raise OutputError(
                f"{display_path(path)} is an input, and is never overwritten; choose another name"
            )
        if exists and not self._run.overwrite:
            raise OutputError(
                f"{display_path(path)} exists; choose another name, or pass {flag('--overwrite')}"
            )
        return exists

    def expect(self, path: str, fields: Fields | None = None) -> None:
        """Check a file that this run will write, and reserve its name."""
        if self.check(path):
            self._overwritten.add(path)
        place = self._place_key(path)
        if place in self._places:
            other = next(known for known in self._fields if self._place_key(known) == place)
            is_linked = folded(os.path.normpath(other)) != folded(os.path.normpath(path))
            raise OutputError(
                f"two files would be named {display_path(path)}",
                f"a link makes it the same as {other}" if is_linked else "put a sign between the fields",
            )
        self._places.add(place)
        self._fields[path] = fields or {}

    def _read_list(self) -> tuple[list[ListedFile], list[ListedFile]]:
        """Return the listed files that this run supersedes, and those that it leaves alone."""
        if not (self._list and self._is_other_part):
            return [], []
        earlier = self._list.read()
        if any(self._is_input(self._list.path_of(file)) for file in earlier):
            # This run divides one of those files further, so the others belong with its output.
            return [], earlier
        superseded = [file for file in earlier if not self._is_other_part(file.fields)]
        return superseded, [file for file in earlier if self._is_other_part(file.fields)]

    def check_earlier_files(self) -> None:
        """Without --overwrite, refuse a run that would replace or remove a file of an earlier one."""
        if not self._list or self._run.overwrite:
            return
        for path in map(self._list.path_of, self._read_list()[0]):
            with writing_file(path):
                exists = files.size_of(path) is not None
            if exists:
                raise OutputError(
                    f"{display_path(path)} exists, from an earlier run with this name",
                    f"choose another name, or pass {flag('--overwrite')} to replace all the files of that run; "
                    f"to keep them beside new ones, delete {display_path(self._list.path)}",
                )

    def find_stale_files(self) -> None:
        """Once all names are expected, find the earlier files that must go, and refuse if one has been edited."""
        if not self._list:
            return
        superseded, kept = self._read_list()
        self._kept = [file for file in kept if self._list.path_of(file) not in self._fields]
        self._stale = []
        for file in superseded:
            path = self._list.path_of(file)
            with writing_file(path):
                if path in self._fields or files.size_of(path) is None:
                    continue
                if not self._list.is_unchanged(file):
                    raise OutputError(
                        f"{display_path(path)} is from an earlier run with this name, and would be read with the "
                        f"new files, but it has been changed since, so {flag('--overwrite')} does not remove it",
                        "move it or delete it",
                    )
            self._stale.append(file)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Make the staging folder. Unless `commit` is reached, nothing is left of the files."""
        with ExitStack() as cleanup:
            with writing_file(self._pattern), uninterrupted():
                if is_url(self._pattern):
                    self._own = cleanup.enter_context(Scratch(None)).new_folder()
                else:
                    self._own = self._claim(cleanup)
            self.put = StagedWriter(self._own, self._run.fsync, self._list is not None)
            yield

    def _claim(self, cleanup: ExitStack) -> str:
        """Lock this pattern's staging folder, and clear what a killed run has left there."""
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

    def prepare(self, context: Context) -> None:
        """Check everything a last time, and stage the new list."""
        for path in self._fields:
            self.check(path)
        if not self._list:
            return
        self.check_earlier_files()
        self.find_stale_files()
        fingerprints = self.put.fingerprints
        unknown = [path for path in self._fields if path not in fingerprints]
        with writing_file(self._pattern):
            found = context.spread(_fingerprint_staged, map(self.put.place, unknown))
            fingerprints.update(zip(unknown, found, strict=True))
            self._warn_of_unlisted_files(self._list, context)
        written = [
            self._list.entry(path, fields, fingerprints[path]) for path, fields in self._fields.items()
        ]
        self.put(self._list.path, self._list.encode([*self._kept, *written]))

    def _warn_of_unlisted_files(self, file_list: FileList, reporter: Reporter) -> None:
        """If this run replaces files that are on no list, warn of their siblings, which may be stale or the user's."""
        earlier = set(map(file_list.path_of, file_list.read()))
        if self._overwritten <= earlier:
            return
        others = [
            display_path(path)
            for path in file_list.find_unlisted(earlier | self._fields.keys())
            if not (self._is_input(path) or self._place_key(path) in self._other_outputs)
        ]
        if others:
            reporter.warn(
                f"{counted(len(others), 'other file')} with such a name will stay, as no list says "
                f"that batchcli wrote {'it' if len(others) == 1 else 'them'}: {listed(others, 3)}"
            )

    def move_in(self, undo: ExitStack) -> None:
        """Give the staged files their names, and remove the stale ones."""
        stale = [self._list.path_of(file) for file in self._stale] if self._list else []
        list_paths = [self._list.path] if self._list else []
        if is_url(self._pattern):
            self._upload(stale, list_paths)
            return
        # The stale files go first: on a disk that ignores case, one of them may have the name of a new file.
        for path in stale:
            with writing_file(path):
                aside = f"{self.put.place(path)}-stale"
                os.replace(path, aside)
                undo.callback(os.replace, aside, path)
        for path in [*self._fields, *list_paths]:
            with writing_file(path):
                _rename(self.put.place(path), path, undo)
        if self._run.fsync:
            paths = [*stale, *self._fields, *list_paths]
            for folder in {folder for path in paths for folder in Path(path).absolute().parents}:
                with writing_file(self._pattern), suppress(PermissionError):
                    files.sync_folder(folder)

    def _upload(self, stale: Sequence[str], list_paths: Sequence[str]) -> None:
        """An upload can't be undone, so the old list stays until the stale objects are gone."""
        from batchcli.runtime.storage import remote

        for url in self._fields:
            _upload(self.put.place(url), url)
        for url in stale:
            folder, _, name = url.rpartition("/")
            with writing_file(url):
                remote.remove(folder, [name])
        for url in list_paths:
            _upload(self.put.place(url), url)

    def tidy(self, reporter: Reporter) -> None:
        """After the commit, remove the folders that only stale files were in, and say what was removed."""
        if not (self._list and self._stale):
            return
        if not is_url(self._pattern):
            for file in self._stale:
                self._list.remove_empty_folders(file)
        paths = [display_path(self._list.path_of(file)) for file in self._stale]
        reporter.note(f"removed {counted(len(paths), 'file')} of an earlier run: {listed(paths, 3)}")


def commit(stagings: Sequence[Staging], context: Context) -> None:
    """Move all staged files into place. If one can't take its place, the old files all get theirs back."""
    for staging in stagings:
        staging.prepare(context)
    with uninterrupted(), ExitStack() as undo:
        for staging in stagings:
            staging.move_in(undo)
        undo.pop_all()
    for staging in stagings:
        staging.tidy(context)


def _check_local(path: str) -> bool:
    """Refuse a local path that no regular file can have, and return whether a file has it now."""
    for name in Path(path).parts:
        if len(os.fsencode(name)) > LONGEST_NAME:
            raise OutputError(f"the name {quoted(name)} is longer than the limit of {LONGEST_NAME} bytes")
    if os.path.isdir(path) or path.endswith(("/", os.sep)):
        raise OutputError(f"{path} is a folder; name a file, or write shards there with {flag('-o')}")
    exists = os.path.exists(path)
    if exists and not os.path.isfile(path):
        raise OutputError(f"{path} is not a regular file; {flag('--output-file -')} writes to stdout")
    return exists


def _fingerprint_staged(place: str, context: Context) -> str:
    return fingerprint_file(place)


def _rename(staged: str, path: str, undo: ExitStack) -> None:
    _make_folders(Path(path).absolute().parent, undo)
    if not os.path.lexists(path):
        os.replace(staged, path)
        undo.callback(os.unlink, path)
        return
    with suppress(FileNotFoundError):
        shutil.copymode(path, staged)
    old = f"{staged}-old"
    try:
        # With a link, the name is never without a whole file.
        os.link(path, old, follow_symlinks=False)
    except (OSError, NotImplementedError):
        os.replace(path, old)
    undo.callback(os.replace, old, path)
    os.replace(staged, path)


def _upload(staged: str, url: str) -> None:
    with writing_file(url), open(staged, "rb") as file:
        files.write_private(url, iter(lambda: file.read(1 << 20), b""))


def _make_folders(folder: Path, undo: ExitStack) -> None:
    """Make a folder and its parents. `undo` removes those of them that are still empty."""

    def remove(made: Path) -> None:
        with suppress(OSError):
            made.rmdir()

    for level in reversed([folder, *(parent for parent in folder.parents if not parent.exists())]):
        if not level.is_dir() or level.name.startswith(STAGING_NAME):
            level.mkdir(exist_ok=True)
            undo.callback(remove, level)
