"""--near: finds texts whose sets of five-character pieces have at least some Jaccard similarity.

1. Each text gets a MinHash *signature*. The hashes of its pieces are dealt to bins, an empty bin copies a full one
   that is chosen by a fixed rule, and the signature has one byte of each bin's least hash. Two texts agree in a byte
   about as often as their similarity says.
2. The signatures are cut into *bands*. Texts that agree in a whole band share a *bucket*. In each bucket, a text takes
   as its partner the earlier text whose signature is closest. Only the nearest few hundred are tried, so that many
   copies of one template take linear time. Texts in such crowded buckets get a second round with narrower bands,
   where two that share more than the template are likelier to meet in a small bucket.
3. The true similarity of each such pair is computed, so no false pair is ever reported.

The kernel has a loop for each step. The functions here that end in `_in_numpy` give the same results without it.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchcli.core import prices, text
from batchcli.core.arrays import (
    Bytes,
    Floats,
    Ints,
    Mask,
    bounds_of,
    cut_by_size,
    link_pairs,
    positions_within,
)
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.messages import flag
from batchcli.core.passes import RowSource
from batchcli.core.record import record
from batchcli.kernel import minhash
from batchcli.kernel.abi import Texts
from batchcli.kernel.library import is_available
from batchcli.similarity.texts import (
    BYTES_AT_ONCE,
    STEP,
    Hashes,
    TextStore,
    check_holds_text,
    code_points,
    fold,
    map_texts,
    scramble,
)

PIECE = 5
_MOST_BINS = 256
_LONGEST_BAND = 8
# A pair that is this far above the threshold shares a bucket with at least this chance.
_MARGIN = 0.05
_RECALL = 0.999
# How many of the earlier texts in its bucket a text is compared with.
_WINDOW = 256
# A pair is passed over if its signatures put it this many standard deviations below the threshold.
_DEVIATIONS = 3
_QUERIES_AT_ONCE = 1 << 14
_EMPTY = np.iinfo(np.uint64).max


@record
class Bands:
    count: int
    width: int  # in bytes

    @classmethod
    def for_threshold(cls, threshold: float) -> "Bands":
        """Return the widest bands, which make the fewest idle buckets, that still find enough of the pairs."""
        similarity = min(threshold + _MARGIN, (1 + threshold) / 2, 0.99)
        for width in range(_LONGEST_BAND, 0, -1):
            count = math.ceil(math.log(1 - _RECALL) / math.log(1 - similarity**width))
            if count * width <= _MOST_BINS:
                break
        return cls(count, width)

    def halved(self) -> "Bands":
        return Bands(2 * self.count, self.width // 2)

    @property
    def bins(self) -> int:
        """The length of a signature: enough for the bands and for a fair estimate, in whole vectors of 16 bytes."""
        return max(-(-self.count * self.width // 16) * 16, 128)


class Partners(NamedTuple):
    """For each text, a similar one or -1, and their similarity."""

    rows: Ints
    similarities: Floats


@contextmanager
def index_texts(
    columns: Sequence[tuple[RowSource, Column]], threshold: Fraction, context: Context
) -> Iterator["NearSearch"]:
    """Yield a search over the MinHash signatures of these columns' texts, numbered from 0, column after column."""
    bands = Bands.for_threshold(float(threshold))
    count = sum(source.rows for source, _ in columns)
    context.budget.reserve(prices.signatures(count, bands.bins))
    uses_kernel = context.tuning.fast_paths and is_available()
    signatures = np.empty((count, bands.bins), np.uint8)

    def normalise_and_sign(texts: list[str]) -> tuple[pa.Array, Bytes]:
        normalised = [" ".join(fold(raw_text).split()) for raw_text in texts]
        values = pa.array(normalised, text.TEXT)
        if uses_kernel:
            return values, minhash.sign_texts(_for_kernel(values), bands.bins)
        return values, _sign_in_numpy(normalised, bands.bins)

    with TextStore(context) as store:
        start = 0
        for source, column in columns:
            check_holds_text(column, flag("--near"))
            for values, chunk_signatures in map_texts(
                source, column, normalise_and_sign, "hashing texts", context
            ):
                store.add(values)
                signatures[start : start + len(values)] = chunk_signatures
                start += len(values)
        store.seal()
        yield NearSearch(store, signatures, bands, threshold, uses_kernel, context)


