"""A shard folder on an object store. With no rename there, shards go to their place, and the manifest comes last."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from batchcli.core.context import Context
from batchcli.core.errors import OptionError, OutputError
from batchcli.core.messages import flag
from batchcli.core.notes import Reporter
from batchcli.core.paths import display_path, join_path
from batchcli.runtime.options import RunOptions
from batchcli.runtime.storage import remote
from batchcli.runtime.storage.files import Pieces
from batchcli.runtime.storage.lease import LEASE_SECONDS, Lease
from batchcli.runtime.storage.lock import Locked
from batchcli.shards.destination import (
    IN_USE,
    NOT_EMPTY,
    FileStore,
    ResumeJournal,
    StagedDestination,
    writing_folder,
)
from batchcli.shards.manifest import (
    MANIFEST_NAME,
    SHARD_PATH,
    STAGING_NAME,
    Manifest,
    ShardRecord,
    load_manifest,
)

_TAKEN_OVER = "another run took this folder over while this one was suspended"


class _ObjectStore(FileStore):
    can_append = False

    def __init__(self, url: str, lease: Lease | None) -> None:
        self._url = url
        self._lease = lease

    def put(self, path: str, pieces: Pieces) -> None:
        with writing_folder(display_path(self._url)):
            if self._lease and not self._lease.renew_if_due():
                raise OutputError(f"{display_path(self._url)}: {_TAKEN_OVER}")
            if isinstance(pieces, list):
                remote.write(join_path(self._url, path), b"".join(pieces))
            else:
                remote.write_pieces(join_path(self._url, path), iter(pieces))


class RemoteFolder(StagedDestination):
    _way_to_replace = "choose another folder"

    def __init__(self, url: str, run: RunOptions, defaults: Mapping[str, Any]) -> None:
        if run.overwrite:
            raise OptionError(
                f"{flag('--overwrite')} is refused on an object store, which can't swap outputs safely",
                f"use a new {flag('-o')}",
            )
        super().__init__(display_path(url), run, defaults)
        self._url = url
        self._journal = ResumeJournal(join_path(url, STAGING_NAME, "journal"))
        self._lease = Lease(join_path(url, STAGING_NAME, "lock"))
        self.spill_folder = join_path(url, STAGING_NAME, "spill")

    def _list_sizes(self) -> dict[str, int]:
        listing = remote.list_files(self._url)
        return {
            name: status.size for name, status in listing.items() if not name.startswith(f"{STAGING_NAME}/")
        }

    def _check(self) -> list[str]:
        """Refuse a folder that holds anything but the shards of an interrupted run, and return those shards."""
        with self._writing():
            names = list(self._list_sizes())
            if self._run.resume and MANIFEST_NAME in names and not self._has_begun:
                return []
            is_object = remote.status(self._url) is not None
            if is_object or (names and not self._are_from_interrupted_run(names)):
                raise OutputError(f"{self.name} {NOT_EMPTY}")
        return names

    def _are_from_interrupted_run(self, names: list[str]) -> bool:
        return all(map(SHARD_PATH.fullmatch, names)) and self._journal.read_request() is not None

    def _claim(self, cleanup: ExitStack, reporter: Reporter) -> None:
        self._check()
        cleanup.callback(self._warn_of_lock_left, reporter)
        with self._writing():
            try:
                cleanup.enter_context(self._lease)
            except Locked:
                raise OutputError(
                    f"{self.name}: {IN_USE}, or was killed on another machine in the last {LEASE_SECONDS} seconds"
                ) from None
            remote.remove_tree(join_path(self._url, STAGING_NAME, "spill"))
        cleanup.callback(self._leave)
        if not self._lease.is_exclusive:
            reporter.warn(
                f"{self.name}: the store allows no lock, so nothing stops a run that starts at this moment "
                "from writing there too"
            )

    def _warn_of_lock_left(self, reporter: Reporter) -> None:
        if self._lease.is_left_behind:
            reporter.warn(
                f"can't remove {join_path(self.name, STAGING_NAME)}, with this run's lock; "
                f"it is no part of the data, and the lock runs out in {LEASE_SECONDS} seconds"
            )

    def _leave(self) -> None:
        """Remove the journal and the shards of a failed run, unless --resume may keep them."""
        # If the store can't be reached, the journal stays, and tells the next run whose shards these are.
        with suppress(OSError):
            if not ((self._has_begun or self._is_complete) and self._lease.is_ours()):
                return
            names = self._list_sizes()
            if MANIFEST_NAME not in names:
                if self._run.resume and names:
                    self._journal.save()
                    return
                remote.remove(self._url, list(filter(SHARD_PATH.fullmatch, names)))
            self._journal.remove()

    def _read_finished(self) -> Manifest | None:
        return load_manifest(self._url) if remote.status(join_path(self._url, MANIFEST_NAME)) else None

    def _find_intact(self, records: list[ShardRecord], context: Context) -> list[ShardRecord]:
        # An object appears whole or not at all, so its size is proof enough.
        sizes = self._list_sizes()
        return [record for record in records if sizes.get(record.path) == record.bytes]

    def _begin(self, context: Context) -> FileStore:
        self._has_begun = True
        kept = {record.path for record in self.kept_files}
        with self._writing():
            remote.remove(self._url, [name for name in self._check() if name not in kept])
            if context.cluster:
                probe = join_path(self._journal.folder, "probe")
                remote.write(probe, b"?")
                context.cluster.check_sees({probe: 1}, "give them the same credentials and endpoint")
        # A cluster's workers need no lease, since they get no new tasks from a client that has stalled.
        return _ObjectStore(self._url, None if context.cluster else self._lease)

    def _commit(self, manifest: Manifest | None, context: Context) -> None:
        assert manifest
        with self._writing():
            if not self._lease.is_ours():
                raise OutputError(f"{self.name}: {_TAKEN_OVER}")
            if self._list_sizes() != {shard.path: shard.bytes for shard in manifest.shards}:
                raise OutputError(
                    f"{self.name}: something else has added or removed objects there during the run"
                )
            remote.write(join_path(self._url, MANIFEST_NAME), manifest.encode())
