"""--escape-formulas and its inverse, which must agree."""

import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrow_types import is_bytes, is_text

# A cell that already starts with apostrophes gets one more, so that the escape can be undone.
FORMULA = "(?s)'*[-=+@\t\r].*"


def is_escapable(type: pa.DataType) -> bool:
    """Text, and bytes, whose base64 may start with a plus."""
    return bool(is_text(type) or is_bytes(type) or pa.types.is_fixed_size_binary(type))


def escape(cells: pa.Array) -> pa.Array:
    return text.rewrite(cells, FORMULA, "^", "'")


def unescape(cells: pa.Array) -> pa.Array:
    return text.rewrite(cells, f"'{FORMULA}", "^'", "")
