"""The bytes of a cache file.

A file starts with `_MAGIC`, the version and the SHA-256 of the rest. Each part then follows its length. The first is
a JSON header, and the others are the compressed StableHLO, the executable and its constants.
"""

import hashlib
import itertools
import json
import struct
from collections.abc import Sequence
from typing import Any

VERSION = 1
_MAGIC = b"TENZRXC\n"
_PREFIX = struct.Struct("<8sI32s")
_LENGTH = struct.Struct("<Q")

Contents = tuple[dict[str, Any], list[bytes]]
"""A file's JSON header, and its other parts."""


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
