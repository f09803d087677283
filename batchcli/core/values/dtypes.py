"""Numbers in NumPy's types, and which of them a type would change."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchcli.core.arrays import Mask


def numpy_type(type: pa.DataType) -> np.dtype[Any]:
    """Arrow's own `to_pandas_dtype` imports pandas in some releases."""
    dtype: np.dtype[Any] = pa.array([], type).to_numpy(zero_copy_only=False).dtype
    return dtype


def converted_exactly(original: NDArray[Any], dtype: np.dtype[Any]) -> tuple[NDArray[Any], Mask]:
    """The values as `dtype`, and which of them changed. A float that is merely rounded does not count."""
    with np.errstate(all="ignore"):
        converted = original.astype(dtype)
        if original.dtype.kind == "f" and dtype.kind == "f":
            return converted, np.isinf(converted) & np.isfinite(original)
        changed = (converted.astype(original.dtype) != original) | ((converted < 0) != (original < 0))
        # A float just beyond an integer's range may saturate, and so come back as itself.
        for floats, integers in ((original, converted), (converted, original)):
            if floats.dtype.kind == "f" and integers.dtype.kind in "iu":
                changed |= ~np.isfinite(floats) | (floats >= np.float64(np.iinfo(integers.dtype).max + 1))
        return converted, changed
