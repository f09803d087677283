"""Destinations that keep nothing, but compare what a run gives with what a manifest records."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from batchcli.commands.call import Call
from batchcli.commands.recorded import explain_mismatch
from batchcli.core.context import Context
from batchcli.core.errors import IntegrityError
from batchcli.core.paths import display_path, join_path
from batchcli.core.tuning import Tuning
from batchcli.read.shard_reader import ShardReader
from batchcli.runtime.storage import files
from batchcli.runtime.storage.files import Pieces
from batchcli.runtime.storage.spool import Spool
from batchcli.shards.checksums import compute_sha256
from batchcli.shards.destination import Destination, FileStore, StagedDestination
from batchcli.shards.manifest import MANIFEST_NAME, FileRecord, Manifest, ShardRecord, shard_place


class FileComparison(Destination):
    """Compares a run with the file of --manifest, by the checksums of what it writes."""

    needs_manifest = True

    def __init__(self, path: str, recorded: Manifest, call: Call) -> None:
        self._name = display_path(path)
        self._recorded = recorded
        self._mismatch = partial(explain_mismatch, self._name, recorded, call)

    def start(self, describe: Callable[[], Manifest], context: Context) -> FileStore:
        planned = describe()
        # The fingerprint of a stream is known only at its end.
        if planned.inputs:
            self._check_inputs(planned)
        return FileStore()

    def commit(self, manifest: Manifest | None, context: Context) -> None:
        assert manifest
        self._check_inputs(manifest)
        self._compare_manifests(manifest)

    def _check_inputs(self, remade: Manifest) -> None:
        # The files of a folder may have been copied since, and their bytes are about to be compared anyway.
        now, before = ({source.without_times() for source in run.inputs} for run in (remade, self._recorded))
        if changed := sorted(source.path for source in now ^ before):
            raise IntegrityError(f"{changed[0]}: the input has changed since {self._name} was written")

    def _compare_manifests(self, remade: Manifest) -> None:
        if _without_paths(remade) != _without_paths(self._recorded):
            raise self._mismatch(
                f"{self._name}: the source gives other bytes, as another release of pyarrow may"
            )


class FolderComparison(FileComparison):
    """Compares a run with a finished shard folder, row by row wherever a shard's bytes differ."""

    def __init__(self, folder: str, reader: ShardReader, call: Call) -> None:
        super().__init__(folder, reader.manifest, call)
        self._folder = folder
        self._reader = reader

    def start(self, describe: Callable[[], Manifest], context: Context) -> FileStore:
        super().start(describe, context)
        return _ComparingStore(self._folder, self._reader, self._mismatch, context)

    def _compare_manifests(self, remade: Manifest) -> None:
        if _outline(remade) != _outline(self._recorded):
            path = join_path(self._name, MANIFEST_NAME)
            raise self._mismatch(f"{path}: its columns or batches are not those that the source gives")


class OlderFolderComparison(FolderComparison):
    """Lets --resume keep a folder that an older release finished only if this release gives the same rows."""

    def __init__(self, resumed: StagedDestination, call: Call, tuning: Tuning) -> None:
        folder = call.output.output
        assert folder
        super().__init__(folder, ShardReader(folder, tuning), call)
        self._resumed = resumed

    def start(self, describe: Callable[[], Manifest], context: Context) -> FileStore:
        # This refuses other options, changed inputs and missing shards, as for any finished folder.
        self._resumed.start(describe, context)
        return super().start(describe, context)

    def commit(self, manifest: Manifest | None, context: Context) -> None:
        super().commit(manifest, context)
        self.kept_output = self._recorded


class _ComparingStore(FileStore):
    """Raises an error for a shard whose rows differ from those of the stored shard with its path."""

    can_append = False

    def __init__(
        self, folder: str, reader: ShardReader, mismatch: Callable[[str], IntegrityError], context: Context
    ) -> None:
        self._folder = folder
        self._reader = reader
        self._mismatch = mismatch
        self._context = context
        self._listed = {shard.path: shard for shard in reader.manifest.shards}

    def put(self, path: str, pieces: Pieces) -> None:
        name = join_path(display_path(self._folder), path)
        listed = self._listed.get(path)
        if not listed:
            raise self._mismatch(f"{name}: the source gives this shard, but the folder lacks it")
        # A shard that is all in memory is spared the trip through a temporary file.
        if isinstance(pieces, list) and compute_sha256(pieces) == listed.sha256:
            return
        remade = Spool(self._context.scratch).extended(pieces)
        try:
            # Another release of a library may write the same rows as other bytes.
            is_same = compute_sha256(remade.blocks()) == listed.sha256
            difference = None if is_same else self._compare_rows(listed, remade)
        finally:
            remade.clear()
        if difference:
            raise self._mismatch(f"{name}: {difference}")

    def _compare_rows(self, listed: ShardRecord, remade: Spool) -> str | None:
        with files.open_for_reading(shard_place(self._folder, listed)) as stored, remade.open() as wanted:
            return self._reader.find_difference(stored, wanted, self._context.chunk_size(1))


def _without_paths(manifest: Manifest) -> list[FileRecord]:
    """Return the records of plain files without their paths, which start from the manifest's own folder."""
    return [replace(file, path="") for file in manifest.files or ()]


def _outline(manifest: Manifest) -> object:
    """Return all of a folder's manifest that does not depend on the libraries that wrote the shards."""
    return (
        [(field.name, field.type) for field in manifest.schema],
        manifest.features,
        manifest.labels,
        manifest.source_rows,
        manifest.label_classes,
        manifest.duplicate_rows,
        manifest.sources,
        manifest.fitted,
        [replace(shard, bytes=0, sha256="") for shard in manifest.shards],
    )
