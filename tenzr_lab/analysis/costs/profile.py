"""The profile: each kernel's measured time, its share for each line, and how near it comes to the machine's limits."""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from tenzr_lab.analysis.costs import kernel_work
from tenzr_lab.analysis.costs.formulas import Work
from tenzr_lab.analysis.costs.hotspots import BEATS, Bound, Cost, KernelTime, Loop, Profile, beat_the_limits
from tenzr_lab.analysis.part import Part, Values
from tenzr_lab.analysis.stages import hlo, recompiling
from tenzr_lab.analysis.stages.origins import Origin, Origins
from tenzr_lab.compat import capping, profiling, settings
from tenzr_lab.compilers import waiting
from tenzr_lab.compilers.executable import CappedForm, Compiled
from tenzr_lab.compilers.job import CompilerChoice
from tenzr_lab.compilers.pjrt import PjrtJob
from tenzr_lab.errors import ExecuteError
from tenzr_lab.program.builder import body_of
from tenzr_lab.program.endless import CappedProgram
from tenzr_lab.program.ir import Op
from tenzr_lab.program.program import Program
from tenzr_lab.program.sites import Locator, Sites
from tenzr_lab.program.source import innermost
from tenzr_lab.timing import kernels, machine
from tenzr_lab.timing.machine import Machine
from tenzr_lab.timing.measure import largest_of_all_ranks, wait

_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f64": "float64", "c128": "float64", "s8": "int8", "u8": "int8"}
_NO_WORK = frozenset({"broadcast", "reshape", "iota"})
_MAX_PLAIN_CALLS = 20
# If kernels beat the machine's limits, those are measured again. That takes time, so a process does it only so often.
_MAX_CORRECTIONS, _corrections = 2, itertools.count()
_FITS_CACHE = 2**21  # A kernel that moves no more bytes than this is held against the bandwidth of the cache.
_NEWLY_MAPPED = 2**25  # From this size on, the C library gets each array's memory from the operating system.


def measure(part: Part, values: Values) -> Profile | None:
    """Run the executable under XLA's profiler; or if it must not run, read the profile of the code's own calls."""
    assert part.executable is not None
    if not values.may_run and values.profiled is None:
        return None
    compiled = part.executable.compiled
    if compiled.resident is not None:
        raise ExecuteError(f"JAX's profiler cannot see into {part.executable.compiler}; use the compiler xla")
    with settings.without_recording(), settings.applied(part.program.settings):
        profile = _profile(part, values, compiled, part.executable.sites)
        if profile.has_hidden_kernels and values.may_run:
            program = compiled.capped.program if compiled.capped else part.program
            copy = recompiling.once(None, "without command buffers", program, part.choice, _without_command_buffers)
            profile = dataclasses.replace(_profile(part, values, *waiting.result_of(copy)), is_recompiled=True)
    return profile


def _without_command_buffers(program: Program, choice: CompilerChoice) -> tuple[Compiled, Sites]:
    """Compile so that a GPU launches each kernel by itself. Kernels in a command buffer have no names in a profile."""
    job, module = choice.start(program)
    assert isinstance(job, PjrtJob)
    # JAX sets this option for its own profiles, so it needs no trial in another process.
    compiled = job.compile_here({**choice.options, **profiling.WITHOUT_COMMAND_BUFFERS})
    if isinstance(program, CappedProgram):
        compiled = compiled.through(CappedForm(program, compiled, module.sites))
    return compiled, module.sites()


