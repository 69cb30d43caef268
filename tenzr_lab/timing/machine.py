"""A device's measured limits: its matmul rate, its bandwidth, and the cost of a launch."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tenzr_lab import units
from tenzr_lab.compat import arrays, settings
from tenzr_lab.timing.measure import Task, sample

_SAMPLE_SECONDS = 2e-3  # Short, so that on a busy machine some samples go undisturbed.
_SECONDS_PER_FIGURE = 0.04
_MIN_SAMPLES = 3
_PASSES_IN_CACHE = 32  # One pass over an array that fits the cache would mostly measure the launch.
_TINY_BYTES = 1024  # XLA would compile a loop over a smaller array as one kernel.
_METHOD = (
    "Each figure is the best of several runs of a compiled function: a square matmul at the default precision; "
    "`x * a + b` in place, on {large} and on arrays that fit the cache; the same into a new array; "
    "a call that adds two numbers; and a loop of tiny kernels."
)


class _ByDtype(dict[str, float]):
    """Rates by the name of a dtype, such as `float32`. They can also be looked up by `f32` or `jnp.float32`."""

    def __missing__(self, dtype: Any) -> float:
        for name, rate in self.items():
            spellings = (name, arrays.short_dtype(jnp.dtype(name)))
            if (dtype if isinstance(dtype, str) else jnp.dtype(dtype).name) in spellings:
                return rate
        raise KeyError(f"the matmul rate was measured for {', '.join(self)}, not for {dtype!r}")


@dataclasses.dataclass(frozen=True, repr=False)
class Machine:
    """One device's limits. A figure is NaN if the device could not run its measurement."""

    device: str
    flops: dict[str, float]
    """FLOP/s of a matmul, by dtype."""
    bandwidth: float
    """Bytes read and written per second, for an array far larger than the cache."""
    cache_bandwidth: float
    """The bandwidth for an array that fits the cache."""
    allocating_bandwidth: float
    """Like `bandwidth`, with the result in new memory, whose pages a CPU has to map first."""
    launch_s: float
    """The time of a call that has no work to do."""
    kernel_s: float
    """The time that each kernel with no work to do adds to a call."""
    method: str

    def __repr__(self) -> str:
        rates = ", ".join(f"{name} {units.quantity(rate)}FLOP/s" for name, rate in self.flops.items())
        return (
            f"{self.device}\nmatmul     {rates}\nbandwidth  {units.size(self.bandwidth)}/s, "
            f"{units.size(self.cache_bandwidth)}/s in cache, {units.size(self.allocating_bandwidth)}/s into new memory"
            f"\nlaunch     {units.seconds(self.launch_s)} a call, {units.seconds(self.kernel_s)} a kernel"
            f"\n{self.method}"
        )


_lock = threading.Lock()
# Not a `memos.Table`: the rates belong to the hardware, and clearing the cache must not measure them again.
_rates: dict[tuple[object, ...], float] = {}


