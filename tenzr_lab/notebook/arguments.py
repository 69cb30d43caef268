"""Parsing the `%%tenzr` line.

IPython's `magic_arguments` would keep quotes, accept abbreviations and reject `--help`.
"""

import argparse
import dataclasses
import keyword
import re
import shlex
from collections.abc import Mapping
from typing import Any, NoReturn

from IPython.core.error import UsageError

from tenzr_lab.errors import TenzrError
from tenzr_lab.units import clip
from tenzr_lab.workbench import axes, options, resize
from tenzr_lab.workbench.options import Options

# `f32[n, 4]` and `n=16, 128` are each one word, spaces and all.
_LIST_SPACES = re.compile(r"(?<=--input)[ =]\s*\w+=\w*\[[^\]]*\]|(?<=--sweep)[ =]\s*\w+=(?:[^\s,]+,\s*)+")


@dataclasses.dataclass(frozen=True)
class Arguments:
    options: Options
    output: str | None
    quiet: bool
    help: bool
    axes: list[axes.Axis]
    inputs: list[resize.InputSpec]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        refuse(message)


def refuse(message: str) -> NoReturn:
    raise UsageError(clip(" ".join(message.split()), 400)) from None


def _parser() -> Parser:
    parser = Parser(
        prog="%%tenzr",
        description="Run the cell once, as usual, then report on the array operations that it ran.",
        epilog="%config TenzrMagics lists the defaults. For the cache, recompiles and compilers, see %tenzr --help.",
        add_help=False,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-o", dest="output", metavar="NAME", help="bind the Report to NAME")
    add("-q", "--quiet", action="store_true", help="display no report")
    add(
        "--name",
        metavar="LABEL",
        help="runs with one label share a timing table (default: runs of the same text do)",
    )
    add(
        "--show",
        metavar="VIEWS",
        nargs="+",
        action="extend",
        help=f"open these views: {', '.join(options.VIEWS)}",
    )
    add("--only", metavar="NAMES", nargs="+", action="extend", help="keep only what computes these variables")
    add(
        "--max-ops",
        metavar="N",
        type=int,
        help=f"stop recording past N ops (default {options.DEFAULT_MAX_OPS})",
    )
    add(
        "--time",
        action="store_true",
        default=None,
        help="re-run the cell's Python to time it, whatever it does",
    )
    add("--no-time", action="store_true", default=None, help="measure nothing")
    add("--budget", metavar="TIME", help="time allowed for measuring, such as 500ms or 10s (default 1s)")
    add(
        "--sweep",
        metavar="n=16,128",
        action="append",
        default=[],
        help="re-run for each value; n=16..1024 doubles; repeat for a grid",
    )
    add(
        "--input",
        metavar="x=f32[n,64]",
        action="append",
        default=[],
        help="in a sweep, give x this shape (dtype optional)",
    )
    add("--eager", action="store_true", default=None, help="also run the program op by op, through the cache")
    add("--compiler", metavar="NAME", help="xla (default), plugin, plugin:PATH or iree; several are compared: xla,iree")
    add("--option", metavar="K=V", action="append", help="a compiler option; repeat the flag for more")
    add("-h", "--help", action="store_true", help="show this help, and do not run the cell")
    return parser


PARSER = _parser()
FLAGS = tuple(PARSER._option_string_actions)


def parse(line: str, defaults: Mapping[str, Any] | None = None) -> Arguments:
    """Raises a one-line `UsageError` for anything that is wrong with the line."""
    try:
        words = shlex.split(
            _LIST_SPACES.sub(lambda match: match[0][0] + "".join(match[0][1:].split()), line), comments=True
        )
    except ValueError as error:
        refuse(f"cannot read the options: {str(error).lower()}")
    for word in words:
        flag = word.partition("=")[0]
        # Left to argparse, `-only y` would be read as `-o nly`.
        if flag not in FLAGS and flag != "-qo" and flag.startswith("-") and flag.lstrip("-")[:1].isalpha():
            refuse(f"there is no option {flag}; {options.suggestion(flag, FLAGS)}")
    given, rest = PARSER.parse_known_args(words)
    if rest:
        refuse(f"unexpected {rest[0]!r}; {options.suggestion('--' + rest[0], FLAGS)}")
    values = vars(given)
    output, quiet, wants_help = values.pop("output"), values.pop("quiet"), values.pop("help")
    if output is not None and (not output.isidentifier() or keyword.iskeyword(output)):
        refuse(f"-o takes the name of a variable, got {output!r}")
    try:
        swept, inputs = [*map(axes.parse, values.pop("sweep"))], [*map(resize.parse, values.pop("input"))]
        usual = dict(defaults or {})
        quiet |= usual.pop("quiet", False)
        if values["time"] or values["budget"] or swept or inputs:
            usual.pop("no_time", None)
        chosen = options.parse(usual | {k: v for k, v in values.items() if v is not None}, options.CELL_OPTIONS)
        chosen = dataclasses.replace(chosen, has_budget=values["budget"] is not None)
        return Arguments(chosen, output, quiet, wants_help, swept, inputs)
    except (ValueError, TenzrError) as error:
        refuse(str(error))
