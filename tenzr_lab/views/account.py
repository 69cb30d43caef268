"""Where a cell's time went: the first screen's line with a bar, and a table in the Time tab."""

import collections
from collections.abc import Iterable, Sequence

import jax.numpy as jnp

from tenzr_lab import units
from tenzr_lab.analysis.costs.account import EARLIER_WORK, Account, AccountRow, SlowStageLines
from tenzr_lab.recompiles.findings import Total
from tenzr_lab.views.page import Bar, Content, Share, Table

_COMPILING, _TRACING, _RUNNING = "139, 122, 216", "196, 150, 220", "59, 130, 246"
_WAITING, _PYTHON, _RECORDING = "125, 190, 235", "45, 170, 160", "150, 150, 155"
_STAGES = ("trace", "lower", "compile", "load")
_MAX_ROWS = 20
# The bar has one line, so it leaves out a share under the first, and names no function for one under the second.
_WORTH_NAMING, _WORTH_A_FUNCTION = 0.02, 0.1
_NEARLY_ALL = 0.9  # A function with less of a phase's time would get the blame for that of the others.
_MAX_NAME = 24
_CAPTION = (
    "Compiling has three stages: trace, lower and backend compile. grad and vmap trace too. Running is the time that "
    "Python spent waiting for the device, at the line that waited, and what the device ran after the last line. "
    "Waits and long loops are sampled every few milliseconds. report.account has every row."
)


def bar(account: Account | None, compiles: Sequence[Total]) -> Bar | None:
    """The first screen's line: the code's time until the device had finished its work."""
    if account is None or (total := _seconds(entries := _of_the_code(account))) <= 0:
        return None

    def of(*phases: str) -> list[AccountRow]:
        return [entry for entry in entries if entry.phase in phases and entry.function != EARLIER_WORK]

    def named(verb: str, rows: Sequence[AccountRow], seconds: float) -> str:
        return f"{verb} {_main_function(rows)}".strip() if seconds >= total * _WORTH_A_FUNCTION else verb

    compiling, compile_seconds = _compiling(compiles, of(*_STAGES))
    tracing = _seconds(of(*_STAGES)) - compile_seconds
    compiled = {each.function for each in compiles}
    traced = [entry for entry in of("trace") if entry.function not in compiled]
    pieces = [
        (compiling, compile_seconds, _COMPILING),
        (named("tracing", traced, tracing), tracing, _TRACING),
        (named("running", of("run"), _seconds(of("run"))), _seconds(of("run")), _RUNNING),
        (f"waiting for {EARLIER_WORK}", _seconds(e for e in entries if e.function == EARLIER_WORK), _WAITING),
        ("Python", _seconds(of("python")), _PYTHON),
        ("recording", _seconds(of("workbench")), _RECORDING),
    ]
    shares = [
        Share(f"{label} {units.seconds(seconds)}", min(1.0, seconds / total), colour)
        for label, seconds, colour in sorted(pieces, key=lambda piece: -piece[1])
        if seconds >= total * _WORTH_NAMING
    ]
    least = "" if account.is_finished else "at least "
    return Bar(f"{account.subject} took {least}{units.seconds(total)}", shares, _afterwards(account))


def _afterwards(account: Account) -> str:
    """The sentences on the time that passed after the code's last line."""
    if not account.is_finished:
        return "The device had not finished when this report was made."
    total = _seconds(entries := _of_the_code(account))
    late = _seconds(entry for entry in entries if entry.is_after)
    early = f"Python returned after {units.seconds(total - late)}. " if late >= total * _WORTH_A_FUNCTION else ""
    return f"{early}When the code had run, this report took another {units.seconds(_seconds(account.entries) - total)}."


def _of_the_code(account: Account) -> list[AccountRow]:
    """The entries without the time that the report itself took afterwards."""
    return [entry for entry in account.entries if not (entry.is_after and entry.phase == "workbench")]


