"""The disk level. Whatever goes wrong with it costs a recompile and one warning."""

import contextlib
import dataclasses
import functools
import os
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tenzr_lab.cache import fileformat
from tenzr_lab.cache.folder import Folder
from tenzr_lab.cache.prefetch import Prefetcher
from tenzr_lab.compat import serialise, versions
from tenzr_lab.compilers.protocol import Compiled, Compiler
from tenzr_lab.errors import first_line
from tenzr_lab.program.key import digest
from tenzr_lab.program.program import Program
from tenzr_lab.program.sites import Sites

OFF = "off"
STORED = "stored"


@dataclasses.dataclass(frozen=True)
class Stored:
    """What the disk holds for one key."""

    compiled: Compiled
    stablehlo: str
    sites: Sites
    compile_seconds: float
    trace_seconds: float
    module_key: str | None


class Disk:
    def __init__(self, directory: str | os.PathLike[str] | None) -> None:
        self._given = None if directory is None else Path(directory).expanduser().absolute()
        self._lock = threading.Lock()
        self._warned: set[tuple[str, Path]] = set()
        self._unsaid: list[str] = []
        self._prefetcher = Prefetcher()

    @property
    def directory(self) -> Path | None:
        # Read each time, so that `%env TENZR_CACHE_DIR=…` takes effect in a running kernel.
        variable = os.environ.get("TENZR_CACHE_DIR")
        return self._given or (Path(os.path.expanduser(variable)).absolute() if variable else None)

    @contextlib.contextmanager
    def expecting(self, describe: Callable[[], str]) -> Iterator[str]:
        """Start to load what a call of this description needed before. Yields the `guess` to load and save with."""
        if (folder := self._folder()) is None:
            yield ""
            return
        self._prefetcher.start(folder, guess := _name(describe()))
        try:
            yield guess
        finally:
            self._prefetcher.drop(guess)

    def load(self, key: str, program: Program, compiler: Compiler, guess: str = "") -> Stored | None:
        if (folder := self._folder()) is None:
            return None
        if (found := self._prefetcher.take(guess, _name(key)) or self._read(folder, key)) is None:
            return None
        header, blobs = found
        try:
            text = zlib.decompress(blobs[0]).decode()
            compiled = compiler.load(header["executable"], blobs[1:], program, text)
            return Stored(
                compiled,
                text,
                Sites(**header["sites"]),
                header["compile_seconds"],
                header["trace_seconds"],
                header["module_key"],
            )
        except Exception as error:  # noqa: BLE001 (PJRT may refuse a sound file in any way, and compiling still works)
            self._discard(folder, key, f"it could not be loaded ({first_line(error)})")
            return None

    def save(self, key: str, stored: Stored, max_bytes: int, guess: str = "") -> str:
        """Returns `STORED`, `OFF`, or why the executable stays in memory."""
        if (folder := self._folder()) is None:
            return OFF if self.directory is None else "memory only: the folder cannot be used"
        try:
            executable, blobs = stored.compiled.dump()
        except serialise.NotSerialisable as reason:
            return f"memory only: {first_line(reason)}"
        header = {
            "guess": guess,  # First, so that the start of the file has it.
            "compile_seconds": stored.compile_seconds,
            "trace_seconds": stored.trace_seconds,
            "module_key": stored.module_key,
            "sites": vars(stored.sites),
            "executable": executable,
        }
        return self._write(folder, key, header, [zlib.compress(stored.stablehlo.encode(), 1), *blobs], max_bytes)

    def copy(self, key: str, new_key: str, max_bytes: int, guess: str) -> None:
        """Let another program, which lowers to the same StableHLO, find an executable without lowering."""
        if (folder := self._folder()) is not None and (found := self._read(folder, key)) is not None:
            self._write(folder, new_key, {**found[0], "guess": guess}, found[1], max_bytes)

    def clear(self) -> None:
        if (folder := self._folder()) is not None:
            try:
                folder.trim(-1)
            except OSError as error:
                self._problem("clear", folder, f"could not remove its files in {folder.path}: {first_line(error)}")

    def warn(self) -> None:
        """Give the warnings that are due. The disk is used on other threads, where they would be lost."""
        with self._lock:
            messages, self._unsaid = self._unsaid, []
        for message in messages:
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    def _folder(self) -> Folder | None:
        if (directory := self.directory) is None:
            return None
        folder = Folder(directory)
        try:
            folder.prepare()
        except (OSError, ValueError) as error:
            self._problem("folder", folder, f"is not using {directory} for its cache: {first_line(error)}")
            return None
        return folder

    def _read(self, folder: Folder, key: str) -> tuple[dict[str, Any], list[bytes]] | None:
        try:
            if (data := folder.read(_name(key))) is None:
                return None
            header, blobs = fileformat.decode(data)
            if header.get("name") != _name(key):
                raise fileformat.Damaged("it holds another program")
        except (OSError, fileformat.Damaged) as error:
            self._discard(folder, key, first_line(error))
            return None
        return header, blobs

    def _write(self, folder: Folder, key: str, header: dict[str, Any], blobs: list[bytes], max_bytes: int) -> str:
        data = fileformat.encode({**header, "name": _name(key)}, blobs)
        if len(data) > max_bytes:
            return "memory only: it is larger than max_bytes"
        try:
            folder.write(_name(key), data, max_bytes)
        except OSError as error:
            self._problem("file", folder, f"could not write to its cache in {folder.path}: {first_line(error)}")
            return f"memory only: {first_line(error)}"
        return STORED

    def _discard(self, folder: Folder, key: str, why: str) -> None:
        self._problem("file", folder, f"is compiling again instead of loading {folder.file(_name(key))}: {why}")
        with contextlib.suppress(OSError):
            folder.remove(_name(key))

    def _problem(self, kind: str, folder: Folder, message: str) -> None:
        with self._lock:
            if (kind, folder.path) not in self._warned:
                self._warned.add((kind, folder.path))
                self._unsaid.append(f"tenzr-lab {message}")


def _name(key: str) -> str:
    """The key covers the versions of JAX and jaxlib, and the platform. A file's name adds the machine."""
    return digest(key, _machine())


@functools.cache
def _machine() -> str:
    # XLA reads its flags once, at some moment between these two.
    return digest(*serialise.machine(), versions.XLA_FLAGS_AT_IMPORT, os.environ.get("XLA_FLAGS", ""))
