"""What a local folder and one on an object store have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager

from batchcli.core.context import Context
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag, reason
from batchcli.core.notes import Reporter
from batchcli.runtime.storage.files import Pieces
from batchcli.shards.journal import Journal
from batchcli.shards.manifest import Manifest, ShardRecord

NOT_EMPTY = "is not empty; choose another folder"
IN_USE = "another batchcli run is writing to this folder"


class ShardFolder(ABC):
    name: str
    journal: Journal
    way_to_replace: str
    spill_folder: str  # for a cluster, which must see the output anyway

    @abstractmethod
    def check(self) -> object:
        """Refuses a folder that must not be written."""

    @abstractmethod
    def staged(self, reporter: Reporter) -> AbstractContextManager[None]:
        """Ours alone inside this. Unless `commit` is reached, it is left as it was.

        An interrupted run's shards stay until `begin`. Under --resume, finished ones outlast a failure too.
        """

    @abstractmethod
    def finished(self) -> Manifest | None:
        """The output that is there already."""

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Of the files in it, by their relative paths."""

    @abstractmethod
    def intact(self, shards: list[ShardRecord], context: Context) -> list[ShardRecord]:
        """Those of an interrupted run's shards that are as it wrote them."""

    @abstractmethod
    def begin(self, kept: Collection[str], context: Context) -> Callable[[str, Pieces], None]:
        """Removes every unfinished file, and returns what writes a shard, on any worker."""

    @abstractmethod
    def commit(self, manifest: Manifest) -> None: ...

    @abstractmethod
    def settle(self) -> None:
        """The finished output is the one wanted, so nothing staged is worth keeping."""


@contextmanager
def writing(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"{name}: can't write shards there: {reason(error)}") from error


def note_fresh_start(name: str, reporter: Reporter) -> None:
    reporter.note(
        f"{name}: removing the shards of an interrupted run; {flag('--resume')} would have kept them"
    )
