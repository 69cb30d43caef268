"""Loading an executable from disk while its function is still being traced.

The key is known only after tracing, so this goes by a guess that a file's header carries: the function's name and its
arguments' types. What was loaded is used only if it turns out to be the very file that the key names.
"""

import collections
import contextlib
import threading
import zlib
from concurrent.futures import Future
from typing import Any

from tenzr_lab.cache import fileformat
from tenzr_lab.cache.folder import Folder
from tenzr_lab.compat import clients, serialise, settings
from tenzr_lab.compilers import waiting

Contents = tuple[dict[str, Any], list[bytes]]
_FILES_SEARCHED = 256
_START = 512  # Bytes of a file that hold its guess.


class Prefetcher:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tried: collections.deque[str] = collections.deque(maxlen=1024)
        self._pending: dict[str, Future[Contents | None]] = {}

    def start(self, folder: Folder, guess: str) -> None:
        """Once for each guess, since after that the executable is most likely in memory."""
        with self._lock:
            if guess not in self._tried:
                self._tried.append(guess)
                self._pending[guess] = waiting.in_background(lambda: _fetch(folder, guess))

    def take(self, guess: str, name: str) -> Contents | None:
        with self._lock:
            future = self._pending.pop(guess, None)
        found = None if future is None else future.result()
        return found if found is not None and found[0].get("name") == name else None

    def drop(self, guess: str) -> None:
        with self._lock:
            self._pending.pop(guess, None)


def _fetch(folder: Folder, guess: str) -> Contents | None:
    # The lookup itself will meet whatever is wrong, and report it.
    with contextlib.suppress(Exception), settings.backstage():
        for name in folder.latest(_FILES_SEARCHED):
            if guess.encode() in (folder.read(name, _START) or b""):
                header, blobs = fileformat.decode(folder.read(name) or b"")
                clients.prepare_for(zlib.decompress(blobs[0]).decode())
                return {**header, "executable": serialise.preload(header["executable"], blobs[1:])}, blobs
    return None
