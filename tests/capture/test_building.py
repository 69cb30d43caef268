"""A re-run takes the last run's program only if building it again would give the same."""

import itertools
import random
import re

import pytest

import tenzr_lab as tz
from tenzr_lab.capture import building, loops
from tenzr_lab.program.ir import walk
from tests.support.shell import TRANSFORMER, kinds

pytestmark = pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
reuses = pytest.mark.jax_at_least(0, 10)  # Older tracebacks include IPython's frames, which are new on each run.

SETUP = """
import contextlib
k, axis, flag, keep, power = 2.0, 0, True, True, 2
a, b, host = jnp.ones((3, 3)), jnp.full((3, 3), 2.0), np.ones(3, 'f')
context, scope = contextlib.nullcontext, 'first'
def helper(v):
    return lax.sin(v)
jitted = jax.jit(lambda v: v + 1)
"""
CELL = """
with context(), jax.named_scope(scope):
    s = (a @ b).sum(axis) * k
    t = helper(s) if flag else helper(s)
    u = jitted(t) ** power + host
    if not keep:
        del s
"""
# Each is a change between two runs of that cell, and the way back.
CHANGES = {
    "a number": ("k = 3.0", "k = 2.0"),
    "the sign of zero": ("k = -0.0", "k = 0.0"),
    "a number's type": ("k = 1", "k = True"),
    "a number's weak type": ("k = np.float32(2)", "k = 2.0"),
    "a number that rounds alike": ("k = 2 + 1e-12", "k = 2.0"),
    "a NumPy number in place": ("k = np.array(2.0, 'f'); k[()] = 5", "k = np.array(2.0, 'f')"),
    "a parameter": ("axis = 1", "axis = 0"),
    "an exponent": ("power = 3", "power = 2"),
    "a shape": ("a, b = jnp.ones((3, 5)), jnp.ones((5, 3))", "a, b = jnp.ones((3, 3)), jnp.ones((3, 3))"),
    "a dtype": ("a = a.astype('float16')", "a = a.astype('float32')"),
    "one array twice": ("b = a", "b = a + 1"),
    "a device": ("a = jax.device_put(a, jax.devices()[1])", "a = jax.device_put(a, jax.devices()[0])"),
    "commitment": ("b = jnp.asarray(np.asarray(b)); a = jax.device_put(b + 1, jax.devices()[0])", "a = b + 1"),
    "the branch": ("flag = False", "flag = True"),
    "an output": ("keep = False", "keep = True"),
    "a helper": ("def helper(v):\n    return lax.cos(v)", "def helper(v):\n    return lax.sin(v)"),
    "a helper's line": ("def helper(v):\n\n    return lax.sin(v)", "def helper(v):\n    return lax.sin(v)"),
    "a jitted function": ("jitted = jax.jit(lambda v: v + 2)", "jitted = jax.jit(lambda v: v + 1)"),
    "a closure in place": ("c[:] = 2; jitted.clear_cache()", "c = np.ones(3, 'f'); jitted = jax.jit(lambda v: v * c)"),
    "a scope": ("scope = 'second'", "scope = 'first'"),
    "the precision": ("context = lambda: jax.default_matmul_precision('highest')", "context = contextlib.nullcontext"),
    "a setting": ("context = lambda: jax.threefry_partitionable(False)", "context = contextlib.nullcontext"),
}


def described(report):
    """All that is shown of a program, and all that its key covers. JAX's own compiles differ from run to run."""
    program = report.program
    ops = [
        (op.name, op.source, op.name_stack, [getattr(atom, "unrounded", None) for atom in op.inputs])
        for _, op in walk(program.ops)
    ]
    return program.key, repr(program), ops, kinds(report) - {"recompile", "churn"}


def built_anew(nb, cell):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(building, "last_run", lambda *_: building.LastRun())
        return nb.tenzr(cell)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_two_runs_gives_the_program_of_a_first_run(nb, name):
    change, back = CHANGES[name]
    nb.run(SETUP + back)
    before = nb.tenzr(CELL)
    nb.run(change)
    after = nb.tenzr(CELL)
    assert after.program is not before.program
    assert described(after) == described(built_anew(nb, CELL))
    assert after.agrees


@pytest.mark.slow
def test_any_series_of_changes_gives_the_programs_of_first_runs(nb):
    nb.run(SETUP)
    chance = random.Random(0)
    choices = [code for name, pair in CHANGES.items() for code in pair if not re.search("place|device|commit", name)]
    for _ in range(12):
        nb.run("\n".join(chance.sample(choices, chance.randrange(3))))
        assert described(nb.tenzr(CELL)) == described(built_anew(nb, CELL))


