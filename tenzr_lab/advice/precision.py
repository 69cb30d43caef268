"""Trying a change of precision. It never joins the patch: it is listed apart, with its errors beside its gain."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from tenzr_lab import units
from tenzr_lab.advice import reporting
from tenzr_lab.advice.notes import Tried
from tenzr_lab.advice.prospects import Prospect
from tenzr_lab.advice.syntax import Edit
from tenzr_lab.advice.trial import Trials
from tenzr_lab.advice.versions import Version
from tenzr_lab.errors import StoppedShort

_KEEP = "_tenzr_keep"


def tried(trials: Trials, version: Version, prospect: Prospect, target: str) -> Iterator[Tried]:
    """Try a change of precision on top of the latest version. It yields nothing if the change does not fit the code."""
    proposal, changed = prospect.proposal, version.after(prospect.proposal.edits)
    assert proposal.gradient is not None
    try:
        new = trials.first_run(changed)
    except Exception:  # noqa: BLE001 (the edit is a guess about the user's code)
        return
    try:
        verdict = trials.judged(new, proposal.aims)
        outcome: str = verdict.outcome
        remark = "; ".join([reporting.figures(verdict), *verdict.costs])
        if outcome == "pays":
            keeping = Edit(proposal.gradient, f"{_KEEP}({proposal.gradient.text})")
            before = _first_gradient(trials, version.after([keeping]))
            after = _first_gradient(trials, version.after([*proposal.edits, keeping]))
            benefit = reporting.Reporter(is_one_call=True, target=target).benefit(verdict)
            outcome, remark = "changes precision", f"{benefit} (measured: {remark}), and {_errors(before, after)}"
    except StoppedShort as stopped:
        outcome, remark = "not measured", str(stopped)
    finally:
        new.release()
    line, changes = version.original_line(proposal.line), changed.changes(version)
    yield Tried(prospect.rule.name, line, reporting.changed_lines(changes)[1], outcome, remark, changes)


def _first_gradient(trials: Trials, version: Version) -> list[list[np.ndarray]]:
    """The leaves of the loss, if the call gives it, and those of the gradient, at the first step."""
    found: list[list[np.ndarray]] = []

    def store(*parts: list[Any]) -> None:
        if not found:
            found.extend([np.array(leaf, np.float32) for leaf in part] for part in parts)

    def keep(result: Any) -> Any:
        parts = result if type(result) is tuple and len(result) == 2 else [result]
        floats = ([leaf for leaf in jax.tree.leaves(part) if _is_float(leaf)] for part in parts)
        jax.debug.callback(store, *floats)
        return result

    try:
        trials.first_run(version, **{_KEEP: keep}).release()
        jax.effects_barrier()
    except StoppedShort:
        raise
    except Exception:  # noqa: BLE001 (as above)
        found.clear()
    if not found:
        raise StoppedShort("its gradient could not be read, so its error is not known")
    return found


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, np.floating)


def _errors(before: list[list[np.ndarray]], after: list[list[np.ndarray]]) -> str:
    def error(old: list[np.ndarray], new: list[np.ndarray]) -> str:
        apart = math.hypot(*(np.linalg.norm(b - a) for a, b in zip(old, new, strict=True)))
        size = math.hypot(*map(np.linalg.norm, old))
        return f"{units.significant(100 * apart / max(size, 1e-30), 2)}%"

    # `value_and_grad` gives the loss first, and `grad` with `has_aux` the gradient.
    if len(before) == 2 and before[0][0].ndim == 0:
        loss, gradient = error(before[0][:1], after[0][:1]), error(before[1], after[1])
        return f"the first step's loss is off by {loss}, the gradient by {gradient} of its norm"
    return f"the first step is off: the gradient by {error(before[0], after[0])} of its norm"
