"""Which JAX this is, and which ones have been tested."""

import jax
import jaxlib

from tenzr_lab.errors import warn_without_raising

JAXLIB = jaxlib.__version__
NEWEST_TESTED = (0, 12)
TESTED = f"'jax<{NEWEST_TESTED[0]}.{NEWEST_TESTED[1] + 1}'"
"""The requirement for pip that gives a tested release."""


def warn_if_untested() -> None:
    if jax.__version_info__[:2] > NEWEST_TESTED:
        tested = ".".join(map(str, NEWEST_TESTED))
        warn_without_raising(
            f"tenzr-lab is tested up to jax {tested}, and this is {jax.__version__}. "
            "It checks the private parts of JAX that it uses, and says so if it must turn a feature off.",
            stacklevel=3,
        )
