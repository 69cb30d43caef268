"""Why a lookup missed: how it differs from the closest earlier one, in program order and in the user's names."""

import contextlib
import difflib
import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tenzr_lab.cache.conditions import OPTIONS, RULE
from tenzr_lab.cache.outline import InputOutline, KeyPart, OpOutline, Outline, Shape, key_part
from tenzr_lab.compat.settings import default
from tenzr_lab.units import count, listing

MODULE_TEXT = "the StableHLO"
_MAX_CHANGES = 3  # Further changes are only counted.
_ROOM = 80  # A reason shares its line with the counts. Past this length, further changes are named without values.
_RELATED = 0.5  # The share of ops that two programs from different cells must have in common.
_ALIKE = 0.85  # The likeness that two programs need if none of their outputs has the same name.
_LEAST_OPS = 3  # Shorter programs have the same ops by chance.
_SHORTLIST = 8  # The most earlier lookups that are compared op by op, which is slow.
_MAX_MATCHED = 400**2  # Matching is quadratic. Two longer stretches count as one replacing the other.
# JAX adds these as the operands' types require.
_CASTS = frozenset({"convert_element_type", "broadcast_in_dim", "reshape", "squeeze"})
# Parameters that follow from the operands' sizes.
_SIZE_PARAMETER = re.compile("size|indices|length|padding|shape|window|reps")
_AXIS_PARAMETER = re.compile("axes|axis|permutation|contract|^dimension$")
# What a learner calls the parameters whose own names say nothing.
_PARAMETER_WORDS = {
    "y": "exponent",
    "contract": "summed axes",
    "batch": "batch axes",
    "dimension": "axis",
    "dimensions": "axes",
    "new_dtype": "dtype",
    "new_sizes": "shape",
}


class _Change(NamedTuple):
    """One difference between two programs: `a number changed`, `0.25 → 0.75` and ` (line 1)`."""

    what: str
    values: str = ""
    where: str = ""

    def __str__(self) -> str:
        return f"{self.what}, {self.values}{self.where}" if self.values else self.what + self.where


def explain(new: Outline, earlier: Sequence[Outline]) -> str:
    """The reason for a miss. `earlier` is ordered from the least to the most recently used."""
    scored = [(_likeness(old, new), age, old) for age, old in enumerate(earlier)]
    related = sorted((item for item in scored if item[0] >= _RELATED), key=lambda item: item[:2], reverse=True)
    if not related:
        return "first seen"
    closest = [old for likeness, _, old in related[:_SHORTLIST] if likeness == related[0][0]]
    candidates = ((_differences(old, new), _type_distance(old, new)) for old in closest)
    return _in_a_line(min(candidates, key=lambda item: (len(item[0]), item[1]))[0])


def _in_a_line(changes: Sequence[_Change]) -> str:
    """The first change in full, and as much of the others as there is room for."""
    said = [str(changes[0])]
    for change in changes[1:_MAX_CHANGES]:
        fitting = [text for text in (str(change), change.what) if len("; ".join([*said, text])) <= _ROOM]
        if not fitting:
            break
        said.append(fitting[0])
    rest = len(changes) - len(said)
    return "; ".join([*said, count(rest, "more change")] if rest else said)


def _type_distance(old: Outline, new: Outline) -> int:
    """The number of dtypes and shapes that differ between the inputs of two programs."""
    pairs = zip(old.inputs, new.inputs, strict=False)
    return sum(a != b for x, y in pairs for a, b in zip(x.type.text.split("["), y.type.text.split("["), strict=False))


