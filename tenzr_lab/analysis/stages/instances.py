"""A program's ops as one graph, with the module instance that each op ran in.

Linen names its instances in the name stack. For nnx, Equinox and plain classes, a traceback has only the classes. But
an op that reads `net.layers[1].weight` in a method that uses `self.weight` ran in `net.layers[1]`, and so did the other
ops of that call. Nothing is watched while JAX traces, so this works for a function that was traced at any time.

The instance is unknown for a module in a list that has no arrays, for modules that share arrays under `filter_jit`, and
for a few ops that XLA rewrote. Such an op goes by its module's attribute or class.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import linecache
import operator
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import NamedTuple

from tenzr_lab.compat import arrays, bodies, sources
from tenzr_lab.compat.sources import NameStack
from tenzr_lab.introspect import bytecode, names
from tenzr_lab.program.ir import Atom, Constant, Op, Value
from tenzr_lab.program.source import Source

MAX_NEIGHBOURS = 200
"""No search for an op's relatives looks at more ops than this, so that all of them together take linear time."""
_LINEN_FILE = re.compile(r"[/\\]flax.linen\b")
_LIBRARY_LAYER_FILE = re.compile(r"[/\\](flax.nnx.(nn|helpers)|equinox.nn)\b")
_CALLS = re.compile(r"(jit|remat2?|checkpoint|custom_[jv][vj]p_call|closed_call|scan|while|cond|shard_map)$")
_IN_OBJECT = re.compile(r"(\.[^\W\d]\w*|\['\w+'\])$")  # A name that ends in an attribute or a key.
_RECOMPUTED = "rematted_computation"
Frames = tuple[tuple[CodeType, int], ...]
"""The code and the bytecode offset of each frame, outermost first."""
Path = tuple[str, ...]


class _Module(NamedTuple):
    """A call of an object's method, as far as a traceback tells."""

    frame: int
    """The depth of the method's frame."""
    kind: str
    """The name of the object's class."""
    attribute: str
    """The attribute through which it was called, as `drop` in `self.drop(h)`; empty if there is none."""
    members: set[Path]
    """The attributes that its methods read: `("embed", "weight")` for `self.embed.weight`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Stack:
    """The frames outside JAX that lead to an op, outermost first. Ops with equal frames share one."""

    frames: Frames
    modules: Sequence[_Module]
    sites: Sequence[int]
    """For each module, a number that identifies its call site. All rounds of a Python loop have the same number."""
    is_linen: bool


@dataclasses.dataclass(eq=False)
class Node:
    """An input of the program, or an op."""

    index: int = -1
    """The op's place in the order of the ops."""
    name: str = ""
    """For an input, or a cast or a view of one, the user's name for that input."""
    users: list[Placed] = dataclasses.field(default_factory=list, repr=False)
    """The ops that read it. Equal ops, such as an op and a checkpoint's copy, share a list: XLA may merge them."""


@dataclasses.dataclass(eq=False, kw_only=True)
class Placed(Node):
    """An op at one place in the program. An op in a function's body is placed once for each call."""

    op: Op
    top: Op
    """The top-level op that it is, or that it is in."""
    outer: Placed | None = dataclasses.field(repr=False)
    """The call, loop or branch that it is directly in."""
    source: Source | None
    names: NameStack
    stack: Stack
    operands: Sequence[Node] = dataclasses.field(repr=False)
    instances: dict[int, Path] = dataclasses.field(default_factory=dict)
    """For each of the stack's modules whose instance is known, by depth, the user's name for that object."""

    @property
    def is_backward(self) -> bool:
        return "transpose" in self.names.transforms

    @property
    def is_reversed(self) -> bool:
        """Whether the op is in a backward pass proper. The ops that a checkpoint recomputes run forwards."""
        return self.is_backward and _RECOMPUTED not in self.names.scopes

    @property
    def scopes(self) -> list[str]:
        """The op's named scopes, without those that `einsum`, `checkpoint` and Equinox's layers add."""
        return [n for n in self.names.scopes if "->" not in n and not n.startswith("eqx.") and n != _RECOMPUTED]


