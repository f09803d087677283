"""The columns that go with a list of tokens, under the names that transformers and PyTorch give them."""

import re

import numpy as np
import pyarrow as pa

from batchcli.core.arrow_types import numpy_type
from batchcli.core.column import Column
from batchcli.core.errors import OptionError
from batchcli.core.messages import flag, quoted

# The label that cross entropy leaves out of the loss.
IGNORED_LABEL = -100

_LABELS = re.compile(r"(?:.*_)?labels?|label_ids", re.IGNORECASE)
# In these masks, 1 marks what the model should pass over.
_INVERTED_MASKS = re.compile(r"(?:.*_)?(?:special_tokens_mask|key_padding_mask)", re.IGNORECASE)
_PADDED_WITH_ZERO = re.compile(r"(?:.*_)?(?:masks?|token_type_ids|segment_ids|position_ids)", re.IGNORECASE)


def is_token_labels(column: Column) -> bool:
    """Whether a list column holds a numeric label for each token."""
    item = column.type.value_type
    return bool(_LABELS.fullmatch(column.name)) and (pa.types.is_integer(item) or pa.types.is_floating(item))


def conventional_padding(column: Column) -> pa.Array | None:
    """Return the one value that makes a model ignore the padding of this list column, if its name implies one."""
    item = column.type.value_type
    if is_token_labels(column):
        return ignored_label(column)
    if not (pa.types.is_integer(item) or pa.types.is_floating(item) or pa.types.is_boolean(item)):
        return None
    if _INVERTED_MASKS.fullmatch(column.name):
        return pa.array(np.ones(1, numpy_type(item)))
    if _PADDED_WITH_ZERO.fullmatch(column.name):
        return pa.array(np.zeros(1, numpy_type(item)))
    return None


def ignored_label(column: Column) -> pa.Array:
    """Return `IGNORED_LABEL` in the type of a list column's items."""
    item = column.type.value_type
    if pa.types.is_unsigned_integer(item):
        raise OptionError(
            f"column {quoted(column.name)} holds {item}, so it can't take {IGNORED_LABEL}, "
            "the label that a model ignores",
            f"pass {flag('--dtype', f'{column.name}=int64')}",
        )
    return pa.array(np.full(1, IGNORED_LABEL, numpy_type(item)))
