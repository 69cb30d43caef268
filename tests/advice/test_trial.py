"""Trials that run unasked, and ideas. What is asserted of a gain is of memory, which no busy machine can change."""

import pytest

import tenzr_lab as tz
from tenzr_lab.advice import search, trial
from tenzr_lab.advice.checking import Checker
from tenzr_lab.advice.verdicts import Verdict
from tenzr_lab.api.report import findings_of
from tenzr_lab.timing.measure import Measurement
from tests.advice.cells import CASES, SETUP
from tests.support.shell import kinds

TIMED = "--budget 50ms"


def others(report):
    return [(tried.rule, tried.outcome, tried.remark) for tried in findings_of(report).advice.others]


def ideas(report):
    return [note for note in report.notes if note.kind == "idea"]


@pytest.mark.slow
def test_advice_is_measured_and_shown_and_a_rerun_reuses_its_figures_but_no_comparison(nb, monkeypatch):
    case = CASES["every row at once"]
    nb.run(f"N = 4\n{SETUP}")
    nb.run(case.setup)
    render, steps = nb.ns["render"], []
    for owner, name in ((trial.Trials, "judged"), (Checker, "compare")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, real=real: steps.append(real.__name__) or real(*args))
    report = nb.tenzr(case.cell, TIMED)
    (advice,) = report.advice
    assert advice in report.notes and (advice.kind, advice.line) == ("advice", 1)
    assert (advice.rule, advice.measure) == ("vmap-in-batches", "memory") and advice.gain > 4
    assert advice.source.startswith("render = jax.jit(jax.vmap(") and advice.change in advice.message
    assert (report.patch.gain, report.patch.measure) == (advice.gain, "memory")
    assert nb.ns["render"] is render and tz.get_cache().stats().compiles == 1

    assert nb.tenzr(case.cell, TIMED).advice[0].gain == advice.gain
    assert steps == ["compare", "judged", "compare"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "setup", "cell", "why"),
    [
        ("one-hot-factor", "ids = jnp.arange(N) + 1", "e = jax.nn.one_hot(ids, N) @ A", "e differs by more than"),
        (
            "pairwise-distances",
            "far = A * 1000\nnear = far + 0.01",
            "D = ((far[:, None] - near[None]) ** 2).sum(-1)",
            "D differs by more than",
        ),
        (
            "diagonal-factor",
            "def scale(d, M):\n    return jnp.diag(d) @ M",
            "y = scale(v, B)\nz = scale(v, v)",
            "z would be f32[96,96], and not f32[96]",
        ),
        (
            "loop-to-scan",
            "",
            "t, w = 0.0, v\nfor _ in range(20):\n    t += 0.1\n    w = jnp.sin(w) * t",
            "t would be f32[], and not a Python float",
        ),
        ("one-hot-factor", "ids = jnp.arange(N) + 1", "print(f'{(jax.nn.one_hot(ids, N) @ A).sum():.1f}')", "differs"),
        (
            "donation",
            "old = memory = jnp.zeros((10**4, N))\nstore = jax.jit(lambda m: m.at[3].set(1))",
            "memory = store(memory)",
            "old would be deleted",
        ),
    ],
)
def test_a_change_that_leaves_anything_else_is_no_advice(nb, only, rule, setup, cell, why):
    only(rule)
    nb.run(f"N = 96\n{SETUP}\n{setup}")
    report = nb.tenzr(cell, TIMED)
    assert report.patch is None and not report.advice and not ideas(report)
    assert [(name, outcome, why in remark) for name, outcome, remark in others(report)] == [(rule, "differs", True)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "cell"),
    [
        ("target = A @ B @ v", "residual = A @ B @ v - target"),
        (
            "M = abs(A)\ndef body(c):\n    w = M @ M @ c[0]\n    w = w / w.sum()\n    return w, abs(w - c[0]).max()",
            "w, residual = lax.while_loop(lambda c: c[1] > 1e-7, body, (jnp.ones(N), 1.0))",
        ),
    ],
)
def test_a_residual_that_is_only_rounding_is_the_same_result(nb, only, setup, cell):
    only("product-order")
    nb.run(f"N = 96\n{SETUP}\n{setup}")
    assert nb.tenzr(cell, TIMED).advice[0].fields["agreement"].startswith("same result")


