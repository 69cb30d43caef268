"""Running on JAX's arrays in a runtime that is not JAX's. Data goes there and back through the host."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tenzr_lab.compat import arrays, serialise, settings


@dataclasses.dataclass(frozen=True)
class Bridge:
    """Runs an executable of another runtime, given how to put an array there, to execute, and to get one back."""

    put: Callable[[np.ndarray], Any]
    execute: Callable[[list[Any]], Sequence[Any]]
    """Runs on arrays that are in the runtime, and returns when the results are ready."""
    get: Callable[[Any], np.ndarray]
    inputs: Sequence[arrays.Aval]
    outputs: Sequence[arrays.Aval]
    constants: Sequence[np.ndarray]

    def run(self, *inputs: Any) -> list[Any]:
        with settings.without_recording():
            results = self.resident(inputs)()
            return [arrays.from_host(self.get(r), aval) for r, aval in zip(results, self.outputs, strict=True)]

    def resident(self, inputs: Sequence[Any]) -> Callable[[], Sequence[Any]]:
        """Copy the inputs to the runtime once, and return a function that runs on them."""
        typed = (_as(arrays.to_host(value), aval) for value, aval in zip(inputs, self.inputs, strict=True))
        with settings.without_recording(), settings.applied((("jax_enable_x64", True),)):
            placed = [self.put(array) for array in (*self.constants, *typed)]
        return lambda: self.execute(placed)


def _as(array: np.ndarray, aval: arrays.Aval) -> np.ndarray:
    """A contiguous copy of an array, with the dtype of `aval`."""
    # A key's dtype is none of NumPy's, and its integers are right as they are.
    return np.array(array, aval.dtype if isinstance(aval.dtype, np.dtype) else None, order="C")


def host_constants(constants: Sequence[Any]) -> list[np.ndarray]:
    return [_as(arrays.to_host(constant), arrays.abstract(constant)) for constant in constants]


def dump(
    code: Callable[[], bytes], constants: Sequence[np.ndarray], **header: Any
) -> tuple[dict[str, Any], list[bytes]]:
    """The header and bytes for `Compiled.dump`. `code` serialises the executable."""
    try:
        blob = code()
    except RuntimeError as error:
        raise serialise.NotSerialisable(f"the compiler cannot serialise it: {error}") from error
    kinds = [[constant.dtype.name, constant.shape] for constant in constants]
    return {**header, "host_constants": kinds}, [blob, *(constant.tobytes() for constant in constants)]


def load_constants(header: dict[str, Any], blobs: Sequence[bytes]) -> list[np.ndarray]:
    described = zip(blobs[1:], header["host_constants"], strict=True)
    return [np.frombuffer(blob, dtype).reshape(shape).copy() for blob, (dtype, shape) in described]
