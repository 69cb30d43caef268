"""Hiding the values of the user's data in the text of a saved file.

Nothing tells `x * 2.5` from `x * data[0]` once Python has evaluated the operand, and XLA folds constants into new ones.
So a constant is shown only if the file has that number anyway: in the source, or as the size of an axis. The rules read
only text, so they also serve a report that was loaded from a file. No checksum is left, since a number is easily
found from its checksum.
"""

import dataclasses
import functools
import os
import re
from collections.abc import Iterable

from tenzr_lab.analysis.summaries.summary import Summary

HIDDEN = "…"
_ALWAYS_SHOWN = "0 0.5 1 2"  # JAX's own functions are full of these numbers.

_NUMBER = r"(?<![\w.%#])(?:0x[0-9A-Fa-f]+|(?:\d+(?:,\d{3})*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?j?)(?!\w|\.\d)"
_NUMBERS = re.compile(_NUMBER)
_IN_SOURCE = re.compile(r"(?<![\w.])(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_SHAPE = re.compile(r"(?<=\w\[)[\d,]+(?=\])")
_NAN_OR_INFINITY = re.compile(r"0x[7F](?:F[8CF]|FF8|[CE])0+")
_WHOLE = r"\d[\d,]*(?![\d,]*[.eE][-+]?\d)"


def _numbers_but(*kept: str, also: str = "(?!)") -> re.Pattern[str]:
    """A pattern for every number and for `also`. A match of one of the `kept` patterns is in the group `kept`."""
    return re.compile(f"(?P<kept>{'|'.join(kept)})|{also}|-?{_NUMBER}")


# An op keeps shapes, axes, the names of unnamed arrays, and whole-number parameters but an exponent or a fill value.
_IN_AN_OP = _numbers_but(
    r"\[(?:[\d,:-]|(?<=,) )*\]", rf"\b(?!y=|fill_value=)\w+=-?{_WHOLE}", rf"\bline {_WHOLE}", r"(?<=\w')\d+"
)
# Prose keeps places, shapes, indices, figures with a unit, devices, paths, and the keys in names like `params['w']`.
_IN_PROSE = _numbers_but(
    rf"(?:\b(?:lines?|step|round|number|[Rr]ow)|\(from 0\) of) {_WHOLE}",
    rf"\biteration \({_WHOLE}\)",
    r"(?:(?<=[\w\]])|\b(?:index|at) )\[(?:[\d, ]+|'[^']*')\]",
    r"\b\d[\d,.]*(?:[%×]| of(?: its)?(?= [\d,.]+ (?:digit|element|point)))",
    r"\b\d[\d,.]* (?:[nµm]?s|[kMGT]?B|are lost|leaves|more|(?:digit|element|NaN|op|point|round|run|time)s?)\b",
    r"\b[cgt]pu:\d+(?:–\d+)?",
    r"\bP\([^()]*\)",
    r"(?<!\S)~?/[\w./-]+",
    also=r"""(?P<string>(?<!\w)b?(?:'[^'…]*(?:'|…)|"[^"…]*(?:"|…)))""",
)
_DENSE = re.compile(
    r"(?P<shape>(?:padding|groups|pairs) = )?dense(?:_resource)?<(?P<value>[^>]*)(?=(?P<type>>.{0,24})?)"
)
_HLO_CONSTANT = re.compile(r"(?<= constant\().*?(?=\)(?:, \w+=.*)?$|$)|(?<= literal=).*")
_CONFIGURATION = re.compile(
    r'(?<=backend_config = ")(?:[^"\\]|\\.)+|(?<=array<)[^>]*|(?<== )-?\d+(?= : u?i(?:16|32|64))'
)
_LEFT_OUT = re.compile(r"…(?! [0-9a-f]{8}>)|\{\.\.\.\}")  # A live listing of StableHLO has a checksum instead.
_FLOAT = re.compile(r"(?<![\w.%#-])-?\d+(?:\.\d+)?[eE][-+]\d+")


class Redactor:
    """Replaces each number and string with `…`, unless it is in the programs' source or in `other_text`."""

    def __init__(self, programs: Iterable[Summary] = (), other_text: Iterable[str] = ()) -> None:
        lines = [_ALWAYS_SHOWN, *other_text]
        for program in programs:
            lines += [*program.source, *_SHAPE.findall(program.signature)]
        self._source = "\n".join(lines)
        self._known = {_rounded(number) for number in _IN_SOURCE.findall(re.sub(r"(?<=\d)_(?=\d)", "", self._source))}

    def _hide(self, match: re.Match[str]) -> str:
        text, groups = match[0], match.groupdict()
        if groups.get("kept"):
            return text
        if groups.get("string"):
            is_known = text.removeprefix("b")[1:-1] in self._source
        elif "0x" in text:
            is_known = bool(_NAN_OR_INFINITY.fullmatch(text))
        else:
            is_known = _rounded(text.replace(",", "").removesuffix("j")) in self._known
        return text if is_known else HIDDEN

    def prose(self, text: str) -> str:
        """Redact a sentence that may quote numbers or strings, such as a note or the reason for a miss."""
        return _IN_PROSE.sub(self._hide, text)

    def op(self, text: str) -> str:
        """Redact a line of a program, the title of a graph's node, or Python code."""
        # The attributes of a composite or a foreign call are the user's own values, and not shapes or axes.
        start, name, attributes = text.partition(" attributes=")
        return _IN_AN_OP.sub(self._hide, start) + name + _NUMBERS.sub(self._hide, attributes)

    def module(self, line: str) -> str:
        """Redact a line of StableHLO or HLO, which may have been cut short."""
        line = _DENSE.sub(self._dense, line)
        line = _HLO_CONSTANT.sub(lambda match: self._constant(match[0]), line)
        if "backend_config" in line or "composite_attributes" in line:
            line = _CONFIGURATION.sub(HIDDEN, line)
        return _FLOAT.sub(self._hide, line)

    def _dense(self, match: re.Match[str]) -> str:
        is_structure = match["shape"] or "xindex>" in (match["type"] or "")
        return match[0] if is_structure else f"dense<{self._constant(match['value'])}"

    def _constant(self, text: str) -> str:
        """A constant's text if it is a scalar that may be shown, or else `…`. An array's elements never are."""
        if re.search(r'[\[{"…]', text) or any(self._hide(number) == HIDDEN for number in _NUMBERS.finditer(text)):
            return HIDDEN
        return text

    def line(self, stage: str, text: str) -> str:
        return self.op(text) if stage == "program" else self.module(text)


def _rounded(number: str) -> str:
    """A number without its sign, to the digits of float32."""
    return f"{abs(float(number)):.7g}"


def without_values(program: Summary) -> Summary:
    redactor = Redactor([program])
    listings = {stage: tuple(redactor.line(stage, line) for line in lines) for stage, lines in program.listings.items()}
    return dataclasses.replace(program, listings=listings)


def hides_constants(lines: Iterable[str]) -> bool:
    """Whether a listing of StableHLO or HLO leaves out the value of a constant."""
    return any(map(_LEFT_OUT.search, lines))


def without_home(text: str) -> str:
    """The text with `~` for this user's home folder, and for any usual one: a loaded file may be another user's."""
    return _home_folders(os.path.expanduser("~")).sub("~", text)


@functools.lru_cache(maxsize=1)
def _home_folders(home: str) -> re.Pattern[str]:
    own = {os.path.normpath(home), os.path.realpath(home)} - {os.sep}
    spellings = sorted({*own, *(path.replace("\\", "\\\\") for path in own)}, key=len, reverse=True)
    usual = r"""(?:/home/|/Users/|[A-Za-z]:\\+Users\\+)[^/\\\s'"<>),]+"""
    exact = (rf"{re.escape(path)}(?![\w-])" for path in spellings)
    return re.compile(rf"(?<![\w~.])(?:{'|'.join([*exact, usual])})")
