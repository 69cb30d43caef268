"""The range that a time, or the ratio of two times, is likely to lie in. Tables, plots and verdicts all use it."""

import dataclasses
import math

_FEW_RUNS = 8  # The quartiles of fewer samples understate their spread.
_LEAST = 0.02  # No time is taken to be more exact than this, however alike its samples are.
_WITHOUT_SPREAD = 1.0  # A time with no spread is assumed to be right within a factor of two.
_FIRM = 1.6  # If an interval's ends are within this factor of each other, one figure is shown for it.


@dataclasses.dataclass(frozen=True)
class Interval:
    """A figure, which may be too large or too small by `factor`."""

    value: float
    factor: float

    @property
    def low(self) -> float:
        return self.value / self.factor

    @property
    def high(self) -> float:
        return self.value * self.factor

    @property
    def is_firm(self) -> bool:
        """Whether the interval is narrow enough to be shown as one figure."""
        return self.factor**2 <= _FIRM

    @property
    def is_clear(self) -> bool:
        """For a ratio, whether the two times surely differ."""
        return self.low > 1 or self.high < 1

    def __truediv__(self, other: "Interval") -> "Interval":
        # The errors are independent, so their logarithms add as squares.
        return Interval(self.value / other.value, math.exp(math.hypot(math.log(self.factor), math.log(other.factor))))


def of_time(median: float, iqr: float, runs: int = _FEW_RUNS) -> Interval:
    """The likely range of a time: a whole interquartile range each way.

    That is wide, because the samples of one turn share the machine's load and so are not independent.
    """
    if math.isnan(iqr) or math.isnan(median):
        return Interval(median, 1 + _WITHOUT_SPREAD)
    return Interval(median, 1 + max(_LEAST, iqr / median * (2 if runs < _FEW_RUNS else 1)))
