"""Which JAX this is, and which ones have been tested."""

import sys
import warnings

import jax
import jaxlib

JAXLIB = jaxlib.__version__
NEWEST_TESTED = (0, 12)
TESTED = f"'jax<{NEWEST_TESTED[0]}.{NEWEST_TESTED[1] + 1}'"
"""The requirement for pip that gives a tested release."""


def warn(message: str) -> None:
    """Warn about this JAX. Where warnings are errors the message is printed, since the user's code can go on."""
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    except RuntimeWarning:
        print(f"RuntimeWarning: {message}", file=sys.stderr)


def warn_if_untested() -> None:
    if jax.__version_info__[:2] > NEWEST_TESTED:
        tested = ".".join(map(str, NEWEST_TESTED))
        warn(
            f"tenzr-lab is tested up to jax {tested}, and this is {jax.__version__}. "
            "It checks the private parts of JAX that it uses, and says so if it must turn a feature off."
        )
