"""The errors that batchcli raises. Each message names the place, the cause and the way out."""

from batchcli.core.messages import with_keywords
from batchcli.core.urls import without_credentials


class BatchcliError(Exception):
    """Base of every error that batchcli raises on purpose."""

    def __init__(self, message: str, way_out: str = "") -> None:
        # These two keep the options marked. An error that quotes this one starts from them.
        self.problem = without_credentials(message)
        self.marked = f"{self.problem}; {way_out}" if way_out else self.problem
        super().__init__(with_keywords(self.marked))


class OptionError(BatchcliError, ValueError):
    """An option is invalid, conflicts with another, or names a column that does not exist."""


class InputError(BatchcliError):
    """An input is missing, unreadable or malformed."""


class OutputError(BatchcliError):
    """The output can't be written, or can't hold the data without changing it."""


class IntegrityError(BatchcliError):
    """A shard folder does not match its manifest or its source."""


class ClusterError(BatchcliError):
    """A Dask cluster can't be reached, or can't do the work."""


class CommandError(BatchcliError):
    """The command or function that `run` was given can't be started, or has failed on a batch."""
