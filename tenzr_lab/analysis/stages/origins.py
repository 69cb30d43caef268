"""Where the work of each compiled instruction was written: its line, function, module and scope."""

import collections
import dataclasses
import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tenzr_lab.analysis.stages import hlo, instances
from tenzr_lab.analysis.stages.instances import MAX_NEIGHBOURS, Node, Placed, shared_length
from tenzr_lab.compat import sources
from tenzr_lab.compat.sources import NameStack
from tenzr_lab.program.ir import Op, Value
from tenzr_lab.program.sites import Location, Locator
from tenzr_lab.program.source import Source, place

TOP_LEVEL = "(top level)"
# When XLA rewrites one of these instructions, it gives it a neighbour's metadata, or none.
# Each has a pattern for the primitives that it can come from.
_MADE_FROM = {
    "convolution": "conv_general_dilated",
    "dot": "dot_general",
    "reduce-window": "cum|reduce_|argm",
    "sort": "sort|top_k",
    "scatter": "scatter",
}
_NOT_SCOPES = re.compile(r"^jit\(main\)/op[0-9]+|\bjit\([^()]*\)|\bwhile/(?:body|cond)\b|\bcond/branch_\w+|[^/]*$")
_EQUINOX_INTERNAL = re.compile(r"equinox.(internal|_)")
# XLA adds and moves these freely, under the name of an op nearby.
_MOVES = frozenset({"bitcast", "broadcast", "copy", "reshape", "transpose"})
# The most ops that are remembered as the makers of one array, and the most edges between an op and its operand's maker.
# Both keep the time of each search constant.
_MAX_FOLLOWED, _MAX_STEPS = 4, 9
_Flow = frozenset[Node] | list["_Flow"]
"""The nearest known ops or inputs behind an array; for a tuple, behind each of its elements."""


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where an op was written."""

    source: Source | None = None
    """The innermost line of the user's code."""
    library: str = ""
    """If that line called a library other than JAX, the library's innermost `file:line`."""
    function: str = TOP_LEVEL
    """The path of the module instance that it is in, or else the function's name."""
    scope: str = ""
    """The named scopes and the modules around it, outermost first."""
    path: tuple[str, ...] = ()
    """The parts of the scope; if there is none, the user's functions that lead to it."""
    is_backward: bool = False


class _Candidates(NamedTuple):
    """The ops that an instruction's metadata fits equally well."""

    ops: frozenset[Placed] = frozenset()
    on_any_line: frozenset[Placed] = frozenset()
    """The ops with its primitive and scopes. All calls of a jitted helper, such as `jnp.var`, get the first's line."""


