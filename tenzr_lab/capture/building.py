"""Turning a tape's entries into ops and programs, or taking those of the last run if its entries were the same."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from tenzr_lab import memos
from tenzr_lab.compat import arrays, bodies, describe, jaxprs, sources
from tenzr_lab.compat.jaxprs import Call
from tenzr_lab.program.builder import Builder, Number
from tenzr_lab.program.ir import Atom, Constant, Op, Step, Value, count_ops
from tenzr_lab.program.source import Place

_MAX_STACKS = 5000  # Code that calls `exec` or reloads a module has new stacks on each run, which would pile up.
_Made = TypeVar("_Made")


class InputOperand(NamedTuple):
    number: int
    aval: arrays.Aval
    placement: Any


Operand = int | InputOperand | Number | Constant
"""An `int` is the number of an earlier result."""


class Entry(NamedTuple):
    """One call on a tape. The garbage collector visits every container that a run keeps, so an entry has few."""

    call: Call
    operands: tuple[Operand, ...]
    first: int
    stop: int
    """The call's results have the numbers from `first` up to `stop`."""
    stack: sources.Traceback
    info: sources.SourceInfo
    as_made: Callable[[], Call] | None
    """If `call` is the copy that `for_the_program` made, this returns the original, while JAX still has it."""

    @property
    def place(self) -> Place:
        return Place(self.stack, self.info)


def for_the_program(call: Call) -> Call:
    """The call without its debug prints, in a form that cannot change and that keeps nothing of the user's alive."""
    return bodies.copy_of(bodies.freeze_call(call, mute=True))


Signature = tuple[Any, ...]
"""All that an entry's ops are made from. The last two items are the results' types and the program's call."""


def signatures(entries: Sequence[Entry], types: Sequence[arrays.Aval]) -> list[Signature]:
    """The signature of each entry. `types` has the type of each result, by its number."""
    copies: dict[jaxprs.Jaxpr, jaxprs.Jaxpr] = {}
    found = []
    for call, operands, first, stop, stack, info, as_made in entries:
        if as_made is None and (jaxpr := call.params.get("jaxpr")) is not None:
            if jaxpr not in copies:
                copies[jaxpr] = for_the_program(call).params["jaxpr"]
            call = jaxprs.with_body(call, copies[jaxpr])
        names = info.name_stack.stack
        # The classes are compared first. `==` fails on an array, and confuses 1 with True and a scope with a transform.
        classes = [*map(type, call.params.values()), *map(type, names)]
        found.append((classes, stack, info.traceback, names, operands, types[first:stop], call))
    return found


class BuiltTape:
    """The ops of a tape's entries. It holds none of the code's arrays, so a later run can use it."""

    def __init__(self) -> None:
        self.signatures: list[Signature] = []
        self.values: dict[int, Value] = {}
        """Each input and result, by its number."""
        self.steps: list[Step] = []
        """One for each entry."""
        self.counts = [0]
        """How many ops count towards the limit, before the first entry and after each."""
        self.atoms: dict[Atom, Atom] = {}
        """For each result of a step, the atom that stands for it among the ops."""
        self._builder, self._ends = Builder(), [0]
        self._called: set[str] = set()
        self._latest: dict[str, tuple[object, Any]] = {}

    @property
    def ops(self) -> list[Op]:
        return self._builder.ops

    def add(self, entry: Entry, signature: Signature) -> None:
        operands, place = tuple([self._atom(operand) for operand in entry.operands]), entry.place
        *_, types, call = signature
        results = tuple([Value("", aval) for aval in types])
        given = [self.atoms.get(atom, atom) for atom in operands]
        atoms = self._builder.add(call, given, types, place.source, place.traceback, place.name_stack)
        self.atoms.update(zip(results, atoms, strict=True))
        self.values.update(enumerate(results, entry.first))
        self.signatures.append(signature)
        self.steps.append(Step(call, operands, results))
        self.counts.append(self.counts[-1] + sum(map(self._weight, self.ops[self._ends[-1] :])))
        self._ends.append(len(self.ops))

    def _atom(self, operand: Operand) -> Atom:
        if isinstance(operand, int):
            return self.values[operand]
        if isinstance(operand, InputOperand):
            return self.values.setdefault(operand.number, Value("", operand.aval, operand.placement))
        return operand.as_constant() if isinstance(operand, Number) else operand

    def _weight(self, op: Op) -> int:
        """How much an op counts towards `--max-ops`.

        A function's first call counts as one, so that a large model can be recorded. Later calls count in full, since
        XLA compiles each copy: a training loop would take it minutes.
        """
        if op.operator.digest in self._called:
            return max(1, count_ops([op]))
        if op.operator.bodies:
            self._called.add(op.operator.digest)
        return 1

    def cut(self, entries: int) -> None:
        """Keep only the first entries. No more are added after that."""
        if entries < len(self.signatures):
            del self.ops[self._ends[entries] :], self._ends[entries + 1 :], self.counts[entries + 1 :]
            del self.signatures[entries:], self.steps[entries:]

    def once(self, what: str, given: object, make: Callable[[], _Made]) -> _Made:
        """Call `make`, unless the last call for `what` had an equal `given`: all that it needs besides the entries.

        Each run makes its `given` anew, so `memos.by_identity` would never find it.
        """
        if (latest := self._latest.get(what)) is None or latest[0] != given:
            latest = self._latest[what] = given, make()
        return latest[1]

    @functools.cached_property
    def can_be_reused(self) -> bool:
        """Whether equal signatures are sure to mean the same ops, and the ops are cheap to keep."""
        calls = [step.call for step in self.steps]
        if not all(describe.is_jax_primitive(call.primitive) and jaxprs.has_fixed_params(call) for call in calls):
            return False
        if not all(op.operator.is_portable and not op.operator.effects for op in self.ops):
            return False
        return not any(map(holds_arrays, {body for call in calls for body in jaxprs.nested(call.params)}))


@memos.by_identity
def holds_arrays(jaxpr: jaxprs.Jaxpr) -> bool:
    """Whether any constant in a jaxpr, at any depth, is more than a number on the host."""
    return jaxprs.holds(jaxpr, lambda data: arrays.is_device_array(data) or bool(getattr(data, "shape", ())))


@dataclasses.dataclass
class LastRun:
    """The stacks and the tapes of a run, which save work in the next run of the same code."""

    stacks: sources.Entries = dataclasses.field(default_factory=dict)
    tapes: Sequence[BuiltTape] = ()


_last_runs = memos.Table[LastRun](8)  # Enough for the few cells that a user is working on.


def last_run(file: str, line: int | None) -> LastRun:
    """The last run of the block at this line of `file`, or with no line, of the cell."""
    if (found := _last_runs.get((file, line))) is None or len(found.stacks) > _MAX_STACKS:
        _last_runs.put((file, line), found := LastRun())
    return found
