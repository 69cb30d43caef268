"""The command line of `tenzr run`, `tenzr show` and `tenzr diff`."""

import argparse
import json
import os
import subprocess
import sys
from typing import Any, NoReturn

from tenzr_lab.cli import script
from tenzr_lab.cli.request import REFUSED, Request, refuse
from tenzr_lab.errors import TenzrError
from tenzr_lab.version import VERSION

_SWITCHES = {
    "--no-time": "measure nothing once the script has ended",
    "--eager": "also run the program op by op, and compare the results",
}
_WITH_VALUES = {
    "--show": ("VIEWS", "also print these views, such as time, memory, profile, numerics or hlo"),
    "--name": ("LABEL", "what tenzr diff calls this run"),
    "--max-ops": ("N", "stop recording a stretch of code past N ops"),
    "--budget": ("TIME", "time allowed for measuring, such as 500ms or 10s"),
    "--compile-budget": ("TIME", "time to wait for the compiler, or off for no limit"),
    "--compiler": ("NAME", "xla, plugin, plugin:PATH or iree"),
    "--target": ("NAME", "compile for a GPU that is not here, such as a100"),
}
_RUN_AGAIN = {"--tune": "tz.explore(f, *args, tune=True)", "--time": "tz.explore(f, *args)"}
_RUN_AGAIN |= dict.fromkeys(("--sweep", "--input"), "tz.explore(f, *args) or tz.sweep")
_CHECK_OPTIONS = "from tenzr_lab.cli.reporting import check_options; check_options()"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        refuse(f"{message}; see {self.prog} --help")


class _Refused(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> NoReturn:
        instead = _RUN_AGAIN[self.option_strings[0]]
        refuse(f"{option_string} runs code again, and a script runs only once; for one function, call {instead}")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tenzr", description="Say where a JAX script's time and memory go.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True, metavar="run|show|diff")

    def command(name: str, summary: str, usage: str | None = None) -> Any:
        return commands.add_parser(
            name, help=summary, description=summary, usage=usage, allow_abbrev=False
        ).add_argument

    usage = "tenzr run [FLAGS] (SCRIPT | -m MODULE) [ARGS ...]"
    add = command("run", "Run a script as python does, then report on it on standard error.", usage)
    add("--save", metavar="PATH", help="save the report: for tenzr show and tenzr diff as .json, or else as HTML")
    add("--json", metavar="PATH", help="write a short summary for other programs")
    add("-q", "--quiet", action="store_true", help="print no report")
    for flag, (metavar, meaning) in _WITH_VALUES.items():
        add(flag, metavar=metavar, help=meaning, **({"action": "append"} if flag == "--show" else {}))
    add("--option", dest="options", metavar="K=V", action="append", help="a compiler option; repeat the flag for more")
    for flag, meaning in _SWITCHES.items():
        add(flag, action="store_true", default=None, help=meaning)
    for flag in _RUN_AGAIN:
        add(flag, action=_Refused, nargs="?", help=argparse.SUPPRESS)
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    add("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    add = command("show", "Print a saved report.")
    add("file", metavar="FILE", help="what tenzr run --save FILE.json wrote")
    add("--show", metavar="VIEWS", action="append", help=_WITH_VALUES["--show"][1])

    add = command("diff", "Compare two saved reports.")
    add("before", metavar="A")
    add("after", metavar="B")
    add("--stage", default="program", help="the listings to compare: program (default), stablehlo or hlo")
    return parser


def main() -> None:
    given = _parser().parse_args()
    if given.command == "run":
        return _run(given)
    from tenzr_lab.api.diff import diff
    from tenzr_lab.cli import reporting

    try:
        if given.command == "show":
            text = reporting.saved_as_text(given.file, given.show)
        else:
            text = str(diff(given.before, given.after, stage=given.stage))
    except OSError as error:
        refuse(f"cannot read {error.filename}: {error.strerror}")
    except (ValueError, TenzrError) as error:
        refuse(str(error))
    try:
        print(text, flush=True)
    except BrokenPipeError:  # As under `| head`. Python would flush again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return None


def _run(given: argparse.Namespace) -> None:
    is_module = given.module is not None
    words = [*given.module, *given.words] if is_module else given.words
    if not is_module and words[:1] == ["--"]:
        words = words[1:]
    if not words:
        refuse("name a script, as in tenzr run train.py, or a module, as in tenzr run -m train")
    names = ("options", *(flag[2:].replace("-", "_") for flag in (*_WITH_VALUES, *_SWITCHES)))
    options = {name: value for name in names if (value := getattr(given, name)) is not None}
    save, summary = _writable("--save", given.save), _writable("--json", given.json)
    if save is not None and save == summary:
        refuse("--save and --json name the same file; give each its own")
    if any(value is not True for value in options.values()):
        # Reading the values takes JAX, which this process must not import before the script does.
        command = [sys.executable, "-P", "-c", _CHECK_OPTIONS]
        checked = subprocess.run(command, input=json.dumps(options).encode(), capture_output=True)
        if checked.returncode == REFUSED:
            refuse(checked.stdout.decode(errors="replace"))
    script.run(words, Request(options, save, summary, given.quiet), is_module=is_module)


def _writable(flag: str, name: str | None) -> str | None:
    """The absolute path, since the script may change the working folder. A long run must not end in a bad path."""
    if name is None:
        return None
    path = existing = os.path.abspath(os.path.expanduser(name))
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    if path.lower().endswith(".py"):
        refuse(f"{flag} {name} would write over a Python file; give it a path such as report.json")
    if os.path.isdir(path):
        refuse(f"{flag} {name} is a folder; give it a path such as report.json")
    if not os.access(existing, os.W_OK) or not (existing == path or os.path.isdir(existing)):
        refuse(f"{flag} {name} cannot be written")
    return path
