"""A scanned file with other columns than its own."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial

from batchcli.core.chunk import Chunk, LazyChunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.notes import Reporter
from batchcli.formats.reader import Follower, Reader
from batchcli.formats.text.chunker import Arrivals
from batchcli.formats.text.rejects import Rejected


class Wrapper(Reader):
    def __init__(self, file: Reader) -> None:
        super().__init__(file.name)
        # All that a scan finds starts as the file's.
        vars(self).update({name: getattr(file, name) for name in [*vars(self), "format"]})
        self._file = file

    @abstractmethod
    def stored(self, columns: Sequence[Column]) -> list[Column]:
        """What to ask of the file, for these columns."""

    @abstractmethod
    def completed(self, columns: Sequence[Column], chunk: Chunk) -> Chunk:
        """A chunk of these columns, from one of the `stored` ones."""

    def dialect(self) -> dict[str, object] | None:
        return self._file.dialect()

    def scan(self, context: Context) -> None:
        """The file has had its scan."""

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        return self._file.block_sizes()

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        chunks = self._file.chunks(self.stored(columns) or self._file.columns[:1], span, context)
        return (it.then(partial(self.completed, columns)) for it in chunks)

    def stream_parser(self, columns: Sequence[Column], reporter: Reporter) -> Follower:
        stored = self.stored(columns) or self._file.columns[:1]
        return _Following(self, self._file.stream_parser(stored, reporter), stored, columns)


class _Following:
    def __init__(
        self, wrapper: Wrapper, parser: Follower, stored: Sequence[Column], columns: Sequence[Column]
    ) -> None:
        self._wrapper, self._parser, self._stored = wrapper, parser, stored
        self.columns = list(columns)

    def follow(self, arrivals: Arrivals) -> Iterator[Chunk | Rejected]:
        for found in self._parser.follow(arrivals):
            pairs = zip(self._stored, self._parser.columns, strict=True)
            settled = {now.name: now for first, now in pairs if now is not first}
            self.columns = [settled.get(it.name, it) for it in self.columns]
            yield found if isinstance(found, Rejected) else self._wrapper.completed(self.columns, found)
