"""The hidden list of the files that a name with a field, such as `{split}.csv`, has written.

A later run with that name may write fewer files, and the others would then be read as part of its output. The name
alone can't tell those from the user's own files, so only what is listed, and unchanged, is ever removed.
"""

import glob
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from string import Formatter
from typing import Any

from batchcli.core.errors import OutputError
from batchcli.core.messages import reason
from batchcli.core.paths import display_path, is_url, join_path
from batchcli.core.record import record
from batchcli.runtime.storage import files
from batchcli.shards.fingerprints import fingerprint_file

# A file's value for each field in its name.
Fields = Mapping[str, str]

_LIST_NAME = ".batchcli-files"
# Padded numbers have at least this many digits.
_DIGITS = {"batch": 6, "epoch": 1, "rank": 1}


@record
class ListedFile:
    name: str  # its path from the folder of the list
    fields: Fields
    fingerprint: str


class FileList:
    """The list for one pattern of --output-file."""

    def __init__(self, pattern: str) -> None:
        parts = [(literal, field) for literal, field, *_ in Formatter().parse(pattern)]
        first_field = next(position for position, (_, field) in enumerate(parts) if field)
        start = "".join(literal for literal, _ in parts[: first_field + 1])
        # The folder that holds all the files, as it was typed, with its final slash.
        self._prefix = start[: len(start) - len(os.path.basename(start))]
        self._parts = [(os.path.basename(start), parts[first_field][1]), *parts[first_field + 1 :]]
        self._name_form = re.compile(
            "".join(re.escape(literal) + _field_form(field) for literal, field in self._parts)
        )
        key = hashlib.sha256(json.dumps(self._parts).encode()).hexdigest()[:16]
        # DuckDB's globs match hidden names, so the list lies at another depth than the files.
        is_nested = any("/" in literal for literal, _ in self._parts)
        self.path = f"{self._prefix}{_LIST_NAME}{'-' if is_nested else '/'}{key}"

    def path_of(self, file: ListedFile) -> str:
        return self._prefix + file.name

    def entry(self, path: str, fields: Fields, fingerprint: str) -> ListedFile:
        return ListedFile(path.removeprefix(self._prefix), fields, fingerprint)

    def read(self) -> list[ListedFile]:
        """Return the listed files, some of which may be gone."""
        try:
            if files.size_of(self.path) is None:
                return []
            return [self._parse(json.loads(line)) for line in files.read(self.path).splitlines()]
        except OSError as error:
            raise OutputError(f"{display_path(self.path)}: can't read it: {reason(error)}") from error
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise OutputError(
                f"{display_path(self.path)}, the list of an earlier run's files, is damaged",
                "delete it, and those files too if they should not be read with the new ones",
            ) from error

    def _parse(self, entry: dict[str, Any]) -> ListedFile:
        """Check an entry, since the list may have come with a folder from anywhere."""
        file = ListedFile(entry["name"], entry["fields"], entry["xxh3"])
        if not self._name_form.fullmatch(file.name) or ".." in re.split(r"[/\\]", file.name):
            raise ValueError("the name does not fit the pattern")
        if not all(file.fields[field].isdecimal() for field in file.fields.keys() & _DIGITS):
            raise ValueError("a field is not a number")
        return file

    def encode(self, listed: Iterable[ListedFile]) -> list[bytes]:
        return [
            json.dumps(
                {"name": file.name, "fields": dict(file.fields), "xxh3": file.fingerprint}, sort_keys=True
            ).encode()
            + b"\n"
            for file in sorted(listed, key=lambda file: file.name)
        ]

    def is_unchanged(self, file: ListedFile) -> bool:
        return fingerprint_file(self.path_of(file)) == file.fingerprint

    def find_unlisted(self, known: Collection[str]) -> list[str]:
        """Return the existing files that fit the pattern, but whose paths are not in `known`."""
        stars = "".join(glob.escape(literal) + "*" * bool(field) for literal, field in self._parts)
        stars = re.sub(r"\*+", "*", stars)
        names: Iterable[str]
        if is_url(self._prefix):
            from batchcli.runtime.storage import remote

            names = (url.removeprefix(self._prefix) for url in remote.matches(join_path(self._prefix, stars)))
        else:
            names = glob.iglob(stars, root_dir=self._prefix or None)
        paths = (self._prefix + name for name in names if self._name_form.fullmatch(name))
        return sorted(path for path in paths if path not in known)

    def remove_empty_folders(self, file: ListedFile) -> None:
        """Remove the local folders that were made for a removed file, unless they hold something else."""
        folder = os.path.dirname(file.name)
        while folder:
            try:
                os.rmdir(self._prefix + folder)
            except OSError:
                return
            folder = os.path.dirname(folder)


def _field_form(field: str | None) -> str:
    """Return a regular expression for the values of a field."""
    if not field:
        return ""
    return f"[0-9]{{{_DIGITS[field]},}}" if field in _DIGITS else r"[^/\\]+"
