"""Finds what a user meant by an unknown name, for "did you mean".

A wrong suggestion is worse than none, so only a single slip of the fingers counts, or a known synonym. Names that
merely look alike, such as time and trim or min_tokens and max_tokens, do not.
"""

import re
from collections.abc import Collection, Iterable

# In a shorter word than this, one other letter mostly makes another word, as in file and fill.
_SHORTEST_WITH_WRONG_LETTER = 5
_SHORTEST_WITH_SLIP = 3

# What pandas, scikit-learn and other tools call batchcli's options.
_OPTION_SYNONYMS = {
    "splits": ("test_size", "train_size", "val_size", "ratio"),
    "seed": ("random_state", "random_seed"),
    "stratify": ("stratified", "stratify_by"),
    "group": ("group_by",),
    "delimiter": ("sep", "separator"),
    "label": ("target",),
    "features": ("columns", "select", "usecols"),
    "num_batches": ("parts", "chunks", "num_shards", "shards"),
    "num_samples": ("sample", "samples", "n"),
    "max_bytes": ("max_size", "bytes"),
    "batch_size": ("rows", "chunk_size", "size"),
    "output_file": ("out", "outfile"),
    "overwrite": ("force",),
}


def suggest_option(typed: str, known: Collection[str]) -> str | None:
    """Return the one known flag or keyword that an unknown one stands for, if that is clear."""
    squeezed = _squeeze(typed)
    for option, synonyms in _OPTION_SYNONYMS.items():
        if squeezed in map(_squeeze, synonyms):
            return next((name for name in known if _squeeze(name) == _squeeze(option)), None)
    matches = find_close_matches(typed, known)
    return matches[0] if len(matches) == 1 else None


def find_close_matches(typed: str, known: Iterable[str]) -> list[str]:
    """Return the known names that differ from `typed` only in case and punctuation, or else by one slip."""
    squeezed = _squeeze(typed)
    candidates = {name: _squeeze(name) for name in known}
    respelt = [name for name, form in candidates.items() if form and form == squeezed]
    return respelt or [name for name, form in candidates.items() if _is_one_slip(squeezed, form)]


def _squeeze(name: str) -> str:
    """Return only the letters and digits of a name, in lower case."""
    return re.sub(r"[\W_]", "", name.casefold())


def _is_one_slip(first: str, second: str) -> bool:
    """Whether two words differ by a plural ending, or by one letter that is added, swapped with the next or wrong."""
    shorter, longer = sorted((first, second), key=len)
    # Another number makes another column, as in day10 and day11.
    if len(shorter) < _SHORTEST_WITH_SLIP or re.findall(r"\d+", first) != re.findall(r"\d+", second):
        return False
    start = 0
    while start < len(shorter) and shorter[start] == longer[start]:
        start += 1
    if len(shorter) < len(longer):
        return longer[start + 1 :] == shorter[start:] or longer == shorter + "es"
    is_swap = (
        shorter[start : start + 2] == longer[start : start + 2][::-1]
        and shorter[start + 2 :] == longer[start + 2 :]
    )
    is_wrong_letter = shorter[start + 1 :] == longer[start + 1 :]
    return is_swap or (is_wrong_letter and len(shorter) >= _SHORTEST_WITH_WRONG_LETTER)
