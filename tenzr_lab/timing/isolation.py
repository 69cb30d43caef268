"""Keeping a repeated run of the user's code from being noticed: its output, its files and its random numbers."""

import builtins
import contextlib
import io
import logging
import os
import random
import shutil
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tenzr_lab.timing.measure import wait

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CHANGING_A_FOLDER = ("mkdir", "remove", "rename", "replace", "rmdir", "unlink")


def silent_print(*values: Any, **_: Any) -> None:
    """Stands in for `print`. It waits for the arrays, but skips formatting, which can take longer than computing."""
    wait(values)


def other_threads() -> frozenset[threading.Thread]:
    """The Python threads that are running besides this one. Their output must get through while code is muted.

    Output from any other thread counts as the muted code's, which may start threads, as JAX does for callbacks.
    """
    foreign = threading._DummyThread  # Stands for a thread that Python did not start.
    return frozenset(t for t in threading.enumerate() if t is not threading.current_thread() and type(t) is not foreign)


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """Hide this thread's warnings. `warnings.catch_warnings` would change the filters of every thread."""
    module: Any = warnings
    show, hidden = module._showwarnmsg, {threading.get_ident()}

    def show_unless_hidden(message: warnings.WarningMessage) -> None:
        if threading.get_ident() not in hidden:
            show(message)

    try:
        module._showwarnmsg = show_unless_hidden
        yield
    finally:
        hidden.clear()  # Another thread may have put its own hook on top, and will then put this one back.
        if module._showwarnmsg is show_unless_hidden:
            module._showwarnmsg = show


def random_states() -> Callable[[], None]:
    """A function that puts the global generators of Python and NumPy back in the states that they have now."""
    of_python, of_numpy = random.getstate(), np.random.get_state()

    def restore() -> None:
        random.setstate(of_python)
        np.random.set_state(of_numpy)

    return restore


@contextlib.contextmanager
def files_kept_safe() -> Iterator[None]:
    """Send what this thread, or one that it starts, writes with Python's `open` to a folder that is then deleted.

    So a trial cannot overwrite the checkpoint that the real run saved. Making a folder, and moving or deleting a file
    that the code has not just written, raise `PermissionError`: native code often writes where it has made a folder.
    """
    others, real = other_threads(), {name: getattr(os, name) for name in ("open", *_CHANGING_A_FOLDER)}
    real_open, written = io.open, dict[str, str]()

    def is_exempt(path: Any) -> bool:
        if not isinstance(path, (str, bytes, os.PathLike)) or threading.current_thread() in others:
            return True
        return resolved(path).startswith((scratch, os.devnull))

    def resolved(path: Any) -> str:
        return os.path.realpath(os.fsdecode(path))

    def redirected(path: Any, *, writes: bool, keeps_contents: bool) -> Any:
        if is_exempt(path) or not (writes or resolved(path) in written):
            return path
        if resolved(path) not in written:
            new = os.path.join(scratch, f"{len(written)}-{os.path.basename(resolved(path))}")
            if keeps_contents and os.path.isfile(path):
                shutil.copyfile(path, new)
            written[resolved(path)] = new
        return written[resolved(path)]

    def open_file(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        path = redirected(file, writes=bool(set(mode) & set("wax+")), keeps_contents=not set(mode) & set("wx"))
        return real_open(path, mode if path is file else mode.replace("x", "w"), *args, **kwargs)

    def open_descriptor(path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        path = redirected(path, writes=bool(flags & _WRITING), keeps_contents=not flags & (os.O_TRUNC | os.O_EXCL))
        return real["open"](path, flags, *args, **kwargs)

    def guarded(name: str) -> Callable[..., None]:
        def change(path: Any, *args: Any, **kwargs: Any) -> None:
            if name in ("rename", "replace") and args and (is_exempt(path) or resolved(path) in written):
                source = redirected(path, writes=False, keeps_contents=False)
                return real[name](source, redirected(args[0], writes=True, keeps_contents=False), **kwargs)
            if not is_exempt(path) and (name == "mkdir" or resolved(path) not in written):
                raise PermissionError(f"a trial may not call os.{name} on {os.path.basename(resolved(path))}")
            return real[name](redirected(path, writes=False, keeps_contents=False), *args, **kwargs)

        return change

    def log(logger: logging.Logger, record: logging.LogRecord, handle: Any = logging.Logger.handle) -> None:
        if threading.current_thread() in others:  # A handler may have opened its file earlier.
            handle(logger, record)

    with tempfile.TemporaryDirectory(prefix="tenzr-") as folder, contextlib.ExitStack() as stack:
        scratch = resolved(folder)
        patches: list[tuple[Any, str, Any]] = [(os, name, guarded(name)) for name in _CHANGING_A_FOLDER]
        patches += [(builtins, "open", open_file), (io, "open", open_file), (os, "open", open_descriptor)]
        for owner, name, value in (*patches, (logging.Logger, "handle", log), (tempfile, "tempdir", scratch)):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