def _likeness(old: Outline, new: Outline) -> float:
    """A score for how likely `new` is an edit of `old`. From `_RELATED` up, a miss is explained against `old`.

    It is mostly the share of ops in common. A lookup from the same cell or function scores above any other. A function
    with a new name is unrelated. So is another cell, unless it shares an input, an output and half of its ops with
    this one, or a variable and nearly all of its ops.
    """
    total = len(old.ops) + len(new.ops)
    shared = 2 * (old.op_counts & new.op_counts).total() / total if total else 1.0
    if new.origin and old.origin == new.origin:
        return shared + 1.0
    if new.functions and old.functions and new.functions.isdisjoint(old.functions):
        return 0.0
    is_named = any(side.origin.startswith("function") and "<lambda>" not in side.origin for side in (old, new))
    if is_named and not (old.op_counts == new.op_counts and old.functions == new.functions):
        return 0.0  # A function keeps its origin when it is edited, so this is another.
    is_cell = not any(name.startswith("result") for name in new.outputs)
    common = {name for name in old.names & new.names if not name.startswith(("<", "result"))}
    if is_cell and not common:
        return 0.0
    is_as_long = abs(old.own_ops - new.own_ops) <= (1 if shared else 0)
    if old.names == new.names and is_as_long and new.functions <= old.functions:
        return (max(shared, _RELATED) if is_cell else shared) + 0.01  # An edit, which wins a tie.
    if len(old.inputs) != len(new.inputs) and old.names.isdisjoint(new.names):
        return 0.0
    if not is_cell:
        return shared if shared >= _ALIKE else 0.0
    # Many cells assign to one `y` or read one `x`. An edit keeps both, or else nearly all of its ops.
    has_input = any(item.name in common for item in new.inputs) or not (old.inputs and new.inputs)
    if has_input and not common.isdisjoint(new.outputs):
        return shared
    return shared if shared >= _ALIKE and (len(new.ops) >= _LEAST_OPS or not has_input) else 0.0


def _differences(old: Outline, new: Outline) -> list[_Change]:
    comparison = _Comparison(old, new)
    comparison.compare(old.ops[: old.own_ops], new.ops[: new.own_ops])
    found = comparison.causes
    if len(old.outputs) != len(new.outputs):
        found += _added_or_removed("output", old.outputs, new.outputs)
    return list(dict.fromkeys(found or comparison.lesser[:1] or [_Change("the same ops are arranged differently")]))


def _added_or_removed(noun: str, old: Sequence[str], new: Sequence[str]) -> list[_Change]:
    """The inputs or outputs that only one side has. If others were renamed as well, only their number is told."""
    verb, more, fewer = ("added", new, old) if len(new) > len(old) else ("removed", old, new)
    names, number = [name for name in more if name not in fewer], len(more) - len(fewer)
    is_named = len(names) == number and not any(name.startswith("<") for name in names)
    if number == 1:
        return [_Change(f"{noun} {names[0]} was {verb}" if is_named else f"an {noun} was {verb}")]
    return [_Change(f"{number:,} {noun}s were {verb}", listing(names, 2) if is_named else "")]


def _changed(old: Mapping[str, KeyPart], new: Mapping[str, KeyPart]) -> Iterator[_Change]:
    """A change for each setting or option that differs."""
    for name in {**old, **new}:
        before, after = old.get(name) or _unchanged(name), new.get(name) or _unchanged(name)
        is_implied = name == "compiler revision" and old.get("compiler") != new.get("compiler")
        if before.exact != after.exact and not is_implied:
            is_digest = name in (OPTIONS, MODULE_TEXT)
            yield _Change(f"{name} changed", "" if is_digest else f"{before.text} → {after.text}")


def _unchanged(name: str) -> KeyPart:
    """The value of a setting or a rule that a key does not mention."""
    if (usual := default(name)) is not None:
        return key_part(usual)
    return KeyPart("original" if name.startswith(RULE) else "unset", "")


def _new_type(name: str, old: str, new: str, where: str = "") -> _Change:
    """The change from one type such as `f32[8,64]` to another. It says whether the dtype or the shape is new."""
    (dtype, _, shape), (new_dtype, _, new_shape) = (text.removeprefix("weak ").partition("[") for text in (old, new))
    has_new_shape = shape.partition("]")[0] != new_shape.partition("]")[0]
    aspects = [aspect for aspect, is_new in (("shape", has_new_shape), ("dtype", dtype != new_dtype)) if is_new]
    aspect = " and ".join(aspects) if aspects and ", " not in old + new else "type"
    return _Change(f"{name} changed {aspect}", f"{old} → {new}", where)


def _paired(old: Sequence[InputOutline], new: Sequence[InputOutline]) -> list[tuple[InputOutline, InputOutline]]:
    """Each new input with its old one: by name, and the rest in order if no input was added or removed."""
    known, names = {item.name: item for item in old}, {item.name for item in new}
    others = iter([item for item in old if item.name not in names] if len(old) == len(new) else ())
    pairs = ((known.get(item.name) or next(others, None), item) for item in new)
    return [(before, after) for before, after in pairs if before is not None]


