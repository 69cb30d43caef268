"""Every private or version-dependent use of JAX, each with its reason.

Tested against jax 0.7, 0.10 and 0.12.
"""

from tenzr_lab.compat.versions import warn_if_untested

# First, since on a JAX that is too new the other modules may fail to import.
warn_if_untested()
