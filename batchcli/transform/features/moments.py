"""Sums of floats with no rounding, so that no figure depends on where chunks end or on the order of the rows."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import numpy as np

from batchcli.core.arrays import Floats

# Every float is a whole number of 2^-_UNIT. Its 54 bits are three limbs, whose products a float sums exactly.
_UNIT, _LIMB, _STEP = 1074 + 54, 18, 1 << 14


@dataclass(frozen=True)
class Moments:
    count: int = 0
    total: int = 0  # in units
    squares: int = 0  # in units squared
    least: float = math.inf
    most: float = -math.inf

    @classmethod
    def of(cls, values: Floats) -> "Moments":
        """For finite values."""
        steps = (values[at : at + _STEP] for at in range(0, len(values), _STEP))
        return sum(map(cls._of_step, steps), cls())

    @classmethod
    def repeating(cls, value: float, count: int) -> Self:
        units = int(Fraction(value) * 2**_UNIT)
        return cls(count, count * units, count * units**2, value, value) if count else cls()

    @classmethod
    def _of_step(cls, values: Floats) -> Self:
        rest, exponents = np.frexp(values)
        lowest, limbs = int(exponents.min()), []
        places = (exponents - lowest).astype(np.intp)
        for _ in range(3):
            rest *= 2**_LIMB
            limbs.append(np.trunc(rest))
            rest -= limbs[-1]
        high, middle, low = limbs

        def summed(terms: list[Floats], power: int) -> int:
            """Each term counts a limb less than the one before."""
            total = 0
            for term in terms:
                sums = enumerate(np.bincount(places, term).tolist())
                total = (total << _LIMB) + sum(int(it) << power * at for at, it in sums if it)
            return total << power * (lowest + _UNIT - 3 * _LIMB)

        squares = [
            high * high,
            2 * high * middle,
            2 * high * low + middle * middle,
            2 * middle * low,
            low * low,
        ]
        return cls(
            len(values), summed(limbs, 1), summed(squares, 2), float(values.min()), float(values.max())
        )

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(
            self.count + other.count,
            self.total + other.total,
            self.squares + other.squares,
            min(self.least, other.least),
            max(self.most, other.most),
        )

    @property
    def mean(self) -> float:
        return self.total / (self.count << _UNIT)

    @property
    def deviation(self) -> float:
        """The standard deviation, of these values as the whole population."""
        return math.isqrt(self.count * self.squares - self.total**2) / (self.count << _UNIT)