def _input_changes(old: Sequence[InputOutline], new: Sequence[InputOutline]) -> Iterator[_Change]:
    if len(old) != len(new):
        yield from _added_or_removed("input", [item.name for item in old], [item.name for item in new])
    for before, after in _paired(old, new):
        name = "an input" if after.name.startswith("<") else after.name
        if before.type.text != after.type.text and before.name != after.name and name == after.name:
            yield _Change(f"{name} replaced another input", f"{before.type.text} → {after.type.text}")
        elif before.type.text != after.type.text:
            yield _new_type(name, before.type.text, after.type.text)
        if before.placement.text != after.placement.text:
            yield _new_placement(name, before.placement.text, after.placement.text)
        elif before.type.text == after.type.text and before[1:] != after[1:]:
            yield _Change(f"{name} changed mesh, memory kind or layout")


def _new_placement(name: str, old: str, new: str) -> _Change:
    """The part that changed between two texts such as `committed to cpu:0–3 as P('d',) with the layout (1, 0)`."""
    for separator, aspect in ((" with the layout ", "layout"), (" as ", "sharding")):
        (start, _, was), (new_start, _, now) = old.partition(separator), new.partition(separator)
        if start == new_start:
            return _Change(f"{name} changed {aspect}", f"{was or 'default'} → {now or 'default'}")
    if old.startswith("committed") and new.startswith("committed"):
        return _Change(f"{name} changed device", f"{old} → {new}".replace("committed to ", ""))
    return _Change(f"{name} changed placement", f"{old} → {new}")


Ops = Sequence[OpOutline]