class Graph:
    """All ops at any depth, in order, joined through calls and into the first round of loops."""

    def __init__(self, ops: Sequence[Op], data: Mapping[Value, object]) -> None:
        """`data` has the array of each input for which that is known."""
        self._ids = {value: id(array) for value, array in data.items()}
        self.ops: list[Placed] = []
        self.inputs: dict[Atom, Node] = {}
        self._stacks: dict[object, Stack] = {}
        self._sites: dict[object, int] = {}
        self._users: dict[object, list[Placed]] = {}
        self._roots: dict[Path, Path] = {}
        self._add(ops, {}, None)
        self._find_instances()

    def modules(self, placed: Placed) -> Path:
        """The names of the modules around an op, outermost first.

        A module whose instance is not known is named after its attribute, or else its class.
        """
        if placed.stack.is_linen and placed.scopes:
            return _of_linen(placed.scopes)
        depth = max(placed.instances, default=-1)
        known = self._path(placed.instances[depth]) if placed.instances else ()
        return (*known, *classes(placed)[depth + 1 :])

    def owner(self, value: Atom) -> str:
        """The path of the module that has an input as a parameter; empty if there is none."""
        readers = [self.inputs[value]] if value in self.inputs else []
        for node in itertools.islice(readers, MAX_NEIGHBOURS):
            for user in node.users:
                if user.stack.is_linen and user.scopes and repr(user.scopes[-1]) in node.name:
                    return "/".join(self.modules(user))
                if (depth := max(_instances_reading(user.stack, node.name), default=-1)) in user.instances:
                    return "/".join(self._path(user.instances[depth]))
            readers += [user for user in node.users if user.name]
        return ""

    def weights(self) -> list[tuple[str, int]]:
        """The owner and the bytes of each parameter."""
        named = {node.name: atom for atom, node in self.inputs.items()}
        return [(owner, arrays.nbytes(atom.aval)) for atom in named.values() if (owner := self.owner(atom))]

    def _path(self, instance: Path) -> Path:
        """An instance's path, with the outermost module's name in place of the user's variable."""
        size = next(size for size in range(1, len(instance) + 1) if instance[:size] in self._roots)
        return self._roots[instance[:size]] + instance[size:]

    def _add(self, ops: Sequence[Op], nodes: dict[Atom, Node], outer: Placed | None) -> None:
        """Add the ops of one body. `nodes` has the node behind each of its inputs, and gets those of its results."""
        for op in ops:
            operands = [nodes.get(atom) or self._input(atom, outer) for atom in op.inputs]
            placed = Placed(
                len(self.ops),
                op=op,
                top=outer.top if outer else op,
                outer=outer,
                source=op.source or (outer.source if outer else None),
                names=op.name_stack.inside(outer.names) if outer else op.name_stack,
                stack=self._stack(op, outer),
                operands=[node for node in operands if node],
            )
            self.ops.append(placed)
            results: Sequence[Node] = [placed] * len(op.outputs)
            is_call = bool(op.operator.bodies and _CALLS.match(op.primitive))
            for body in op.operator.bodies:
                # A branch takes the last operands, and so does a loop's body. Its condition takes only some of them.
                count = len(op.outputs) if op.name == "while" and body is not op.operator.bodies[-1] else None
                pairs = zip(body.inputs[::-1][:count], operands[::-1] if is_call else (), strict=False)
                inner: dict[Atom, Node] = {value: node for value, node in pairs if node}
                if outer is None and op.is_call:
                    _use_argument_names(inner)
                self._add(body.ops, inner, placed)
                if is_call and len(body.results) == len(results):
                    results = [inner.get(atom, placed) for atom in body.results]
            if is_call:
                placed.operands = ()
            else:
                placed.name = placed.operands[0].name if len(placed.operands) == 1 else ""
                reads = (
                    id(node.users) if node else atom.digest if isinstance(atom, Constant) else atom
                    for atom, node in zip(op.inputs, operands, strict=True)
                )
                placed.users = self._users.setdefault((op.operator.digest, *reads), [])
            for node in placed.operands:
                node.users.append(placed)
            nodes.update(zip(op.outputs, results, strict=True))

    def _input(self, atom: Atom, outer: Placed | None) -> Node | None:
        if isinstance(atom, Constant) and atom.aval.shape:
            return self.inputs.setdefault(atom, Node(name=self._variables.get(id(atom.data), "")))
        if isinstance(atom, Value) and outer is None:
            # Under `filter_jit` an input is named only as an item of a list, so look for its name in the model.
            is_leaf = atom in self._ids and atom.name.endswith("]") and not _IN_OBJECT.search(atom.name)
            name = self._variables.get(self._ids[atom], atom.name) if is_leaf else atom.name
            return self.inputs.setdefault(atom, Node(name=name))
        return None

    @functools.cached_property
    def _variables(self) -> dict[int, str]:
        """The notebook's names for its arrays, by the `id` of each, and of the copy that a program closes over."""
        found = names.Names().learn(names.every_variable(vars(sys.modules["__main__"]))).arrays()
        return {id(each): name for name, array in found.items() for each in (array, bodies.kept_for(array))}

    def _stack(self, op: Op, outer: Placed | None) -> Stack:
        if (key := (outer and outer.stack, op.traceback)) not in self._stacks:
            frames = (
                *(outer.stack.frames if outer else ()),
                *sources.outside_frames(op.traceback, inside_trace=bool(outer)),
            )
            if frames not in self._stacks:
                modules = _modules(frames)
                sites = [
                    self._sites.setdefault((frames[: m.frame], frames[m.frame][0]), len(self._sites)) for m in modules
                ]
                is_linen = any(_LINEN_FILE.search(code.co_filename) for code, _ in frames)
                self._stacks[frames] = Stack(frames, modules, sites, is_linen)
            self._stacks[key] = self._stacks[frames]
        return self._stacks[key]

    def _find_instances(self) -> None:
        """Set each op's `instances`: first from the named arrays that it reads, then from the ops around it."""
        instances_reading = functools.cache(_instances_reading)
        outermost: dict[Path, Path] = {}
        for placed in self.ops:
            read = (instances_reading(placed.stack, node.name) for node in placed.operands if node.name)
            found = list(filter(None, read))
            if found and all(each == found[0] for each in found):
                placed.instances = dict(found[0])
                depth = min(found[0])
                outermost.setdefault(found[0][depth], classes(placed)[: depth + 1])
        # The outermost module goes by its class, unless there are two of that class.
        roots = {r: path for r, path in outermost.items() if not any(r[:size] in outermost for size in range(len(r)))}
        counts = collections.Counter(roots.values())
        self._roots = {r: path if counts[path] == 1 else (*path[:-1], ".".join(r)) for r, path in roots.items()}
        for is_reversed in (False, True):
            calls = collections.defaultdict(list)
            for placed in self.ops:
                if placed.is_reversed == is_reversed and placed.operands:
                    if is_reversed and not placed.instances:
                        placed.instances = _of_forward_op(placed)
                    for depth, site in enumerate(placed.stack.sites):
                        calls[site, depth, placed.is_backward].append(placed)
            for (_, depth, _), group in calls.items():
                _fill_in(group[::-1] if is_reversed else group, depth)


