"""Parsing the `%%tenzr` line."""

import dataclasses
import keyword
import re
import shlex
from collections.abc import Mapping
from typing import Any

from tenzr_lab.errors import TenzrError
from tenzr_lab.notebook.usage import FLAGS, PARSER, refuse
from tenzr_lab.workbench import axes, options, resize, targets
from tenzr_lab.workbench.choices import suggestion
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
            refuse(f"there is no option {flag}; {suggestion(flag, FLAGS)}")
    given, rest = PARSER.parse_known_args(words)
    if rest:
        refuse(f"unexpected {rest[0]!r}; {suggestion('--' + rest[0], FLAGS)}")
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
        usual["options"] = {**usual.get("options", {}), **targets.read_options(values.pop("option") or ())}
        chosen = options.parse(usual | {k: v for k, v in values.items() if v is not None}, options.CELL_OPTIONS)
        chosen = dataclasses.replace(chosen, has_budget=values["budget"] is not None)
        return Arguments(chosen, output, quiet, wants_help, swept, inputs)
    except (ValueError, TenzrError) as error:
        refuse(str(error))
