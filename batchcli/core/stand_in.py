"""A name for what a Python caller gave in memory, where the command has a path."""

from typing import Self


class StandIn(str):
    """Messages and manifests show the name. `content` is the bytes, or the path of a temporary file with them."""

    content: str | bytes

    @classmethod
    def of(cls, name: str, content: str | bytes) -> Self:
        made = cls(f"the {name}")
        made.content = content
        return made
