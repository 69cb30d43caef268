"""What it costs to call an executable that does next to nothing."""

import functools
import statistics
import time
from typing import Any

import jax
import numpy as np

from tenzr_lab.compat import settings


def dispatch_seconds() -> float:
    """Measured now, since it changes with the machine's load."""
    samples = []
    with settings.backstage(), settings.applied((("mesh", None), ("jax_default_device", None))):
        run, scalar = _trivial()
        for _ in range(51):
            start = time.perf_counter()
            run(scalar).block_until_ready()
            samples.append(time.perf_counter() - start)
    return statistics.median(samples)


@functools.cache
def _trivial() -> tuple[Any, Any]:
    scalar = jax.device_put(np.float32(1))
    return jax.jit(lambda value: value + value).lower(scalar).compile(), scalar
