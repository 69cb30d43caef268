"""The disk level: executables in a folder, for other processes. `docs/cache.md` describes the files.

Whatever goes wrong here costs a recompile and one warning, and never raises.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import struct
import threading
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tenzr_lab.cache import conditions
from tenzr_lab.cache.folder import Folder
from tenzr_lab.compat import serialise
from tenzr_lab.compilers.executable import Compiled
from tenzr_lab.compilers.job import Compiler
from tenzr_lab.errors import first_line, warn_without_raising
from tenzr_lab.program.ir import digest
from tenzr_lab.program.program import Program
from tenzr_lab.program.sites import Sites
from tenzr_lab.units import count

VERSION = 1
_MAGIC = b"TENZRXC\n"
_PREFIX = struct.Struct("<8sI32s")
_LENGTH = struct.Struct("<Q")

Contents = tuple[dict[str, Any], list[bytes]]
"""A file's JSON header, and its other parts."""
OFF = "off"
STORED = "stored"


class Damaged(Exception):
    """The bytes are not a whole, unchanged file of this format. The message says how."""


def encode(header: dict[str, Any], blobs: Sequence[bytes]) -> bytes:
    parts = (json.dumps(header).encode(), *blobs)
    body = b"".join(itertools.chain.from_iterable((_LENGTH.pack(len(part)), part) for part in parts))
    return _PREFIX.pack(_MAGIC, VERSION, hashlib.sha256(body).digest()) + body