class Origins:
    """Finds the ops behind the instructions of a module.

    XLA keeps an instruction's top-level op, its line and its scopes. Inside a jitted function one line can stand
    for many ops, such as all the layers of a model. The scopes, the primitive and the size narrow that down, and of
    the ops that are left it is the one that reads what the instruction reads.
    """

    def __init__(
        self,
        module: hlo.HloModule,
        locator: Locator,
        ops: Sequence[Op],
        inputs: Sequence[Value] = (),
        data: Sequence[object] = (),
    ) -> None:
        """Without the program's `inputs`, instances are often not told apart. `data` has the inputs' arrays."""
        self._module, self._locator = module, locator
        self.graph = instances.Graph(ops, dict(zip(inputs, data, strict=False)))
        # The ops under each top-level op: all of them, those of each line, and those with each name stack.
        self._under: dict[object, list[Placed]] = collections.defaultdict(list)
        for placed in self.graph.ops:
            for key in (placed.top, (placed.top, place(placed.source)), (placed.top, *_kept_names(placed.names))):
                self._under[key].append(placed)
        self._words = {word for placed in self.graph.ops for word in _kept_names(placed.names)[0]}
        self._callers = {
            inner.name: step for step in module.by_name.values() for inner in module.steps_in(*step.called)
        }
        self._fitting = functools.cache(self._find_fitting)
        self._rewritten = functools.cache(self._find_rewritten)
        self._origins = functools.cache(self._find_origins)
        self._origin = functools.cache(_origin)
        self._matched: dict[str, frozenset[Placed]] = {}
        self._from_constants: set[str] = set()
        self._follow(module.entry, self._parameters(inputs), set())

    def of(self, step: hlo.Instruction) -> list[Origin]:
        """An origin for each op that fits equally well.

        An instruction that XLA added, such as a copy, belongs to the nearest one that needs it, or else that feeds it.
        """
        if step.name in self._matched:
            return self._origins(self._matched[step.name], ())
        if found := self._candidates(step).ops:
            # XLA makes a constant such as a mask once, or again in each kernel that needs it.
            near = self._neighbours(step) if step.name in self._from_constants else ()
            user = next((self.of(each)[0] for each in near if each.name in self._matched), Origin())
            return self._origins(found, tuple(user.function.split("/")))
        other = next((each for each in self._neighbours(step) if self._candidates(each).ops), None)
        around = [] if other is None else self.of(other)
        if made := self._origins(self._rewritten(step.operation, step.size).ops, ()):
            made = [origin for origin in made if any(origin.source == each.source for each in around)] or made
            if not around or len({origin.source for origin in made}) == 1:
                return made
        top = self._locator.top_level_op(self._module.location(step))
        return around or [self.of_op(placed) for placed in self._under.get(top, [])[:1]] or [Origin()]

    def of_op(self, placed: Placed) -> Origin:
        return self._described(placed, self.graph.modules(placed))

    def primitives(self, step: hlo.Instruction) -> set[str]:
        """The primitives of the ops that an instruction's metadata fits."""
        return {placed.op.call.primitive.name for placed in self._candidates(step).ops}

    def _described(self, placed: Placed, modules: instances.Path) -> Origin:
        return self._origin(placed.stack, placed.source, tuple(placed.scopes), modules, placed.is_backward)

    def _find_origins(self, found: frozenset[Placed], near: instances.Path) -> list[Origin]:
        """The origins of the ops whose module paths share the most with `near`.

        Ops that then differ only in their instance get one origin, which names the class.
        """
        paths = {placed: self.graph.modules(placed) for placed in sorted(found, key=lambda placed: placed.index)}
        most = max((shared_length(path, near) for path in paths.values()), default=0)
        alike = collections.defaultdict(list)
        for placed, path in paths.items():
            if shared_length(path, near) == most:
                alike[placed.stack].append(placed)
        origins = []
        for group in alike.values():
            path, kinds = paths[group[0]], instances.classes(group[0])
            if (depth := min(shared_length(path, paths[placed]) for placed in group)) < len(path):
                path = path[:depth] + (kinds[depth - len(path) :] if not group[0].stack.is_linen else ())
            origins += [self._described(placed, path) for placed in group]
        return list(dict.fromkeys(origins))

    def _follow(self, computation: str, arguments: Sequence[_Flow], seen: set[str]) -> _Flow:
        """Match each instruction of a computation to its ops, in order, and return what is behind the result."""
        flows: dict[str, _Flow] = {}
        result: _Flow = frozenset()
        steps = () if computation in seen else self._module.computations.get(computation, ())
        seen.add(computation)
        for step in steps:
            given = [flows.get(name, frozenset()) for name in step.operands]
            if step.parameter is not None:
                flow = arguments[step.parameter] if step.parameter < len(arguments) else frozenset()
            elif step.opcode == "tuple":
                flow = given
            elif step.opcode == "get-tuple-element" and isinstance(given[0], list):
                flow = next(iter(given[0][int(step.attribute("index")) :]), frozenset())
            elif step.opcode in ("fusion", "call", "while", "conditional"):
                for number, name in enumerate(step.called):  # A loop's body comes after its condition.
                    flow = self._follow(name, given[number + 1 :] if step.opcode == "conditional" else given, seen)
            elif step.opcode == "opt-barrier":
                flow = given[0]
            else:
                flow = self._match(step, [each for each in given if isinstance(each, frozenset) and each])
            flows[step.name] = flow
            result = flow if step.is_root else result
        return result

    def _parameters(self, inputs: Sequence[Value]) -> list[_Flow]:
        """The input behind each of the module's parameters; empty if their shapes do not match.

        JAX may drop unused inputs and put constants before the others. A capped program has its caps after them.
        """
        module, nodes = self._module, self.graph.inputs
        used = [value for value in inputs if value in nodes and nodes[value].users]
        for values, after in itertools.product((inputs, used), (0, 1)):
            before = len(module.parameters) - after - len(values)
            pairs = zip(values, module.parameters[before:], strict=False)
            if before >= 0 and all(_may_be_parameter(value, step, module.devices) for value, step in pairs):
                return [frozenset([nodes[v]] if v in nodes else []) for v in (*[None] * before, *values)]
        return []

    def _match(self, step: hlo.Instruction, operands: Sequence[frozenset[Node]]) -> frozenset[Node]:
        """Note the instruction's op, if its operands tell which it is, and return what is behind its result."""
        if not operands:
            self._from_constants.add(step.name)
            return frozenset()
        if not (found := self._candidates(step)).ops:
            found = self._rewritten(step.operation, step.size)
        steps, fits = _reached(operands, found.ops)
        if steps > 1 and (other := _reached(operands, found.on_any_line))[0] < steps:
            fits = other[1]
        elif len(found.ops) == 1:
            fits = found.ops
        if fits:
            self._matched[step.name] = fits
        is_whole_op = step.opcode not in _MOVES and (not step.scope or fits <= found.on_any_line)
        if is_whole_op and len(fits) <= _MAX_FOLLOWED and any(placed.users for placed in fits):
            return fits
        return frozenset(sorted(frozenset[Node]().union(*operands), key=lambda node: -node.index)[:_MAX_FOLLOWED])

    def _find_rewritten(self, operation: str, size: int) -> _Candidates:
        """The ops that XLA could have rewritten to an instruction with no metadata."""
        if operation not in _MADE_FROM:
            return _Candidates()
        found = [placed for placed in self.graph.ops if re.match(_MADE_FROM[operation], placed.op.call.primitive.name)]
        return _Candidates(frozenset(_narrowed(found, lambda placed: _size(placed.op) == size)))

    def _candidates(self, step: hlo.Instruction) -> _Candidates:
        if step.opcode in ("parameter", "constant"):
            return _Candidates()
        primitive = _MADE_FROM[step.operation] if step.operation in ("dot", "convolution") else step.primitive
        return self._fitting(self._module.location(step), step.scope, primitive, step.size)

    def _find_fitting(self, location: Location, scope: str, primitive: str, size: int) -> _Candidates:
        if (top := self._locator.top_level_op(location)) is None:
            return _Candidates()
        if not top.operator.bodies:
            return _Candidates(frozenset(self._under[top]), frozenset(self._under[top]))
        line = place(self._locator.source(location))
        words = tuple(word for word in re.findall(r"\w+", _NOT_SCOPES.sub("", scope)) if word in self._words)
        is_backward = "transpose(" in scope or "transpose" in top.name_stack.transforms
        found = scoped = self._under.get((top, _kept_names(top.name_stack)[0] + words, is_backward), [])
        # The scopes may be those of another program, since programs that differ only in names share an executable.
        if not any(place(placed.source) == line for placed in found):
            found = self._under.get((top, line)) or found or self._under[top][:1]

        def has_primitive(placed: Placed) -> bool:
            return placed.op.call.primitive.name == primitive

        if line == place(top.source) and size > 1:  # In 0.7, the body of a `while` can have the line of the loop.
            found = _narrowed(found, lambda placed: has_primitive(placed) and _size(placed.op) == size)
        found = _narrowed(found, lambda placed: place(placed.source) == line)
        found = _narrowed(found, lambda placed: placed.is_backward == is_backward)
        found = _narrowed(found, has_primitive)
        found = _narrowed(found, lambda placed: _size(placed.op) == size)
        # Metadata that names only a call, as on a constant that XLA moved out of the call, does not identify an op.
        found = [placed for placed in found if not placed.op.is_call]
        return _Candidates(frozenset(found), frozenset(filter(has_primitive, (*found, *scoped))))

    def _neighbours(self, step: hlo.Instruction) -> Iterator[hlo.Instruction]:
        """The instructions around one, nearest first; then those around the fusion or loop that it is in."""
        queue, seen = [step], {step.name}
        for current in queue:
            yield current
            if current.opcode == "fusion":
                yield from reversed(self._module.inside(current))
            if len(queue) < MAX_NEIGHBOURS and current.opcode != "constant":
                for near in (*self._module.users[current.name], *self._module.operands(current)):
                    if near.name not in seen:
                        seen.add(near.name)
                        queue.append(near)
        if step.name in self._callers:
            yield from self._neighbours(self._callers[step.name])


