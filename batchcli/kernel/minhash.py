"""The three loops of the search for similar texts. `similarity/near.py` says what each does."""

import numpy as np

from batchcli.kernel.abi import Bytes, Ints, Texts
from batchcli.kernel.library import call, run


def sign_texts(texts: Texts, bins: int) -> Bytes:
    """Return a matrix with a signature of `bins` bytes for each text. The texts must be valid UTF-8."""
    assert 0 < bins <= 256
    signatures = np.empty((len(texts), bins), np.uint8)
    run("sign_texts", texts.struct, bins, signatures)
    return signatures


def choose_partners(
    signatures: Bytes, groups: Ints, targets: Ints, queries: Ints, starts: Ints, stops: Ints, least_equal: int
) -> Ints:
    """Return, for each query, the row of another group in `targets[start:stop]` whose signature is closest, or -1."""
    bins = signatures.shape[1]
    assert bins % 16 == 0 and all(
        array.dtype == np.int64 for array in (groups, targets, queries, starts, stops)
    )
    partners = np.empty(len(queries), np.int64)
    ranges = queries, starts, stops, len(queries)
    run("choose_partners", signatures, bins, groups, targets, *ranges, least_equal, partners)
    return partners


def compare_texts(firsts: Texts, seconds: Texts) -> tuple[Ints, Ints]:
    """Return, for each pair of texts, how many distinct pieces both have, and how many either has."""
    assert len(firsts) == len(seconds)
    shared = np.empty(len(firsts), np.int64)
    total = np.empty(len(firsts), np.int64)
    call("compare_texts", firsts.struct, seconds.struct, shared, total)
    return shared, total
