"""Where an order comes from: a `seed`, a `generator`, or a seed that is drawn and logged."""

import logging
import secrets
import sys
from typing import Any

import numpy as np

from batchcli.api.data.checks import whole_number
from batchcli.api.keywords import WrongTypeError
from batchcli.api.notes import LOGGER
from batchcli.core.arrays import Ints
from batchcli.core.errors import OptionError
from batchcli.core.options import refuse
from batchcli.plan.options import RNGS


def is_torch_generator(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Generator", ()))


def resolve_seed(seed: Any, generator: Any, rng: str = "native") -> int | None:
    """Check the arguments, and return the seed that they amount to, if any. A NumPy generator is asked for one."""
    refuse(rng not in RNGS, f"rng must be one of {', '.join(RNGS)}, not {rng!r}")
    refuse(seed is not None and generator is not None, "give a seed or a generator, not both")
    if is_torch_generator(generator):
        if rng not in ("native", "torch"):
            raise OptionError(f"a torch.Generator gives torch's order, not that of rng={rng!r}")
        return int(generator.initial_seed())
    if isinstance(generator, np.random.Generator | np.random.RandomState):
        return int.from_bytes(generator.bytes(4), "little")
    if generator is not None:
        raise WrongTypeError(
            f"generator must be torch's or NumPy's, not a {type(generator).__name__}; a number is given as seed="
        )
    if seed is None:
        return None
    bits = 32 if rng == "sklearn" else 64
    return whole_number("seed", seed, 0, 2**bits - 1)


def suggest_torch_module() -> str:
    """Return the end of a message about a missing seed. It is empty for a program that does not use torch."""
    if "torch" not in sys.modules:
        return ""
    return ", or import it from batchcli.torch, which follows torch.manual_seed"


def draw_and_log_seed(owner: str, level: int = logging.WARNING) -> int:
    seed = secrets.randbits(32)
    message = "%s is using seed %d; pass seed=%d to get this result again%s"
    LOGGER.log(level, message, owner, seed, seed, suggest_torch_module())
    return seed


class TorchGenerator:
    """Draws from a `torch.Generator` with the calls that torch's loader and samplers make."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    @classmethod
    def from_seed(cls, seed: int) -> "TorchGenerator":
        return cls(sys.modules["torch"].Generator().manual_seed(seed))

    @property
    def initial_seed(self) -> int:
        return int(self._generator.initial_seed())

    def draw_seed(self) -> int:
        torch = sys.modules["torch"]
        cell = torch.empty((), dtype=torch.int64, device=self._generator.device)
        return int(cell.random_(generator=self._generator))

    def draw_permutation(self, count: int) -> Ints:
        torch = sys.modules["torch"]
        return _to_array(torch.randperm(count, generator=self._generator, device=self._generator.device))

    def draw_with_replacement(self, count: int, draws: int) -> Ints:
        torch = sys.modules["torch"]
        return _to_array(
            torch.randint(count, (draws,), generator=self._generator, device=self._generator.device)
        )

    def draw_weighted(self, weights: Any, draws: int, replacement: bool) -> Ints:
        torch = sys.modules["torch"]
        weights = torch.tensor(weights, device=self._generator.device)
        return _to_array(torch.multinomial(weights, draws, replacement, generator=self._generator))

    def get_state(self) -> str:
        """Return the generator's state as text, which JSON can hold."""
        return bytes(self._generator.get_state().numpy()).hex()

    def set_state(self, state: str) -> None:
        torch = sys.modules["torch"]
        self._generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))


def _to_array(tensor: Any) -> Ints:
    values: Ints = tensor.numpy(force=True)
    return values
