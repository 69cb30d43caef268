"""What a compiler makes of a module, and the `Executable` that the workbench wraps around that."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from tenzr_lab.compat import arrays, observing, settings
from tenzr_lab.compat.assignment import Allocation
from tenzr_lab.compilers.cards import Target
from tenzr_lab.compilers.files import DumpFiles
from tenzr_lab.errors import ExecuteError, InputMismatchError, first_line
from tenzr_lab.program.endless import CappedProgram
from tenzr_lab.program.ir import Value, type_text
from tenzr_lab.program.sites import Sites
from tenzr_lab.units import count, listing


@dataclasses.dataclass(frozen=True)
class Compiled:
    """The result of compiling one StableHLO module."""

    run: Callable[..., list[Any]]
    """Takes the inputs, unchecked, and returns the outputs as JAX arrays."""
    optimised_text: Callable[[], str]
    """Gives the optimised HLO; empty if the compiler has none to show."""
    dump: Callable[[], tuple[dict[str, Any], list[bytes]]]
    """Gives the JSON and bytes for `Compiler.load`, or raises `NotSerialisable`. Call it before the first run."""
    working_memory: int | None
    """The bytes of one run's outputs and temporary buffers; None if the compiler does not give them."""
    seconds: float
    """The time that the compile itself took."""
    nbytes: int
    device: str
    resident: Callable[[Sequence[Any]], Callable[[], object]] | None = None
    """If `run` copies to and from another runtime: copies the inputs once, and returns a call that runs and waits."""
    shardings: Callable[[], tuple[Sequence[Any], Sequence[Any]]] | None = None
    """If it runs on several devices, how its inputs and its outputs are spread over them."""
    files: DumpFiles | None = None
    """XLA's dump, if this compile left one."""
    target: Target | None = None
    """The cards that it was compiled for, if they are not here. Then `run` only raises `ExecuteError`."""
    fell_back: bool = False
    """Whether a target's matrix products all went to cuBLAS, because XLA failed to generate a kernel for one."""
    borrowed_at: float | None = None
    """If JAX compiled it for a call of the user's, when that was, by `perf_counter`."""
    capped: "CappedForm | None" = None
    """If this is set, `run` and `resident` run that form of the program, with the caps that `run_to_the_end` found."""
    allocations: Callable[[], list[Allocation]] = list
    """Reads the executable's buffer assignment; empty if its client does not give one."""

    def through(self, form: "CappedForm") -> "Compiled":
        """The same text and figures, but running a form of the program whose `while` loops are capped."""
        inner, loops = form.compiled, form.program.loops

        def run(*inputs: Any) -> list[Any]:
            return inner.run(*inputs, loops.placed_caps)[:-1]

        def resident(inputs: Sequence[Any]) -> Callable[[], object]:
            assert inner.resident is not None
            return inner.resident([*inputs, loops.caps])

        return dataclasses.replace(self, run=run, resident=inner.resident and resident, capped=form)

    def run_to_the_end(self, *inputs: Any) -> list[Any]:
        """Like `run`, but any caps are increased until the loops end. Raises `capping.StillRunning` if they do not."""
        if (form := self.capped) is None:
            return self.run(*inputs)
        donated = form.program.convention.donated

        def attempt(*given: Any) -> list[Any]:
            return form.compiled.run(*(arrays.device_copy(a) if i in donated else a for i, a in enumerate(given)))

        return form.program.loops.run(attempt, *inputs)


@dataclasses.dataclass(frozen=True, eq=False)
class CappedForm:
    """A program with a cap on each `while` loop, and what it compiled to."""

    program: CappedProgram
    compiled: Compiled
    sites: Callable[[], Sites]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Executable:
    """A compiled program. Call it with one array per input, and get a list with one array per output.

    It stays valid after the cache has evicted it.
    """

    key: str
    """The executable's key in the cache, which covers the program, the compiler and the compiler's options."""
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
            ExecuteError: it failed while running, or was compiled for a target that is not here.
        """
        if not isinstance(self.compiled.run, jax.stages.Compiled):
            observing.announce_executable(inputs)  # JAX's own executables announce themselves.
        with settings.applied(self.settings):
            # The full check would add a tenth to the time of a model with many small arrays.
            if [type(given) in arrays.DEVICE_ARRAYS and given.aval for given in inputs] != self._types:
                self._check(inputs)
            try:
                return self.compiled.run_to_the_end(*inputs)
            except (TypeError, ValueError, RuntimeError) as error:
                self._check(inputs)  # For a deleted array.
                if isinstance(error, RuntimeError):
                    raise ExecuteError(f"the executable failed: {first_line(error)}") from error
                raise InputMismatchError(str(error)) from error

    @functools.cached_property
    def _types(self) -> list[arrays.Aval]:
        return [value.aval for value in self.inputs]

    def _check(self, inputs: Sequence[Any]) -> None:
        if self.compiled.target is not None:
            self.compiled.run()  # It raises, since no inputs would do.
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
    """The end of the message for an input that does not fit; None if it fits."""
    if isinstance(given, jax.core.Tracer):
        return "got a tracer; an executable cannot run under jit, grad or vmap"
    if arrays.is_deleted(given):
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
