"""`--tune`: any code, on copies, with nothing left behind; and the patch that it hands over."""

import importlib
import re
import sys

import jax
import pytest

import tenzr_lab as tz
from tenzr_lab.advice import search, trial
from tenzr_lab.advice.checking import Checker
from tenzr_lab.api.report import findings_of
from tenzr_lab.compat.monitoring import counting_compiles
from tests.advice.cells import SETUP
from tests.support import need
from tests.support.shell import Notebook

pytestmark = pytest.mark.slow

MODEL = """import jax

calls = []


class Model:
    uses = 0

    def __init__(self, A, B):
        self.A, self.B, self.history = A, B, []

    def __call__(self, w):
        Model.uses += 1
        return self.A @ self.B @ w


def loss(w, model):
    calls.append(1)
    return model(w).sum()


gradient = jax.jit(jax.vmap(jax.grad(loss), (0, None)), static_argnums=1)
"""
STATEFUL = """
import collections, random
class Trainer:
    def __init__(self):
        self.w, self.seen, self.rng = v, collections.deque(maxlen=3), np.random.default_rng(0)
    def step(self):
        global steps
        steps += 1
        self.w = jnp.tanh(A @ B @ self.w / N) + self.rng.normal() + np.random.rand() + random.random()
        self.seen.append(next(counter))
def logger():
    lines = []
    return lines, lambda text: lines.append(text)
trainer, steps, counter, table, (lines, log) = Trainer(), 0, itertools.count(), np.zeros(3), logger()
consume = jax.jit(lambda a: a + 1, donate_argnums=0)
np.random.seed(0), random.seed(0)
"""


@pytest.fixture
def model_file(tmp_path, monkeypatch):
    (path := tmp_path / "own_model.py").write_text(MODEL)
    monkeypatch.syspath_prepend(tmp_path)
    yield path
    sys.modules.pop("own_model", None)
    importlib.invalidate_caches()


def test_the_variables_end_as_after_one_plain_run(only):
    only("product-order")
    cell = "began = time.time()\ntrainer.step()\ntable += 1\nlog('a')\nu = consume(u)\nprint('done')"
    seen = []
    for magic in ("", "%%tenzr -q --tune\n"):
        nb = Notebook()
        try:
            nb.run(f"N = 96\n{SETUP}\n{STATEFUL}")
            out = nb.run(magic + cell).out
            nb.run("del began\nnext_numbers = [np.random.rand(), random.random(), trainer.rng.normal(), *trainer.seen]")
            seen.append((out, nb.variables()))
        finally:
            nb.close()
    assert seen[0] == seen[1] and "A @ (B @ self.w)" in str(tz.last().patch)


@pytest.mark.parametrize("ending", ["", "KeyboardInterrupt", "ZeroDivisionError"])
def test_an_edit_reaches_a_method_in_a_file_and_leaves_no_trace(nb, only, model_file, monkeypatch, ending):
    only("product-order")
    nb.run(f"N = 96\n{SETUP}\nimport own_model\nmodel = own_model.Model(A, B)\ng = own_model.gradient(C[:2], model)")
    module, before = sys.modules["own_model"], nb.ns["g"]
    members, size = dict(vars(module.Model)), module.gradient._cache_size()
    if ending:
        real = Checker.compare
        monkeypatch.setattr(Checker, "compare", lambda *args: real(*args) and exec(f"raise {ending}"))
    nb.attempt("%%tenzr -q --tune\ng = own_model.gradient(C[:2], model)")
    if not ending:
        (change,) = tz.last().patch.changes
        assert (change.where, change.before) == (str(model_file), MODEL)
        assert change.after == MODEL.replace("self.A @ self.B @ w", "self.A @ (self.B @ w)")
        assert f"--- {model_file}\n+++ {model_file}\n@@ " in str(tz.last().patch)
    assert model_file.read_text() == MODEL and dict(vars(module.Model)) == members and module.calls == [1]
    with counting_compiles() as compiles:
        after = module.gradient(nb.ns["C"][:2], nb.ns["model"])
    assert (after == before).all()
    assert compiles.count == 0 and module.gradient._cache_size() <= size + 1  # The recorded call has an entry too.


