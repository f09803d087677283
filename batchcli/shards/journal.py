"""What an unfinished run was asked to do, and which shards it has finished."""

import json
import os
import time
from contextlib import suppress
from typing import Any

from batchcli.core.paths import is_url, join_path
from batchcli.runtime.storage import files
from batchcli.runtime.storage.scratch import unique_name
from batchcli.shards.manifest import ShardRecord, parse_shard, visible_files

# An object can't be appended to, so entries there are saved in groups.
REMOTE_SECONDS = 1.0
_CALL, _DONE = "call.json", "done-"


class Journal:
    """Nothing in it is trusted: a torn entry is passed over, and a listed shard is checked before it is kept."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._unsaved: list[bytes] = []
        self._saved_at, self._name = 0.0, _DONE + unique_name()

    @property
    def call_path(self) -> str:
        return join_path(self.folder, _CALL)

    def call(self) -> dict[str, Any] | None:
        with suppress(FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
            call = json.loads(files.read(self.call_path))
            if (
                isinstance(call, dict)
                and isinstance(call.get("options"), dict)
                and isinstance(call.get("inputs"), list)
            ):
                return call
        return None

    def begin(self, call: dict[str, Any]) -> None:
        self.remove()
        if not is_url(self.folder):
            os.mkdir(self.folder)
        files.write_private(self.call_path, [json.dumps(call).encode()])

    def shards(self) -> list[ShardRecord]:
        found = {}
        for name in (it for it in visible_files(self.folder) if it.startswith(_DONE)):
            for line in files.read(join_path(self.folder, name)).splitlines():
                with suppress(ValueError, RecursionError):
                    shard = parse_shard(json.loads(line))
                    found[shard.path] = shard
        return list(found.values())

    def add(self, shards: list[ShardRecord]) -> None:
        self._unsaved += (json.dumps(it.as_dict()).encode() + b"\n" for it in shards)
        if not is_url(self.folder) or time.monotonic() - self._saved_at >= REMOTE_SECONDS:
            self.save()

    def save(self) -> None:
        entries, self._unsaved = self._unsaved, []
        if entries and is_url(self.folder):
            files.write_private(join_path(self.folder, _DONE + unique_name()), entries)
        elif entries:
            with open(join_path(self.folder, self._name), "ab") as file:
                file.writelines(entries)
        self._saved_at = time.monotonic()

    def remove(self) -> None:
        files.remove_tree(self.folder)