def decode(data: bytes) -> Contents:
    """The header and the other parts of a file. It raises `Damaged`, and nothing else, whatever the bytes are."""
    if len(data) < _PREFIX.size or not data.startswith(_MAGIC):
        raise Damaged("it is not a tenzr-lab cache file")
    _, version, checksum = _PREFIX.unpack_from(data)
    if version != VERSION:
        raise Damaged(f"it has format version {version}, and this release reads version {VERSION}")
    body = memoryview(data)[_PREFIX.size :]
    if hashlib.sha256(body).digest() != checksum:
        raise Damaged("its checksum is wrong")
    parts = []
    while body:
        end = _LENGTH.size + int.from_bytes(body[: _LENGTH.size], "little")
        if end > len(body):
            raise Damaged("a part runs past its end")
        parts.append(bytes(body[_LENGTH.size : end]))
        body = body[end:]
    try:
        header = json.loads(parts[0])
    except (IndexError, ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise Damaged("its header is not a JSON object")
    return header, parts[1:]


@dataclasses.dataclass(frozen=True)
class Stored:
    """An executable, with the rest of what its file holds."""

    compiled: Compiled
    stablehlo: str
    sites: Sites
    compile_seconds: float
    trace_seconds: float
    module_key: str | None
    """The key of its StableHLO, without the compile options."""


class Disk:
    """Loads and saves executables by key. With no `directory`, it follows `TENZR_CACHE_DIR`."""

    def __init__(self, directory: str | os.PathLike[str] | None) -> None:
        self._given = None if directory is None else _absolute(directory)
        self._lock = threading.Lock()
        self._reported: set[tuple[str, Path]] = set()
        self._pending_warnings: list[str] = []

    @property
    def directory(self) -> Path | None:
        # Read each time, so that `%env TENZR_CACHE_DIR=…` takes effect in a running kernel.
        variable = os.environ.get("TENZR_CACHE_DIR")
        return self._given or (_absolute(variable) if variable else None)

    def load(self, key: str, program: Program, compiler: Compiler) -> Stored | None:
        """The executable that was compiled for this key under the present conditions, if a file has it."""
        if (folder := self._folder()) is None:
            return None
        present = conditions.of_compile(program)
        for name in _names(key, present):
            if (found := self._read(folder, name)) is None:
                continue
            header, blobs = found
            try:
                if _fits(header, present):
                    text = zlib.decompress(blobs[0]).decode()
                    compiled = compiler.load(header["executable"], blobs[1:], program, text)
                    seconds = header["compile_seconds"], header["trace_seconds"]
                    return Stored(compiled, text, Sites(**header["sites"]), *seconds, header["module_key"])
            except Exception as error:  # noqa: BLE001 (PJRT may refuse a sound file in any way, and compiling still works)
                self._discard(folder, name, f"it could not be loaded ({first_line(error)})")
        return None

    def save(self, key: str, program: Program, stored: Stored, max_bytes: int) -> str:
        """Write an executable's file. Returns `STORED`, `OFF`, or why the executable stays in memory."""
        if (folder := self._folder()) is None:
            return OFF if self.directory is None else "memory only: the folder cannot be used"
        try:
            executable, blobs = stored.compiled.dump()
        except serialise.NotSerialisable as reason:
            return f"memory only: {first_line(reason)}"
        header = {
            "conditions": conditions.of_compile(program),
            "compile_seconds": stored.compile_seconds,
            "trace_seconds": stored.trace_seconds,
            "module_key": stored.module_key,
            "sites": vars(stored.sites),
            "executable": executable,
        }
        return self._write(folder, key, header, [zlib.compress(stored.stablehlo.encode(), 1), *blobs], max_bytes)

    def copy(self, key: str, new_key: str, program: Program, max_bytes: int) -> None:
        """Copy the file of `key` to `new_key`, the key of a `program` that lowers to the same StableHLO."""
        if (folder := self._folder()) is None:
            return
        present = conditions.of_compile(program)
        for found in filter(None, (self._read(folder, name) for name in _names(key, present))):
            header, blobs = found
            if _fits(header, present):
                self._write(folder, new_key, {**header, "conditions": present}, blobs, max_bytes)
                return

    def clear(self) -> str | None:
        """Remove the cache's files. If some may remain, return a sentence that says why."""
        if (directory := self.directory) is None:
            return None
        folder = Folder(directory)
        try:
            folder.prepare()
            errors = folder.clear()
        except (OSError, ValueError) as error:
            return f"could not remove the files in {directory}: {first_line(error)}"
        if errors:
            return f"could not remove {count(len(errors), 'file')} in {directory}: {errors[0].strerror}"
        return None

    def warn(self) -> None:
        """Give the warnings that are due. The disk is used on other threads, where they would be lost."""
        with self._lock:
            messages, self._pending_warnings = self._pending_warnings, []
        for message in messages:
            warn_without_raising(f"tenzr-lab {message}", stacklevel=5)

    def _folder(self) -> Folder | None:
        if (directory := self.directory) is None:
            return None
        folder = Folder(directory)
        try:
            folder.prepare()
        except (OSError, ValueError) as error:
            self._report("folder", folder, f"is not using {directory} for its cache: {first_line(error)}")
            return None
        return folder

    def _read(self, folder: Folder, name: str) -> Contents | None:
        try:
            if (data := folder.read(name)) is None:
                return None
            header, blobs = decode(data)
            if header.get("name") != name:
                raise Damaged("it holds another program")
        except (OSError, Damaged) as error:
            self._discard(folder, name, first_line(error))
            return None
        return header, blobs

    def _write(self, folder: Folder, key: str, header: dict[str, Any], blobs: list[bytes], max_bytes: int) -> str:
        specific, usual = _names(key, header["conditions"])
        name = specific if self._is_taken(folder, usual, header["conditions"]) else usual
        data = encode({**header, "name": name}, blobs)
        if len(data) > max_bytes:
            return "memory only: it is larger than max_bytes"
        try:
            folder.write(name, data, max_bytes)
        except OSError as error:
            self._report("file", folder, f"could not write to its cache in {folder.path}: {first_line(error)}")
            return f"memory only: {first_line(error)}"
        return STORED

    def _is_taken(self, folder: Folder, name: str, present: Mapping[str, str]) -> bool:
        """Whether the file with this name is for other conditions, so that another process may still want it."""
        if (found := self._read(folder, name)) is None:
            return False
        return found[0].get("conditions", present) != present

    def _discard(self, folder: Folder, name: str, why: str) -> None:
        self._report("file", folder, f"is compiling again instead of loading {folder.file(name)}: {why}")
        with contextlib.suppress(OSError):
            folder.remove(name)

    def _report(self, kind: str, folder: Folder, message: str) -> None:
        """Queue a warning, once for each kind of problem with a folder."""
        with self._lock:
            if (kind, folder.path) not in self._reported:
                self._reported.add((kind, folder.path))
                self._pending_warnings.append(message)


def _absolute(directory: str | os.PathLike[str]) -> Path:
    """The absolute path. It stays relative if the working folder is deleted, and `Folder.prepare` then refuses it."""
    path = Path(os.path.expanduser(directory))
    with contextlib.suppress(OSError):
        path = path.absolute()
    return path


def _fits(header: Mapping[str, Any], present: Mapping[str, str]) -> bool:
    """Whether a file was compiled under the present conditions. One that records none cannot be shown to be."""
    return "conditions" in header and conditions.agree(header["conditions"], present)


def _names(key: str, present: Mapping[str, str]) -> tuple[str, str]:
    """The names that a key's file may have: one for these very conditions, and the usual one.

    The key covers the versions of JAX and jaxlib, and the platform. A name adds the machine.
    """
    usual = digest(key, digest(*serialise.machine(), "", ""))  # The two empty parts belong to the format.
    return digest(usual, *conditions.identity(present)), usual
