"""Finding the Python loop that recorded code is in, from the places that its JAX calls come from.

The place that JAX is called from steps back, or stays where it was, exactly when a loop goes round. That holds in any
function, and gives the ends of each iteration. JAX's own loops, as over a pytree's leaves, are not counted. Two
iterations count as alike if their calls have the same names and shapes.
"""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from types import CodeType, FrameType, ModuleType
from typing import Any

from tenzr_lab.capture.kinds import CallKind
from tenzr_lab.compat import dispatch, sources
from tenzr_lab.compat.jaxprs import Call
from tenzr_lab.compat.sources import CallSite
from tenzr_lab.introspect import bytecode, names, objects
from tenzr_lab.introspect.bytecode import instructions, loop_spans

FOLD_FROM = 64
"""A loop that goes round this often is folded: its program is one iteration. A shorter loop is usually unrolled."""
_LEAST_BATCHES = 8  # A shorter inner loop is taken to be over a model's layers, and not over batches.
_MAX_SHAPES = 16  # An iteration is typical if one in this many is like it, as with batches of a few lengths.
_MAX_SEARCHED = 100  # The search for a loop's jitted functions delays the cell, so it stops at this many objects.
_AVAL, _SHAPE, _NO_SHAPE = itertools.repeat("aval"), itertools.repeat("shape"), itertools.repeat(())
_MOVES = frozenset(
    "stage device_put convert_element_type copy slice dynamic_slice gather squeeze reshape broadcast_in_dim".split()  # noqa: SIM905
)


@dataclasses.dataclass(eq=False)
class Loop:
    """A Python loop, and what its iterations have done so far. Each time that the code enters it is one visit."""

    site: CallSite
    """The frames that lead to the loop. The last is the frame that loops."""
    span: range
    """The loop's bytecode offsets."""
    finished: int = 0
    """How many iterations are over."""
    start: int | None = None
    """The number of calls before the current iteration, unless that is the first of a visit."""
    first: int = 0
    """The number of calls before the loop."""
    visits: int = 1
    ops: int = 0
    """The ops of all the finished iterations."""
    last_ops: int = 0
    last_shape: int = 0
    shapes: Counter[int] = dataclasses.field(default_factory=Counter)
    is_typical: bool = False
    """True if the last iteration computed something, with the same calls as several of the others."""
    calls_jitted: bool = False
    length: int = 0
    """The number of calls in the last iteration."""
    last_work: int = 0
    most_work: int = 0
    """How many calls that compute something the last iteration made, and the most that any did."""
    earlier: int = 0
    """How many of the finished iterations were in earlier visits."""

    @property
    def code(self) -> CodeType:
        """The function or cell that has the loop."""
        return self.site[-1][0]

    @property
    def turns(self) -> int:
        """How many iterations have begun. The last one of each visit is never seen to finish."""
        return self.finished + self.visits

    @property
    def is_transformed(self) -> bool:
        """Whether the loop runs under `grad`, `vmap` or the like."""
        return any(sources.is_internal(code.co_filename) for code, _ in self.site)

    @property
    def outer_span(self) -> range:
        """The span of the loop around this one in the same function, or else this loop's own span."""
        around = (s for s in loop_spans(self.code) if self.span.start in s and len(s) > len(self.span) > 1)
        return next(around, self.span)

    @property
    def is_nested(self) -> bool:
        """Whether the loop is inside another loop, in any function."""
        is_called_in_one = any(offset in span for code, offset in self.site[:-1] for span in loop_spans(code))
        return is_called_in_one or self.outer_span != self.span

    def is_same(self, other: "Loop") -> bool:
        return self.span == other.span and len(self.site) == len(other.site) and self.contains(other.site)

    def adds_up_across(self, outer: "Loop") -> bool:
        """Whether this loop's iterations add up across those of the outer loop, as batches do across epochs.

        Such a loop calls a jitted function or does most of the work. A loop over a model's layers or parameters is
        instead a part of the outer iteration.
        """
        rounds = self.finished - self.earlier + 1
        is_transformed = any(sources.is_internal(code.co_filename) for code, _ in self.site[len(outer.site) :])
        if rounds < _LEAST_BATCHES or is_transformed:
            return False
        return self.calls_jitted or (not outer.calls_jitted and rounds * self.length >= 0.75 * outer.length)

    def contains(self, site: CallSite) -> bool:
        depth = len(self.site) - 1
        if len(site) <= depth or _first_difference(self.site[:depth], site) is not None:
            return False
        return site[depth][0] is self.site[depth][0] and site[depth][1] in self.span

    def encloses(self, other: "Loop") -> bool:
        return self.contains(other.site) and (len(other.site) > len(self.site) or len(other.span) < len(self.span))

    @property
    def line(self) -> int:
        """The loop's first line, in the file that has it."""
        first, stop = self.span.start, self.span.stop
        lines = (line for start, end, line in self.code.co_lines() if line and start < stop and end > first)
        return min(lines, default=self.code.co_firstlineno)