def _size(op: Op) -> int:
    return math.prod(getattr(op.outputs[0].aval, "shape", ())) if op.outputs else 0


def _may_be_parameter(value: Value, step: hlo.Instruction, devices: int) -> bool:
    """Whether an input's shape fits a parameter. A device may have only a shard, and a key is several numbers."""
    shape, found = getattr(value.aval, "shape", ()), step.arrays[0].shape if step.arrays else ()
    return devices > 1 or found == shape or (found[:-1] == shape and step.arrays[0].dtype == "u32")


def _narrowed(found: list[Placed], test: Callable[[Placed], bool]) -> list[Placed]:
    """The ops that pass the test; all of them if none does."""
    return list(filter(test, found)) or found


def _reached(operands: Sequence[frozenset[Node]], among: frozenset[Placed]) -> tuple[float, frozenset[Placed]]:
    """The fewest steps from an instruction's operands to any of some ops, and the ops that most operands lead to."""
    reached = [near for each in operands if among and (near := _nearest(each, among))[1]]
    if not reached:
        return math.inf, frozenset()
    # XLA merges equal ops into the first. So if two operands disagree, the later op is right.
    reached.sort(key=lambda near: (near[0], -min(placed.index for placed in near[1])))
    return reached[0][0], functools.reduce(lambda old, new: old & new or old, (ops for _, ops in reached))