@reuses
@pytest.mark.parametrize(
    ("cell", "flags"),
    [
        (CELL, ""),
        ("grads = jax.grad(loss)(params, tokens)", ""),
        ("ys = jax.tree.map(lambda leaf: leaf * 2, [x] * 30)", "--max-ops 30"),
        ("ys = jax.tree.map(lambda leaf: leaf * 2, [x] * 30)", "--max-ops 20"),
        ("y = lax.exp(x)\nfor _ in range(70):\n    y = lax.cos(y)\nz = y.sum()", ""),
    ],
)
def test_an_unchanged_run_has_the_programs_of_the_last(nb, cell, flags):
    nb.run(SETUP + "LAYERS = 1" + TRANSFORMER)
    # Python 3.11 moves the offset of a call when it specialises a function, which costs one more build.
    runs = [[part.program for part in nb.tenzr(cell, f"--no-time {flags}").parts] for _ in range(4)]
    pairs = [[*map(id, first)] == [*map(id, second)] for first, second in itertools.pairwise(runs)]
    assert any(pairs) and tz.last().lookup.hit and tz.last().agrees


@reuses
def test_a_reused_program_is_compared_on_the_new_values(nb):
    first = nb.tenzr("y = lax.log(x)")
    nb.run("x = -x")
    second = nb.tenzr("y = lax.log(x)")
    assert second.program is first.program
    assert (kinds(first), kinds(second)) == (set(), {"numerics"})


def test_a_reused_program_has_the_names_and_the_peak_of_this_run(nb):
    cell = "y = lax.sin(held[0] if which else held[1])\nfor _ in range(5):\n    y = lax.cos(y)\n    log(y)"
    nb.run("held, which, log = [jnp.ones(1000), jnp.ones(1000)], True, id")
    first = nb.tenzr(cell)
    nb.run("which = False\nkept = []\nlog = kept.append")
    second = nb.tenzr(cell + "\nkept.clear()")
    nb.run("log = id")
    third = nb.tenzr(cell + "\nkept.clear()")
    assert [report.program.inputs[0].name for report in (first, second)] == ["held[0]", "held[1]"]
    peaks = [re.search(r"peak (\S+ kB)", repr(report))[1] for report in (first, second, third)]
    assert peaks[0] == peaks[2] != peaks[1]


def test_a_re_run_has_its_own_number_in_a_traceback(nb):
    for _ in range(2):
        number = nb.shell.execution_count
        shown = nb.attempt("%%tenzr\ny = x + 1\nraise ValueError").out
        assert re.search(rf"In ?\[{number}\]|input-{number}-", shown)


def test_the_last_run_keeps_no_array_that_a_function_closed_over(nb, monkeypatch):
    runs = []
    monkeypatch.setattr(building, "last_run", lambda *_: runs.append(building.LastRun()) or runs[-1])
    nb.run("table = jnp.arange(777.0)\nf = jax.jit(lambda v: v.sum() + table)")
    nb.tenzr("y = f(x)\nz = y + 1")
    nb.tenzr("z = x + 1")
    assert [len(run.tapes) for run in runs] == [0, 1]


def test_calls_are_searched_for_a_loop_only_once_the_code_has_gone_round_many_times(nb, monkeypatch):
    read, original = [], loops.LoopFinder._read
    monkeypatch.setattr(loops.LoopFinder, "_read", lambda *given: read.append(1) or original(*given))
    nb.tenzr("ys = jax.tree.map(lax.sin, [x] * 100)\nfor _ in range(10):\n    y = lax.cos(x)")
    assert not read
    nb.tenzr("for _ in range(40):\n    y = lax.cos(x)")
    assert len(read) == 40


BRANCHES = "".join(f"\n    if i % 20 == {n}:\n        y = lax.sin(y)" for n in range(20))


@pytest.mark.slow
@pytest.mark.parametrize(
    "body", [BRANCHES + "\n    y = lax.tanh(y)", "\n    y = [lax.sin, lax.cos, lax.tanh, lax.neg, lax.abs][i % 5](y)"]
)
def test_a_loop_whose_first_call_varies_is_folded(nb, body):
    assert nb.tenzr("y = x\nfor i in range(80):" + body).repeats == 80


def test_a_re_run_has_the_size_of_an_input_that_only_the_call_at_the_limit_read(nb):
    peaks = []
    for size in (10**6, 1000):
        nb.run(f"big = jnp.ones({size})")
        report = nb.tenzr("y = lax.cos(lax.sin(x))\nz = lax.exp(big)", "--no-time --max-ops 2")
        peaks.append(re.search(r"at least \S+ (\w+)", repr(report))[1])
    assert peaks == ["MB", "kB"]


@pytest.mark.parametrize("scale", ["np.array(2.0, 'f')", "np.full(4, 2.0, 'f')"])
@pytest.mark.parametrize("wrap", ["", "jax.jit"])
def test_numpy_data_in_one_of_jaxs_functions_is_recorded_as_the_call_read_it(nb, scale, wrap):
    nb.run(f"s = {scale}\ng = jax.jit(jax.vmap({wrap}(jax.jit(functools.partial(jnp.multiply, s)))))")
    report = nb.tenzr("y = g(x).block_until_ready()\ns[...] = 5")
    assert report.agrees and not kinds(report)