def _profile(part: Part, values: Values, compiled: Compiled, sites: Sites) -> Profile:
    text = compiled.optimised_text
    if form := compiled.capped:  # The profiler's events have the kernel names of the form that runs.
        text, sites = form.compiled.optimised_text, form.sites()
    module = hlo.parse_once(text())
    ops = part.program.ops
    origins = Origins(module, Locator(sites, ops), ops, part.program.inputs, values.record.inputs)
    steps = {step.name: _Step.of(module, step) for step in module.scheduled() if step.is_kernel or module.runs_of(step)}
    device = _device(values.record.inputs)
    dtypes = sorted({step.dtype for step in steps.values()})
    limits = machine.measure(device, dtypes)
    jit_seconds = math.nan if part.row is None else part.row.jit_s

    def run() -> None:
        with settings.without_recording(), settings.applied(part.program.settings):
            wait(compiled.run(*values.record.inputs))

    deadline = time.perf_counter() + values.budget
    expected = jit_seconds if jit_seconds > 0 else values.first_seconds
    if in_step := values.record.spans_processes:
        expected = largest_of_all_ranks(expected)
    elif values.may_run:
        expected = _plain_seconds(lambda: wait(compiled.run(*values.record.inputs)), expected, values.budget)
    estimates = {name: step.estimate(limits) for name, step in steps.items()}
    inside = {name: frozenset(s.name for s in module.inside(step.instruction)) for name, step in steps.items()}
    planned = {step.name: module.launches[step.name] for step in module.launched}
    subject = kernels.ProfiledModule(run, module.name, expected, estimates, planned, inside, device.platform == "cpu")
    if values.profiled is None:
        samples = kernels.sample(subject, values.budget if in_step else deadline - time.perf_counter(), in_step=in_step)
    else:
        samples = kernels.of_own_calls(subject, values.profiled)
    seconds = {name: value for name, value in kernels.reconciled(samples).items() if value and name in steps}
    launches = {name: float(samples.launches.get(name, math.nan)) for name in seconds}
    costs = {name: steps[name].costs(origins, launches[name]) for name in seconds}
    all_launches = sum(count if count >= 0 else math.inf for count in launches.values())

    def timed(name: str, limits: Machine) -> KernelTime:
        each = tuple(sample.get(name, 0.0) for sample in samples.seconds)
        # The limits are the machine's best, so they are held against the kernel's best.
        best = seconds[name] if samples.windows else min(seconds[name], *filter(None, each))
        one = best / launches[name] if launches[name] > 0 else samples.per_launch.get(name, math.nan)
        limit = steps[name].limit(limits, one, dispatch=limits.launch_s / all_launches)
        return KernelTime(name, seconds[name], each, launches[name], *limit, costs[name], one)

    found = [timed(name, limits) for name in sorted(seconds, key=lambda name: -seconds[name])]
    if beat_the_limits(found) and next(_corrections) < _MAX_CORRECTIONS:
        limits = machine.measure(device, dtypes, again=True)  # The machine may have been busy when it was measured.
        found = [timed(kernel.name, limits) for kernel in found]
    loops = _counted_loops(form.program.loops, origins) if form else _seen_loops(module, origins, samples.launches)
    return Profile(
        kernels=tuple(found),
        samples=len(samples.seconds),
        windows=samples.windows,
        call_seconds=samples.call_seconds,
        jit_seconds=jit_seconds,
        machine=limits,
        has_hidden_kernels=samples.has_hidden_kernels,
        is_of_own_calls=not values.may_run,
        loops=list(loops),
        weights=origins.graph.weights(),
        interpreted=[origins.of_op(each) for each in origins.graph.ops if _is_interpreted(each.op)],
    )


def _counted_loops(capped: capping.Capped, origins: Origins) -> Iterator[Loop]:
    """The `while` loops of a capped program, which counts their rounds.

    It may have been compiled for another cell's ops, so its loops are matched to this cell's by their bodies.
    """
    alike: dict[str, dict[int, Origin]] = defaultdict(dict)
    for placed in origins.graph.ops:
        if placed.op.name == "while":  # A function's loop has one counter for all calls of the function.
            body = placed.op.operator.bodies[-1]
            alike[body.digest].setdefault(id(body), origins.of_op(placed))
    left = {digest: iter(found.values()) for digest, found in alike.items()}
    for loop, rounds in zip(capped.loops, capped.rounds, strict=True):
        digest = body_of(loop.call.params["body_jaxpr"]).digest
        yield Loop(next(left.get(digest, iter(())), Origin(innermost(loop.traceback))), float(rounds))


def _seen_loops(module: hlo.HloModule, origins: Origins, launches: Mapping[str, float]) -> Iterator[Loop]:
    """The `while` loops of a program without caps. XLA may know the rounds, or else the body's launches tell them."""
    for step in module.scheduled():
        if step.opcode == "while" and "while" in origins.primitives(step):
            body = module.steps_in(step.attribute("body").lstrip("%"))
            seen = max((launches[each.name] for each in body if each.name in launches), default=math.nan)
            known = step.trips * module.launches[step.name]
            yield Loop(origins.of(step)[0], known if known >= 0 else seen)


def _is_interpreted(op: Op) -> bool:
    return op.name == "pallas_call" and bool(op.call.params.get("interpret"))


def _device(inputs: Sequence[Any]) -> Any:
    """The device to profile: the first one of the first committed input, or else JAX's default."""
    placed = (each.sharding.addressable_devices for each in inputs if isinstance(each, jax.Array) and each.committed)
    return min(next(placed, ()), key=lambda device: device.id, default=None) or machine.default_device()


