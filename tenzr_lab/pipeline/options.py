"""The options that the magic, `tz.record` and `tz.explore` share: their defaults, and checking what was given."""

import contextlib
import dataclasses
import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tenzr_lab import compilers
from tenzr_lab.compilers import cards, job
from tenzr_lab.compilers.job import Compiler, CompilerChoice, CompilerOptions
from tenzr_lab.limits import LEAST_SECONDS, Limits
from tenzr_lab.pipeline import spelling
from tenzr_lab.pipeline.analyses import ANALYSES, TABLE, VIEWS
from tenzr_lab.pipeline.spelling import folded
from tenzr_lab.units import listing

DEFAULT_BUDGET = 1.0
DEFAULT_TUNING_BUDGET = 60.0
_SLOWER_FOR_A_TARGET = 3  # Each change is then compiled twice, and a GPU's compiler is the slower one.
DEFAULT_COMPILE_BUDGET = LEAST_SECONDS
DEFAULT_MAX_OPS = 2000
_OTHER_NAMES = {"explorer": "source", "time": "account", "costs": "timings"}
_ALSO_IN_THE_TAB = {"time": ["timings"], "numerics": ["agreement"]}


def view_named(text: str) -> str | None:
    """The view with this name or label, in any letter case and spacing."""
    by_label = {folded(label): name for name, label in VIEWS.items()}
    return (_OTHER_NAMES | by_label | {folded(name): name for name in VIEWS}).get(folded(text))


