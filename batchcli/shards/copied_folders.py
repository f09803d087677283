"""The folders of an --output-file that ends in a slash. Each is staged whole, and appears by one rename."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from batchcli.core.errors import OutputError
from batchcli.core.messages import flag
from batchcli.runtime.storage.tree import fingerprint_tree
from batchcli.shards.destination import writing_file
from batchcli.shards.file_list import ListedFile
from batchcli.shards.plain_files import PlainFiles
from batchcli.shards.staging import make_folders


class CopiedFolders(PlainFiles):
    """Replacing a folder removes all that it holds, so only one that batchcli wrote, and is unchanged, is replaced."""

    _file_noun = "folder"
    _fingerprint = staticmethod(fingerprint_tree)

    def _exists(self, path: str) -> bool:
        with writing_file(path):
            return os.path.isdir(path) and bool(os.listdir(path))

    def _check_name(self, path: str) -> bool:
        if os.path.islink(path) or (os.path.exists(path) and not os.path.isdir(path)):
            raise OutputError(f"{path} is a file or a link, so it can't become the folder of copies")
        place = os.path.join(os.path.realpath(path), "")
        for inside in (os.curdir, *self._input_paths, *self._pattern.other_outputs):
            if os.path.join(os.path.realpath(inside), "").startswith(place):
                what = "the current folder" if inside == os.curdir else inside
                raise OutputError(f"{path} holds {what}, and the copies need a folder of their own")
        if not self._exists(path):
            return False
        self._check_is_own(path, self._list.read() if self._list else [])
        return True

    def _check_is_own(self, path: str, earlier: Sequence[ListedFile]) -> None:
        fingerprints = [folder.fingerprint for folder in earlier if folder.path == path]
        if not fingerprints:
            raise OutputError(
                f"{path} is not empty, and batchcli did not write it under this name, so even "
                f"{flag('--overwrite')} leaves it; choose another folder"
            )
        if self._run.overwrite and fingerprint_tree(path) not in fingerprints:
            raise OutputError(
                f"{path} has been changed since batchcli wrote it, so {flag('--overwrite')} does not remove it",
                "move it or delete it",
            )

    def _rename(self, staged: str, path: str, undo: ExitStack) -> None:
        if not os.path.isdir(staged):
            super()._rename(staged, path, undo)
            return
        make_folders(Path(path).absolute().parent, undo)
        if os.path.lexists(path):
            old = f"{staged}-old"
            os.replace(path, old)
            undo.callback(os.replace, old, path)
        os.replace(staged, path)
        undo.callback(os.replace, path, staged)
