"""The Run options."""

import re
from dataclasses import dataclass
from fractions import Fraction

from batchcli.core.errors import OptionError
from batchcli.core.messages import quoted
from batchcli.core.options import check_range, check_text, settle_folder

LOCAL_CLUSTER = "local"
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,18})?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)


@dataclass(frozen=True)
class RunOptions:
    """How the work is done. Nothing here changes a byte of the output."""

    num_workers: int | None = None
    memory_limit: str | int | None = None
    temp_dir: str | None = None
    cluster: str | None = None
    overwrite: bool = False
    resume: bool = False
    fsync: bool = False
    dry_run: bool = False
    quiet: bool = False
    progress: bool | None = None

    def __post_init__(self) -> None:
        check_text(self)
        # As in PyTorch, 0 means that the main thread does the work.
        check_range("--num-workers", self.num_workers, 0, 1024)
        self.memory_bytes()
        settle_folder(self, "temp_dir")
        if self.temp_dir == "":
            raise OptionError("--temp-dir needs a folder, or a URL such as s3://bucket/folder")
        if self.cluster not in (None, LOCAL_CLUSTER) and not re.fullmatch(
            r"(?:[a-z]+://)?[^/\s]+:[0-9]{1,5}/?", self.cluster or ""
        ):
            raise OptionError(f"--cluster takes tcp://HOST:PORT or local, not {quoted(self.cluster)}")

    def memory_bytes(self) -> int | None:
        if self.memory_limit is None:
            return None
        size = _SIZE.fullmatch(str(self.memory_limit).strip())
        if not size:
            raise OptionError(
                f"--memory-limit takes a size such as 512MB or 4GiB, not {quoted(self.memory_limit)}"
            )
        power = "kmgt".index(size[2].lower()) + 1 if size[2] else 0
        return int(Fraction(size[1]) * (1024 if size[3] else 1000) ** power)
