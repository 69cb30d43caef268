"""Timing a cell changes nothing that another thread can see."""

import concurrent.futures
import contextlib
import io
import sys
import types
import warnings

import jax.numpy as jnp
import pytest

from tenzr_lab.compat.monitoring import counting_compiles
from tenzr_lab.notebook.cell import CellBody
from tenzr_lab.timing.rerun import CallRerun, Rerun

READS = "def reads(v):\n    print('called')\n    return v * w\n"
HELPERS = {
    "directly": ("f = reads", "f(x)"),
    "through a helper": ("def f(v):\n    return reads(v)", "f(x)"),
    "recursively": ("def f(v, n=2):\n    return f(v, n - 1) if n else reads(v)", "f(x)"),
    "in containers": ("f = {'layers': [(reads,)]}", "f['layers'][0][0](x)"),
    "as a default": ("def f(v, g=reads, *, h=reads):\n    return g(h(v))", "f(x)"),
    "in a closure": ("f = (lambda g: lambda v: g(v))(reads)", "f(x)"),
    "in a partial": ("f = functools.partial(lambda g, v: g(v), reads)", "f(x)"),
    "under grad and vmap": ("f = jax.vmap(jax.grad(lambda v: reads(v).sum()))", "f(x)"),
    "as a custom derivative": (
        "f = jax.custom_jvp(reads)\nf.defjvp(lambda p, t: (reads(p[0]), t[0]))",
        "f(x) + jax.jvp(f, (x,), (x,))[1]",
    ),
    "in a module": ("import types\nf = types.ModuleType('f')\nf.g = reads", "f.g(x)"),
}


def after_its_real_run(nb, code, *, force=False):
    body = CellBody(nb.shell, code)
    rerun = Rerun(body.as_cell(), force=force)
    with contextlib.redirect_stdout(io.StringIO()):
        body.run()
    return rerun


def shared_state(nb):
    variables = {name: id(value) for name, value in nb.ns.items()}
    return variables, id(warnings.filters), list(warnings.filters), sys.stdout, sys.stderr


@pytest.mark.parametrize(("setup", "call"), HELPERS.values(), ids=HELPERS)
def test_helpers_see_the_copy_and_the_notebook_is_untouched(nb, capsys, setup, call):
    nb.run(f"{READS}{setup}\nw = x\nexpected = {call}")
    # The assertion fails if the helper reads the notebook's `w`, which the real run has left larger.
    rerun = after_its_real_run(nb, f"y = {call}\nif (y != expected).any():\n    raise ValueError\nw = w + 1")
    assert rerun.objection() is None
    before = shared_state(nb)
    with rerun.prepared(["y", "w"]) as task:
        for _ in range(2):
            task.run()
            assert shared_state(nb) == before
    assert capsys.readouterr().out == ""


def test_a_warm_jitted_helper_is_shared_and_not_traced_again(nb, capsys):
    nb.run(f"{READS}w = x\nf = jax.jit(reads)")
    rerun = after_its_real_run(nb, "w = f(x) + jax.grad(lambda v: f(v).sum())(x)")
    assert rerun.objection() is None
    with rerun.prepared(["w"]) as task, counting_compiles() as compiles:
        task.run()
    assert (compiles.count, capsys.readouterr().out) == (0, "")


@pytest.mark.parametrize(
    ("setup", "call"),
    [
        ("f = jax.jit(lambda g, v: g(reads(v)), static_argnums=0)", "f(lambda v: v, x)"),
        ("f = jax.jit(lambda g, v: g(reads(v)))", "f(jax.tree_util.Partial(lambda v: v), x)"),
    ],
)
def test_a_jitted_helper_that_would_print_again_leads_to_a_replay(nb, setup, call):
    nb.run(f"{READS}w = x\n{setup}")
    assert "may be traced again" in after_its_real_run(nb, f"y = {call}").objection()


def test_a_cell_with_an_outdated_trace_is_not_timed_on_a_copy(nb):
    nb.run("n = 1\ndef body(v):\n    return v * n\nf = jax.jit(body)")
    nb.tenzr("y = f(x)")
    row = nb.tenzr("n = 2\ny = f(x) + body(x)", "--budget 50ms").timings.iloc[-1]
    assert row.eager_method == "replay"
    assert "outdated trace" in row.remark


def test_a_numpy_array_that_is_changed_and_changed_back_is_copied(nb):
    nb.run("a = np.zeros(4)\ndef f(b):\n    b += 1\n    b -= 1\n    return x + b")
    rerun = after_its_real_run(nb, "y = f(a)")
    assert rerun.objection() is None
    nb.ns["a"].flags.writeable = False
    with rerun.prepared(["y"]) as task:
        task.run()


def test_a_function_is_timed_without_touching_its_globals(capsys):
    module = types.ModuleType("model")
    source = "def f(v, *, k):\n    print('called')\n    return v + k"
    exec(compile(source, "model.py", "exec"), vars(module))
    rerun = CallRerun(module.f, [jnp.ones(2)], {"k": 1}, force=False)
    assert rerun.objection() is None
    with rerun.prepared(()) as task:
        assert task.run().tolist() == [2, 2]
        assert "print" not in vars(module)
    assert capsys.readouterr().out == ""


def test_an_objection_to_a_call_says_which_part_it_is_about():
    assert CallRerun(input, [], {}, force=False).objection().startswith("uses the function, which is not known")
    assert CallRerun(abs, [object()], {}, force=False).objection().startswith("uses an argument, which holds")


@pytest.mark.parametrize("force", [False, True])
def test_another_thread_still_prints_and_warns(nb, capsys, force):
    nb.run("import warnings\ndef speak():\n    print('from the thread')\n    warnings.warn('from the thread')")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rerun = after_its_real_run(nb, "y = x.astype('float64')\nprint('from the cell')", force=force)
        assert len(caught) == 1, "the real run warns that there is no float64"
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            thread.submit(int).result()
            with rerun.prepared(["y"]) as task:
                task.run()
                thread.submit(nb.ns["speak"]).result()
    assert [str(warning.message) for warning in caught[1:]] == ["from the thread"]
    assert capsys.readouterr().out == "from the thread\n"
