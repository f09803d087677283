"""The files of --output-file and --manifest. Each is staged out of sight, and all are renamed once all are whole."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import xxhash

from batchcli.core.context import Context
from batchcli.core.errors import BatchcliError, OutputError
from batchcli.core.messages import counted, flag, listed, quoted
from batchcli.core.notes import Reporter
from batchcli.core.paths import display_path, is_url
from batchcli.core.record import record
from batchcli.runtime.options import RunOptions
from batchcli.runtime.storage import files
from batchcli.runtime.storage.files import Pieces
from batchcli.runtime.storage.lock import uninterrupted
from batchcli.runtime.storage.origin import file_identity
from batchcli.runtime.storage.scratch import Scratch
from batchcli.shards.checksums import fingerprint_file, read_blocks
from batchcli.shards.destination import (
    FileStore,
    StagedDestination,
    find_input_folders,
    refuse_inside,
    writing_file,
)
from batchcli.shards.file_list import Fields, FileList, ListedFile
from batchcli.shards.manifest import STAGING_NAME, Manifest, ShardRecord, read_manifest
from batchcli.shards.names import LONGEST_NAME, fold_name
from batchcli.shards.staging import StagingFolder, StagingStore, hash_path, make_folders


@record
class FilePattern:
    """A name with or without fields, and what the options tell about the files that it gives."""

    text: str
    folder: str  # the deepest one that holds all the files
    known_paths: Sequence[str]  # that can be checked before the input is read
    other_outputs: Sequence[str] = ()  # the paths that the run writes by other means
    # For a name with fields: whether an earlier file belongs to a part of the output that this run leaves alone.
    is_other_part: Callable[[Fields], bool] | None = None


class _FlatStore(StagingStore):
    """Stages each file under a hash of its path, which may lead anywhere."""

    def __init__(self, staging: StagingFolder, fsync: bool, takes_fingerprints: bool) -> None:
        super().__init__(staging, fsync)
        self._takes_fingerprints = takes_fingerprints
        # By final path, for the files that this process wrote in one go.
        self.fingerprints: dict[str, str] = {}

    def _staged_name(self, path: str) -> str:
        return hash_path(path, 32)

    def _writing(self, path: str) -> AbstractContextManager[None]:
        return writing_file(path)

    def put(self, path: str, pieces: Pieces) -> None:
        super().put(path, self._fingerprint(path, pieces) if self._takes_fingerprints else pieces)

    def _fingerprint(self, path: str, pieces: Pieces) -> Pieces:
        digest = xxhash.xxh3_128()
        for piece in pieces:
            digest.update(piece)
            yield piece
        self.fingerprints[path] = digest.hexdigest()


class PlainFiles(StagedDestination):
    """The files that one pattern names. They replace what an earlier run wrote under that pattern.

    Finished files have no manifest to compare with, so --resume accepts an existing file if the run gives its bytes.
    """

    _file_noun = "file"
    _fingerprint = staticmethod(fingerprint_file)

    def __init__(
        self,
        pattern: FilePattern,
        run: RunOptions,
        inputs: Sequence[str],
        defaults: Mapping[str, Any],
        manifest_file: "ManifestFile | None" = None,
    ) -> None:
        super().__init__(display_path(pattern.text), run, defaults)
        self._pattern = pattern
        self._manifest_file = manifest_file
        self._is_remote = is_url(pattern.text)
        # A journal needs checksums, which only a run that asks for --resume or a manifest should pay for.
        self._has_journal = run.resume
        self.needs_manifest = run.resume or manifest_file is not None
        self._inputs = (set(map(file_identity, inputs)) - {None}) | set(filter(is_url, inputs))
        self._input_paths = inputs
        self._input_folders = find_input_folders(inputs)
        self._resolve_folder = lru_cache(maxsize=1024)(os.path.realpath)
        self._other_outputs = set(map(self._identify_place, pattern.other_outputs))
        self._places: set[str] = set()
        self._fields: dict[str, Fields] = {}  # by the path of each file that this run writes
        self._existing: set[str] = set()  # the paths among those that already have a file
        self._list = FileList(pattern.text) if pattern.is_other_part else None
        self._spared: list[ListedFile] = []
        self._stale: list[ListedFile] = []
        name = f"{STAGING_NAME}-{hash_path(os.path.abspath(pattern.text), 32)}"
        self._stage_in(Path(os.path.abspath(pattern.folder), name))

    def _stage_in(self, folder: Path) -> None:
        self._staging = StagingFolder(folder)
        self._store = _FlatStore(self._staging, self._run.fsync, self._list is not None)
        self._journal = self._staging.journal
        self.spill_folder = str(self._staging.spill)

    def _writing(self) -> AbstractContextManager[None]:
        return writing_file(self._pattern.text)

    # The names.

    def _identify_place(self, path: str) -> str:
        """Return what is the same for two paths that lead to one file, on any disk."""
        if is_url(path):
            return fold_name(path)
        folder, name = os.path.split(path)
        return fold_name(os.path.join(self._resolve_folder(folder), name))

    def _is_input(self, path: str) -> bool:
        return (path if is_url(path) else file_identity(path)) in self._inputs

    def _check_path(self, path: str) -> bool:
        """Refuse a path that must not be written, and return whether a file has it now."""
        with writing_file(path):
            exists = files.size_of(path) is not None if is_url(path) else self._check_name(path)
        refuse_inside(path, self._input_folders)
        if self._other_outputs and self._identify_place(path) in self._other_outputs:
            raise OutputError(
                f"two files would be named {display_path(path)}",
                f"give {flag('--manifest')} and {flag('--rejects')} names that {flag('-O')} does not make",
            )
        if exists and self._is_input(path):
            raise OutputError(
                f"{display_path(path)} is an input, and is never overwritten; choose another name"
            )
        if exists and not (self._run.overwrite or self._run.resume):
            raise OutputError(
                f"{display_path(path)} exists; choose another name, or pass {flag('--overwrite')}"
            )
        return exists

    def _check_name(self, path: str) -> bool:
        """Refuse a local path that no output of this kind can have, and return whether one has it now."""
        return _check_local_path(path)

    def _exists(self, path: str) -> bool:
        return _exists(path)

    def _check(self) -> None:
        for path in self._pattern.known_paths:
            self._check_path(path)
        if not self._run.resume:
            self._check_removable(self._read_list()[0])
        if self._manifest_file:
            self._manifest_file._check()

    def expect(self, path: str, fields: Fields) -> None:
        if self._check_path(path):
            self._existing.add(path)
        place = self._identify_place(path)
        if place in self._places:
            other = next(known for known in self._fields if self._identify_place(known) == place)
            is_linked = fold_name(os.path.normpath(other)) != fold_name(os.path.normpath(path))
            raise OutputError(
                f"two files would be named {display_path(path)}",
                f"a link makes it the same as {other}" if is_linked else "put a sign between the fields",
            )
        self._places.add(place)
        self._fields[path] = fields

    # The files of an earlier run.

    def _read_list(self) -> tuple[list[ListedFile], list[ListedFile]]:
        """Return the listed files that this run supersedes, and those that it leaves alone."""
        is_other_part = self._pattern.is_other_part
        if not (self._list and is_other_part):
            return [], []
        earlier = self._list.read()
        if any(self._is_input(file.path) for file in earlier):
            # This run divides one of those files further, so the others belong with its output.
            return [], earlier
        superseded = [file for file in earlier if not is_other_part(file.fields)]
        return superseded, [file for file in earlier if is_other_part(file.fields)]

    def _check_removable(self, superseded: Iterable[ListedFile]) -> None:
        """Without --overwrite, refuse a run that would replace or remove any of these files."""
        if self._run.overwrite or not self._list:
            return
        for file in superseded:
            if self._exists(file.path):
                self._give_up_resuming()
                raise OutputError(
                    f"{display_path(file.path)} exists, from an earlier run with this name",
                    f"choose another name, or pass {flag('--overwrite')} to replace all the files of that run; "
                    f"to keep them beside new ones, delete {display_path(self._list.path)}",
                )

    def find_stale_files(self) -> None:
        """Once all names are expected, find the earlier files that must go, and refuse if one has been edited."""
        superseded, spared = self._read_list()
        self._spared = [file for file in spared if file.path not in self._fields]
        self._stale = [
            file for file in superseded if file.path not in self._fields and self._exists(file.path)
        ]
        self._check_removable(self._stale)
        for file in self._stale:
            with writing_file(file.path):
                is_edited = self._fingerprint(file.path) != file.fingerprint
            if is_edited:
                raise OutputError(
                    f"{display_path(file.path)} is from an earlier run with this name, and would be read with the new "
                    f"files, but it has been changed since, so {flag('--overwrite')} does not remove it",
                    "move it or delete it",
                )

    def _warn_of_unlisted_files(self, file_list: FileList, reporter: Reporter) -> None:
        """If this run replaces files that are on no list, warn of their siblings, which may be stale or the user's."""
        earlier = {file.path for file in file_list.read()}
        if self._existing <= earlier:
            return
        others = [
            display_path(path)
            for path in file_list.find_unlisted(earlier | self._fields.keys())
            if not (self._is_input(path) or self._identify_place(path) in self._other_outputs)
        ]
        if others:
            reporter.warn(
                f"{counted(len(others), 'other file')} with such a name will stay, as no list says "
                f"that batchcli wrote {'it' if len(others) == 1 else 'them'}: {listed(others, 3)}"
            )

    # Staging.

    def _claim(self, cleanup: ExitStack, reporter: Reporter) -> None:
        """Check and lock the names, and read the seed of any earlier run from the manifest."""
        self._check()
        self._lock(cleanup)
        if self._manifest_file:
            self._manifest_file._lock(cleanup)
            self.earlier_seed = self._manifest_file.read_seed()

    def _lock(self, cleanup: ExitStack) -> None:
        with self._writing(), uninterrupted():
            if self._is_remote:
                self._stage_in(Path(cleanup.enter_context(Scratch(None)).new_folder()))
                return
            self._staging.claim(cleanup, f"{self.name}: another batchcli run is writing to it")
            self._staging.tidy()
            cleanup.callback(self._leave)

    def _leave(self) -> None:
        self._staging.leave(not self._is_complete and (self._run.resume or not self._has_begun))

    def _give_up_resuming(self) -> None:
        """Have this run's staged files removed when it ends, since they can't be committed."""
        if self._has_begun:
            self._journal.remove()

    def _find_intact(self, records: list[ShardRecord], context: Context) -> list[ShardRecord]:
        return self._store.find_intact(records, context)

    def _begin(self, context: Context) -> FileStore:
        self._has_begun = True
        with self._writing():
            self._store.keep_only(self.kept_files)
            self._store.share_with_cluster(context, f"give {flag('-O')} a folder that they share")
        return self._store

    # The commit.

    def commit(self, manifest: Manifest | None, context: Context) -> None:
        if self._run.dry_run and self._fields:
            self.find_stale_files()
        super().commit(manifest, context)

    def _commit(self, manifest: Manifest | None, context: Context) -> None:
        """Move all staged files into place. If one can't take its place, the old files all get theirs back."""
        groups = [self, self._manifest_file] if self._manifest_file else [self]
        for group in groups:
            group._prepare(manifest, context)
        if self._run.resume and not self._run.overwrite:
            self._refuse_different_files(groups)
            if all(group._is_in_place() for group in groups):
                self.kept_output = manifest
                return
        with uninterrupted(), ExitStack() as undo:
            for group in groups:
                if group._is_remote:
                    group._upload()
                else:
                    group._move_in(undo)
            undo.pop_all()
        self._report_stale_files(context)

    def _prepare(self, manifest: Manifest | None, context: Context) -> None:
        """Check the names a last time, and stage the new list."""
        self._existing = set(filter(self._check_path, self._fields))
        if not self._list:
            return
        self.find_stale_files()
        fingerprints = self._store.fingerprints
        unknown = [path for path in self._fields if path not in fingerprints]
        with self._writing():
            found = context.spread(
                partial(_fingerprint_staged, self._fingerprint), map(self._store.locate, unknown)
            )
            fingerprints.update(zip(unknown, found, strict=True))
            self._warn_of_unlisted_files(self._list, context)
        written = [ListedFile(path, fields, fingerprints[path]) for path, fields in self._fields.items()]
        self._store.put(self._list.path, self._list.encode([*self._spared, *written]))

    def _refuse_different_files(self, groups: Iterable["PlainFiles"]) -> None:
        for group in groups:
            if path := group._find_different_file():
                self._give_up_resuming()
                raise OutputError(
                    f"{display_path(path)} exists, and differs from what this run gives",
                    f"to keep it, pass the options and the {flag('--seed')} that it was written with; "
                    f"to replace it, pass {flag('--overwrite')}",
                )

    def _find_different_file(self) -> str | None:
        """Return the path of an existing file whose bytes are not those of the file that is staged for it."""
        for path in sorted(self._existing):
            with writing_file(path):
                if self._fingerprint(path) != self._fingerprint(self._store.locate(path)):
                    return path
        return None

    def _is_in_place(self) -> bool:
        """Whether every file of this run, and their list, exists already."""
        has_list = self._list is None or _exists(self._list.path)
        return has_list and len(self._existing) == len(self._fields)

    def _move_in(self, undo: ExitStack) -> None:
        """Give the staged files their names, and remove the stale ones."""
        stale = [file.path for file in self._stale]
        new = [*self._fields, self._list.path] if self._list else list(self._fields)
        # The stale files go first: on a disk that ignores case, one of them may have the name of a new file.
        for path in stale:
            with writing_file(path):
                aside = f"{self._store.locate(path)}-stale"
                os.replace(path, aside)
                undo.callback(os.replace, aside, path)
        for path in new:
            with writing_file(path):
                self._rename(self._store.locate(path), path, undo)
        if self._run.fsync:
            for folder in {folder for path in stale + new for folder in Path(path).absolute().parents}:
                with self._writing(), suppress(PermissionError):
                    files.sync_folder(folder)

    def _rename(self, staged: str, path: str, undo: ExitStack) -> None:
        """Give a staged file its path, and the mode of any file that it replaces. `undo` brings that file back."""
        make_folders(Path(path).absolute().parent, undo)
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

    def _upload(self) -> None:
        """Upload the staged files. That can't be undone, so the old list stays until the stale objects are gone."""
        from batchcli.runtime.storage import remote

        for url in self._fields:
            self._upload_file(url)
        for file in self._stale:
            folder, _, name = file.path.rpartition("/")
            with writing_file(file.path):
                remote.remove(folder, [name])
        if self._list:
            self._upload_file(self._list.path)

    def _upload_file(self, url: str) -> None:
        with writing_file(url):
            files.write_private(url, read_blocks(self._store.locate(url)))

    def _report_stale_files(self, reporter: Reporter) -> None:
        """Say which files were removed, and remove the folders that held nothing else."""
        if not (self._list and self._stale):
            return
        if not self._is_remote:
            for file in self._stale:
                self._list.remove_empty_folders(file)
        paths = [display_path(file.path) for file in self._stale]
        reporter.note(f"removed {counted(len(paths), 'file')} of an earlier run: {listed(paths, 3)}")


class ManifestFile(PlainFiles):
    """The file of --manifest. It is committed with the files of --output-file, or alone for a run to stdout."""

    def __init__(self, path: str, run: RunOptions, inputs: Sequence[str]) -> None:
        super().__init__(FilePattern(path, os.path.dirname(path) or os.curdir, [path]), run, inputs, {})
        self.needs_manifest = True

    def read_seed(self) -> int | None:
        """Under --resume, return the seed of the finished run that this file records."""
        if self._run.resume and _exists(self._pattern.text):
            with suppress(BatchcliError):
                return read_manifest(self._pattern.text).options.get("seed")
        return None

    def _prepare(self, manifest: Manifest | None, context: Context) -> None:
        assert manifest
        path = self._pattern.text
        self.expect(path, {})
        with self._writing():
            self._store.keep_only([])
        self._store.put(path, [manifest.encode()])


def _exists(path: str) -> bool:
    with writing_file(path):
        return files.size_of(path) is not None


def _check_local_path(path: str) -> bool:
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


def _fingerprint_staged(fingerprint: Callable[[str], str], place: str, context: Context) -> str:
    return fingerprint(place)