class LoopFinder:
    """Follows the loops that the code is in. Call `advance` before each JAX call.

    Most code has no long loop, so the calls are only listed, and not read, until the code has gone round many times.
    """

    def __init__(self) -> None:
        self.is_needed = False
        """Set this to have every call read at once, when even a short loop may have to be folded."""
        self._unread: list[Any] = []
        """The arguments of `_read` for each call. Tuples would be more work for the garbage collector."""
        self._rounds = 0
        self._is_round: dict[tuple[int, int], bool] = {}
        """Whether a loop went round between two sites, by their `id`s. `CallSites` keeps the sites alive."""
        self._loops: dict[object, Loop] = {}
        self._calls: list[int] = []
        """A hash of each call's name and shapes."""
        self._ops, self._work = [0], [0]
        self.sites: list[CallSite] = []
        """Where each call so far came from."""
        self._previous: CallSite = ()
        self._last_jitted = self._last_computed = -1
        self._last_round = 0

    @property
    def calls_since_a_round(self) -> int:
        return len(self._calls) - self._last_round

    def advance(
        self, call: Call, kind: CallKind, args: Sequence[Any], site: CallSite | None, inner: CallSite
    ) -> Loop | None:
        """The loop that has just finished an iteration, if that may matter. The sites are those of `CallSites.new`."""
        shapes = map(getattr, map(getattr, args, _AVAL, args), _SHAPE, _NO_SHAPE)  # An array's own `shape` runs Python.
        self._unread += call, kind, hash((*shapes,)), site, inner
        before = self.sites[-1] if self.sites else ()
        self.sites.append(inner or before)
        if not self.is_needed:
            if site is None:
                return None
            if (is_round := self._is_round.get(pair := (id(before), id(site)))) is None:
                is_round = self._is_round[pair] = _round_between(before, site) is not None
            self._rounds += is_round
            if not is_round or self._rounds < FOLD_FROM // 2:
                return None
        unread, self._unread = self._unread, []
        return [self._read(*each) for each in zip(*[iter(unread)] * 5, strict=True)][-1]

    def _read(self, call: Call, kind: CallKind, operands: int, site: CallSite | None, inner: CallSite) -> Loop | None:
        """Add a call to the loops that it is in. `operands` is a hash of the operands' shapes."""
        if (loop := self.went_round(site)) is not None:
            self._end_iteration(loop)
        name, params = call.primitive.name, call.params
        if kind.is_in_user_file:
            self._last_jitted = len(self._calls)
        if name not in _MOVES:
            self._last_computed = len(self._calls)
        results = params["jaxpr"].out_avals if name == "jit" else ()
        shapes = [getattr(aval, "shape", ()) for aval in results]
        asked = shape if type(shape := params.get("shape")) is tuple else None
        self._calls.append(hash((params["name"] if name == "jit" else name, kind.ops, operands, asked, *shapes)))
        self._ops.append(self._ops[-1] + kind.ops)
        self._previous = inner or self._previous
        is_fetching = bool(self._previous) and self._previous[-1][1] in _fetches(self._previous[-1][0])
        self._work.append(self._work[-1] + (name not in _MOVES and not is_fetching))
        return loop

    def went_round(self, site: CallSite | None) -> Loop | None:
        """The loop that has gone round since the call before, if one has. The call itself is not counted."""
        if site is None:
            return None
        found, self._previous = _round_between(self._previous, site), site
        if found is None:
            return None
        (*outer, (code, _)), span = found
        key = *((id(caller), offset) for caller, offset in outer), id(code), span
        return self._loops.setdefault(key, Loop(*found))

    def shape(self, start: int, stop: int) -> int:
        """A hash of the names and shapes of some calls."""
        return hash(tuple(self._calls[start:stop]))

    def gaps(self, loop: Loop) -> list[int]:
        """The shape of each run of calls between two visits to a loop."""
        runs = itertools.groupby(range(loop.first, len(self.sites)), lambda index: loop.contains(self.sites[index]))
        return [hash(tuple(self._calls[index] for index in run)) for is_inside, run in runs if not is_inside]

    def _end_iteration(self, loop: Loop) -> None:
        start = len(self._calls) - 1 if loop.start is None else loop.start
        while loop.start is None and start and loop.contains(self.sites[start - 1]):
            start -= 1
        loop.first = loop.first if loop.finished else start
        shape = loop.last_shape = self.shape(start, len(self._calls))
        loop.last_ops = self._ops[-1] - self._ops[start]
        loop.ops += loop.last_ops
        loop.last_work = self._work[-1] - self._work[start]
        loop.most_work = max(loop.most_work, loop.last_work)
        loop.finished += 1
        loop.shapes[shape] += 1
        # A loop that only slices the data is not folded, since the loop that matters comes after it.
        loop.is_typical = _MAX_SHAPES * loop.shapes[shape] >= loop.finished and self._last_computed >= start
        loop.calls_jitted |= self._last_jitted >= start
        loop.length = len(self._calls) - start
        loop.start = self._last_round = len(self._calls)
        for key, inner in list(self._loops.items()):
            if loop.encloses(inner):
                if not inner.adds_up_across(loop):
                    del self._loops[key]
                inner.visits += inner.start is not None
                inner.earlier, inner.start = inner.finished, None


