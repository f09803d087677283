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
from batchcli.plan.option_fields import RNGS


def is_torch_generator(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Generator", ()))


def given_seed(seed: Any, generator: Any, rng: str = "native") -> int | None:
    """The seed that the arguments amount to, if any. A NumPy generator is asked for one."""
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
    return None if seed is None else whole_number("seed", seed, 0, 2 ** (32 if rng == "sklearn" else 64) - 1)


def torch_hint() -> str:
    return (
        ", or import it from batchcli.torch, which follows torch.manual_seed"
        if "torch" in sys.modules
        else ""
    )


def drawn_seed(user: str, level: int = logging.WARNING) -> int:
    seed = secrets.randbits(32)
    LOGGER.log(
        level, "%s is using seed %d; pass seed=%d to get this result again%s", user, seed, seed, torch_hint()
    )
    return seed


class TorchDraws:
    """Draws from a torch.Generator, and leaves it in the state that torch's own classes would."""

    def __init__(self, generator: Any, is_used_once: bool = False) -> None:
        self._torch, self._generator, self._is_used_once = sys.modules["torch"], generator, is_used_once
        self._source = {"generator": generator, "device": generator.device}

    def worker_seed(self) -> int:
        cell = self._torch.empty((), dtype=self._torch.int64, device=self._generator.device)
        return int(cell.random_(generator=self._generator))

    def permutation(self, count: int) -> Ints:
        return _ints(self._torch.randperm(count, **self._source))

    def random_rows(self, count: int, draws: int, replacement: bool) -> Ints:
        if replacement:
            return _ints(self._torch.randint(count, (draws,), **self._source))
        passes = -(-draws // count) if self._is_used_once else draws // count + 1
        return np.concatenate([self.permutation(count) for _ in range(passes)])[:draws]

    def weighted_rows(self, weights: Any, draws: int, replacement: bool) -> Ints:
        weights = self._torch.tensor(weights, device=self._generator.device)
        return _ints(self._torch.multinomial(weights, draws, replacement, generator=self._generator))

    def state(self) -> str:
        return bytes(self._generator.get_state().numpy()).hex()

    def restore(self, state: str) -> None:
        self._generator.set_state(self._torch.frombuffer(bytearray.fromhex(state), dtype=self._torch.uint8))


def _ints(tensor: Any) -> Ints:
    values: Ints = tensor.numpy(force=True)
    return values