def _plain_seconds(run: Callable[[], object], expected: float, budget: float) -> float:
    """The time of a call just now, since `expected` may be that of a cold call, or from a busier moment."""
    times: list[float] = []
    deadline = time.perf_counter() + budget / 6
    while len(times) < _MAX_PLAIN_CALLS:
        start = time.perf_counter()
        is_too_long = start + times[-1] > deadline if times else expected > budget / 4
        if is_too_long:
            break
        run()
        times.append(time.perf_counter() - start)
    return min(expected, kernels.typical(times)) if times else expected


@dataclasses.dataclass(frozen=True)
class _Step:
    """A scheduled instruction that the profiler may time as a whole."""

    module: hlo.HloModule
    instruction: hlo.Instruction
    members: Sequence[tuple[hlo.Instruction, float]]
    """The instruction and all that it fuses or calls, each with how often it runs in one launch."""
    work: Work
    """The work of one launch."""
    dtype: str
    """The dtype whose matmul rate limits it."""

    @classmethod
    def of(cls, module: hlo.HloModule, instruction: hlo.Instruction) -> _Step:
        members = [(instruction, 1.0)]
        for step, times in members:
            called = [(name, 1.0) for name in step.called] if step.opcode == "fusion" else module.runs_of(step)
            for name, runs in called:
                inner = module.steps_in(name)
                members += [(each, times * runs) for each in inner if each.is_kernel or module.runs_of(each)]
        products = (step for step, _ in members if step.opcode in ("dot", "convolution", "custom-call"))
        dtypes = (array.dtype for step in products for operand in module.operands(step) for array in operand.arrays)
        dtype = _DTYPES.get(next(dtypes, ""), "float32")
        return cls(module, instruction, members, kernel_work.of_kernel(module, instruction), dtype)

    def estimate(self, limits: Machine) -> float:
        """The least seconds for one launch, as far as that is known."""
        parts = self.work.flops / limits.flops[self.dtype], self.work.bytes / limits.bandwidth
        return max((part for part in parts if part > 0), default=1e-7)

    def limit(self, limits: Machine, seconds: float, dispatch: float) -> tuple[Bound | None, float]:
        """Which limit is the tightest for a launch that took these seconds, and what share of it the launch reached."""
        step, work, module = self.instruction, self.work, self.module
        moving = work.bytes / limits.bandwidth
        # The size of the cache is not known, but a kernel that beat the memory had its data there.
        if work.bytes <= _FITS_CACHE or moving > BEATS * seconds:
            moving = work.bytes / limits.cache_bandwidth
        if min(step.nbytes, work.bytes) >= _NEWLY_MAPPED and module.launches[step.name] == 1:
            mapping = 2 * step.nbytes * (1 / limits.allocating_bandwidth - 1 / limits.bandwidth)
            is_output = any(each.is_root for each in (step, *module.users[step.name]))
            if is_output or moving + mapping < BEATS * seconds:  # A temporary may reuse memory.
                moving += mapping
        kernels = sum(times for each, times in self.members if each.is_kernel and each.name in module.launches)
        least: dict[Bound, float] = {
            "compute": work.flops / limits.flops[self.dtype],
            "memory": moving,
            "overhead": limits.kernel_s * kernels + dispatch,
        }
        if not step.is_kernel and math.isnan(kernels):
            return "overhead", math.nan  # XLA compiles a loop as one kernel only if its body has next to no work.
        if math.isnan(sum(least.values())):
            return None, math.nan
        bound = max(least, key=least.__getitem__)
        return bound, min(least[bound] / seconds, 1.0) if bound == "overhead" else least[bound] / seconds

    def costs(self, origins: Origins, launches: float) -> tuple[Cost, ...]:
        """The step's cost for each origin. Instructions share it by their FLOPs, or by their elements if more."""
        weights: dict[Origin, float] = defaultdict(float)
        flops: dict[Origin, float] = defaultdict(float)
        leaves = [(step, times) for step, times in self.members if step.is_kernel and step.opcode != "fusion"]
        working = [(step, times) for step, times in leaves if step.opcode not in _NO_WORK]
        for step, times in working or leaves or self.members[:1]:
            count, found = kernel_work.flops_of(self.module, step), origins.of(step)
            made = self.module.operands(step)[1] if step.opcode == "dynamic-update-slice" else step
            weight = max(made.size, 1, count if count > 0 else 0) * (times if times > 0 else 1)
            for origin in found:
                weights[origin] += weight / len(found)
                flops[origin] += count and count * times * launches / len(found)
        total, moved = sum(weights.values()), (self.work * launches).bytes
        return tuple(
            Cost(origin, part / total, flops[origin], moved * part / total) for origin, part in weights.items()
        )
