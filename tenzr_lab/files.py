"""The workbench's folders, and writing a file so that a full disk or another failure leaves the old one whole."""

import errno
import functools
import os
import secrets
import stat
from pathlib import Path


def replace(path: Path, data: bytes, mode: int | None = None) -> None:
    """Write a temporary file beside `path`, and rename it. Without a `mode`, it has the permissions of any new file."""
    start = path.name[:80].encode("ascii", "ignore").decode()  # The name itself may be as long as is allowed.
    temporary = path.with_name(f"{start}.{secrets.token_hex(4)}.tmp")
    try:
        with open(temporary, "xb", opener=functools.partial(os.open, mode=0o666 if mode is None else mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if mode is not None and stat.S_IMODE(temporary.stat().st_mode) != mode:  # The umask has narrowed it.
            temporary.chmod(mode)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def own_folder(name: str, variable: str) -> Path:
    """The folder that an environment variable names, or else the one of this name in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "tenzr-lab" / name
    return Path(os.path.expanduser(os.environ.get(variable) or default)).absolute()


def save(path: str | os.PathLike[str], data: bytes) -> None:
    """Write a file that the user named, and any missing folder. An earlier file's mode stays, and so does a link."""
    named = Path(path).expanduser()
    if named.exists() and not named.is_file():  # A pipe or a device must not be replaced, and a folder is an error.
        named.write_bytes(data)
        return
    target = Path(os.path.realpath(named))
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        if target.exists() and not os.access(target, os.W_OK):  # A rename would ignore that it is read-only.
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        replace(target, data, stat.S_IMODE(target.stat().st_mode) if target.exists() else None)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(named)) from None