def classes(placed: Placed) -> Path:
    """The attribute or else the class of each module around an op. These do not tell instances apart."""
    return tuple(module.attribute or module.kind for module in placed.stack.modules)


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the common prefix of two sequences."""
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def _use_argument_names(inner: dict[Atom, Node]) -> None:
    """Name a jitted function's inputs after its own arguments, where those say more than the program's names.

    An array that two modules share has one name in the program, but two in the function.
    """
    counts = collections.Counter(inner.values())
    has_shared = any(count > 1 and _IN_OBJECT.search(node.name) for node, count in counts.items())
    for value, node in inner.items():
        own = value.name if isinstance(value, Value) and _IN_OBJECT.search(value.name) else ""
        if counts[node] > 1 or (own and (has_shared or not _IN_OBJECT.search(node.name))):
            inner[value] = Node(name=own, users=node.users)


def _of_linen(scopes: Sequence[str]) -> Path:
    """The modules in linen's scopes. A method has a scope too (`GPT/GPT.encode`), and a checkpoint repeats scopes."""
    start = max(size for size in range(len(scopes)) if scopes[:size] == scopes[size : 2 * size])
    path: list[str] = []
    for scope in "/".join(scopes[start:]).split("/"):
        name, method, _ = scope.partition(".")
        if not (method and path[-1:] == [name]):
            path.append(name)
    return tuple(path)


def _modules(frames: Frames) -> list[_Module]:
    """The objects whose methods are running in these frames. A method that calls another on `self` is one entry."""
    found: list[_Module] = []
    call = caller = ""  # The source text from the previous frame's call on, and the name of the previous method.
    for index, (code, offset) in enumerate(frames):
        if not (sources.is_user_file(code.co_filename) or _LIBRARY_LAYER_FILE.search(code.co_filename)):
            continue
        if code.co_name == "__call__" or (code.co_argcount and code.co_varnames[0] == "self"):
            kind = code.co_qualname.rpartition(".")[0].rpartition(".")[2] or code.co_name
            is_same_object = found and (
                re.match(r"super\(|self\(", call)
                or (code.co_name,) in found[-1].members
                or (kind == found[-1].kind and code.co_name == "__call__" != caller)
            )
            if not is_same_object:
                held = re.match(r"(?:[\w.]*(?:vmap|jit|checkpoint|remat)\()*self\.(\w+(?:\[-?[0-9]+\])?)[(),.]", call)
                is_direct = held and (not held[0].endswith(".") or call[held.end() :].startswith(f"{code.co_name}("))
                found.append(_Module(index, kind, held[1] if held and is_direct else "", set()))
            found[-1].members.update(_members(code))
            caller = code.co_name
        line, column = sources.position(code, offset)
        call = linecache.getline(code.co_filename, line).encode()[max(column, 0) :].decode(errors="ignore")
    return found