class _Comparison:
    """Goes through two programs in order, and separates the causes from the changes that only follow from them.

    A new shape changes every result after it, and brings new numbers, such as the divisor of a mean.
    """

    def __init__(self, old: Outline, new: Outline) -> None:
        self.causes = [*_input_changes(old.inputs, new.inputs), *_changed(old.settings, new.settings)]
        self.lesser: list[_Change] = []
        """Changes that are worth naming only if there is no cause, such as those inside a library's function."""
        self._sizes: set[tuple[float, float]] = set()  # Each number that the changes so far account for, old and new.
        self._compared: set[tuple[str, str]] = set()
        self._has_new_types = False
        for before, after in _paired(old.inputs, new.inputs):
            if before.type.text != after.type.text:
                self._learn([before.shape], [after.shape])

    def compare(self, old: Ops, new: Ops) -> None:
        stretches = list(_aligned(old, new))
        for index, (gone, come) in enumerate(stretches):
            if _is_pair(gone, come):
                self._compare_op(gone[0], come[0], (stretches[later] for later in range(index, len(stretches))))
                continue
            is_cast = self._has_new_types and all(op.name in _CASTS for op in (*gone, *come))
            self._add(_replacement(gone, come), is_cause=not is_cast and any(op.where for op in (*gone, *come)))

    def _add(self, change: _Change, *, is_cause: bool) -> None:
        (self.causes if is_cause else self.lesser).append(change)

    def _learn(self, old: Sequence[Shape], new: Sequence[Shape]) -> None:
        """Note the sizes that changed with these shapes: those of up to three axes together, and of the whole."""
        self._has_new_types = True
        for before, after in zip(old, new, strict=False):
            if before == after:
                continue
            axes = range(len(before)) if len(before) == len(after) else range(0)
            groups = [group for length in (1, 2, 3) for group in itertools.combinations(axes, length)]
            sizes = [(math.prod(before[i] for i in group), math.prod(after[i] for i in group)) for group in groups]
            self._sizes.update(sizes, [(math.prod(before), math.prod(after))])

    def _is_a_size(self, old: str, new: str) -> bool:
        """Whether two literals are sizes that changed, or the last indices that go with them."""
        with contextlib.suppress(ValueError):
            steps = (0, 1) if new.isdigit() else (0,)
            return any((float(old) + step, float(new) + step) in self._sizes for step in steps)
        return False

    def _compare_op(self, old: OpOutline, new: OpOutline, rest: Iterator[tuple[Ops, Ops]]) -> None:
        """Compare an op with its counterpart. `rest` has this pair and all that come after it."""
        has_new_operands, known = old.operands != new.operands, len(self.causes)
        is_resized = has_new_operands or old.result != new.result
        is_users = bool(new.where)
        if old.digest != new.digest:
            for change in _changed(old.settings, new.settings):
                is_known = any(change.what in cause.what for cause in self.causes)
                self._add(change._replace(where=new.where), is_cause=not is_known)
            for name in {**old.attributes, **new.attributes}:
                was, now = old.attributes.get(name, "unset"), new.attributes.get(name, "unset")
                # An operand of another rank has other axes.
                has_new_rank = old.operands.count(",") != new.operands.count(",") or new.name in _CASTS
                follows = is_resized and (has_new_rank or _SIZE_PARAMETER.search(name))
                if was != now:
                    self._add(_new_parameter(old, new, name, f"{was} → {now}"), is_cause=is_users and not follows)
        if old.result != new.result:
            is_said = len(self.causes) > known and any(map(_AXIS_PARAMETER.search, new.attributes))
            if not (has_new_operands or is_said or (new.bodies and old.label != new.label)):
                self._add(_new_result(old, new, rest), is_cause=is_users and not self._follows(old, new))
            self._learn(old.shapes, new.shapes)
        self._compare_constants(old, new)
        if old.digest != new.digest:
            self._compare_bodies(old, new)

    def _follows(self, old: OpOutline, new: OpOutline) -> bool:
        """Whether earlier changes account for a result's new type, as they do for that of `zeros_like`."""
        pairs = list(zip(old.shapes, new.shapes, strict=False))
        if not self._has_new_types or any(len(a) != len(b) for a, b in pairs):
            return self._has_new_types
        return all(x == y or (x, y) in self._sizes for a, b in pairs for x, y in zip(a, b, strict=True))

    def _compare_constants(self, old: OpOutline, new: OpOutline) -> None:
        if len(old.constants) != len(new.constants):
            self._add(_Change(f"{new.label} has other operands", "", new.where), is_cause=bool(new.where))
            return
        has_same_dtypes = re.sub(r"\[.*?\]", "", old.operands) == re.sub(r"\[.*?\]", "", new.operands)
        for before, after in zip(old.constants, new.constants, strict=True):
            is_array = after.text.startswith("constant")
            if before.text != after.text:
                what = "a constant changed" if is_array else "a number changed"
                change = _Change(what, f"{before.text} → {after.text}".replace("constant ", ""), new.where)
                is_cause = not self._is_a_size(before.text, after.text) and not (is_array and self._has_new_types)
                is_cause &= has_same_dtypes or not _is_rounding(before.text, after.text)
            elif before.exact != after.exact:
                what = f"a {after.text} has new values" if is_array else f"the number {after.text} changed type or bits"
                change, is_cause = _Change(what, "", new.where), has_same_dtypes or not self._has_new_types
            else:
                continue
            self._add(change, is_cause=is_cause and bool(new.where))

    def _compare_bodies(self, old: OpOutline, new: OpOutline) -> None:
        if not new.bodies:
            self.lesser.append(_Change(f"{new.name} holds a different callback or object", "", new.where))
        elif old.label != new.label and new.where:
            self.causes.append(_replacement([old], [new]))
        elif (old.digest, new.digest) not in self._compared:
            self._compared.add((old.digest, new.digest))
            first = len(self.lesser)
            for before, after in itertools.zip_longest(old.bodies, new.bodies, fillvalue=()):
                self.compare(before, after)
            if len(self.lesser) > first and not (where := self.lesser[first].where).endswith(")"):
                self.lesser[first] = self.lesser[first]._replace(where=f"{where} in {new.label}{new.where}")


def _is_rounding(old: str, new: str) -> bool:
    """Whether two literals may be one number in two dtypes."""
    with contextlib.suppress(ValueError):
        return math.isclose(float(old), float(new), rel_tol=0.01)
    return True


