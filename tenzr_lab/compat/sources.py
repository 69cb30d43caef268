"""Which code is JAX's, which is the user's, and where an operation came from.

JAX keeps source locations in `source_info_util`. Only that knows the line behind an op of a backward
pass: the Python stack shows just the call to `grad`.
"""

import functools
import os
import site
import sysconfig
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import jax
from jax._src import source_info_util, traceback_util
from jax._src.lib import xla_client

Traceback = Any
"""XLA's cheap traceback. It holds code objects and no frames, so it keeps no array alive."""

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_INSTALLED = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    *(path + os.sep for path in (*site.getsitepackages(), site.getusersitepackages())),
)

# The recorder sits between the user's code and JAX. Like JAX's own frames, it belongs neither in
# tracebacks nor in the locations that reach the compiler.
traceback_util.register_exclusion(_PACKAGE)
source_info_util.register_exclusion(_PACKAGE)


def is_jax_file(filename: str) -> bool:
    return filename.startswith(JAX_FOLDER)


def is_own_file(filename: str) -> bool:
    return filename.startswith(_PACKAGE)


@functools.lru_cache(maxsize=4096)
def is_user_file(filename: str) -> bool:
    """Whether code is a cell or the user's module, and not Python, a library or the workbench."""
    if filename.startswith((_PACKAGE, JAX_FOLDER, "<frozen ")):
        return False
    # A script or notebook may live in a folder beside the standard library, but never in it.
    return not filename.startswith(_INSTALLED) and "site-packages" not in filename.split(os.sep)


def current_traceback() -> Traceback:
    """Where JAX would say that an op bound now came from."""
    return source_info_util.current().traceback


def stack_traceback() -> Traceback:
    """The Python stack as it is."""
    return xla_client.Traceback.get_traceback()


def user_frames(traceback: Traceback) -> Iterator[tuple[CodeType, int]]:
    """The user's code and line in each frame of a traceback, innermost first."""
    if traceback is not None:
        for code, offset in zip(*traceback.raw_frames(), strict=True):
            if is_user_file(code.co_filename):
                yield code, xla_client.Traceback.code_addr2line(code, offset)


def located_at(traceback: Traceback) -> AbstractContextManager[None]:
    """Give the ops bound inside this context the location of an earlier op."""
    return source_info_util.user_context(traceback)
