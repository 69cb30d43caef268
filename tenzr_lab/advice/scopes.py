"""A program as the rules look at it: each function's ops, with the op that makes each value and those that use it."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence

from tenzr_lab.compat import jaxprs
from tenzr_lab.program.evaluate import can_descend
from tenzr_lab.program.ir import Atom, Body, Op, shape_of
from tenzr_lab.program.program import Program

_WHILE_ROUNDS = 20  # A guess, since the values decide.


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    """The program's own ops, or those of one call of a jitted helper, of a loop's body or of a branch."""

    function: Program | Body
    outer: Scope | None = None
    around: Op | None = None
    """The op of `outer` that has this scope as a body."""

    @property
    def ops(self) -> Sequence[Op]:
        return self.function.ops

    @functools.cached_property
    def by_name(self) -> dict[str, list[Op]]:
        found = collections.defaultdict(list)
        for op in self.ops:
            found[op.name].append(op)
        return dict(found)

    @functools.cached_property
    def position(self) -> dict[Op, int]:
        return {op: index for index, op in enumerate(self.ops)}

    @functools.cached_property
    def producer(self) -> dict[Atom, Op]:
        return {value: op for op in self.ops for value in op.outputs}

    @functools.cached_property
    def _users(self) -> dict[Atom, list[Op]]:
        found = collections.defaultdict(list)
        for op in self.ops:
            if "transpose" not in op.name_stack.transforms:
                for atom in dict.fromkeys(op.inputs):
                    found[atom].append(op)
        return dict(found)

    @functools.cached_property
    def _results(self) -> frozenset[Atom]:
        return frozenset(self.function.results)

    def users(self, atom: Atom) -> Sequence[Op]:
        """The ops that read a value. Those of a backward pass do not count, since they follow the forward code."""
        return self._users.get(atom, ())

    def is_kept(self, atom: Atom) -> bool:
        """Whether the function returns a value for its own sake. A differentiated helper also returns residuals."""
        return atom in self._results and "jvp" not in self._outer_transforms

    def producer_of(self, atom: Atom, *names: str) -> Op | None:
        """The op that makes a value, if it has one of these names."""
        op = self.producer.get(atom)
        return op if op is not None and op.name in names else None

    def only_user(self, atom: Atom) -> Op | None:
        """The op that reads a value, if nothing else needs the value."""
        users = self.users(atom)
        return users[0] if len(users) == 1 and not self.is_kept(atom) else None

    def written(self, *names: str) -> Iterator[Op]:
        """The ops with these names that the user wrote, and that no backward pass derived."""
        for name in names:
            yield from (op for op in self.by_name.get(name, ()) if "transpose" not in self.transforms(op))

    @functools.cached_property
    def _outer_transforms(self) -> tuple[str, ...]:
        return () if self.outer is None or self.around is None else self.outer.transforms(self.around)

    def transforms(self, op: Op) -> tuple[str, ...]:
        """The transformations that an op ran under: any of `vmap`, `jvp` and `transpose`."""
        return self._outer_transforms + op.name_stack.transforms

    @property
    def is_loop_body(self) -> bool:
        return self.around is not None and self.around.call.primitive.name in ("scan", "while")

    @functools.cached_property
    def runs(self) -> float:
        """How many times the scope runs in one run of the program."""
        return 1.0 if self.outer is None or self.around is None else self.outer.runs * rounds_of(self.around)

    def freed(self, root: Op, others: Iterable[Op]) -> list[Op]:
        """`root`, and those of the other ops that nothing needs once it is replaced."""
        gone = {root}
        for op in sorted(set(others) - gone, key=self.position.__getitem__, reverse=True):
            if all(not self.is_kept(value) and gone.issuperset(self.users(value)) for value in op.outputs):
                gone.add(op)
        return list(gone)


def scopes_of(program: Program) -> list[Scope]:
    """The program's scope and every scope inside it, except those of JAX's own functions."""
    found = [Scope(program)]
    for scope in found:
        for op in scope.ops:
            if op.operator.bodies and can_descend(op) and not is_library_call(op):
                found += [Scope(body, scope, op) for body in op.operator.bodies]
    return found


def is_library_call(op: Op) -> bool:
    """Whether an op is a function of JAX's, such as `jnp.sort`, with none of the user's code inside."""
    if not op.is_call or jaxprs.is_jitted_by_user(op.call):
        return False
    return all(inner.source is None for inner in op.operator.bodies[0].ops)


def size_of(atom: Atom) -> int:
    return math.prod(shape_of(atom))


def rounds_of(op: Op) -> float:
    """How many times an op runs its body."""
    name = op.primitive
    if name == "scan":
        return op.call.params["length"]
    return _WHILE_ROUNDS if name == "while" else 1
