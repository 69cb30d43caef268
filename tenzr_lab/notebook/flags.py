"""The magics' flags and commands: their help, reading them from a line, and refusing what is wrong."""

import argparse
import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.display import display

from tenzr_lab import compilers
from tenzr_lab.compilers import cards
from tenzr_lab.errors import TenzrError
from tenzr_lab.pipeline import grid, options, spelling
from tenzr_lab.pipeline.analyses import VIEWS
from tenzr_lab.pipeline.options import Options
from tenzr_lab.units import clip
from tenzr_lab.views import render

HELP = """\
%tenzr stats           the cache's counters
%tenzr cache           the cache inspector; in a terminal, a table of the entries
%tenzr clear [--disk]  empty the cache in memory, and with --disk its folder too
%tenzr diff [A B] [--stage program|stablehlo|hlo]
                       two reports or saved files side by side; by default the last two runs
%tenzr watch [on|off]  after each plain cell, say what JAX compiled again, and why
%tenzr why [FUNCTION]  JAX's compiles so far, and what changed before each
%tenzr info            the compilers, their revisions and devices, and how to get a missing one
%tenzr targets [install]
                       the GPUs that --target compiles for; install fetches their compiler

For a report on a cell, start the cell with %%tenzr."""

ARGUMENTS = {
    "stats": (),
    "cache": (),
    "clear": ("--disk",),
    "diff": (),
    "watch": ("on", "off"),
    "why": (),
    "info": (),
    "targets": ("install",),
}
"""Each command, and the fixed words that it takes."""


def refuse(message: str) -> NoReturn:
    """Stop with a message of one line, which IPython shows without a traceback."""
    raise UsageError(clip(" ".join(message.split()), 400)) from None


def show(output: object) -> None:
    """Print text or display an object, also on a console that lacks some of its characters."""
    if isinstance(output, str):
        return print(render.printable(output))
    try:
        return display(output)
    except UnicodeEncodeError:
        return print(render.printable(repr(output)))


def _parser() -> argparse.ArgumentParser:
    """A parser that only lists the flags and lays out their help. `flags` reads the line: values may have spaces."""
    parser = argparse.ArgumentParser(
        prog="%%tenzr",
        description="Run the cell once, as usual, then report on the array operations that it ran.",
        epilog="%config TenzrMagics lists the defaults. For the cache, recompiles and compilers, see %tenzr --help.",
        add_help=False,
    )
    add = parser.add_argument
    add("-o", metavar="NAME", help="bind the Report to NAME")
    add("-q", "--quiet", action="store_true", help="display no report")
    add(
        "--name",
        metavar="LABEL",
        help="runs with one label share a timing table (default: runs of the same text do)",
    )
    add("--show", metavar="VIEWS", help=f"open these views, by name or label: {', '.join(map(_view, VIEWS))}, or all")
    add("--only", metavar="NAMES", help="keep only what computes these variables")
    add("--max-ops", metavar="N", help=f"stop recording past N ops (default {options.DEFAULT_MAX_OPS})")
    add("--time", action="store_true", help="re-run the cell's Python to time it, whatever it does")
    add("--tune", action="store_true", help="re-run the cell on copies to try changes, and hand over a patch")
    add("--no-time", action="store_true", help="measure nothing")
    add(
        "--budget",
        metavar="TIME",
        help="time allowed for measuring, such as 500ms or 10s (default 1s, and 60s for --tune)",
    )
    add(
        "--compile-budget",
        metavar="TIME",
        help=f"time to wait for the compiler, or off for no limit (default {options.DEFAULT_COMPILE_BUDGET:g}s)",
    )
    add("--sweep", metavar="n=16,128", help="re-run for each value; n=16..1024 doubles; repeat for a grid")
    add("--input", metavar="x=f32[n,64]", help="in a sweep, give x this shape (dtype optional)")
    add("--eager", action="store_true", help="also run the program op by op, through the cache")
    add("--compiler", metavar="NAME", help="xla (default), plugin, plugin:PATH or iree; several are compared: xla,iree")
    add(
        "--target",
        metavar="NAME",
        help="compile for a GPU that is not here: t4, a100, b200, h100x8 and more; several, or cpu, are compared",
    )
    add("--option", metavar="K=V", help="a compiler option; repeat the flag for more")
    add("-h", "--help", action="store_true", help="show this help, and do not run the cell")
    return parser


