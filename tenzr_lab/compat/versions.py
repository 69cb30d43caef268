"""Which JAX this is, and the private names that have moved between those that the workbench supports."""

import os
import warnings

import jax
import jaxlib
from jax._src import config, core, literals

JAXLIB = jaxlib.__version__
NEWEST_TESTED = (0, 12)
XLA_FLAGS_AT_IMPORT = os.environ.get("XLA_FLAGS", "")

try:
    from jax._src.random import prng
except ImportError:
    from jax._src import prng

__all__ = [
    "JAXLIB",
    "NEWEST_TESTED",
    "XLA_FLAGS_AT_IMPORT",
    "TypedArray",
    "at_least",
    "prng",
    "trace_key",
    "warn_if_untested",
]

TypedArray = getattr(literals, "TypedNdArray", None) or literals.LiteralArray
"""Host data with a JAX type. In 0.7 it is no subclass of NumPy's array."""

trace_key = (core if hasattr(core, "trace_state") else config).trace_state
"""The current trace, as the C++ dispatcher sees it."""


def at_least(*version: int) -> bool:
    return jax.__version_info__ >= version


def warn_if_untested() -> None:
    if jax.__version_info__[:2] > NEWEST_TESTED:
        tested = ".".join(map(str, NEWEST_TESTED))
        message = (
            f"tenzr-lab is tested up to jax {tested}, and this is {jax.__version__}. "
            "It uses private parts of JAX, so update tenzr-lab if a report has a failed note."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
