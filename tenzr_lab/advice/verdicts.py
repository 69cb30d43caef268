"""The verdict on a change, and how much a change must gain to pay."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from tenzr_lab import units
from tenzr_lab.advice.proposal import Aim
from tenzr_lab.timing.interval import Interval

LEAST_GAIN: dict[Aim, float] = {"time": 1.3, "compile": 2.0, "memory": 1.3}
LEAST_GAIN_WHEN_TUNING: dict[Aim, float] = {"time": 1.2, "compile": 2.0, "memory": 1.1}
"""These are lower, since one cause can hide another, and then taking either away gains little."""
LEAST_SAVING: dict[Aim, float] = {"time": 0.25e-3, "compile": 50e-3, "memory": 10e6}
"""Nobody would notice a saving of fewer seconds or bytes than these, whatever the ratio."""
NOTABLE_COST = 1.15  # A figure that grows by a smaller factor is not said to have got worse.
_NOTABLE_COMPILE_SECONDS = 0.25
_LEAST_SHARE_SAVED = 0.01  # A change that saves a smaller share of the original's time is not worth its lines.

Outcome = Literal["pays", "does not pay", "too noisy to tell", "differs", "not measured", "does not fit"]
"""`does not fit` means that a rule guessed at a spelling which does not suit the code."""


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The outcome of one trial, with its figures."""

    outcome: Outcome
    remark: str = ""
    """How well the results agreed, or why the change is not advised."""
    aim: Aim = "time"
    before: float = math.nan
    after: float = math.nan
    costs: tuple[str, ...] = ()
    """A phrase for each figure that got worse."""
    digit_costs: Sequence[str] = ()

    @property
    def gain(self) -> float:
        return self.before / self.after


OUT_OF_TIME = Verdict("not measured", "the budget ran out; --budget raises it")


class Figures(NamedTuple):
    """One measure before and after a change, and the range in which before ÷ after is likely to lie."""

    before: float
    after: float
    ratio: Interval

    @classmethod
    def exact(cls, before: float, after: float) -> "Figures":
        return cls(before, after, Interval(before / max(after, 1e-9), 1.0))

    @property
    def saving(self) -> float:
        return self.before - self.after


class Bar(NamedTuple):
    """The least that a change must gain and save in order to pay."""

    least_gain: Mapping[Aim, float]
    original_seconds: float

    def least_saving(self, aim: Aim) -> float:
        return max(LEAST_SAVING[aim], _LEAST_SHARE_SAVED * self.original_seconds if aim == "time" else 0.0)

    def is_cleared(self, aim: Aim, figures: Figures) -> bool:
        is_enough = figures.ratio.value >= self.least_gain[aim] and figures.saving >= self.least_saving(aim)
        return is_enough and figures.ratio.low > 1

    def is_undecided(self, times: Figures) -> bool:
        """Whether a gain in time is neither shown nor ruled out."""
        may_be_enough = times.saving >= self.least_saving("time") / 2
        is_promising = times.ratio.value >= self.least_gain["time"] or not times.ratio.is_firm
        return may_be_enough and is_promising and times.ratio.low <= 1 < self.least_gain["time"] <= times.ratio.high


def costs(found: Mapping[Aim, Figures], gained: Aim) -> Iterator[str]:
    """A phrase for each other measure that has clearly got worse."""
    for aim, (before, after, ratio) in found.items():
        if aim == gained or not ratio.is_clear or after < NOTABLE_COST * before:
            continue
        if aim == "compile":
            # The original's own ops were compiled in its real run, so only the difference says anything.
            saved = found["time"].saving if "time" in found else 0.0
            if after - before > max(_NOTABLE_COMPILE_SECONDS, saved / 4):
                yield f"its first run compiles for about {units.seconds(after - before)} more"
        elif after - before > LEAST_SAVING[aim] / 10:
            subject, unit = ("peak memory is", units.size) if aim == "memory" else ("a run takes", units.seconds)
            yield f"{subject} {unit(after)} instead of {unit(before)}"