def _view(name: str) -> str:
    label = VIEWS[name]
    return name if label.lower() == name else f"{name} ({label})"


PARSER = _parser()
_ACTIONS = PARSER._option_string_actions
FLAGS = tuple(_ACTIONS)
TAKES_A_VALUE = {flag: str(action.metavar) for flag, action in _ACTIONS.items() if action.nargs != 0}
"""The flags that take a value, each with what the help calls it."""

_BY_LETTERS = {spelling.folded(flag): action.option_strings[-1] for flag, action in _ACTIONS.items()}
_OTHER_WORDS = {
    "targets": "--target",
    "gpu": "--target",
    "device": "--target",
    "output": "-o",
    "out": "-o",
    "label": "--name",
    "silent": "--quiet",
    "backend": "--compiler",
}


def flag_named(word: str) -> str | None:
    """The usual spelling of a flag, whatever its letter case and kind of dashes. None if the word is not a flag."""
    text = spelling.plain(word)
    if not re.fullmatch(r"-+[A-Za-z][A-Za-z_-]*", text):
        return None
    # In a shell, `-only` means `-o nly`. But a word processor turns two hyphens into one long dash.
    if re.fullmatch(r"-\w.+", word):
        return None
    return _BY_LETTERS.get(spelling.folded(text))


def advice(word: str) -> str:
    """A suggestion for an unknown word on the line of `%%tenzr`."""
    name = spelling.folded(word)
    if name in ARGUMENTS and not (spelling.plain(word).startswith("-") and name in VIEWS):
        return f"did you mean %tenzr {name}, with one %?"
    if flag := _BY_LETTERS.get(name) or _OTHER_WORDS.get(name):
        return f"did you mean {flag}?"
    if view := options.view_named(name):
        return f"did you mean --show {view}?"
    if name in compilers.NAMES:
        return f"did you mean --compiler {name}?"
    if name.partition("x")[0] in cards.cards():
        return f"did you mean --target {name}?"
    close = options.closest(spelling.plain(word), [*FLAGS, *VIEWS])
    if close is None:
        return "%%tenzr --help lists the options"
    return f"did you mean {close}?" if close in FLAGS else f"did you mean --show {close}?"


_DASH = f"[-{spelling.DASHES}]"
_TYPOGRAPHIC_QUOTE = re.compile('[“”„]([^“”"]*)[“”"]|[‘’‚](.*?)[‘’\'](?!\\w)|«([^»]*)»')
_WINDOWS_PATH = re.compile(r"""["']?(?:\S*?[=:]["']?)?(?:[A-Za-z]:\\(?!\\)|\\\\[\w.?][^\\\s]*\\\w)""")
_TAKES_ANY_TEXT = ("--name", "--option", "--compiler")


@dataclasses.dataclass(frozen=True)
class Arguments:
    options: Options
    output: str | None
    quiet: bool
    help: bool
    axes: list[grid.Axis]
    inputs: list[grid.InputSpec]