def test_a_library_that_jits_the_users_method_keeps_no_edited_trace(nb, only):
    need("equinox")
    only("product-order")
    nb.run(f"N = 96\n{SETUP}\nimport equinox as eqx")
    nb.run(
        "class Net(eqx.Module):\n    A: jax.Array\n    def __call__(self, w):\n        return self.A @ self.A @ w\nnet = Net(A)"
    )
    assert "self.A @ (self.A @ w)" in str(nb.tenzr("y = eqx.filter_jit(net)(v)", "--tune").patch)
    nb.run("text = str(jax.make_jaxpr(lambda w: eqx.filter_jit(net)(w))(v))")
    assert "f32[96,96] = dot_general" in nb.ns["text"]


@pytest.mark.nnx
def test_an_nnx_model_and_its_optimiser_have_taken_one_step(nb, only):
    only("product-order")
    nb.run(f"N = 96\n{SETUP}\nimport optax\nfrom flax import nnx")
    nb.run("""
        class Net(nnx.Module):
            def __init__(self):
                self.w = nnx.Param(v)
            def __call__(self):
                return (A @ B @ self.w[...]).mean()
        net = Net()
        optimiser = nnx.Optimizer(net, optax.sgd(0.1), wrt=nnx.Param)
        @nnx.jit
        def train(net, optimiser):
            optimiser.update(net, nnx.grad(lambda net: net())(net))
    """)
    assert "A @ (B @ self.w[...])" in str(nb.tenzr("train(net, optimiser)", "--tune").patch)
    assert nb.ns["optimiser"].step[...] == 1


def test_no_file_is_written_again(nb, only, tmp_path, monkeypatch):
    only("product-order")
    monkeypatch.chdir(tmp_path)
    nb.run(f"N = 96\n{SETUP}\nimport os, pathlib\nlog = open('log.txt', 'w')")
    report = nb.tenzr(
        """
        y = A @ B @ v
        os.makedirs("out", exist_ok=True)
        np.save("out/new.npy", y)
        os.replace("out/new.npy", "out/y.npy")
        again = np.load("out/y.npy")
        log.write("once")
        with pathlib.Path("runs.txt").open("a") as runs:
            runs.write("once")
        """,
        "--tune",
    )
    nb.run("log.close()\nis_same = (np.load('out/y.npy') == y).all()")
    assert (
        report.patch
        and nb.ns["is_same"]
        and [(tmp_path / n).read_text() for n in ("log.txt", "runs.txt")] == ["once"] * 2
    )


def test_changes_are_combined_and_shown_as_one_diff_with_a_button_for_each_cell(nb, only, tmp_path):
    only("product-order", "diagonal-factor")
    nb.run(f"N = 96\n{SETUP}")
    nb.run(helper := "%env TENZR_UNUSED=1\ndef scale(d):\n    return jnp.diag(d) @ B  # <b>\n")
    report = nb.tenzr("y = scale(v)\nz = A @ C @ u", "--tune")
    first, second = report.patch.changes
    assert (first.where, first.before) == (f"In[{nb.shell.execution_count - 2}]", helper)
    assert first.after == helper.replace("jnp.diag(d) @ B", "d[:, None] * B")
    assert (second.where, second.after) == (f"In[{nb.shell.execution_count - 1}]", "y = scale(v)\nz = A @ (C @ u)\n")
    assert sorted(note.line for note in report.advice) == [1, 2] and "Together: " in str(report)
    assert report.to_html().count(">Copy</button>") == 2 and "<b>\n" not in report.to_html()
    report.save(tmp_path / "report.json")
    assert "+z = A @ (C @ u)" in str(tz.load(tmp_path / "report.json"))