def _nearest(start: frozenset[Node], among: frozenset[Placed]) -> tuple[float, frozenset[Placed]]:
    """The fewest steps that lead from some nodes to any of some ops, and the ops that they lead to."""
    seen, edge = set(start), set(start)
    for steps in range(1, _MAX_STEPS):
        if len(seen) + sum(len(node.users) for node in edge) > MAX_NEIGHBOURS:
            break
        users: set[Node] = {user for node in edge for user in node.users}
        if found := among & users:
            return steps, found
        if found := among & start:  # One op can become several instructions.
            return 1.5, found
        edge = users - seen
        seen |= users
    # XLA can swap two ops, as when it negates a sum in place of each term.
    return _MAX_STEPS, among & {before for node in start if isinstance(node, Placed) for before in node.operands}


@functools.lru_cache(maxsize=1024)
def _kept_names(names: NameStack) -> tuple[tuple[str, ...], bool]:
    """The part of a name stack that HLO keeps: the words of its scopes, and whether it is in a backward pass."""
    return tuple(re.findall(r"\w+", " ".join(names.scopes))), "transpose" in names.transforms


def _origin(
    stack: instances.Stack, source: Source | None, scopes: instances.Path, modules: instances.Path, is_backward: bool
) -> Origin:
    frames = stack.frames
    own = [index for index, (code, _) in enumerate(frames) if sources.is_user_file(code.co_filename)]
    is_linen = stack.is_linen and bool(scopes)
    scopes = scopes if is_linen else (*scopes, *modules)
    name = TOP_LEVEL if source is None or source.function.startswith("<") else source.function
    is_in_helper = bool(own and stack.modules) and own[-1] >= stack.modules[-1].frame and not is_linen
    helper = [name] if is_in_helper and name not in (TOP_LEVEL, "__call__", "forward") else []
    callers = [frames[index][0].co_name for index in own if not frames[index][0].co_name.startswith("<")]
    if source is not None and name == "__call__" and own:
        source = dataclasses.replace(source, function=".".join(frames[own[-1]][0].co_qualname.split(".")[-2:]))
    return Origin(
        source=source,
        library=_library_line(frames[own[-1] + 1 :] if own else frames),
        function="/".join([*modules, *helper]) if modules else name,
        scope="/".join(scopes),
        path=tuple("/".join(scopes).split("/") if scopes else dict.fromkeys(callers)),
        is_backward=is_backward,
    )


def _library_line(frames: instances.Frames) -> str:
    """The `file:line` of the innermost of these frames that is in an installed package; empty if there is none."""
    installed = [frame for frame in frames if "-packages" in frame[0].co_filename]
    if not installed:
        return ""
    # Equinox makes all of diffrax's loops on one line, which would not tell them apart.
    outside_equinox = [frame for frame in installed if not _EQUINOX_INTERNAL.search(frame[0].co_filename)]
    code, offset = (outside_equinox or installed)[-1]
    return f"{code.co_filename.rpartition('-packages' + os.sep)[2]}:{sources.position(code, offset)[0]}"
