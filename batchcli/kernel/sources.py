"""Locates the C files and the library that is built from them. The build hook runs this file too."""

import os
import zlib

FOLDER = os.path.dirname(os.path.abspath(__file__))
PREFIX = "library-"
SUFFIX = ".dll" if os.name == "nt" else ".so"


def paths(*suffixes: str) -> list[str]:
    """Return the kernel's files that end in one of the suffixes, in sorted order."""
    return [os.path.join(FOLDER, name) for name in sorted(os.listdir(FOLDER)) if name.endswith(suffixes)]


def library_path() -> str:
    """Return the library's path. Its name has the sources' checksum, so that a stale build is never loaded."""
    checksum = 0
    for path in paths(".c", ".h"):
        with open(path, "rb") as file:
            checksum = zlib.crc32(file.read(), checksum)
    return os.path.join(FOLDER, f"{PREFIX}{checksum:08x}{SUFFIX}")