def test_ctrl_c_keeps_what_was_found(nb, only, monkeypatch):
    only("product-order")
    nb.run(f"N = 96\n{SETUP}")
    real = trial.Trials.attempt
    monkeypatch.setattr(
        trial.Trials, "attempt", lambda *args: exec("raise KeyboardInterrupt") if args[0].kept[1:] else real(*args)
    )
    assert isinstance(nb.attempt("%%tenzr -q --tune\ny = A @ B @ v\nz = A @ C @ u").error, KeyboardInterrupt)
    assert len(tz.last().advice) == 1 and tz.last().patch and "was interrupted" in str(tz.last())


@pytest.mark.parametrize(
    ("rule", "loop", "wanted"),
    [
        ("loop-to-scan", "for _ in range(10 * N):\n    w = jnp.sin(w) + u", "lax.scan(step, w, length=10 * N)[0]"),
        ("loop-to-scan", "for i, row in enumerate(A):\n    w = jnp.sin(w) + row", "(jnp.arange(len(A)), A))[0]"),
        ("product-order", "n = 0\nwhile n < N:\n    w, n = jnp.sin(A @ B @ w / N), n + 1", "while n < N:\n"),
    ],
)
def test_a_long_loop_is_tried_on_a_few_rounds_and_the_patch_has_them_all(nb, only, monkeypatch, rule, loop, wanted):
    only(rule)
    monkeypatch.setattr(search, "_RUNS_IN_THE_BUDGET", 10**12)
    monkeypatch.setattr("tenzr_lab.advice.shortening._LEAST_ROUNDS", 12)
    monkeypatch.setattr("tenzr_lab.compat.monitoring.Compiles.without", lambda _, elapsed: elapsed + 1)
    nb.run(f"N = 96\n{SETUP}")
    assert "first 12" not in nb.tenzr(f"w = v\n{loop}", "--tune").advice[0].message  # There was time for all.
    monkeypatch.setattr(search, "_RUNS_TO_CONFIRM", 10**12)
    report = nb.tenzr(f"w = v\n{loop}", "--tune")
    assert wanted in report.patch.changes[0].after and "_tenzr" not in str(report)
    assert "the first 12 of its loop's 96" in report.advice[0].message


def test_a_change_that_is_wrong_only_in_later_rounds_is_withdrawn(nb, only, monkeypatch):
    only("one-hot-factor")
    monkeypatch.setattr(search, "_RUNS_IN_THE_BUDGET", 10**12)
    monkeypatch.setattr("tenzr_lab.compat.monitoring.Compiles.without", lambda _, elapsed: elapsed + 1)
    nb.run(f"N = 96\n{SETUP}\nids = jnp.arange(N - 10)")
    report = nb.tenzr("for i in range(20):\n    e = jax.nn.one_hot(ids + i, N) @ A", "--tune")
    assert report.patch is None and "on all of the loop's rounds: e differs" in str(report)


@pytest.mark.parametrize(
    ("setup", "cell", "why"),
    [
        ("rows = (row for row in A)", "y = A @ B @ next(rows)", "reads a generator through rows"),
        ("", "y = A @ B @ np.random.default_rng().normal(size=N)", "y is different in every run"),
        ("", "%env TENZR_UNUSED=1\ny = A @ B @ v", "a line that starts with %"),
    ],
)
def test_what_cannot_be_tuned_says_why(nb, only, setup, cell, why):
    only("product-order")
    nb.run(f"N = 96\n{SETUP}\n{setup}")
    report = nb.tenzr(cell, "--tune")
    assert report.patch is None and why in str(report)


@pytest.mark.parametrize("call", ["slope(params)", "jax.jit(slope)(params)"])
def test_a_change_of_precision_is_listed_apart_with_its_errors(nb, only, call):
    only("bfloat16-layers")
    nb.run(f"N = 32\n{SETUP}\nimport flax.linen as nn")
    nb.run("""
        class Net(nn.Module):
            @nn.compact
            def __call__(self, h):
                return (nn.Dense(N)(h) ** 2).mean()
        params = Net().init(jax.random.key(0), A)
        def slope(params):
            return jax.value_and_grad(lambda p: Net().apply(p, A))(params)
    """)
    report = nb.tenzr(f"loss, g = {call}", "--tune")
    (tried,) = findings_of(report).advice.others
    loss, gradient = map(float, re.findall(r"by ([0-9.e-]+)%", tried.remark))
    assert report.patch is None and not report.advice and tried.remark in str(report)
    assert 0 < loss < 2 and 0.05 < gradient < 2 and nb.ns["loss"].dtype == "float32"