def test_dead_lines_go_and_the_note_says_what_the_cell_no_longer_sets(nb, only):
    only("one-hot-factor")
    nb.run(f"N = 96\n{SETUP}\nids = jnp.arange(N)")
    nb.run("def embed(ids):\n    n = len(A)\n    hot = jax.nn.one_hot(ids, n)  # large\n    return hot @ A")
    (advice,) = nb.tenzr("e = embed(ids)", TIMED).advice
    assert tz.last().patch.changes[0].after.strip() == "def embed(ids):\n    return A[ids]"
    assert advice.change == "    return A[ids]" and advice.fields["replaces"].startswith("    n = len(A)\n")
    only("loop-to-vmap")
    (advice,) = nb.tenzr("ys = []\nfor i in range(12):\n    h = A[i] * 2\n    ys.append(h + 1)", TIMED).advice
    assert "ys is an array, and no longer a list" in advice.message and "no longer sets h, i" in advice.message


def test_a_line_that_another_cell_reads_stays(nb, only):
    only("diagonal-factor")
    nb.run(f"N = 96\n{SETUP}\ndef later():\n    return D.sum()")
    assert "D = jnp.diag(v)" in nb.tenzr("D = jnp.diag(v)\ny = D @ B", TIMED).patch.changes[0].after


@pytest.mark.slow
def test_new_names_clash_with_nothing_and_a_missing_import_is_added(nb, only):
    only("repeated-factorisation")
    nb.run(f"N = 96\n{SETUP}\nS, lu = B / 8 + jnp.eye(N), 7\ndel jax")
    (change,) = nb.tenzr("w = v\nfor _ in range(8):\n    w = jnp.linalg.solve(S, w)", TIMED).patch.changes
    assert change.after.startswith("import jax\nw = v\nfactors = jax.scipy.linalg.lu_factor(S)\n")
    assert "jax" not in nb.ns and "factors" not in nb.ns


def test_code_with_an_effect_is_not_run_again_and_gets_an_idea(nb):
    nb.run(f"N = 700\n{SETUP}\ncalls = itertools.count()\ndef apply(w):\n    next(calls)\n    return A @ B @ w")
    report = nb.tenzr("y = apply(v)", TIMED)
    (idea,) = ideas(report)
    assert (
        (idea.line, idea.source) == (1, "return A @ B @ w") and "Add --tune" in idea.message and "×" not in idea.message
    )
    assert idea.message in str(report) and others(report)[0][:2] == ("product-order", "not measured")
    assert next(nb.ns["calls"]) == 1 and report.patch is None


TRAINING = """
import optax
tx = optax.adam(1e-2)
params = {"w": A, "b": v}
state, key = tx.init(params), jax.random.key(0)
slope = jax.jit(jax.grad(lambda p, rows: jnp.tanh(rows @ p["w"] + p["b"]).mean()))
def step(params, state, rows):
    change, state = tx.update(slope(params, rows), state)
    return optax.apply_updates(params, change), state
"""


@pytest.mark.slow
@pytest.mark.parametrize(("step", "count"), [("step", 1), ("jitted", 0)])
def test_an_optimiser_outside_jit_is_an_idea_and_a_jitted_step_is_none(nb, step, count):
    nb.run(f"N = 16\n{SETUP}\n{TRAINING}\njitted = jax.jit(step)")
    loop = "for i in range(200):\n    key, sub = jax.random.split(key)\n    rows = C[jax.random.randint(sub, 4, 0, N)]"
    report = nb.tenzr(f"{loop}\n    params, state = {step}(params, state, rows)")
    assert [idea.line for idea in ideas(report)] == [1] * count
    assert all("in each of 200 rounds" in idea.message for idea in ideas(report))


