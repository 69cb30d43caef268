"""The options that the magic, `record` and `explore` share."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tenzr_lab import compilers
from tenzr_lab.compilers.protocol import Compiler
from tenzr_lab.compilers.protocol import Options as CompilerOptions
from tenzr_lab.workbench import targets
from tenzr_lab.workbench.choices import DEFAULT_BUDGET, DEFAULT_MAX_OPS, VIEWS, suggestion
from tenzr_lab.workbench.targets import Target

_DURATION = re.compile(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*(ms|s|m|min|)\s*")
_SECONDS = {"ms": 1e-3, "s": 1.0, "": 1.0, "m": 60.0, "min": 60.0}
_MAX_BUDGET = 3600.0


@dataclasses.dataclass(frozen=True)
class Options:
    name: str | None = None
    show: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    max_ops: int = DEFAULT_MAX_OPS
    time: bool | None = None
    """True re-runs the user's Python whatever it does; False measures nothing."""
    budget: float = DEFAULT_BUDGET
    has_budget: bool = False
    """Whether the budget was asked for."""
    eager: bool = False
    compiler: tuple[Compiler, ...] = (compilers.find("xla"),)
    options: CompilerOptions = dataclasses.field(default_factory=dict)

    @property
    def targets(self) -> list[Target]:
        return targets.paired(self.compiler, self.options)

    @property
    def origin(self) -> str | None:
        """The origin that a label gives to a run."""
        return self.name and f"name {self.name}"


def parse(given: Mapping[str, Any], known: Iterable[str]) -> Options:
    """Check options that are spelled as keywords. One that is None takes its default.

    Raises:
        TypeError: an option is not among `known`.
        ValueError: a value is not valid.
    """
    for name in given:
        if name not in known:
            raise TypeError(f"there is no option {name!r}; {suggestion(name, known)}")
    values = {name: _CHECKS[name](value) for name, value in given.items() if value is not None}
    if values.pop("no_time", False):
        if values.get("time"):
            raise ValueError("time and no-time contradict each other; give one of them")
        values["time"] = False
    return Options(**values, has_budget="budget" in values)


def duration(value: object) -> float:
    """Seconds, from a number or from text such as `500ms`, `10s` or `2min`."""
    seconds = math.nan
    if isinstance(value, str) and (match := _DURATION.fullmatch(value)):
        seconds = float(match[1]) * _SECONDS[match[2]]
    elif isinstance(value, (int, float)) and not isinstance(value, bool):
        seconds = float(value)
    if not 0 < seconds <= _MAX_BUDGET:
        raise ValueError(f"a budget is a positive time of at most 60min, such as 500ms or 10s; got {value!r}")
    return seconds


def _words(value: object) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not all(isinstance(item, str) for item in items):
        raise ValueError(f"expected names, as a list or separated by commas; got {value!r}")
    return tuple(dict.fromkeys(word for item in items for word in str(item).replace(",", " ").split()))


def _views(value: object) -> tuple[str, ...]:
    for view in (views := _words(value)):
        if view not in VIEWS:
            raise ValueError(f"there is no view {view!r}; {suggestion(view, VIEWS)}")
    return views


def _variables(value: object) -> tuple[str, ...]:
    for name in (names := _words(value)):
        if not name.isidentifier():
            raise ValueError(f"only takes the names of variables, got {name!r}")
    return names


def _max_ops(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"max-ops must be a whole number of at least 1, got {value!r}")
    return value


def _label(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"a name must be some text, got {value!r}")
    return value


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"expected True or False, got {value!r}")
    return value


_CHECKS: dict[str, Any] = {
    "name": _label,
    "show": _views,
    "only": _variables,
    "max_ops": _max_ops,
    "time": _flag,
    "no_time": _flag,
    "eager": _flag,
    "budget": duration,
    "compiler": targets.find_compilers,
    "options": targets.read_options,
}
CELL_OPTIONS = tuple(_CHECKS)
FUNCTION_OPTIONS = tuple(name for name in _CHECKS if name not in ("only", "max_ops"))
