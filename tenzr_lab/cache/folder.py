"""The folder of the disk level: private to its owner, bounded in size, and shared between processes."""

import contextlib
import os
import re
import stat
import time
from pathlib import Path

from tenzr_lab.files import replace

_FILE_NAME = re.compile(r"[0-9a-f]{64}\.tzx(\.\w+\.tmp)?")
_ABANDONED_AFTER = 600.0  # Seconds after which a temporary file's writer is taken to be dead.


class Unsafe(OSError):
    """A file or folder is refused, because someone else could have put native code there."""


class Folder:
    """A private, bounded folder that several processes share. Every method may raise `OSError`.

    No lock is needed: a file appears by an atomic rename, never changes, and may vanish at any moment.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def prepare(self) -> None:
        """Create the folder if need be, and check that it is private."""
        if not self.path.is_absolute():
            raise FileNotFoundError("it is a relative path, and the working folder has been deleted")
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        _require_private(self.path.stat(), f"run chmod 700 {self.path}")

    def file(self, name: str) -> Path:
        return self.path / f"{name}.tzx"

    def read(self, name: str) -> bytes | None:
        """A file's bytes, or None if there is no such file. Reading it counts as a use, so it is trimmed later."""
        # Non-blocking, or a named pipe in its place would hang the kernel.
        flags = os.O_RDONLY | sum(getattr(os, flag, 0) for flag in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
        try:
            descriptor = os.open(self.file(name), flags)
        except FileNotFoundError:
            return None
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise Unsafe("it is not a regular file")
            _require_private(status, "it is ignored")
            with open(descriptor, "rb", closefd=False) as file:
                data = file.read()
        finally:
            os.close(descriptor)
        with contextlib.suppress(OSError):  # A read-only folder still gives hits.
            os.utime(self.file(name))
        return data

    def write(self, name: str, data: bytes, max_bytes: int) -> None:
        self.trim(max_bytes - len(data))
        replace(self.file(name), data, 0o600)

    def remove(self, name: str) -> None:
        self.file(name).unlink(missing_ok=True)

    def _files(self) -> list[tuple[float, int, str]]:
        """The time of last use, the size and the path of each cache file, temporary ones included."""
        files = []
        with os.scandir(self.path) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    if _FILE_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        return files

    def trim(self, max_bytes: int) -> None:
        """Remove the least recently used files until the rest fit. Other files are left alone."""
        files = self._files()
        total = sum(size for _, size, _ in files)
        for modified, size, path in sorted(files):
            if _is_abandoned(modified) if path.endswith(".tmp") else total > max_bytes:
                Path(path).unlink(missing_ok=True)
                total -= size

    def clear(self) -> list[OSError]:
        """Remove every cache file that can be removed, and return the error for each that cannot."""
        errors = []
        for modified, _, path in self._files():
            try:
                if not path.endswith(".tmp") or _is_abandoned(modified):
                    Path(path).unlink(missing_ok=True)
            except OSError as error:
                errors.append(error)
        return errors


def _is_abandoned(modified: float) -> bool:
    return time.time() - modified > _ABANDONED_AFTER


def _require_private(status: os.stat_result, advice: str) -> None:
    if not hasattr(os, "geteuid"):
        return  # Windows has access lists, which these bits do not reflect.
    if status.st_uid != os.geteuid():
        raise Unsafe("it belongs to another user, and cached executables are native code")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise Unsafe(f"others can write to it, and cached executables are native code; {advice}")
