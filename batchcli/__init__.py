"""PyTorch's DataLoader as a Unix tool and a library. Only the names in `__all__` are public."""

import lazy_loader as _lazy_loader

from batchcli.core.version import VERSION as _VERSION

__version__ = _VERSION
# A module is loaded when one of its names is first used, so that the command starts without NumPy.
__getattr__, _, __all__ = _lazy_loader.attach_stub(__name__, __file__)
__all__ += ["__version__"]


def __dir__() -> list[str]:
    return list(__all__)
