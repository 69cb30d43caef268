import linecache

import pytest

from tenzr_lab.advice import prospects, search, syntax, trial, verdicts


@pytest.fixture(autouse=True)
def no_earlier_cells():
    """A patch may reach into any cell of the notebook, so the cells of other tests must go."""
    for name in list(filter(syntax.is_cell, list(linecache.cache))):
        del linecache.cache[name]


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """A busy machine must not decide a test, and the timing table is tested elsewhere."""
    monkeypatch.setattr(search, "BUDGET", 600.0)
    monkeypatch.setattr("tenzr_lab.pipeline.options.DEFAULT_TUNING_BUDGET", 3000.0)
    monkeypatch.setattr(trial, "_LEAST_PATIENCE", 600.0)
    monkeypatch.setattr(trial, "_MOST_SLOWING", float("inf"))
    monkeypatch.setattr("tenzr_lab.pipeline.benchmark.update_table", lambda *_: [None])


@pytest.fixture
def only(monkeypatch):
    """Call it with the names of the rules to keep. Each of their changes then gains 2×, if its results are right."""

    def keep(*names):
        rules = [rule for rule in every_rule if rule.name in names]
        monkeypatch.setattr(prospects, "all_rules", lambda: rules)

    every_rule = prospects.all_rules()
    for aim in verdicts.LEAST_SAVING:
        monkeypatch.setitem(verdicts.LEAST_SAVING, aim, 0.0)
    monkeypatch.setattr(verdicts, "_LEAST_SHARE_SAVED", 0.0)
    monkeypatch.setattr(prospects, "_LEAST_SHARE", 0.0)
    monkeypatch.setattr(prospects, "_LEAST_SHARE_WHEN_TUNING", 0.0)
    monkeypatch.setattr(trial, "start_compiling", lambda *_: None)
    monkeypatch.setattr(trial.Trials, "judged", lambda _, new, aims: verdicts.Verdict("pays", "", aims[0], 2, 1))
    return keep