@functools.lru_cache(maxsize=1024)
def _members(method: CodeType) -> frozenset[Path]:
    """Each chain of attributes that a method reads from `self`."""
    found: set[Path] = set()
    chain: Path | None = None
    for step in (step for code in bytecode.with_nested(method) for step in bytecode.instructions(code)):
        if chain is not None and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found.add(chain := (*chain, step.argval))
        elif step.opname != "EXTENDED_ARG":  # From Python 3.13, one instruction can load two variables.
            loaded = step.argval[-1] if type(step.argval) is tuple and step.argval else step.argval
            chain = () if "LOAD_" in step.opname and loaded == "self" else None
    return frozenset(found)


def _split_name(name: str) -> Path:
    """Split `net.layers[1].weight`, or nnx's `net['layers'][1]['weight']`, into `("net", "layers[1]", "weight")`."""
    name = re.sub(r"\.([0-9]+)\b", r"[\1]", re.sub(r"(?<=\])\.(raw_)?value$", "", name))
    head, dot, last = name.rpartition(".")
    return tuple(re.findall(r"(?:\[[^\]]*\]|[^.])+", head + dot + re.sub(r"\['(\w+)'\]", r".\1", last)))


def _instances_reading(stack: Stack, name: str) -> dict[int, Path]:
    """By depth, the instance that each of a stack's modules must be, given that they read the array of this name."""
    parts, found = _split_name(name), {}
    words = tuple(part.partition("[")[0] for part in parts)
    end = len(parts)
    for depth, module in reversed(list(enumerate(() if stack.is_linen else stack.modules))):
        # The longest chain of attributes that the module reads. A dict or a holder in between may add one more part.
        fits = [
            (stop - start, start)
            for stop in (end, end - 1)
            for start in range(1, stop)
            if words[start:stop] in module.members
        ]
        if fits:
            start = max(fits)[1]
            # A module that was called through another attribute does not own the array. It was passed it, or shares it.
            if not module.attribute or module.attribute.partition("[")[0] == words[start - 1]:
                found[depth], end = parts[:start], start
    return found


def _of_forward_op(placed: Placed) -> dict[int, Path]:
    """The instances of a backward op: those of the forward op, from the same frames, that read or made its operands."""
    for node in placed.operands:
        if len(node.users) <= MAX_NEIGHBOURS:
            for near in (node.users, [node] if isinstance(node, Placed) else []):
                twins = [each.instances for each in near if each.stack is placed.stack and not each.is_reversed]
                if twins and all(each == twins[0] for each in twins):
                    return dict(twins[0])
                if twins:
                    break
    return {}


def _fill_in(group: Sequence[Placed], depth: int) -> None:
    """Give an instance to the ops between those that have one. `group` has the ops of all calls at one site."""
    known = [index for index, placed in enumerate(group) if depth in placed.instances]
    for first, last in itertools.pairwise([-1, *known, len(group)]):
        gap = group[first + 1 : last]
        claims: dict[Placed, set[Path]] = collections.defaultdict(set)
        ends = [(group[i], sign) for i, sign in ((first, 1), (last, -1)) if 0 <= i < len(group)]
        is_one_call = len(ends) == 2 and ends[0][0].instances[depth] == ends[1][0].instances[depth]
        for end, sign in ends:
            for placed in gap if is_one_call else _same_call(end, gap[::sign], depth, sign):
                claims[placed].add(end.instances[depth])
        for placed in sorted(claims, key=lambda placed: placed.index):
            source = placed.operands[0]
            if len(claims[placed]) == 1:
                (placed.instances[depth],) = claims[placed]
            elif len(placed.operands) == 1 and isinstance(source, Placed) and source.stack is placed.stack:
                placed.instances |= source.instances


def _same_call(known: Placed, ops: Sequence[Placed], depth: int, sign: int) -> Iterator[Placed]:
    """The first of `ops` that are in the same call of a module as `known`. `sign` is -1 if `ops` run back in time.

    An op that jumps back in the module's code must be in the next call.
    """
    start = known.stack.modules[depth].frame
    for placed in ops:
        pairs = zip(known.stack.frames[start:], placed.stack.frames[start:], strict=False)
        steps = (new[1] - old[1] for old, new in itertools.takewhile(lambda pair: pair[0][0] is pair[1][0], pairs))
        is_again = placed.stack is known.stack and placed.op.name == known.op.name
        if is_again or sign * next(filter(None, steps), 0) < 0:
            return
        yield placed