def closest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is most likely a misspelling or the start of."""
    by_key = {choice.casefold().lstrip("-"): choice for choice in choices}
    key = word.casefold().lstrip("-")
    close = difflib.get_close_matches(key, by_key, n=1) or [c for c in by_key if len(key) > 2 and c.startswith(key)]
    return by_key[close[0]] if close else None


def suggestion(word: str, choices: Iterable[str]) -> str:
    """`did you mean ...?` or `choose from ...`, for a word that is not among the choices."""
    choices = list(choices)
    close = closest(word, choices)
    return f"did you mean {close}?" if close else f"choose from {listing(choices, 20)}"


def find_compilers(value: object) -> tuple[Compiler, ...]:
    """The compilers for a list of names, or for names with commas or spaces between them."""
    specs = map(str, value) if isinstance(value, (list, tuple)) else _specs(str(value))
    found = tuple(compilers.find(spec) for spec in dict.fromkeys(map(compilers.usual_spelling, specs)))
    if len({compiler.name for compiler in found}) != len(found) or not found:
        raise ValueError(f"name each of {', '.join(compilers.NAMES)} at most once, and at least one; got {value!r}")
    return found


def read_targets(value: object) -> tuple[str, ...]:
    """The usual names of targets, from a list or from a text such as `T4, 8 × A100`."""
    text = ",".join(map(str, value)) if isinstance(value, (list, tuple)) else spelling.without_brackets(str(value))
    text = re.sub(
        r"(?i)\b(nvidia|tesla)[\s_-]*|\s*[x×*]\s*(?=[0-9])|(?<=[0-9])\s*[x×*]\s*",
        lambda m: "" if m[1] else "x",
        spelling.plain(text),
    )
    words = [
        word.lower() if word.lower() in cards.HERE else cards.target_named(word).name for word in spelling.words(text)
    ]
    if not words:
        raise ValueError(f"name at least one target, such as a100; got {value!r}")
    return tuple(dict.fromkeys(words))


def _specs(text: str) -> list[str]:
    specs = []
    for item in spelling.without_brackets(text).split(","):
        # A plugin's path is kept as it is, with any spaces.
        names, *plugin = re.split(r"(?=plugin\s*:)", item, maxsplit=1, flags=re.IGNORECASE)
        specs += [*spelling.words(names), *plugin]
    return specs


def read_options(value: Any) -> CompilerOptions:
    """Compiler options, from a dict or from texts such as `xla_cpu_enable_fast_math=true`."""
    if isinstance(value, str) or (isinstance(value, Iterable) and not isinstance(value, Mapping)):
        value = dict(map(_setting, [value] if isinstance(value, str) else value))
    return job.checked(value)


def _setting(text: object) -> tuple[str, Any]:
    name, equals, value = str(text).partition("=")
    if not equals:
        raise ValueError(f"an option is NAME=VALUE, such as xla_cpu_enable_fast_math=true; got {text!r}")
    if name != name.rstrip():
        value = value.strip()
    name, read = spelling.plain(name.lower() if name.isupper() else name), job.typed(spelling.plain(value))
    return name, value if isinstance(read, str) else read


def paired(chosen: tuple[Compiler, ...], options: CompilerOptions) -> list[CompilerChoice]:
    """Each compiler with its options. Beside other compilers, IREE gets those that start with `iree-` or `mlir-`."""
    if len(chosen) == 1 or all(compiler.name != "iree" for compiler in chosen):
        return [CompilerChoice(compiler, options) for compiler in chosen]
    return [
        CompilerChoice(c, {k: v for k, v in options.items() if k.startswith(("iree-", "mlir-")) == (c.name == "iree")})
        for c in chosen
    ]


_SWITCH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
STAGES = ("program", "stablehlo", "hlo")
_MAX_BUDGET = 3600.0


@dataclasses.dataclass(frozen=True)
class Options:
    """The checked options of one run."""

    name: str | None = None
    show: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    max_ops: int = DEFAULT_MAX_OPS
    time: bool | None = None
    """True re-runs the user's Python whatever it does; False measures nothing."""
    tune: float = 0.0
    """If changes may be tried on any code, the seconds for that."""
    budget: float = DEFAULT_BUDGET
    has_budget: bool = False
    """Whether `budget` was given for this run, and is not a default."""
    compile_budget: float | None = None
    """The seconds that the magic waits for the compiler. None waits however long it takes, as the Python API does."""
    has_compile_budget: bool = False
    """Whether `compile_budget` is other than the default."""
    compiler: tuple[Compiler, ...] = (compilers.find("xla"),)
    options: CompilerOptions = dataclasses.field(default_factory=dict)
    target: tuple[str, ...] = ()
    """The names of the targets, if any were given. Each is then compiled for by its entry in `compiler`."""
    limits: Limits = dataclasses.field(default_factory=Limits, compare=False, repr=False)
    """The time and memory left for the steps that nobody asked for. A run sets them once its code has ended."""

    @property
    def is_timing_asked(self) -> bool:
        return self.time is not False and (bool(self.time) or self.has_budget)

    @property
    def limits_on_running(self) -> Limits:
        """The limits on running the program again. There are none if a flag has asked for such a run."""
        needs_values = any(ANALYSES[name].takes_values for name in self.show if name in ANALYSES)
        return Limits() if self.time or self.has_budget or self.tune or needs_values else self.limits

    @contextlib.contextmanager
    def compiling(self) -> Iterator[float | None]:
        """Gives the seconds to wait for a compile. A compile that a flag asked for takes nothing from the deadline."""
        if self.compile_budget is None or self.has_compile_budget or self.has_budget or self.show or self.target:
            with self.limits.paused():
                # `--time` repeats the cell's effects, which must not happen at some later moment.
                yield None if self.time else self.compile_budget
        else:
            yield None if self.time else min(self.compile_budget, self.limits.seconds_left())

    @property
    def choices(self) -> list[CompilerChoice]:
        return paired(self.compiler, self.options)

    @property
    def origin(self) -> str | None:
        """The key of the timing table that runs with this label share; None without a label."""
        return self.name and f"name {self.name}"


def parse(given: Mapping[str, Any], known: Iterable[str]) -> Options:
    """Check options that are spelled as keywords. An option that is None takes its default.

    Raises:
        TypeError: an option is not among `known`.
        ValueError: a value is not valid.
    """
    for name in given:
        if name not in known:
            raise TypeError(f"there is no option {name!r}; {suggestion(name, known)}")
    values = {name: _CHECKS[name](value) for name, value in given.items() if value is not None}
    if values.pop("tune", False):
        if values.get("no_time") or values.get("time") is False:
            raise ValueError("tune measures changes, and no-time measures nothing; give one of them")
        values["tune"] = values.pop(
            "budget", DEFAULT_TUNING_BUDGET * (_SLOWER_FOR_A_TARGET if "target" in values else 1)
        )
        values["show"] = (*values.get("show", ()), "advice")
        values.pop("compile_budget", None)  # A compile in the background would distort the trials.
    if values.pop("no_time", False):
        if values.get("time"):
            raise ValueError("time and no-time contradict each other; give one of them")
        values["time"] = False
    if values.pop("eager", False):
        values["show"] = (*values.get("show", ()), "eager")
    if "target" in values:
        values |= _for_targets(values)
    is_set = values.get("compile_budget") != DEFAULT_COMPILE_BUDGET
    return Options(**values, has_budget="budget" in values, has_compile_budget=is_set)


