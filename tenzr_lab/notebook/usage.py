"""The magics' flags and commands, with their help.

IPython's `magic_arguments` would keep quotes, accept abbreviations and reject `--help`.
"""

import argparse
from typing import NoReturn

from IPython.core.error import UsageError

from tenzr_lab.units import clip
from tenzr_lab.workbench import choices

HELP = """\
%tenzr stats           the cache's counters
%tenzr cache           the cache inspector; in a terminal, a table of the entries
%tenzr clear [--disk]  empty the cache in memory, and with --disk its folder too
%tenzr diff [A B] [--stage program|stablehlo|hlo]
                       two reports side by side; by default the last two runs
%tenzr watch [on|off]  after each plain cell, say what JAX compiled again, and why
%tenzr why [FUNCTION]  JAX's compiles so far, and what changed before each
%tenzr info            the compilers, their revisions and devices, and how to get a missing one

For a report on a cell, start the cell with %%tenzr."""

ARGUMENTS = {
    "stats": (),
    "cache": (),
    "clear": ("--disk",),
    "diff": (),
    "watch": ("on", "off"),
    "why": (),
    "info": (),
}
"""Each command, and the fixed words that it takes."""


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
        help=f"open these views: {', '.join(choices.VIEWS)}",
    )
    add("--only", metavar="NAMES", nargs="+", action="extend", help="keep only what computes these variables")
    add(
        "--max-ops",
        metavar="N",
        type=int,
        help=f"stop recording past N ops (default {choices.DEFAULT_MAX_OPS})",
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