def measure(device: Any = None, dtypes: Iterable[str] | None = None, *, again: bool = False) -> Machine:
    """The limits of a device. Each is measured once; `again` repeats that, and keeps the better figure."""
    device = device or default_device()
    if dtypes is None:
        dtypes = ["float32", "bfloat16", "float16"]
        if jnp.result_type(float) == np.float64:
            dtypes.append("float64")
    # An accelerator needs far more work in flight to reach its limits, and has a larger cache.
    side, large, small = (256, 80 * 10**6, (2**19,)) if device.platform == "cpu" else (4096, 2**28, (2**21, 2**24))

    def rate(how: Callable[..., float], *arguments: Any) -> float:
        precision = str(jax.config.jax_default_matmul_precision) if how is _matmul else ""
        key = (device, precision, how, *arguments)
        if again or math.isnan(_rates.get(key, math.nan)):
            try:
                _rates[key] = float(np.fmax(how(device, *arguments), _rates.get(key, math.nan)))
            except jax.errors.JaxRuntimeError:  # The device's memory is full, or it lacks the dtype.
                _rates.setdefault(key, math.nan)
        return _rates[key]

    with _lock, settings.without_recording(), settings.applied((("mesh", None), ("jax_default_device", device))):
        bandwidth = rate(_stream, large, 1, True)
        return Machine(
            device=device.device_kind,
            flops=_ByDtype({dtype: rate(_matmul, dtype, side) for dtype in dtypes}),
            bandwidth=bandwidth,
            cache_bandwidth=max(*(rate(_stream, size, _PASSES_IN_CACHE, True) for size in small), bandwidth),
            allocating_bandwidth=min(rate(_stream, large // 2, 1, False), bandwidth),
            launch_s=1 / rate(_launches),
            # A pass is two kernels, with the loop's counter.
            kernel_s=_TINY_BYTES / rate(_stream, _TINY_BYTES, 512, True),
            method=_METHOD.format(large=units.size(large)),
        )


def default_device() -> Any:
    """The device on which JAX puts an array that is not committed to one."""
    chosen = jax.config.jax_default_device
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def _matmul(device: Any, dtype: str, side: int) -> float:
    """The FLOP/s of a square matmul. The matrices grow until a product takes long enough to hide its launch."""
    best = 0.0
    largest, sums = (127, "int32") if dtype == "int8" else (1, dtype)
    while True:
        # Random numbers, since a chip that multiplies zeros draws less power and runs faster.
        tile = np.random.default_rng(0).uniform(-largest, largest, (256, 256)).astype(jnp.dtype(dtype))
        matrix = jax.device_put(np.tile(tile, (side // 256, side // 256)), device)
        multiply = jax.jit(lambda a: jnp.matmul(a, a, preferred_element_type=sums))
        seconds = _best(multiply, matrix, enough=_SAMPLE_SECONDS / 2)
        best = max(best, 2 * side**3 / seconds)
        if seconds >= _SAMPLE_SECONDS / 2 or side >= 8192:
            return best
        side *= 2 if seconds > _SAMPLE_SECONDS / 8 or device.platform != "cpu" else 3


def _stream(device: Any, nbytes: int, passes: int, in_place: bool) -> float:
    """The bytes per second that elementwise passes over an array read and write."""

    def stream(x: Any) -> Any:
        return x * 0.5 + 1 if passes == 1 else jax.lax.fori_loop(0, passes, lambda _, y: y * 0.5 + 1, x)

    array = jnp.zeros(nbytes // 4, np.float32, device=device)
    jitted = jax.jit(stream, donate_argnums=[0] if in_place else [])
    return 2 * nbytes * passes / _best(jitted, array, feeds_back=in_place)


def _launches(device: Any) -> float:
    """The calls per second of a function that has no work to do."""
    return 1 / _best(jax.jit(lambda x: x + x), jax.device_put(np.float32(0), device), feeds_back=True)


def _best(function: Any, array: Any, *, feeds_back: bool = False, enough: float = 0.0) -> float:
    """The least seconds per call, since other work on the machine can only add time.

    Args:
        feeds_back: Give each call the result of the one before.
        enough: A sample that is quicker than this ends the search.
    """
    compiled = function.lower(array).compile()
    result: Any = array

    def call() -> None:
        nonlocal result
        result = compiled(result if feeds_back else array)

    def seconds_per_call(calls: int) -> float:
        nonlocal result
        result = result if feeds_back else None  # Freeing a large array takes time, which must not be counted.
        return sample(Task(call, settle=lambda: result.block_until_ready()), calls).seconds

    seconds_per_call(1)
    samples, deadline = [seconds_per_call(1)], time.perf_counter() + _SECONDS_PER_FIGURE
    while len(samples) < _MIN_SAMPLES or (time.perf_counter() < deadline and min(samples) >= enough):
        samples.append(seconds_per_call(math.ceil(_SAMPLE_SECONDS / min(samples))))
    return min(samples)