def _round_between(before: CallSite, now: CallSite) -> tuple[CallSite, range] | None:
    """The site and the span of the loop that must have gone round between two calls, if there is one."""
    depth = None if before is now else _first_difference(before, now)
    if depth is None:
        depth = len(now) - 1 if len(now) <= len(before) else -1
    elif before[depth][0] is not now[depth][0] or before[depth][1] < now[depth][1]:
        return None
    # A function that is not in a loop of its own has been called again, by one further out.
    for index in range(depth, -1, -1):
        code, offset = now[index]
        if sources.is_internal(code.co_filename):
            return None
        span = next((s for s in loop_spans(code) if offset in s and before[index][1] in s), None)
        if span is not None or index == 0:
            # With no loop in any bytecode, it is one in C, as in `functools.reduce`.
            return now[: index + 1], span or range(offset, offset + 1)
    return None


def is_in_loop(site: CallSite) -> bool:
    """Whether a call is made from inside a loop, other than one of JAX's own."""
    return any(
        offset in span
        for code, offset in site
        if not sources.is_internal(code.co_filename)
        for span in loop_spans(code)
    )


def loop_variables(code: CodeType, offset: int) -> list[str]:
    """The variables of the `for` loops that an instruction is in, outermost first."""
    steps, found = instructions(code), []
    for index, step in enumerate(steps):
        if step.opname == "FOR_ITER" and step.offset < offset < step.argval:
            stores = itertools.takewhile(lambda s: s.opname.startswith(("STORE", "UNPACK", "EXT")), steps[index + 1 :])
            found += [name for store in stores for name in bytecode.stored_by(store)]
    return found


def jitted_functions(frame: FrameType, span: range) -> dict[str, str]:
    """The jitted functions that a loop or its helpers mention: the name of each, by its variable or attribute."""
    operands = (step.argval for step in instructions(frame.f_code) if step.offset in span)
    # From Python 3.13 on, one instruction may name two variables.
    words = {word for each in operands for word in (each if type(each) is tuple else [each]) if type(word) is str}

    def expand(_: str, value: Any) -> Iterable[objects.Named]:
        if objects.is_user_function(value):
            words.update(bytecode.words(value.__code__))
            return objects.variables_of(value)
        if dispatch.is_jitted(value) or issubclass(type(value), (list, dict)):
            return ()
        if type(value) is ModuleType:
            members = vars(value).items() if sources.is_user_file(vars(value).get("__file__") or "<frozen >") else ()
            return [(name, member) for name, member in members if name in words]
        attributes = ((path.lstrip("."), child) for path, child in objects.children(value))
        return [(name, member) for name, member in (*attributes, *vars(type(value)).items()) if name in words]

    roots = [(name, value) for name, value in names.of_frame(frame) if name in words]
    found = {}
    for variable, value in objects.walk(roots, expand, max_objects=_MAX_SEARCHED):
        if dispatch.is_jitted(value):
            name = vars(value).get("__name__", "<")
            found[variable] = variable if name.startswith("<") else name
    return found


def _first_difference(a: CallSite, b: CallSite) -> int | None:
    for index, (one, other) in enumerate(zip(a, b, strict=False)):
        if one[1] != other[1] or one[0] is not other[0]:
            return index
    return None


@functools.lru_cache(maxsize=1024)
def _fetches(code: CodeType) -> frozenset[int]:
    """The offsets at which a `for` loop asks for its next item. An iterator over an array slices it there."""
    return frozenset(step.offset for step in instructions(code) if step.opname in ("GET_ITER", "FOR_ITER"))