class NearSearch:
    """Finds similar texts among those that `index_texts` has read. An empty text is similar to none."""

    def __init__(
        self,
        store: TextStore,
        signatures: Bytes,
        bands: Bands,
        threshold: Fraction,
        uses_kernel: bool,
        context: Context,
    ) -> None:
        self._store = store
        self._signatures = signatures
        self._bands = bands
        self._threshold = threshold
        self._uses_kernel = uses_kernel
        self._context = context
        self.has_text: Mask = store.sizes > 0
        deviation = math.sqrt(threshold * (1 - threshold) * bands.bins)
        self._least_equal = max(math.floor(threshold * bands.bins - _DEVIATIONS * deviation), 1)

    def find_earlier(self, order: Ints, first_query: int = 0) -> Partners:
        """Find, for each text in `order`, a similar one that comes before it there.

        With `first_query`, only the texts from that place on look for a partner, and only among those before it.
        """
        count = len(self._signatures)
        best_partners = Partners(np.full(count, -1), np.zeros(count))
        is_target = np.ones(count, np.bool_)
        is_query = np.ones(count, np.bool_)
        if first_query:
            is_target[order[first_query:]] = False
            is_query = ~is_target
        each_apart = np.arange(count)
        for targets, queries, starts, stops in self._list_buckets(order, is_query, is_target):
            partners, similarities = self._match(each_apart, targets, queries, starts, stops)
            matched = queries[partners >= 0]
            best_partners.rows[matched] = partners[partners >= 0]
            best_partners.similarities[matched] = similarities[partners >= 0]
            is_query[matched] = False
        return best_partners

    def find_groups(self, order: Ints) -> Ints:
        """Return, for each text, the lowest-numbered text of `order` that a chain of similar texts links it to."""
        groups = np.arange(len(self._signatures))
        every_text = np.ones(len(groups), np.bool_)
        for targets, queries, starts, stops in self._list_buckets(order, every_text, every_text):
            # A text that has joined one group may be similar to another in its bucket too.
            while len(queries):
                partners, _ = self._match(groups, targets, queries, starts, stops)
                is_matched = partners >= 0
                queries = queries[is_matched]
                starts = starts[is_matched]
                stops = stops[is_matched]
                groups = link_pairs(groups, queries, partners[is_matched])
        return groups

    def _list_buckets(
        self, order: Ints, is_query: Mask, is_target: Mask
    ) -> Iterator[tuple[Ints, Ints, Ints, Ints]]:
        """For each band, yield the targets by bucket, the queries, and the range of the targets that each may try."""
        order = order[self.has_text[order]].astype(np.int64, copy=False)
        is_crowded = np.zeros(len(self._signatures), np.bool_)
        for rows, is_first in self._sort_by_each_band(order, self._bands):
            sizes = np.diff(np.flatnonzero(is_first), append=len(rows))
            is_crowded[rows[np.repeat(sizes > _WINDOW, sizes)]] = True
            yield _list_candidates(rows, is_first, is_query, is_target)
        if self._bands.width > 1 and (is_query & is_crowded).any():
            for rows, is_first in self._sort_by_each_band(order[is_crowded[order]], self._bands.halved()):
                yield _list_candidates(rows, is_first, is_query, is_target)

    def _sort_by_each_band(self, order: Ints, bands: Bands) -> Iterator[tuple[Ints, Mask]]:
        """For each band, yield the texts by bucket, and which of them start a bucket."""
        self._context.begin("finding similar texts", bands.count, "bands")
        for start in range(0, bands.count * bands.width, bands.width):
            key_bytes = np.zeros((len(order), _LONGEST_BAND), np.uint8)
            key_bytes[:, : bands.width] = self._signatures[order, start : start + bands.width]
            places, is_first = _sort_into_buckets(key_bytes.view(np.uint64)[:, 0])
            yield order[places], is_first
            self._context.advance(1)

    def _match(self, groups: Ints, targets: Ints, queries: Ints, starts: Ints, stops: Ints) -> Partners:
        """Return each query's partner if the two are truly similar. The threads share the work."""
        choose = minhash.choose_partners if self._uses_kernel else _choose_partners_in_numpy

        def match_some(start: int) -> Partners:
            block = slice(start, start + _QUERIES_AT_ONCE)
            chosen = choose(
                self._signatures,
                groups,
                targets,
                queries[block],
                starts[block],
                stops[block],
                self._least_equal,
            )
            return self._confirm(queries[block], chosen)

        parts = [Partners(np.empty(0, np.int64), np.empty(0))]
        parts += self._context.map(match_some, range(0, len(queries), _QUERIES_AT_ONCE))
        return Partners(*map(np.concatenate, zip(*parts, strict=True)))

    def _confirm(self, rows: Ints, partners: Ints) -> Partners:
        """Compute each pair's true similarity, and replace the partner by -1 where that is below the threshold."""
        similarities = np.zeros(len(rows))
        paired = np.flatnonzero(partners >= 0)
        sizes = self._store.sizes_of(rows[paired]) + self._store.sizes_of(partners[paired])
        for start, stop in pairwise(cut_by_size(bounds_of(sizes), 8 * BYTES_AT_ONCE)):
            pairs = paired[start:stop]
            firsts = self._store.fetch(rows[pairs])
            seconds = self._store.fetch(partners[pairs])
            if self._uses_kernel:
                shared, total = minhash.compare_texts(_for_kernel(firsts), _for_kernel(seconds))
            else:
                shared, total = _compare_in_numpy(firsts.to_pylist(), seconds.to_pylist())
            similarities[pairs] = shared / total
            is_below = shared * self._threshold.denominator < total * self._threshold.numerator
            partners[pairs[is_below]] = -1
        return Partners(partners, similarities)


