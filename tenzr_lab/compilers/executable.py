"""A compiled program, ready to call."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from tenzr_lab.compat import arrays, settings
from tenzr_lab.compilers.protocol import Compiled
from tenzr_lab.errors import ExecuteError, InputMismatchError, first_line
from tenzr_lab.program.ir import Value, type_text
from tenzr_lab.program.sites import Sites
from tenzr_lab.units import count, listing


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Executable:
    """Call it with one array per input, and get a list with one array per output.

    It stays valid after the cache has evicted it.
    """

    key: str
    """Its key in the cache, which covers the program, the compiler and the compiler's options."""
    compiler: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    stablehlo: str
    sites: Sites
    compile_seconds: float
    """The time that staging the ops, lowering and compiling took."""
    trace_seconds: float
    compiled: Compiled
    settings: settings.Settings

    def __call__(self, *inputs: Any) -> list[Any]:
        """Run the executable.

        Raises:
            InputMismatchError: the inputs' count, dtypes, shapes or devices are not those compiled for.
            ExecuteError: it failed while running.
        """
        with settings.applied(self.settings):
            # The full check would add a tenth to the time of a model with many small arrays.
            if [type(given) in arrays.DEVICE_ARRAYS and given.aval for given in inputs] != self._types:
                self._check(inputs)
            try:
                return self.compiled.run(*inputs)
            except (TypeError, ValueError, RuntimeError) as error:
                self._check(inputs)  # For a deleted array.
                if isinstance(error, RuntimeError):
                    raise ExecuteError(f"the executable failed: {first_line(error)}") from error
                raise InputMismatchError(str(error)) from error

    @functools.cached_property
    def _types(self) -> list[arrays.Aval]:
        return [value.aval for value in self.inputs]

    def _check(self, inputs: Sequence[Any]) -> None:
        if len(inputs) != len(self.inputs):
            names = listing([value.name for value in self.inputs], 8) or "none"
            raise InputMismatchError(f"expected {count(len(self.inputs), 'input')} ({names}), got {len(inputs)}")
        for index, (wanted, given) in enumerate(zip(self.inputs, inputs, strict=True)):
            if (problem := _mismatch(wanted, given)) is not None:
                raise InputMismatchError(f"input {index} ({wanted.name}) must be {type_text(wanted.aval)}, {problem}")

    def __repr__(self) -> str:
        inputs, outputs = (listing([*map(repr, values)], 6) for values in (self.inputs, self.outputs))
        return f"<Executable ({inputs}) -> ({outputs}), {self.compiler}, key {self.key[:12]}>"


def _mismatch(wanted: Value, given: Any) -> str | None:
    if isinstance(given, jax.core.Tracer):
        return "got a tracer; an executable cannot run under jit, grad or vmap"
    if arrays.is_device_array(given) and given.is_deleted():
        return "got an array that has been deleted or donated"
    try:
        aval = jax.typeof(given)
    except (TypeError, OverflowError):
        aval = None
    if aval is None or isinstance(given, jax.ShapeDtypeStruct) or not arrays.is_array_type(aval):
        return f"got {type(given).__name__}; pass an array"
    if aval.shape != wanted.shape:
        return f"got {type_text(aval)}; reshape it, or compile for the new signature"
    if aval.dtype != wanted.dtype:
        return f"got {type_text(aval)}; cast it, or compile for the new signature"
    return None
