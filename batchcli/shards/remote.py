"""A shard folder on an object store. With no rename there, shards go to their place, and the manifest comes last."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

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
from batchcli.shards.folder import IN_USE, NOT_EMPTY, ShardFolder, writing
from batchcli.shards.journal import Journal
from batchcli.shards.manifest import (
    MANIFEST_NAME,
    SHARD_PATH,
    STAGING_NAME,
    Manifest,
    ShardRecord,
    load_manifest,
)

_TAKEN_OVER = "another run took this folder over while this one was suspended"


class RemoteFolder(ShardFolder):
    way_to_replace = "choose another folder"

    def __init__(self, url: str, run: RunOptions) -> None:
        if run.overwrite:
            raise OptionError(
                f"{flag('--overwrite')} is refused on an object store, which can't swap outputs safely; "
                f"use a new {flag('-o')}"
            )
        self._url, self.name, self._resumes = url, display_path(url), run.resume
        self.journal = Journal(join_path(url, STAGING_NAME, "journal"))
        self.spill_folder = join_path(url, STAGING_NAME, "spill")
        self._lease = Lease(join_path(url, STAGING_NAME, "lock"))
        self._has_begun = False

    def sizes(self) -> dict[str, int]:
        listing = remote.listing(self._url).items()
        return {name: it.size for name, it in listing if not name.startswith(f"{STAGING_NAME}/")}

    def check(self) -> list[str]:
        """Returns the shards of an interrupted run: the only objects that are ours to remove."""
        with writing(self.name):
            names = list(self.sizes())
            if self._resumes and MANIFEST_NAME in names and not self._has_begun:
                return []
            if remote.status(self._url) or (
                names and not (all(map(SHARD_PATH.fullmatch, names)) and self.journal.call())
            ):
                raise OutputError(f"{self.name} {NOT_EMPTY}")
        return names

    @contextmanager
    def staged(self, reporter: Reporter) -> Iterator[None]:
        self.check()
        with ExitStack() as cleanup:
            cleanup.callback(self._note_lock_left, reporter)
            with writing(self.name):
                try:
                    cleanup.enter_context(self._lease)
                except Locked:
                    raise OutputError(
                        f"{self.name}: {IN_USE}, or was killed on another machine in the last {LEASE_SECONDS} seconds"
                    ) from None
                remote.remove_tree(self.spill_folder)
            cleanup.callback(self._leave)
            if not self._lease.is_exclusive:
                reporter.warn(
                    f"{self.name}: the store allows no lock, so nothing stops a run that starts at this moment "
                    "from writing there too"
                )
            yield

    def _note_lock_left(self, reporter: Reporter) -> None:
        if self._lease.is_left_behind:
            reporter.warn(
                f"can't remove {join_path(self.name, STAGING_NAME)}, with this run's lock; "
                f"it is no part of the data, and the lock runs out in {LEASE_SECONDS} seconds"
            )

    def _leave(self) -> None:
        # If the store can't be reached, the journal stays, and tells the next run whose shards these are.
        with suppress(OSError):
            if not (self._has_begun and self._lease.is_ours()):
                return
            names = self.sizes()
            if MANIFEST_NAME not in names:
                if self._resumes and names:
                    self.journal.save()
                    return
                remote.remove(self._url, list(filter(SHARD_PATH.fullmatch, names)))
            self.journal.remove()

    def finished(self) -> Manifest | None:
        with writing(self.name):
            return load_manifest(self._url) if remote.status(join_path(self._url, MANIFEST_NAME)) else None

    def intact(self, shards: list[ShardRecord], context: Context) -> list[ShardRecord]:
        # An object appears whole or not at all.
        with writing(self.name):
            sizes = self.sizes()
        return [it for it in shards if sizes.get(it.path) == it.bytes]

    def begin(self, kept: Collection[str], context: Context) -> Callable[[str, Pieces], None]:
        self._has_begun = True
        with writing(self.name):
            remote.remove(self._url, [it for it in self.check() if it not in kept])
            if context.cluster:
                remote.write(probe := join_path(self.journal.folder, "probe"), b"?")
                context.cluster.check_sees({probe: 1}, "give them the same credentials and endpoint")
        # A cluster gets no new tasks from a client that has stalled.
        return partial(_write, self._url, None if context.cluster else self._lease)

    def commit(self, manifest: Manifest) -> None:
        with writing(self.name):
            if not self._lease.is_ours():
                raise OutputError(f"{self.name}: {_TAKEN_OVER}")
            if self.sizes() != {it.path: it.bytes for it in manifest.shards}:
                raise OutputError(
                    f"{self.name}: something else has added or removed objects there during the run"
                )
            remote.write(join_path(self._url, MANIFEST_NAME), manifest.encode())

    def settle(self) -> None:
        self._has_begun = True


def _write(url: str, lease: Lease | None, path: str, pieces: Pieces) -> None:
    with writing(display_path(url)):
        if lease and not lease.is_safe():
            raise OutputError(f"{display_path(url)}: {_TAKEN_OVER}")
        if isinstance(pieces, list):
            remote.write(join_path(url, path), b"".join(pieces))
        else:
            remote.write_pieces(join_path(url, path), iter(pieces))
