"""The claims of `docs/architecture.md` that the contracts of `make lint` do not cover."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from collections.abc import MutableMapping, MutableSequence, MutableSet

import jax
import pytest

import tenzr_lab as tz
from tenzr_lab import memos
from tenzr_lab.api.report import findings_of
from tenzr_lab.pipeline.steps import Steps
from tests.support.manual import PAGES, ROOT

LASTS_AS_LONG_AS_AN_OBJECT = {
    "cache.borrowing._noted",
    "capture.kinds._of_jaxpr",
    "compat.bodies._array_copies",
    "compat.describe._is_in_jax",
    "compat.dispatch._functions",
    "compat.dispatch._is_plain_tree",
    "compat.jaxprs._originals",
    "compilers.waiting._threads",
}
FACTS_OF_THE_PROCESS = {
    "cache.conditions._first_options",
    "capture.kinds._of_primitive",
    "compat.features._faults",
    "compat.features._tests_done",
    "compat.features._warned",
    "compat.observing._originals",
    "memos._tables",
    "notebook.muting._recent_stand_ins",
    "notebook.preloading._steps",
    "timing.machine._rates",
}


def test_no_module_keeps_a_cache_of_its_own():
    """A new entry needs a reason. As a rule, `memos` or `functools.cache` will do."""
    names = [module.name for module in pkgutil.walk_packages(tz.__path__, "tenzr_lab.") if "__" not in module.name]
    found = {
        f"{module.removeprefix('tenzr_lab.')}.{name}"
        for module in names
        for name, value in vars(importlib.import_module(module)).items()
        if re.match("_[a-z]", name) and isinstance(value, (MutableMapping, MutableSequence, MutableSet))
    }
    assert found == LASTS_AS_LONG_AS_AN_OBJECT | FACTS_OF_THE_PROCESS


def test_clearing_the_cache_empties_the_memo_tables():
    table = memos.Table(2)
    for key in "abc":
        table.put(key, key.upper())
    assert [table.get(key) for key in "abc"] == [None, "B", "C"]
    tz.get_cache().clear()
    assert table.get("c") is None


def test_findings_do_not_change_and_hold_no_function_and_no_array(nb):
    nb.run("step = jax.jit(lambda v: v * 2, donate_argnums=0)")
    report = nb.tenzr("y = step(x) + 1")
    before = findings_of(report)
    results = dict(before.main.results)
    assert before.main.donating_program is not None and report.memory.peak_bytes > 0
    assert before.main.results == results and "memory" in findings_of(report).main.results
    for held in (before, before.main):
        values = jax.tree.leaves(vars(held))
        assert not [value for value in values if inspect.isroutine(value) or isinstance(value, jax.Array)]
        with pytest.raises(dataclasses.FrozenInstanceError):
            held.notes = ()


@pytest.mark.slow
def test_each_part_takes_the_steps_once_whatever_advice_is_tried(nb, monkeypatch):
    taken, take = [], Steps.take
    monkeypatch.setattr(Steps, "take", lambda steps, begun: taken.append(steps.record.program) or take(steps, begun))
    nb.run("A = jnp.eye(700)\nv = jnp.ones(700)")
    report = nb.tenzr("y = A @ A @ A @ v", "--budget 100ms")
    assert findings_of(report).advice is not None and taken == [report.program]


def test_the_page_names_files_that_exist_and_every_package():
    named = set(re.findall(r"`(\w[\w/]*(?:/|\.py))`", PAGES["architecture.md"]))
    package = ROOT / "tenzr_lab"
    roots = (ROOT, package, package / "analysis")
    assert [name for name in named if not any((root / name).exists() for root in roots)] == []
    present = {f"{path.name}/" if path.is_dir() else path.name for path in package.iterdir()}
    assert {name for name in present if re.fullmatch(r"[a-z]+(/|\.py)", name)} <= named
