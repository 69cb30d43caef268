"""The modules, function calls, rounds of Python loops and passes of a gradient that each op of a program ran in.

A traceback does not tell one call of a function from the next. But a call goes forward through its code, so where the
next op is at an earlier place, the innermost loop around both places has begun a new round.

A function that is only one call or one loop, called in a loop, can become one box for all of its calls. In a gradient
of a gradient, one call can be split into many boxes.
"""

import dataclasses
import functools
import itertools
import linecache
import math
import re
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Literal

from tenzr_lab.analysis.stages import instances
from tenzr_lab.analysis.stages.instances import Frames, Placed, shared_length
from tenzr_lab.compat import sources
from tenzr_lab.introspect import bytecode
from tenzr_lab.program.ir import Constant

FORWARD, BACKWARD, RECOMPUTED = "forward pass", "backward pass", "recomputed"
Kind = Literal["module", "function", "round", "pass", "region", "lines"]


@dataclasses.dataclass(eq=False)
class Group:
    """Ops that belong together. A region is a loop or a branch of JAX's, or a kernel."""

    title: str
    kind: Kind


Groups = tuple[Group, ...]
"""Outermost first."""
_Step = tuple[float, str, Kind]
"""A group before it is made: its depth, title and kind.

A call has the depth of its frame. A round lies just inside a frame, a pass just outside, and linen's modules innermost.
"""
_ROUND_OFFSET, _PASS_OFFSET = 0.5, -0.25


def groups_of(graph: instances.Graph, ops: Sequence[Placed], outer: Placed | None) -> Iterator[Groups]:
    """The groups around each op of one body, within the op `outer` that has the body."""
    start = len(outer.stack.frames) if outer else 0
    scopes = graph.modules(outer) if outer and outer.stack.is_linen else ()
    steps_of = functools.cache(functools.partial(_steps, start=start))
    current: list[tuple[_Step, Group]] = []
    last: Placed | None = None
    last_pass = ""
    for placed, (name, depth) in zip(ops, _passes(ops, outer, start), strict=True):
        steps = steps_of(placed.stack)
        if placed.stack.is_linen and placed.scopes:
            path = graph.modules(placed)
            steps = [*steps, *((math.inf, each, "module") for each in path[shared_length(path, scopes) :])]
        if name:
            steps = sorted([*steps, (depth + _PASS_OFFSET, name, "pass")], key=lambda step: step[0])
        limit = 0.0  # The groups from this depth inwards have ended since the last op.
        if last is not None and name == last_pass:
            before, after = (placed, last) if placed.is_reversed else (last, placed)
            limit = _first_new_depth(before.stack.frames, after.stack.frames, start, placed.op.traceback)
        elif last is not None:
            cut = min(step[0] for step in (*steps, *(step for step, _ in current)) if step[2] == "pass")
            end = int(cut) + 1
            limit = min(cut, _first_new_depth(last.stack.frames[:end], placed.stack.frames[:end], start, None))
        # A pass goes on through all the calls in it, and linen's names tell its modules apart.
        ongoing = [step for step, _ in current if step[0] < limit or step[0] == math.inf or step[2] == "pass"]
        kept = shared_length(ongoing, steps)
        current[kept:] = [(step, Group(*step[1:])) for step in steps[kept:]]
        for number, path in placed.instances.items():
            for step, group in current:
                if step[0] == placed.stack.modules[number].frame and len(path) > 1:
                    group.title = path[-1]
        last, last_pass = placed, name
        yield tuple(group for _, group in current)


def _passes(ops: Sequence[Placed], outer: Placed | None, start: int) -> Iterator[tuple[str, int]]:
    """Each op's pass, if any, and how many of its frames are outside the call of `grad`."""
    if outer is not None and "jvp" in outer.names.transforms:
        for placed in ops:
            yield RECOMPUTED if outer.is_reversed and not placed.is_reversed else "", start
        return
    names = [BACKWARD if p.is_backward else FORWARD if "jvp" in p.names.transforms else "" for p in ops]
    if BACKWARD not in names:
        names = [""] * len(ops)
    constants: set[object] = set()
    for placed in ops:
        if all(isinstance(atom, Constant) or atom in constants for atom in placed.op.inputs):
            constants.update([placed, *placed.op.outputs])
    # An op on constants joins the pass of the next op: a backward pass starts from an array of ones, for example.
    for index in reversed(range(len(ops) - 1)):
        if not names[index] and ops[index] in constants:
            names[index] = names[index + 1]
    plain = [stack.frames for stack in {p.stack for p, name in zip(ops, names, strict=True) if not name}]
    for name, run in itertools.groupby(zip(names, ops, strict=True), lambda pair: pair[0]):
        stacks = [placed.stack.frames for _, placed in run]
        frames, depth = stacks[-1], start
        if name:
            # The function that calls `grad` is the innermost one that ops outside the passes are in too.
            functions = [code for code, _ in frames]
            depth = max((shared_length(functions, [code for code, _ in other]) for other in plain), default=0)
            depth = max(start, min(depth, shared_length(stacks[len(stacks) // 2], frames)))
        yield from [(name, depth)] * len(stacks)


def _steps(stack: instances.Stack, start: int) -> list[_Step]:
    """The modules, functions and loop rounds in a traceback, from frame `start` inwards."""
    steps: list[_Step] = []
    modules = {module.frame: module for module in stack.modules}
    own = [depth for depth, (code, _) in enumerate(stack.frames) if sources.is_user_file(code.co_filename)]
    # A library's function is a box if the user called it, as a loss or an optimiser's update.
    is_called = own and own[-1] >= max(modules, default=0) and not stack.is_linen
    called = range(own[-1] + 1, len(stack.frames)) if is_called else ()
    library = next((d for d in called if not re.match("_|<|wrap", stack.frames[d][0].co_name)), None)
    for depth, (code, offset) in list(enumerate(stack.frames))[start:]:
        if depth in modules:
            if stack.is_linen:
                break
            steps.append((depth, modules[depth].attribute or modules[depth].kind, "module"))
        elif (depth in own or depth == library) and not code.co_name.startswith(("<", "__")):
            steps.append((depth, code.co_name, "function"))
        if depth in own and (loop := _loop_start(code, offset, offset)) is not None:
            line = sources.position(code, loop)[0]
            text = linecache.getline(code.co_filename, line).strip()
            header = text.partition(":")[0] if text.startswith("for ") else f"line {line}"
            steps.append((depth + _ROUND_OFFSET, f"round of {header}", "round"))
    return steps


def _first_new_depth(before: Frames, after: Frames, start: int, traceback: sources.Traceback) -> float:
    """The depth from which two ops, one after the other, are in different calls or rounds."""
    for depth, (old, new) in enumerate(zip(before, after, strict=False)):
        if old[0] is not new[0]:
            return depth
        # `tree.map` calls a function again and again, with no loop of the user's.
        if new[1] < old[1] and not sources.is_in_tree_map(traceback):
            for outer in range(depth, start - 1, -1):
                if _loop_start(after[outer][0], after[outer][1], before[outer][1]) is not None:
                    return outer + _ROUND_OFFSET
        if new[1] != old[1]:
            return depth + 1
    return len(after)


@functools.lru_cache(maxsize=4096)
def _loop_start(code: CodeType, first: int, last: int) -> int | None:
    """The offset at which the innermost loop around two offsets starts."""
    around = (span.start for span in bytecode.loop_spans(code) if span.start <= first and last < span.stop)
    return max(around, default=None)