def _for_targets(values: Mapping[str, Any]) -> dict[str, Any]:
    if [compiler.name for compiler in values.get("compiler", ())] not in ([], ["xla"]):
        raise ValueError("only xla compiles for a target; give either compiler or target")
    is_here = all(name in cards.HERE for name in values["target"])
    if values.get("time") and not is_here:
        raise ValueError("nothing runs on a target, so nothing can be timed; give either time or target")
    return {"compiler": tuple(map(compilers.find_target, values["target"]))} | ({} if is_here else {"time": False})


def duration(value: object) -> float:
    """Seconds, from a number or from text such as `500ms`, `10s` or `2min`."""
    seconds = spelling.seconds(value)
    if seconds is None or not 0 < seconds <= _MAX_BUDGET:
        raise ValueError(f"a budget is a positive time of at most 60min, such as 500ms or 10s; got {value!r}")
    return seconds


def _duration_or_off(value: object) -> float | None:
    return None if spelling.folded(str(value)) in ("off", "none", "inf") else duration(value)


def _words(value: object) -> list[str]:
    items = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not all(isinstance(item, str) for item in items):
        raise ValueError(f"expected names, as a list or separated by commas; got {value!r}")
    return [word for item in items for word in spelling.words(str(item))]


def _views(value: object) -> tuple[str, ...]:
    words, views = _words(value), list[str]()
    if any(word.lower() == "all" for word in words):
        # The views that open by themselves belong to a flag or to a kind of program.
        views = [row.name for row in TABLE if row.name in VIEWS and not row.opens]
        words = [word for word in words if word.lower() != "all"]
    while words:
        # A label may be several words, so the longest run of words that names a view is taken.
        for length in range(max(len(label.split()) for label in VIEWS.values()), 0, -1):
            if view := view_named(" ".join(words[:length])):
                break
        else:
            raise ValueError(f"there is no view {words[0]!r}; {suggestion(words[0], VIEWS)}")
        views += [view, *_ALSO_IN_THE_TAB.get(folded(words[0]), ())]
        del words[:length]
    return tuple(dict.fromkeys(views))


def _variables(value: object) -> tuple[str, ...]:
    names = []
    for word in _words(value):
        if (name := spelling.variable(word)) is None:
            raise ValueError(f"only takes the names of variables, got {word!r}")
        names.append(name)
    return tuple(dict.fromkeys(names))


def _max_ops(value: object) -> int:
    count = None
    if isinstance(value, str):
        text = spelling.plain(value)
        has_thousands = re.fullmatch(r"[1-9]\d{0,2}([, ]\d{3})+", text)
        count = spelling.whole_number(re.sub("[, ]", "", text) if has_thousands else text)
    elif isinstance(value, (int, float, np.integer, np.floating)) and not isinstance(value, bool) and value % 1 == 0:
        count = int(value)
    if count is None or count < 1:
        raise ValueError(f"max-ops must be a whole number of at least 1, such as 5000 or 1e4; got {value!r}")
    return count


def _label(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"a name must be some text, got {value!r}")
    return value


def switch(value: object) -> bool:
    """True or False, also from 1 and 0 and from text such as `true` or `off`."""
    if (found := _SWITCH.get(spelling.plain(str(value)).lower())) is None:
        raise ValueError(f"expected True or False, got {value!r}")
    return found


_CHECKS: dict[str, Any] = {
    "name": _label,
    "show": _views,
    "only": _variables,
    "max_ops": _max_ops,
    "time": switch,
    "no_time": switch,
    "tune": switch,
    "eager": switch,
    "budget": duration,
    "compile_budget": _duration_or_off,
    "compiler": find_compilers,
    "options": read_options,
    "target": read_targets,
}
MAGIC_OPTIONS = tuple(_CHECKS)
CELL_OPTIONS = tuple(name for name in MAGIC_OPTIONS if name != "compile_budget")
FUNCTION_OPTIONS = tuple(name for name in CELL_OPTIONS if name not in ("only", "max_ops"))


def stage(name: str) -> str:
    """One of `STAGES`, given by its name or by its label on screen."""
    if (found := view_named(str(name))) is None or found not in STAGES:
        raise ValueError(f"there is no stage {name!r}; {suggestion(str(name), STAGES)}")
    return found
