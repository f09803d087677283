"""The errors that batchcli raises. Each message names the place, the cause and the way out."""

from batchcli.core.urls import without_credentials


class BatchcliError(Exception):
    """Base of every error that batchcli raises on purpose."""

    def __init__(self, message: str) -> None:
        super().__init__(without_credentials(message))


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
