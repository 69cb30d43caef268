import gc
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.shell import TRANSFORMER, kinds, names


@pytest.mark.parametrize(
    ("setup", "cell", "inputs"),
    [
        ("p = {'w': x + 1, 'l': [x + 2]}", "y = p['l'][0] * p['w']", ["p['l'][0]", "p['w']"]),
        ("other = x", "y = other + 1", ["other"]),
        ("w = x + 1\ndef f(v):\n    return v * w", "y = f(x)", ["x", "w"]),
        ("f = (lambda c: jax.vmap(lambda v: (v * c).sum()))(x + 1)", "y = f(x)", ["x", "c"]),
        ("class M:\n    __slots__ = 'w'\nm = M()\nm.w = x + 1", "y = m.w + 1", ["m.w"]),
        ("import collections\nt = collections.namedtuple('T', 'a')(x + 1)", "y = t.a + 1", ["t.a"]),
        ("w = x + 1\nclass M:\n    def go(self):\n        return w * 2\nm = M()", "y = m.go()", ["w"]),
        ("a, b = np.zeros(4), np.zeros(4)", "y = jnp.add(b, a) * b", ["b", "a"]),
        ("d = {'a': np.ones(4, 'f')}", "y = jax.jit(lambda t: t['a'] * 2)(d)", ["d['a']"]),
        ("", "a = np.ones(4)\ny = jnp.asarray(a) + x", ["a", "x"]),
        ("", "y = x * 2\nz = y + np.ones(4) + np.ones(4)", ["x", "<line 2>", "<line 2 #2>"]),
        ("a = np.ones(4)", "y = (x * a).block_until_ready()\na[0] = 2\nz = x * a", ["x", "a", "a'"]),
        (
            "from flax import nnx\nm = nnx.Linear(4, 2, rngs=nnx.Rngs(0))",
            "y = m(x)",
            ["x", "m.kernel", "m.bias"],
        ),
        (
            "import equinox as eqx\nm = eqx.nn.Linear(4, 2, key=jax.random.key(0))",
            "y = m(x)",
            ["m.weight", "x", "m.bias"],
        ),
    ],
)
def test_inputs_have_the_users_names(nb, setup, cell, inputs):
    nb.run(setup)
    report = nb.tenzr(cell)
    assert names(report.program.inputs) == inputs
    assert report.agrees


@pytest.mark.parametrize(
    ("cell", "outputs"),
    [
        ("x = x * 2 + 1", ["x"]),
        ("h = x * 2\ny = {'a': [h + 1]}", ["h", "y['a'][0]"]),
        ("h = x * 2\nh = h + 1", ["h"]),
        ("print(jnp.tanh(x).sum())", ["<line 1>"]),
        ("n = np.asarray(x * 2).sum()", ["<line 1>"]),
        ("n = jax.tree.map(lambda v: np.asarray(v * 2).sum(), [x])", ["<line 1>"]),
        ("h = x.sum()\nprint(h.item())\nh = h + 1", ["<line 1>", "h"]),
        ("g = jax.grad(lambda v: jnp.sin(v).sum())(x)", ["g"]),
        ("print(jax.grad(lambda v: jnp.sin(v).sum())(x))", ["<line 1>"]),
        ("import equinox\ng = equinox.filter_grad(lambda v: jnp.sin(v).sum())(x)", ["g"]),
        ("l, g = jax.value_and_grad(lambda v: jnp.sin(v).sum())(x)", ["l", "g"]),
        ("a, b = jax.random.split(jax.random.key(0))", ["a", "b"]),
        ("def f():\n    cycle = [x * 2]\n    cycle.append(cycle)\n    return cycle[0] + 1\ny = f()", ["y"]),
    ],
)
def test_outputs_are_what_the_cell_keeps_or_shows(nb, cell, outputs):
    report = nb.tenzr(cell)
    assert names(report.program.outputs) == outputs
    assert report.agrees