def _list_candidates(
    rows: Ints, is_first: Mask, is_query: Mask, is_target: Mask
) -> tuple[Ints, Ints, Ints, Ints]:
    """Given texts by bucket, return the targets, the queries, and where each query's range of targets starts
    and stops.
    """
    targets_before: Ints = np.cumsum(is_target[rows]) - is_target[rows]
    bucket_starts = np.maximum.accumulate(np.where(is_first, targets_before, 0))
    has_candidates = is_query[rows] & (targets_before > bucket_starts)
    # A query tries the targets before it in its own bucket, but only the last `_WINDOW` of them.
    stops = targets_before[has_candidates]
    starts = np.maximum(bucket_starts[has_candidates], stops - _WINDOW)
    return rows[is_target[rows]], rows[has_candidates], starts, stops


def _sort_into_buckets(keys: Hashes) -> tuple[Ints, Mask]:
    """Return places that bring equal keys together, each bucket in its old order, and which of them start a bucket."""
    # A plain sort of each key's hash, with its place in the low bits, is much faster than a stable argsort.
    place_bits = np.uint64(len(keys).bit_length())
    packed = np.sort((scramble(keys) >> place_bits << place_bits) | np.arange(len(keys), dtype=np.uint64))
    hashes = packed >> place_bits
    is_first = np.ones(len(keys), np.bool_)
    is_first[1:] = hashes[1:] != hashes[:-1]
    return (packed - (hashes << place_bits)).astype(np.int64), is_first


def _for_kernel(values: pa.Array) -> Texts:
    offsets = text.offsets_of(values)
    return Texts(text.bytes_of(values), offsets - offsets[0])


