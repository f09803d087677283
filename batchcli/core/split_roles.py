"""What the names of splits say about their purpose."""

import re
from collections.abc import Sequence

_TRAINING_NAMES = ("train", "training")
_EVALUATION_NAME = re.compile(
    r"(?:test(?:ing)?|val(?:id(?:ate|ation)?)?|dev(?:el(?:opment)?)?|eval(?:uation)?|(?:hold|held)[-_]?out)"
    r"(?![a-z]).*",
    re.IGNORECASE,
)


def is_training_name(split: str) -> bool:
    return split.lower() in _TRAINING_NAMES


def is_evaluation_name(split: str) -> bool:
    """Whether the name is one such as test, val or dev, alone or with a suffix as in test_2024."""
    return bool(_EVALUATION_NAME.fullmatch(split))


def training_split(splits: Sequence[str | None]) -> str | None:
    """Return the split that is resampled, mixed and resumed.

    That is the one named train or training, in any case; else the first whose name is not one for evaluation;
    else the first.
    """
    names = [split for split in splits if split is not None]
    for wanted in _TRAINING_NAMES:
        for name in names:
            if name.lower() == wanted:
                return name
    candidates = [name for name in names if not is_evaluation_name(name)]
    return next(iter(candidates or names), None)
