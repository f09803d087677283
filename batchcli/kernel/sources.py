"""The C files, and where the library that is built from them lies. The build hook runs this file too."""

import os
import zlib

FOLDER = os.path.dirname(os.path.abspath(__file__))
PREFIX, SUFFIX = "library-", ".dll" if os.name == "nt" else ".so"


def paths(*suffixes: str) -> list[str]:
    return [os.path.join(FOLDER, it) for it in sorted(os.listdir(FOLDER)) if it.endswith(suffixes)]


def library_path() -> str:
    """Its name has the sources' checksum, so a checkout never loads a library that was built from others."""
    checksum = 0
    for path in paths(".c", ".h"):
        with open(path, "rb") as file:
            checksum = zlib.crc32(file.read(), checksum)
    return os.path.join(FOLDER, f"{PREFIX}{checksum:08x}{SUFFIX}")
