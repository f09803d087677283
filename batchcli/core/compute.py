"""`pyarrow.compute`, imported on first use: it takes a seventh of a short run, and the kernel seldom needs it."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    globals()[name] = found = getattr(import_module("pyarrow.compute"), name)
    return found
