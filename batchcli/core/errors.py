"""The errors that batchcli raises. Each message names the place, the cause and the way out."""

from batchcli.core.messages import with_keywords
from batchcli.core.paths import without_credentials


class BatchcliError(Exception):
    """Base of every error that batchcli raises on purpose.

    >>> try: TableDataset("gone.csv")
    ... except BatchcliError as error: print(type(error).__name__)
    InputError
    """

    def __init__(self, message: str, way_out: str = "") -> None:
        # In these two, options are still marked by `flag`, so that the command can show them as flags.
        self.problem = without_credentials(message)
        self.marked = f"{self.problem}; {way_out}" if way_out else self.problem
        super().__init__(with_keywords(self.marked))


class OptionError(BatchcliError, ValueError):
    """An option is invalid, conflicts with another, or names a column that does not exist.

    >>> batches("data.csv", batch_size=0)
    Traceback (most recent call last):
    batchcli.core.errors.OptionError: batch_size must be at least 1, not 0
    """


class InputError(BatchcliError):
    """An input is missing, unreadable or malformed.

    >>> TableDataset("gone.csv")
    Traceback (most recent call last):
    batchcli.core.errors.InputError: gone.csv: ...
    """


class OutputError(BatchcliError):
    """The output can't be written, or can't hold the data without changing it.

    >>> split({"text": ["a"]}, output_file="texts.npz")
    Traceback (most recent call last):
    batchcli.core.errors.OutputError: column 'text' has text, ...
    """


class IntegrityError(BatchcliError):
    """A shard folder does not match its manifest or its source.

    >>> verify("gone")
    Traceback (most recent call last):
    batchcli.core.errors.IntegrityError: gone: there is no such folder
    """


class ClusterError(BatchcliError):
    """A Dask cluster can't be reached, or can't do the work.

    >>> def shard(address):
    ...     try: return split("data.csv", output="out", cluster=address)
    ...     except ClusterError: return split("data.csv", output="out")
    """


class CommandError(BatchcliError):
    """The command or function that `run` was given can't be started, or has failed on a batch.

    >>> run({"x": [1]}, lambda rows: 1 / 0)
    Traceback (most recent call last):
    batchcli.core.errors.CommandError: batch 0 failed: ZeroDivisionError: division by zero
    """