def parse(
    line: str, defaults: Mapping[str, Any] | None = None, variables: Mapping[str, Any] | None = None
) -> Arguments:
    """The flags of `%%tenzr`, over the `%config` defaults. `variables` are the notebook's.

    Raises:
        UsageError: something is wrong with the line. The message is one line.
    """
    given = flags(line)
    if "--help" in given:
        return Arguments(Options(), None, False, True, [], [])
    try:
        output = _output(given["-o"][-1]) if "-o" in given else None
        swept = [grid.parse_axis(text, variables) for text in given.get("--sweep", ())]
        names = {*(variables or ()), *(axis.name for axis in swept)}
        inputs = [grid.parse_input(text, names) for text in given.get("--input", ())]
        usual = {"compile_budget": options.DEFAULT_COMPILE_BUDGET, **(defaults or {})}
        quiet = bool(usual.pop("quiet", False)) or "--quiet" in given
        return Arguments(_options(given, usual), output, quiet, False, swept, inputs)
    except (ValueError, TenzrError) as error:
        refuse(str(error))


def _output(text: str) -> str:
    if (name := spelling.variable(text)) is None:
        raise ValueError(f"-o takes the name of a variable, got {text!r}")
    return name


def _options(given: Mapping[str, list[str]], usual: dict[str, Any]) -> Options:
    if given.keys() & {"--time", "--tune", "--budget", "--sweep", "--input"}:
        usual.pop("no_time", None)
    if "--tune" in given:
        if given.keys() & {"--sweep", "--input"}:
            raise ValueError("a patch is for the cell as it stands; give either --sweep or --tune")
        usual.pop("budget", None)
    if "--target" in given:
        if given.keys() & {"--sweep", "--input"}:
            raise ValueError("a sweep times the cell, and nothing runs on a target; give either --sweep or --target")
        usual.pop("compiler", None)
    usual["options"] = {**(usual.get("options") or {}), **options.read_options(given.get("--option", ()))}
    for flag, values in given.items():
        if (name := flag.removeprefix("--").replace("-", "_")) in options.MAGIC_OPTIONS:
            usual[name] = values if flag in ("--show", "--only", "--target") else values[-1] if values else True
    has_budget = "--budget" in given and "--tune" not in given
    return dataclasses.replace(options.parse(usual, options.MAGIC_OPTIONS), has_budget=has_budget)


def flags(line: str) -> dict[str, list[str]]:
    """Each flag on the line, by its usual spelling, with a text for each value that it was given."""
    groups: list[tuple[str, list[str]]] = []
    for word in split(line):
        flag, values = groups[-1] if groups else ("", [])
        is_first_value = flag in TAKES_A_VALUE and not values
        typed, equals, value = word.partition("=")
        if is_first_value and not word.startswith("-"):
            values.append(word)  # Even if it starts with a typographic dash.
        elif spelling.plain(typed) == "-qo":
            groups += [("--quiet", []), ("-o", [value] if equals else [])]
        elif (found := flag_named(typed)) is not None:
            groups.append((found, [value] if equals else []))
        elif flag == "--option" and is_first_value and equals:
            values.append(word)  # A compiler's own flag, as in `--option --iree-opt-level=O3`.
        elif re.match(rf"{_DASH}+(?!(?i:inf|infinity|jnp|np|math)\b)[^\W\d]", word):  # But -inf is a value.
            refuse(f"there is no option {typed}; {advice(typed)}")
        elif flag in TAKES_A_VALUE:
            values.append(word)
        elif word not in (",", ";"):
            refuse(f"unexpected {word!r}; {advice(word)}")
    given: dict[str, list[str]] = {}
    for flag, values in groups:
        given.setdefault(flag, []).extend(_values(flag, values))
    return given


def _values(flag: str, words: list[str]) -> list[str]:
    """The values that the words after a flag make up."""
    if flag not in TAKES_A_VALUE:
        if words:
            refuse(f"{flag} takes no value, got {words[0]!r}")
        return []
    if len(words) > 1 and words[0] in ("", "="):
        words = words[1:]
    if not words:
        refuse(f"{flag} expected one argument, as in {flag} {TAKES_A_VALUE[flag]}")
    if flag in ("-o", "--name") and len(words) > 1:
        fix = "put quotes around a label that has spaces" if flag == "--name" else advice(words[1])
        refuse(f"unexpected {words[1]!r} after {flag} {words[0]}; {fix}")
    if flag == "--option":
        return _settings(words)
    if flag in ("--sweep", "--input"):
        return re.split(r"(?<![\s,;])[\s,;]+(?=[^\s,;=\[\]()]+ ?=)", spelling.plain(" ".join(words)))
    return [" ".join(words)]


