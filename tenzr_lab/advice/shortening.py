"""Trying a few rounds of a loop that is too long to repeat.

The loop's header gets a call that cuts it short. Rules then edit that text like any other, so a `scan` that takes the
loop's place is as short. The calls are taken out again before any text is shown.
"""

import ast
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tenzr_lab.advice import syntax
from tenzr_lab.advice.guesses import guess_seconds
from tenzr_lab.advice.syntax import Edit, File, Site
from tenzr_lab.capture.record import Record
from tenzr_lab.program.ir import Op

_FIRST, _WHILE = "_tenzr_first", "_tenzr_while"
_LEAST_ROUNDS = 3
_PASSING_ON = ("enumerate", "zip", "tqdm")  # The cut goes on their arguments, so that the rules still see these calls.


def edits(records: Sequence[Record], share: float) -> tuple[list[Edit], str]:
    """The edits that cut the code's loop, if any, to about a share of its rounds, and a phrase for the rounds left."""
    record = max(records, key=lambda record: record.stretch.seconds)
    assert record.program is not None
    ops = record.program.ops
    costliest = max(ops, key=lambda op: guess_seconds([op]))
    loops, rounds = _statements_around(costliest), record.stretch.repeats
    if record.is_iteration:
        loops = [loop for loop in loops if all(loop in _statements_around(op) for op in (ops[0], ops[-1]))]
    else:
        loops, rounds = loops[-1:], sum(op.traceback == costliest.traceback for op in ops)
    kept = max(_LEAST_ROUNDS, int(rounds * share))
    headers = (getattr(loop.node, "iter", None) or getattr(loop.node, "test", None) for loop in loops)
    if not loops or kept >= rounds or any(node.lineno != node.end_lineno for node in headers if node):
        return [], ""
    found = [edit for loop in loops for edit in _cut(loop, kept if loop is loops[0] else 1)]
    return found, f"at most the first {kept:,} of its loop's {rounds:,} rounds"


def _statements_around(op: Op) -> list[Site]:
    return [loop for loop in syntax.loops_around(op) if isinstance(loop.node, ast.stmt)]


def _cut(loop: Site, rounds: int) -> Iterator[Edit]:
    if isinstance(loop.node, ast.While):
        test = loop.at(loop.node.test)
        yield Edit(test, f"{_WHILE}({test.text}, {rounds}, {loop.line})")
        return
    assert isinstance(loop.node, ast.For)
    pending = [loop.at(loop.node.iter)]
    for site in pending:
        arguments = getattr(site.node, "args", [])
        if site.callee in _PASSING_ON or (site.callee in ("range", "trange") and len(arguments) == 1):
            pending += map(site.at, arguments if site.callee == "zip" else arguments[:1])
        else:
            yield Edit(site, f"{_FIRST}({site.text}, {rounds})")


def functions(counts: Counter[int]) -> dict[str, Callable[..., Any]]:
    """The functions that the edits call. `counts` has the rounds of each `while`; clear it before each run."""

    def first(items: Any, rounds: int) -> Any:
        if hasattr(items, "__index__") and not getattr(items, "ndim", 0):
            return min(items, rounds)
        is_sequence = isinstance(items, (range, list, tuple)) or hasattr(items, "shape")
        return items[:rounds] if is_sequence else itertools.islice(items, rounds)

    def goes_on(condition: Any, rounds: int, line: int) -> Any:
        counts[line] += 1
        return counts[line] <= rounds and condition

    return {_FIRST: first, _WHILE: goes_on}


def in_full(text: str) -> str:
    """Some code without the calls that cut its loops short."""
    while _FIRST in text or _WHILE in text:
        file = File("", text)
        call = next(site for node in file.parents if (site := Site(file, node)).callee in (_FIRST, _WHILE))
        text = syntax.edited(file, [syntax.replacing(call, syntax.positional(call)[0])])
    return text
