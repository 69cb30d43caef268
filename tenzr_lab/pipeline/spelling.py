"""Names, numbers, times and lists, read as people type them or paste them from a slide."""

import contextlib
import datetime
import keyword
import math
import numbers
import re
import unicodedata
from collections.abc import Mapping

from tenzr_lab.units import clip

DASHES = "‐‑‒–—―−－"
INVISIBLE = "\u00ad\u200b\u200e\u200f\u2060\ufeff"

# Not NFKC, which would read 2² as 22.
_PLAIN = str.maketrans(
    {chr(code + 0xFEE0): chr(code) for code in range(ord("!"), ord("~") + 1)}
    | dict.fromkeys(DASHES, "-")
    | dict.fromkeys(INVISIBLE, "")
    | dict.fromkeys("‘’‚", "'")
    | dict.fromkeys("“”„", '"')
    | {"…": "..", "、": ","}
)
_UNITS = {
    **dict.fromkeys(("us", "μs", "usec", "microsecond", "microseconds"), 1e-6),
    **dict.fromkeys(("ms", "msec", "msecs", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600.0),
}
_AMOUNT = r"(?:\d[\d_]*(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
_MAX_POWER_BITS = 1023


def plain(text: str) -> str:
    """The text with ASCII in place of typographic dashes, quotes, spaces and full-width characters."""
    return " ".join(text.translate(_PLAIN).split())


def folded(text: str) -> str:
    """A name in lower case, without spaces and punctuation, for comparing two spellings."""
    return "".join(filter(str.isalnum, plain(text).casefold())).replace("optimized", "optimised")


def variable(text: str) -> str | None:
    """The name under which Python stores a variable that is typed so, or None if it cannot be one."""
    text = plain(text)
    name = unicodedata.normalize("NFKC", text)
    return name if text.isidentifier() and not keyword.iskeyword(name) else None


def without_brackets(text: str) -> str:
    """`16, 32` for `[16, 32]`, `(16, 32)` or `{16, 32}`."""
    text = text.strip()
    return text[1:-1].strip() if text[:1] + text[-1:] in ("[]", "()", "{}") else text


def words(text: str) -> list[str]:
    """The items of a list with commas, semicolons or spaces between them, and perhaps brackets and quotes around."""
    return [word.strip("'\"") for word in re.findall(r"[^\s,;]+", without_brackets(plain(text)))]


def number(text: str) -> int | float | None:
    """The value of a literal, or of a product of literals and powers such as `3 * 2**10`. None for anything else."""
    factors = []
    for factor in re.split(r"(?<!\*)\*(?!\*)", plain(text).replace("^", "**")):
        base, is_power, exponent = factor.partition("**")
        value, power = _literal(base), _literal(without_brackets(exponent)) if is_power else 1
        if value is None or power is None:
            return None
        if is_power:
            if not 0 < abs(value) < math.inf or not abs(power) <= _MAX_POWER_BITS:
                return None
            if abs(power * math.log2(abs(value))) > _MAX_POWER_BITS:
                return None
            value = abs(value) ** power * (-1 if value < 0 else 1)  # As in Python, -2**2 is -4.
        factors.append(value)
    try:
        return math.prod(factors)
    except OverflowError:
        return None


def _literal(text: str) -> int | float | None:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return None


def whole_number(text: str) -> int | None:
    """The value of `1000`, `1e3` or `2**10`. None for `2.000`, which is two thousand in much of the world."""
    value = number(text)
    if isinstance(value, float):
        return int(value) if value.is_integer() and "e" in text.lower() else None
    return value


def check_no_thousands(text: str) -> None:
    """Raises `ValueError` for a list such as `1,000`, which may be one number or two."""
    if match := re.search(r"(?<!\d)\d+(?:[,\s]+\d{3})*?[,\s]+0\d+(?:,\d{3}\b)*", text):
        typed, joined = clip(match[0], 40), clip(re.sub(r"\D", "", match[0]), 40)
        raise ValueError(
            f"{typed} is ambiguous, since commas and spaces separate values; "
            f"write one number without them, as in {joined}, or leave out the leading zero"
        )


def amount(value: object, units: Mapping[str, float]) -> float | None:
    """The value of a number, or of text such as `50 MB`; None for anything else. `units` has lower-case keys."""
    if isinstance(value, str):
        figure, unit = re.fullmatch(r"(.*?) ?([a-z]*)", plain(value).casefold()).groups()  # type: ignore[union-attr]
        # One comma may be a decimal point, as in 1,500 MB.
        found = number(figure.replace(",", "") if re.fullmatch(r"\d{1,3}(,\d{3}){2,}", figure) else figure)
        return None if found is None or unit not in units else found * units[unit]
    return float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else None


def seconds(value: object) -> float | None:
    """The seconds in a number, a `timedelta`, or text such as `100 ms` or `1min 30s`. None for anything else."""
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    with contextlib.suppress(ValueError, OverflowError, KeyError):
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            return float(value)
        if isinstance(value, str):
            text = plain(value).casefold()
            if re.fullmatch(_AMOUNT, text):
                return float(text)
            part = re.compile(rf"(?<![\d_])({_AMOUNT}) ?([a-zμ]+) ?")
            if text and not part.sub("", text):
                return sum(float(amount) * _UNITS[unit] for amount, unit in part.findall(text))
    return None