def _settings(words: list[str]) -> list[str]:
    """The compiler options that some words make up. `a = 1 b=2` is two options."""
    settings: list[str] = []
    for word in words:
        if settings and (word.startswith("=") or (settings[-1].endswith("=") and "=" not in word)):
            settings[-1] += word
        else:
            settings.append(word)
    return settings


def split(line: str) -> list[str]:
    """The words of a line, up to its comment.

    Quotes and backslashes work as in a shell. `shlex` will not do: it ends `run#2` at the `#`, drops the backslashes
    of a Windows path, and knows neither typographic quotes nor no-break spaces.
    """
    words: list[str] = []
    while (line := re.sub(rf"^[\s{spelling.INVISIBLE}]+", "", line)) and not line.startswith("#"):
        word, line = _first_word(line, words)
        words.append(word)
    return words


def _first_word(text: str, before: list[str]) -> tuple[str, str]:
    """The word that the text starts with, and the rest of the text."""
    is_path = _WINDOWS_PATH.match(text) is not None
    own_flag = flag_named(text.partition("=")[0])
    flag = own_flag or next(filter(None, map(flag_named, reversed(before))), None)
    is_any_text = flag in _TAKES_ANY_TEXT and (own_flag is not None or not re.match(_DASH, text))
    word = ""
    while text and not _ends_word(text, is_any_text):
        if text[0] == "'" and word[-1:].isalpha() and re.match(r"'[sS]\b", text) and _is_apostrophe(text, flag):
            piece, length = "'", 1
        elif text[0] in "'\"":
            piece, length = _quoted(text, is_path)
        elif not word[-1:].isalnum() and (match := _TYPOGRAPHIC_QUOTE.match(text)):
            piece, length = match[match.lastindex or 0], match.end()
        elif text[0] == "\\" and not is_path and not re.match(r"\\[\w.]", text):
            if not text[1:].strip("\r\n"):
                refuse("the line ends in a backslash; the options must all be on the magic's own line")
            piece, length = text[1], 2
        else:
            piece, length = text[0], 1
        word, text = word + piece, text[length:]
    return word, text


def _is_apostrophe(text: str, flag: str | None) -> bool:
    """Whether the `'s` that the text starts with is as in the label "JAX's compiles", and opens no quotation."""
    return flag == "--show" or "'" not in text[1:]


def _quoted(text: str, is_path: bool) -> tuple[str, int]:
    """The text inside the quotation that the text starts with, and the quotation's length."""
    has_escapes = text[0] == '"' and not is_path
    match = re.match(r'"((?:\\.|[^"\\])*)"' if has_escapes else f"{text[0]}(.*?){text[0]}", text, re.DOTALL)
    if match is None:
        refuse(f"cannot read the line: there is no closing quotation mark after {text}")
    return re.sub(r'\\(["\\])', r"\1", match[1]) if has_escapes else match[1], match.end()


def _ends_word(rest: str, is_any_text: bool) -> bool:
    if rest[0] == "#":
        # A comment may follow a word without a space, but then it must not hide a flag or a part of a label.
        hides_a_flag = any(map(flag_named, re.split(r"[\s=]", rest)))
        if is_any_text:
            return not hides_a_flag and re.match(r"#\s+[^\s#]", rest) is not None
        return not hides_a_flag or rest[1].isspace()
    if is_any_text and not rest[0].isascii() and re.match(r"\s\w", rest):
        return False  # A no-break space inside a label.
    return rest[0].isspace()
