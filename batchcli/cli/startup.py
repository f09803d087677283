"""Settings for the command's own process, which a library must not impose on its host."""

import os
import sys
from collections.abc import Sequence
from types import ModuleType


class _NoPandasForArrow:
    """pyarrow imports pandas just to ask whether its arguments are pandas objects, which costs half a second.

    It asks once and remembers the answer, so the refusal ends there and pandas stays available.
    """

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if name == "pandas":
            sys.meta_path.remove(self)
            raise ModuleNotFoundError("pandas is not needed", name=name)


def prepare_process() -> None:
    # NumPy's BLAS starts a thread for each core on import, and nothing here uses it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.meta_path.insert(0, _NoPandasForArrow())