def _new_parameter(old: OpOutline, new: OpOutline, name: str, values: str) -> _Change:
    if new.name == "slice":  # Its start, limit and strides are one thing to the user.
        return _Change("a slice changed", f"{_subscript(old)} → {_subscript(new)}", new.where)
    return _Change(f"{new.name} changed its {_PARAMETER_WORDS.get(name, name.replace('_', ' '))}", values, new.where)


def _subscript(op: OpOutline) -> str:
    """A slice as it is written in Python, such as `[2:8:2]`. The last axes are left out if it takes them whole."""
    texts = [op.attributes.get(name, "") for name in ("start_indices", "limit_indices", "strides")]
    starts, limits, strides = (re.findall(r"\d+", text) for text in texts)
    sizes = re.findall(r"\d+", op.operands.partition("[")[2])
    axes = [
        ":" if (start, limit, stride) == ("0", size, "1") else f"{start}:{limit}:{stride}".removesuffix(":1")
        for start, limit, stride, size in zip(starts, limits, strides or ["1"] * len(starts), sizes, strict=False)
    ]
    return f"[{', '.join(axes).rstrip(':, ') or ':'}]"


def _new_result(old: OpOutline, new: OpOutline, rest: Iterator[tuple[Ops, Ops]]) -> _Change:
    """The change in a result's type. It names the variable that the line assigns, if that changed too."""
    pairs = ((gone[0], come[0]) for gone, come in rest if _is_pair(gone, come))
    for before, after in itertools.takewhile(lambda pair: pair[1].where == new.where, pairs):
        if after.variable and before.result != after.result:
            return _new_type(after.variable, before.result, after.result, after.where)
    was, now = (listing(op.result.split(", "), 2) for op in (old, new))
    if was == now:  # They differ further on.
        pairs_of_types = itertools.zip_longest(old.result.split(", "), new.result.split(", "), fillvalue="none")
        was, now = next(pair for pair in pairs_of_types if pair[0] != pair[1])
    return _new_type(f"the result of {new.label}", was, now, new.where)


def _replacement(gone: Ops, come: Ops) -> _Change:
    def some(ops: Ops) -> str:
        labels = list(dict.fromkeys(op.label for op in ops))
        return ", ".join([*labels[:2], "…"] if len(labels) > 2 else labels)

    where = come[0].where if come else ""
    if gone and come:
        what = "an op changed" if len(gone) == len(come) == 1 else "some ops changed"
        return _Change(what, f"{some(gone)} → {some(come)}", where)
    ops = gone or come
    number = "an op was" if len(ops) == 1 else f"{sum(op.size for op in ops):,} ops were"
    return _Change(f"{number} {'added' if come else 'removed'}", some(ops), where)


def _is_pair(old: Ops, new: Ops) -> bool:
    return len(old) == len(new) == 1 and old[0].name == new[0].name


# Two ways to tell that ops are counterparts, the stricter first.
_IDENTITIES: tuple[Callable[[OpOutline], Hashable], ...] = (
    lambda op: (op.label, *(constant.text for constant in op.constants)),
    lambda op: op.name,
)


def _aligned(old: Ops, new: Ops, level: int = 0) -> Iterator[tuple[Ops, Ops]]:
    """Each op with its counterpart, and the stretches that have none. Ops with the same literals are paired first."""
    if [op.name for op in old] == [op.name for op in new]:
        yield from (([before], [after]) for before, after in zip(old, new, strict=True))
    elif not old or not new or level == len(_IDENTITIES):
        yield old, new
    else:
        a, b = ([*map(_IDENTITIES[level], ops)] for ops in (old, new))
        start = _common_length(a, b)
        end = _common_length(a[start:][::-1], b[start:][::-1])
        a, b = a[start : len(a) - end], b[start : len(b) - end]
        if len(a) * len(b) > _MAX_MATCHED:
            blocks = [(0, len(a), 0, len(b))]
        else:
            blocks = [block[1:] for block in difflib.SequenceMatcher(None, a, b, autojunk=False).get_opcodes()]
        yield from _aligned(old[:start], new[:start], level + 1)
        for i, j, k, m in blocks:
            yield from _aligned(old[start + i : start + j], new[start + k : start + m], level + 1)
        yield from _aligned(old[len(old) - end :], new[len(new) - end :], level + 1)


def _common_length(a: Sequence[Hashable], b: Sequence[Hashable]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False)))