def _hash_pieces(texts: Sequence[str]) -> tuple[Hashes, Ints]:
    """Return the hash of every piece of the texts, and the number of the text that each is from."""
    characters, bounds = code_points(texts)
    lengths = np.diff(bounds)
    places = positions_within(lengths)
    owners = np.repeat(np.arange(len(texts)), lengths)
    ends = np.flatnonzero((places >= PIECE - 1) | (places == lengths[owners] - 1))
    last_three = np.zeros(len(ends), np.uint64)
    first_two = np.zeros(len(ends), np.uint64)
    for back in range(PIECE):
        values = np.where(places[ends] >= back, characters[np.maximum(ends - back, 0)] + 1, 0).astype(
            np.uint64
        )
        packed = last_three if back < 3 else first_two
        packed |= values << np.uint64(21 * (back % 3))
    return scramble(last_three + scramble(first_two + STEP)), owners[ends]


def _bin_of(hashes: Hashes, bins: int) -> Ints:
    return ((hashes >> np.uint64(32)) * np.uint64(bins) >> np.uint64(32)).astype(np.int64)


def _sign_in_numpy(texts: Sequence[str], bins: int) -> Bytes:
    """Return each text's MinHash signature of one byte for each bin, as the C kernel would."""
    hashes, owners = _hash_pieces(texts)
    least_hashes = np.full((len(texts), bins), _EMPTY)
    np.minimum.at(least_hashes, (owners, _bin_of(hashes, bins)), hashes >> np.uint64(1))
    has_text = (least_hashes != _EMPTY).any(axis=1)
    all_bins = np.arange(bins, dtype=np.uint64)
    # A bin that no piece fell into copies another bin. Bins are tried in a fixed order until one has a hash.
    filled_hashes = least_hashes.copy()
    rows, empty_bins = np.nonzero((least_hashes == _EMPTY) & has_text[:, None])
    offsets = all_bins.copy()
    while len(rows):
        offsets += STEP
        copied = least_hashes[rows, _bin_of(scramble(offsets), bins)[empty_bins]]
        filled_hashes[rows, empty_bins] = copied
        rows = rows[copied == _EMPTY]
        empty_bins = empty_bins[copied == _EMPTY]
    signatures: Bytes = scramble(filled_hashes + all_bins).astype(np.uint8) * has_text[:, None]
    return signatures


def _choose_partners_in_numpy(
    signatures: Bytes, groups: Ints, targets: Ints, queries: Ints, starts: Ints, stops: Ints, least_equal: int
) -> Ints:
    """Return each query's candidate whose signature agrees in most bins, or -1 if none agrees in `least_equal`.

    A query's candidates are `targets[start:stop]`, apart from those in its own group.
    """
    partners = np.full(len(queries), -1)
    most_equal = np.full(len(queries), least_equal - 1)
    for step in range(int((stops - starts).max(initial=0))):
        active = np.flatnonzero((starts + step < stops) & (most_equal < signatures.shape[1]))
        active = active[groups[targets[starts[active] + step]] != groups[queries[active]]]
        candidates = targets[starts[active] + step]
        equal = np.count_nonzero(signatures[queries[active]] == signatures[candidates], axis=1)
        is_better = equal > most_equal[active]
        partners[active[is_better]] = candidates[is_better]
        most_equal[active[is_better]] = equal[is_better]
    return partners


def _compare_in_numpy(firsts: Sequence[str], seconds: Sequence[str]) -> tuple[Ints, Ints]:
    def list_distinct(texts: Sequence[str]) -> list[Hashes]:
        hashes, owners = _hash_pieces(texts)
        return list(map(np.unique, np.split(hashes, owners.searchsorted(np.arange(1, len(texts))))))

    pairs = list(zip(list_distinct(firsts), list_distinct(seconds), strict=True))
    total = np.array([len(np.union1d(first, second)) for first, second in pairs])
    return np.array([len(first) + len(second) for first, second in pairs]) - total, total
