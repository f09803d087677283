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

# A file's value for each field in its name.
Fields = Mapping[str, str]

_LIST_NAME = ".batchcli-files"
# Padded numbers have at least this many digits.
_DIGITS = {"batch": 6, "epoch": 1, "rank": 1}


@record
class ListedFile:
    path: str  # spelled as the pattern spells it. The list stores it from its own folder
    fields: Fields
    fingerprint: str


class FileList:
    """The list for one pattern of --output-file."""

    def __init__(self, pattern: str) -> None:
        """Work out which names an --output-file pattern can give, and the path at which their list is kept."""
        parts = [(literal, field) for literal, field, *_ in Formatter().parse(pattern)]
        first_field = next((position for position, (_, field) in enumerate(parts) if field), len(parts) - 1)
        text_before_fields = "".join(literal for literal, _ in parts[: first_field + 1])
        # The folder that holds all the files, as it was typed, with its final slash.
        self._prefix = text_before_fields[
            : len(text_before_fields) - len(os.path.basename(text_before_fields))
        ]
        self._parts = [
            (os.path.basename(text_before_fields), parts[first_field][1]),
            *parts[first_field + 1 :],
        ]
        self._name_form = re.compile(
            "".join(re.escape(literal) + _field_form(field) for literal, field in self._parts)
        )
        pattern_hash = hashlib.sha256(json.dumps(self._parts).encode()).hexdigest()[:16]
        # DuckDB's globs match hidden names, so the list lies at another depth than the files.
        is_nested = any("/" in literal for literal, _ in self._parts)
        self.path = f"{self._prefix}{_LIST_NAME}{'-' if is_nested else '/'}{pattern_hash}"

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
        name = entry["name"]
        fields = entry["fields"]
        fits = self._name_form.fullmatch(name) or self._name_form.fullmatch(re.sub(r"\.idx$", ".bin", name))
        if not fits or ".." in re.split(r"[/\\]", name):
            raise ValueError("the name does not fit the pattern")
        if not all(fields[field].isdecimal() for field in fields.keys() & _DIGITS):
            raise ValueError("a field is not a number")
        return ListedFile(self._prefix + name, fields, entry["xxh3"])

    def encode(self, listed: Iterable[ListedFile]) -> list[bytes]:
        """Return the lines of a list of these files."""
        lines = []
        for file in sorted(listed, key=lambda file: file.path):
            name = file.path.removeprefix(self._prefix)
            entry = {"name": name, "fields": dict(file.fields), "xxh3": file.fingerprint}
            lines.append(f"{json.dumps(entry, sort_keys=True)}\n".encode())
        return lines

    def find_unlisted(self, known: Collection[str]) -> list[str]:
        """Return the existing files that fit the pattern, but whose paths are not in `known`."""
        stars = "".join(glob.escape(literal) + "*" * bool(field) for literal, field in self._parts)
        stars = re.sub(r"\*+", "*", stars)
        names: Iterable[str]
        if is_url(self._prefix):
            from batchcli.runtime.storage import remote

            names = (url.removeprefix(self._prefix) for url in remote.glob(join_path(self._prefix, stars)))
        else:
            names = glob.iglob(stars, root_dir=self._prefix or None)
        paths = (self._prefix + name for name in names if self._name_form.fullmatch(name))
        return sorted(path for path in paths if path not in known)

    def remove_empty_folders(self, file: ListedFile) -> None:
        """Remove the local folders that were made for a removed file, unless they hold something else."""
        folder = os.path.dirname(file.path.removeprefix(self._prefix))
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