def test_a_function_is_tuned_on_copies_of_its_arguments(nb, only):
    only("product-order")
    nb.run(f"N = 96\n{SETUP}\nseen = []\ndef apply(w):\n    seen.append(1)\n    return A @ B @ w")
    nb.run("report = tz.explore(apply, v, tune=True)")
    assert "+    return A @ (B @ w)" in str(nb.ns["report"].patch) and nb.ns["seen"] == [1]


def test_tuning_is_refused_where_it_cannot_work(nb):
    for flags in ("--no-time", "--sweep n=1,2"):
        assert "tune" in str(nb.attempt(f"%%tenzr --tune {flags}\nn = 1").error)
    with pytest.raises(ValueError, match="tune=True cannot work"):
        tz.record(tune=True)
    with pytest.raises(ValueError, match="measures nothing"):
        tz.explore(jax.numpy.sin, 1.0, tune=True, no_time=True)


@pytest.mark.parametrize(
    ("setup", "act", "seen"),
    [
        ("import types\ns = types.SimpleNamespace(n=0)", "s.n += 1", "s.n"),
        ("import tqdm, io\nbar = tqdm.tqdm(total=9, file=io.StringIO())", "bar.update()", "bar.n"),
        (
            "import csv, io\nrows = csv.writer(text := io.StringIO())",
            "rows.writerow('a')",
            "text.getvalue().count('a')",
        ),
        ("from matplotlib.figure import Figure\naxes = Figure().subplots(2)", "axes[0].plot(y)", "len(axes[0].lines)"),
        (
            "import logging.handlers\nlog = logging.Logger('')\nlog.addHandler(logging.handlers.BufferingHandler(99))",
            "log.error('a')",
            "len(log.handlers[0].buffer)",
        ),
        ("from own_package.core import note\nimport own_package.state", "note()", "len(own_package.state.calls)"),
        (
            "class Node: ...\nnodes = [Node() for _ in range(30)]\nfor n in nodes: n.all = nodes[:]",
            "nodes.pop()",
            "30 - len(nodes)",
        ),
    ],
)
def test_an_earlier_cells_object_is_acted_on_once(nb, only, tmp_path, monkeypatch, setup, act, seen):
    only("product-order")
    (package := tmp_path / "own_package").mkdir()
    core = "def note():\n    from . import state\n    state.calls.append(1)"
    for name, text in {"__init__": "", "state": "calls = []", "core": core}.items():
        (package / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    nb.run(f"N = 96\n{SETUP}\n{setup}")
    assert nb.tenzr(f"y = A @ B @ v\n{act}", "--tune").patch and eval(seen, nb.ns) == 1


@pytest.mark.parametrize(
    ("body", "cell", "why"),
    [
        ("w * rng.normal()", "y = f(v)", "from the second run on, the state of random numbers"),
        ("w * np.random.normal()", "y = f(v)", "from the second run on, the state of random numbers"),
        ("w * seen.setdefault(len(seen), 2.0)", "y = f(v)", "from the second run on, seen"),
        (
            "w * sum(itertools.islice(count, 1))",
            "table = pd.DataFrame({'a': f(v), 'b': f(v)})\ny = v * 2",
            "table['b'] differs",
        ),
    ],
)
def test_a_function_with_pythons_own_state_is_not_jitted(nb, only, body, cell, why):
    only("jit")
    nb.run(f"N = 8\n{SETUP}\nimport pandas as pd\nseen, count = {{}}, iter(range(1, 99))")
    nb.run(f"def f(w):\n    return jnp.tanh({body}) + 1")
    report = nb.tenzr(cell, "--tune")
    assert "@jax.jit\n def f" not in str(report.patch) and why in str(report)


def test_a_line_that_needs_every_round_does_not_stop_a_shortened_trial(nb, only, monkeypatch):
    only("product-order")
    monkeypatch.setattr(search, "_RUNS_IN_THE_BUDGET", 10**12)
    monkeypatch.setattr("tenzr_lab.compat.monitoring.Compiles.without", lambda _, elapsed: elapsed + 1)
    nb.run(f"N = 96\n{SETUP}")
    cell = (
        "sums = []\nfor i in range(20):\n    sums.append(abs(A @ B @ C[i]).sum())\ntable = np.c_[np.arange(20), sums]"
    )
    assert nb.tenzr(cell, "--tune").patch.changes[0].after.strip() == cell.replace("B @ C[i]", "(B @ C[i])")


def test_a_jitted_body_keeps_its_comments_and_the_note_warns_of_a_reset(nb, only):
    only("jit")
    nb.run("w = jnp.ones(4)")
    report = nb.tenzr("for i in range(20):\n    w = jnp.sin(w) * 2\n#     print(w)\n    w = w / 3  # damp", "--tune")
    assert "print(w)\n    w = w / 3  # damp\n" in report.patch.changes[0].after and "would reset w" in str(report)


def test_factors_are_not_computed_before_a_later_cell_changes_the_matrix(nb, only):
    only("repeated-factorisation")
    nb.run("S = jnp.eye(64) * 2\ndef step(w):\n    return jnp.linalg.solve(S, w)")
    nb.run("S = S + jnp.eye(64)")
    assert nb.tenzr("w = S[0]\nfor i in range(12):\n    w = step(w)", "--tune").patch is None
    nb.run("K = np.eye(64, dtype='f')")
    report = nb.tenzr("for i in range(70):\n    K[0, 0] += 1\n    y = jnp.linalg.solve(K, S[0])")
    assert findings_of(report).advice is None


def test_a_decorator_is_named_as_such_and_a_new_function_is_indented_like_the_rest(nb, only):
    only("jit")
    nb.run("def damp(w):\n  return jnp.sin(w) / 2")
    assert (
        "put `@jax.jit` on `def damp(w):`" in nb.tenzr("for i in range(20):\n  x = damp(x)", "--tune").advice[0].message
    )
    report = nb.tenzr("for i in range(20):\n  x = jnp.cos(x) / 2", "--tune")
    assert "(x):\n  x = jnp.cos(x) / 2\n  return x\n" in report.patch.changes[0].after
    assert len(report.advice) == 1  # The call that it leaves is not jitted again.


def test_a_line_of_an_earlier_cell_runs_again_on_copies_of_what_only_it_reads(nb, only, model_file):
    only("donation", "product-order")
    model_file.write_text(f"{MODEL}\n\ndef advance(M, A, w):\n    calls.append(1)\n    return M.at[0].set(A @ A @ w)\n")
    nb.run(f"N = 96\n{SETUP}\nimport own_model\nM = jnp.zeros((10**4, N))\nstep = jax.jit(own_model.advance)")
    module = sys.modules["own_model"]
    members, report = dict(vars(module.Model)), nb.tenzr("M = step(M, A, v)", "--tune")
    assert {note.rule for note in report.advice} == {"donation", "product-order"}
    assert module.calls == [1] and dict(vars(module.Model)) == members


def test_two_names_of_one_array_are_not_made_into_one(nb, only):
    only("product-order")
    nb.run("A = B = jnp.ones((96, 96))\nv = jnp.ones(96)")
    assert all("B" in advice.change for advice in nb.tenzr("y = A @ B @ v", "--tune").advice)
    assert [advice.change for advice in nb.tenzr("y = A @ A @ v", "--tune").advice] == ["y = A @ (A @ v)"]


def test_a_change_inside_an_earlier_change_names_the_edited_cell(nb, only):
    only("jit", "loop-to-vmap")
    nb.run("A, rows = jnp.eye(8) * 0.9, jnp.ones((12, 8))")
    report = nb.tenzr(
        "mixed = A @ A @ A @ rows[0]\nnorms = jnp.stack([jnp.linalg.norm(row) for row in rows])", "--tune"
    )
    assert "(the edited cell, line" in str(report) and "<edited" not in str(report)
