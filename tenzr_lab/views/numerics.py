"""The verdict on a program's results, and the Numerics view: each line's error, and each output's right digits."""

import math

from tenzr_lab import units
from tenzr_lab.analysis.numerics import checks
from tenzr_lab.analysis.numerics.digits import Digits, LineDigits, Output
from tenzr_lab.analysis.part import Part
from tenzr_lab.views import timings
from tenzr_lab.views.page import Content, Links, Table

_MAX_LINES = 40
_MAX_OUTPUTS = 8
_NOTABLE = 0.5  # Digits. Every line rounds a little, so a smaller loss is not marked.


def verdict(part: Part) -> Content:
    """The sentence that says whether the compiled results agree, and what they were compared with."""
    found = checks.verdict_of(part)
    if found is None and part.agrees is not None:
        return Content("A loop does not end when compiled.")
    if found is not None and not found.is_compared and found.agrees:
        return Content("Your code ran this executable itself. --eager compares it with its ops, run one by one.")
    if found is None or not found.is_compared:
        return Content("The compiled program was not compared with eager.")
    against, remarks = "eager", [f"max diff {timings.difference(found.max_abs_diff)}"]
    if math.isinf(found.max_abs_diff):
        remarks = ["NaN or infinity in other places"]
    elif found.agrees and not found.is_finite:
        remarks.append("same NaN and infinities")
    if found.is_op_by_op:
        against = "eager, op by op"
    if found.compiled_in_both:
        against = "the cell's own run"
    if found.agrees and found.compiled_in_both:
        remarks.append(f"{units.listing(list(found.compiled_in_both), 2)} ran jitted in both, see --eager")
    elif found.agrees and found.has_loops:
        remarks.append("loops ran compiled in both")
    if found.differing:
        remarks[0] = f"in {units.listing(list(found.differing), 2)}; {remarks[0]}"
    elif found.sensitive:
        against += " up to rounding"
        remarks[0] = f"{units.listing(list(found.sensitive), 2)} sensitive to it; {remarks[0]}"
    verb = {True: "agrees with", False: "DISAGREES with", None: "differs from"}[found.agrees]
    return Content(f"The compiled program {verb} {against} ({'; '.join(remarks)}).")


def content(found: Digits, links: Links) -> Content:
    if found.stopped:
        return Content(f"There are no figures: {found.stopped}.")
    if not found.outputs:
        return Content("No output is a float, so there are no digits to lose.")
    worst_first = sorted(found.lines, key=lambda line: (-line.digits_lost, -line.error))
    shown = [line for line in found.lines if line in worst_first[:_MAX_LINES]]
    files = list(dict.fromkeys((line.source.file, line.source.function) for line in shown))
    shown.sort(key=lambda line: (files.index((line.source.file, line.source.function)), line.source.line))
    tints = [links.all([line.source]) if line.digits_lost >= _NOTABLE else [] for line in shown]
    outputs = sorted(
        found.outputs,
        key=lambda output: (not output.loses_update, output.error.is_only_rounding, -output.error.relative),
    )
    caption = (
        "Errors are relative, against the same ops in float64 on the same inputs, constants and random numbers. A line "
        "loses digits if it magnifies or piles up an error that reaches an output; one that only inherits it loses "
        "none. Lines in a loop are measured at one step."
    )
    if found.is_iteration:
        caption += " These figures are for one iteration of the loop, and leave out what piles up over the others."
    if len(found.lines) > len(shown):
        caption += f" These are the worst {len(shown)} of {len(found.lines)} lines; report.numerics has them all."
    if len(outputs) > _MAX_OUTPUTS:
        caption += f" These are the worst {_MAX_OUTPUTS} of {len(outputs)} outputs."
    if found.narrow_ops:
        caption += f" {units.listing(list(found.narrow_ops))} could not run in float64, so its rounding is not counted."
    tables = (
        Table(("output", "digits right", "error"), [_output(output) for output in outputs[:_MAX_OUTPUTS]], 2),
        Table(("line", "source", "error", "digits lost"), [*map(_line, shown)], 2, tints),
    )
    return Content(caption, tables=tables)


def _line(line: LineDigits) -> tuple[str, ...]:
    lost = f"{line.digits_lost:.1f} in {line.op.lstrip('_')}" if line.digits_lost >= _NOTABLE else ""
    return str(line.source), units.clip(line.source.text, 70), timings.difference(line.error), lost


def _output(output: Output) -> tuple[str, ...]:
    name = f"{units.clip(output.name, 40)}: {output.type}"
    if output.loses_update:
        return name, "its update is too small to land", ""
    if output.error.is_only_rounding:
        return name, "it is 0 in float64, so this is only rounding", ""
    if math.isinf(output.error.relative):
        return name, "it has NaN or infinity where float64 has none", ""
    if math.isnan(output.digits_right):
        return name, "unknown: it is float64 already", ""
    return name, f"{output.digits_right:.1f} of {output.digits:.1f}", timings.difference(output.error.relative)