def test_naming_runs_none_of_the_users_code(nb):
    nb.run("""
        calls = []
        class Nosy:
            def __getattribute__(self, name):
                calls.append(name)
                return object.__getattribute__(self, name)
            def __repr__(self):
                calls.append('repr')
        nosy = Nosy()
        nosy.held = x + 1
        table = {nosy: x + 2}
        value, = table.values()
        del value
        calls.clear()
    """)
    report = nb.tenzr("y = [v * 2 for v in table.values()], nosy", "")
    assert names(report.program.inputs) == ["table[<Nosy>]"]
    assert nb.ns["calls"] == []


def test_every_op_has_its_line_even_in_a_backward_pass(nb):
    report = nb.tenzr("def f(v):\n    a = jnp.sin(v)\n    return jnp.exp(a).sum()\ng = jax.grad(f)(x)")
    lines = {op.name: op.line for op in report.program.ops}
    assert (lines["sin"], lines["cos"], lines["exp"]) == (2, 2, 3)
    assert {op.line for op in report.program.ops} == {2, 3}


def test_a_warm_jnp_function_gets_the_line_of_this_call(nb):
    nb.run("jnp.mean(x)")
    assert {op.line for op in nb.tenzr("pass\npass\ny = jnp.mean(x)").program.ops} == {3}


@pytest.mark.slow
def test_a_transformers_gradient_has_one_output_per_leaf_and_hits(nb):
    nb.run("LAYERS = 2" + TRANSFORMER)
    first, second = (nb.tenzr("grads = jax.grad(loss)(params, tokens)") for _ in range(2))
    assert sorted(names(first.program.outputs))[:2] == ["grads[0]['down']", "grads[0]['k']"]
    assert len(first.program.outputs) == 10
    assert second.lookup.level == "program"
    assert second.agrees


def test_the_executable_computes_from_new_inputs(nb):
    nb.run("key = jax.random.key(0)\ndef f(v):\n    h = v * 2\n    return jax.jit(lambda u: u + h)(v)")
    report = nb.tenzr("y = f(x) + jax.random.normal([*jax.random.split(key)][1])")
    assert names(report.program.inputs) == ["x", "key"]
    v, key = jnp.full(4, 7.0), jax.random.key(1)
    np.testing.assert_allclose(report.executable(v, key)[-1], 21 + jax.random.normal(jax.random.split(key)[1]), 1e-6)


def test_only_keeps_what_computes_those_variables(nb):
    nb.run("w = x + 1")
    report = nb.tenzr("a = jnp.sin(x)\nb = {'k': a + 1}\nc = jnp.cos(w)\nalias = b", "--only alias --budget 50ms")
    assert (names(report.program.ops), names(report.program.outputs)) == (["sin", "add"], ["alias['k']"])
    assert report.program.signature == "x: f32[4]"
    assert report.timings.eager_method.tolist() == ["replay"]
    assert "c" in nb.ns


def test_only_with_no_result_says_so(nb):
    report = nb.tenzr("n = 3\ny = x + 1", "--only n")
    assert report.program is None
    assert kinds(report) == {"unrecorded"}


def test_a_cell_with_no_array_operation_has_no_program(nb):
    report = nb.tenzr("n = np.ones(3).sum()")
    assert (report.program, report.lookup, report.agrees, report.hlo, report.notes) == (
        None,
        None,
        None,
        None,
        [],
    )
    assert report.timings.empty


@pytest.mark.parametrize(("steps", "stops"), [(10, False), (11, True), (63, True)])
def test_the_op_limit(nb, steps, stops):
    report = nb.tenzr(f"y = x\nfor i in range({steps}):\n    y = y + 1", "--max-ops 10 --no-time")
    assert nb.ns["y"][0] == 1 + steps
    assert len(report.program.ops) == 10
    assert [(note.kind, note.line) for note in report.notes] == [("limit", 3)] * stops
    assert report.agrees
    assert len(nb.tenzr("y = x + 1 + 1").program.ops) == 2, "calls made after the limit hide later ones"


@pytest.mark.slow
def test_inputs_that_only_the_record_keeps_are_limited(nb):
    report = nb.tenzr("t = 0.0\nfor i in range(8):\n    t = t + jnp.asarray(np.ones(10 * 2**20, 'f'))[0]")
    assert nb.ns["t"] == 8
    assert kinds(report) == {"limit"}
    assert len(report.program.inputs) == 6


