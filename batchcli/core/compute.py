"""`pyarrow.compute`, imported on first use. The import takes a seventh of a short run, which seldom needs it."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    function = getattr(import_module("pyarrow.compute"), name)
    globals()[name] = function
    return function