def test_what_the_budget_leaves_out_is_listed_as_not_measured(nb, monkeypatch):
    monkeypatch.setattr(search, "BUDGET", 0.0)
    nb.run(f"N = 400\n{SETUP}")
    report = nb.tenzr("y = A @ B @ v", "--budget 0.001ms --show advice")
    assert not report.advice and "the budget ran out" in str(report)


@pytest.mark.slow
def test_a_change_that_would_run_for_minutes_is_not_started(nb, only, monkeypatch):
    only("loop-to-vmap")
    nb.run("""
        blocks = jnp.ones((50, 64, 64))
        @jax.jit
        def visit(m):
            repair = lambda m: lax.fori_loop(0, 10**7, lambda i, a: jnp.tanh(a @ m), m)
            return lax.cond(jnp.isnan(m).any(), repair, lambda a: a * 2, m)
    """)
    (tried,) = others(nb.tenzr("y = jnp.stack([visit(m) for m in blocks])", TIMED))
    assert tried == ("loop-to-vmap", "not measured", "one call would do far more work than any did before")


@pytest.mark.parametrize(
    ("timings", "outcome"),
    [
        ([(170, 90), (82, 40), (170, 8), (82, 4)], "pays"),
        ([(170, 150), (82, 70)] * 4, "too noisy to tell"),
        ([(100, 2), (95, 2)] * 4, "does not pay"),
    ],
)
def test_a_noisy_trial_is_measured_again_and_is_never_said_not_to_pay(nb, monkeypatch, timings, outcome):
    figures = (Measurement(median / 1e3, iqr / 1e3, 20, 0) for median, iqr in timings)
    monkeypatch.setattr(trial, "measure", lambda tasks, _: [next(figures) for _ in tasks])
    nb.run(f"N = 400\n{SETUP}")
    report = nb.tenzr("y = A @ B @ v", TIMED)
    assert ["pays"] * len(report.advice) + [tried[1] for tried in others(report)] == [outcome]
    if outcome == "too noisy to tell":
        figures = iter([Measurement(0.17, 0.002, 20, 0), Measurement(0.01, 0.001, 20, 0)])
        assert nb.tenzr("y = A @ B @ v", TIMED).advice[0].gain == pytest.approx(17)


@pytest.mark.slow
def test_a_function_gets_advice_too(nb, only):
    only("product-order")
    nb.run(f"N = 96\n{SETUP}\ndef apply(w):\n    return A @ B @ w")
    nb.run("report = tz.explore(apply, v, budget='50ms')")
    assert nb.ns["report"].advice[0].change == "    return A @ (B @ w)" and "failed" not in kinds(nb.ns["report"])


@pytest.mark.slow
def test_a_change_that_is_slow_to_trace_is_also_tried_under_jit(nb, only, monkeypatch):
    only("jacobian-mode")
    verdicts = iter(["does not pay", "pays"])
    monkeypatch.setattr(trial.Trials, "judged", lambda *_: Verdict(next(verdicts), "", "time", 2, 1))
    nb.run(f"N = 96\n{SETUP}\ndef two(w):\n    return jnp.tanh(B @ w)[:2]")
    earlier, cell = nb.tenzr("J = jax.jacfwd(two)(v)", TIMED).patch.changes
    assert earlier.after.endswith("\n@jax.jit\ndef compute(v):\n    J = jax.jacrev(two)(v)\n    return J\n")
    assert cell.after == "J = compute(v)\n"


def test_a_full_svd_of_a_tall_matrix_is_worth_an_idea(nb):
    nb.run(
        "A, log = jnp.ones((1200, 30)), []\ndef f(a):\n    U, s, Vh = jnp.linalg.svd(a)\n    return U[:, :5] * s[:5]"
    )
    (idea,) = nb.tenzr("log.append(1)\ny = f(A)").notes
    assert (idea.kind, idea.fields["rule"]) == ("idea", "thin-factorisation")