@pytest.mark.parametrize(
    ("cell", "stops"), [("t = sum(v[0] for v in big)", False), ("t = [big.pop()[0] for _ in range(9)]", True)]
)
def test_inputs_that_the_notebook_keeps_are_not(nb, cell, stops):
    nb.run("big = [jnp.full(10 * 2**20, 1.0 * i) for i in range(9)]")
    assert ("limit" in kinds(nb.tenzr(cell))) == stops


def test_large_results_that_were_dropped_are_not_computed_at_once(nb):
    nb.run("big = jnp.ones(10 * 2**20)")
    report = nb.tenzr("for i in range(8):\n    np.asarray(big + i)")
    assert kinds(report) == {"limit"}
    assert report.agrees is None


@pytest.mark.parametrize(
    ("setup", "cell", "says"),
    [
        (
            "a, b = (jax.device_put(x, d) for d in jax.devices('cpu'))",
            "y = a + 1, b + 1",
            "a is on cpu:0 and b is on cpu:1",
        ),
        ("u = x + 0", "y = u + 1\ny.block_until_ready()\nu.delete()", "u was deleted"),
        ("p = jax.extend.core.Primitive('mine')\np.def_impl(jnp.sin)", "y = p.bind(x)", "mine"),
    ],
)
def test_a_record_that_is_not_one_program_says_why(nb, setup, cell, says):
    nb.run("import jax.extend\n" + setup)
    report = nb.tenzr(cell, "")
    assert [note.kind for note in report.notes] == ["unrecorded"]
    assert says in report.notes[0].message
    assert report.agrees is None
    assert report.timings.empty
    assert says in report.to_html()


def test_prints_are_left_out_and_the_rest_is_compared(nb):
    report = nb.tenzr("f = jax.jit(lambda v: jax.debug.print('{}', v) or v * 2)\ny = f(x)")
    assert [(note.kind, note.line) for note in report.notes] == [("effect", 2)]
    assert "callback" not in report.stablehlo
    assert report.agrees


def test_a_report_holds_no_input_or_result(nb):
    nb.run("w = x + 1\na = np.ones(4)")
    report = nb.tenzr("y = jnp.tanh(w) * a\nprint(y)", "--budget 50ms")
    report.to_html()
    references = [weakref.ref(nb.ns.pop(name)) for name in "wya"]
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    assert report.agrees


def test_an_intermediate_dies_when_the_cell_drops_it(nb):
    nb.tenzr("import weakref\nh = x * 2\nr = weakref.ref(h)\nh = h + 1\ngone = r() is None")
    assert nb.ns["gone"]


PEAK = """
import resource, sys, jax.numpy as jnp
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("%load_ext tenzr_lab\\nimport jax.numpy as jnp, tenzr_lab as tz\\nx = jnp.ones(10**7)").raise_error()
shell.run_cell(sys.argv[1] + "for i in range(150):\\n    x = x * 0.5 + 1\\nx = x.block_until_ready()").raise_error()
assert not sys.argv[1] or shell.user_ns["tz"].last().agrees
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (2**20 if sys.platform == "darwin" else 2**10))
"""


@pytest.mark.slow
def test_a_long_loop_over_a_large_array_peaks_near_the_plain_cell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    plain, recorded = (
        int(subprocess.run([sys.executable, "-c", PEAK, magic], capture_output=True, check=True).stdout)
        for magic in ("", "%%tenzr -q\n")
    )
    assert recorded - plain < 400


def test_repeated_calls_count_in_full_towards_the_limit(nb):
    nb.run("@jax.jit\ndef step(v):\n    for _ in range(40):\n        v = jnp.sin(v)\n    return v")
    assert kinds(nb.tenzr("y = step(x)", "--max-ops 10 --no-time")) == set()
    report = nb.tenzr("y = x\nfor _ in range(9):\n    y = step(y)", "--max-ops 100 --no-time")
    assert (kinds(report), names(report.program.ops)) == ({"limit"}, ["step"] * 3)
