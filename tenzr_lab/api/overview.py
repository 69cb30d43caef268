"""`report.summary()`: the first screen as a small dict, for other programs. `docs/scripts.md` lists its keys."""

import difflib
from typing import Any

from tenzr_lab import units
from tenzr_lab.analysis.costs.account import by_phase
from tenzr_lab.analysis.summaries import totals
from tenzr_lab.api.saved import File, SavedNote, SavedReport

_FIGURES = ("ops", "kernels", "collectives", "flops", "traffic_bytes", "peak_bytes")
_OF_A_TIMING = ("eager_method", "eager_s", "jit_s", "speedup", "speedup_low", "speedup_high", "compile_s", "remark")
_MAX_FINDINGS = 20
_MAX_TEXT = 600


def of_file(file: File) -> dict[str, Any]:
    entry, parts = file.report, file.figures().parts
    return {
        "format": "tenzr-summary",
        "version": 1,
        "seconds": {phase: _rounded(seconds) for phase, seconds in by_phase(_rows(entry, "account")).items()},
        "compiles": entry.compiles,
        "figures": {name: totals.total(parts, name) for name in _FIGURES},
        "left_out": entry.incomplete or None,
        "parts": [_part(each) for each in file.parts or [entry] if each.program],
        "findings": [_finding(note) for note in entry.notes if note.fields.get("brief") != ""][:_MAX_FINDINGS],
        "patch": entry.patch or None,
    }


def _rows(entry: SavedReport, name: str) -> list[dict[str, Any]]:
    table = entry.tables.get(name)
    return [] if table is None else table.records()


def _rounded(value: Any) -> Any:
    if isinstance(value, str):
        return units.clip(value, _MAX_TEXT)
    return float(f"{value:.3g}") if isinstance(value, float) else value


def _part(entry: SavedReport) -> dict[str, Any]:
    assert entry.program is not None
    timed = _rows(entry, "timings")[-1:] if entry.program.jit_s is not None else []
    is_one_call = any(row.get("jitted") == "wholly" for row in timed)
    names = ("jit_s", "compile_s") if is_one_call else _OF_A_TIMING  # One compiled call is compared with nothing.
    return {
        "code": entry.label or None,
        "rounds": entry.repeats,
        "may_have_more_rounds": any(note.kind == "loop" and note.fields.get("least") for note in entry.notes),
        "inputs": units.clip(entry.program.signature, 200),
        "cache": entry.lookup and {"hit": entry.lookup.hit, "reason": units.clip(entry.lookup.reason, 200)},
        "agrees": entry.agrees,
        "timing": next(({name: _rounded(row.get(name)) for name in names} for row in timed), None),
    }


def _finding(note: SavedNote) -> dict[str, Any]:
    file, line = note.place or (None, note.line)
    before, after = (str(note.fields.get(name, "")).splitlines() for name in ("replaces", "change"))
    lines = list(difflib.unified_diff(before, after, lineterm=""))[3:] if note.kind == "advice" else []
    return {
        "kind": note.kind,
        "file": file,
        "line": line,
        "source": note.source and units.clip(note.source, 200),
        "message": units.clip(note.message, _MAX_TEXT),
        "patch": "\n".join(lines) or None,
    }