def _compiling(compiles: Sequence[Total], stages: Sequence[AccountRow]) -> tuple[str, float]:
    """The label and the seconds of all compiles. Like every compile time, this covers tracing and lowering too."""
    # The workbench itself compiles for `tz.explore`, where JAX compiles nothing, and for `tz.jit`, which is sampled.
    if compiles:
        own = [entry for entry in stages if entry.phase == "compile" and entry.count is None]
    else:
        own = [entry for entry in stages if entry.phase != "trace"]
    seconds = _seconds(own) + sum(total.seconds for total in compiles)
    longest = max(compiles, key=lambda total: total.seconds, default=None)
    if longest is None or _seconds(own) >= seconds * _NEARLY_ALL:
        return f"compiling {_main_function(own)}".strip(), seconds
    if not own and not any(total.compiles for total in compiles):
        return "loading from JAX's disk cache", seconds
    if longest.function is None or not longest.compiles or longest.seconds < seconds * _NEARLY_ALL:
        return "compiling", seconds
    times = f" ×{longest.compiles:,}" if longest.compiles > 1 else ""
    return f"compiling {units.clip(longest.function, _MAX_NAME)}{times}", seconds


def _seconds(entries: Iterable[AccountRow]) -> float:
    return sum(entry.seconds for entry in entries)


def _main_function(entries: Sequence[AccountRow]) -> str:
    """The function with nearly all of the time; empty if there is none, or if a user would not know its name."""
    spent: dict[str, float] = collections.defaultdict(float)
    for entry in entries:
        spent[_as_written(entry.function)] += entry.seconds
    name = max(spent, key=spent.__getitem__, default="")
    is_named = spent[name] >= _NEARLY_ALL * _seconds(entries) and not name.startswith(("_", "<"))
    return units.clip(name, _MAX_NAME) if is_named else ""


def _as_written(function: str) -> str:
    """`mean` for `_mean`, which is the function that `jnp.mean` has jitted."""
    name = function.removeprefix("_reduce_").removeprefix("_")
    return name if name in vars(jnp) else function


def function_of(entry: AccountRow) -> str:
    return f"{entry.function} (loaded from JAX's disk cache)" if entry.phase == "load" else entry.function


def phase_of(entry: AccountRow) -> str:
    """The phase as users see it. A load from JAX's disk cache is listed as Python."""
    return "python" if entry.phase == "load" else entry.phase


def content(account: Account) -> Content:
    entries = sorted(_of_the_code(account), key=lambda entry: -entry.seconds)
    total = _seconds(entries) or 1.0
    shown = [entry for entry in entries[:_MAX_ROWS] if entry.seconds >= total / 1000]

    def figures(seconds: float) -> tuple[str, str]:
        return units.seconds(seconds), f"{seconds / total:.0%}" if seconds >= total / 100 else "<1%"

    rows = [
        (
            "backend compile" if entry.phase == "compile" else phase_of(entry),
            units.clip(_as_written(function_of(entry)), 70),
            "after the last" if entry.is_after else "" if entry.line is None else str(entry.line),
            *figures(entry.seconds),
            "" if entry.count is None else f"{entry.count:,}",
        )
        for entry in shown
    ]
    if rest := entries[len(shown) :]:
        rows.append(("", units.count(len(rest), "smaller row"), "", *figures(_seconds(rest)), ""))
    after = (entry for entry in account.entries if entry.is_after and entry.phase == "workbench")
    rows += [(e.phase, units.clip(e.function, 70), "after the last", units.seconds(e.seconds), "", "") for e in after]
    table = Table(("phase", "function", "line", "time", "share", "count"), rows, 3)
    return Content(f"{_afterwards(account)} {_CAPTION}", tables=[table, *map(_origins, account.origins)])


def _origins(origins: SlowStageLines) -> Table:
    rows = [
        (*((str(source), units.clip(source.text, 80)) if source else ("in a library", "")), f"{ops:,}")
        for source, ops in origins.lines
    ]
    return Table(
        (f"what made {units.clip(origins.function, 30)}'s {units.count(origins.ops, 'op')}", "", "ops"), rows, 2
    )
