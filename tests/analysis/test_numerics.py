"""The search for where a NaN, an infinity or a wrapped integer begins."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tenzr_lab as tz
from tenzr_lab.analysis.numerics import dependence, ops, parting, windows, wraps
from tenzr_lab.analysis.numerics.backward import BodyRun
from tenzr_lab.analysis.numerics.budget import Budget
from tenzr_lab.analysis.numerics.nan_search import NanSearch
from tenzr_lab.errors import StoppedShort
from tenzr_lab.program.evaluate import run
from tests.support.shell import TRANSFORMER, kinds


def found(report):
    return [note for note in report.notes if note.kind == "numerics"]


def only(report):
    (note,) = found(report)
    return note


# A cell, the trap that it falls into, a piece of the line to blame, and a piece of the message.
TRAPS = [
    ("def f(v):\n r = jnp.sqrt(v - 3)\n return jnp.where(v > 3, r, 0.0).sum()\ng = jax.grad(f)(x)", "where", "sqrt", "in a gradient: sqrt(-2) = NaN at index [0]"),
    ("def f(v):\n r = jnp.log(v - 1)\n return jnp.where(v > 1, r, 0.0).sum()\ng = jax.jit(jax.grad(f))(x)", "where", "log", "backward pass"),
    ("def f(v):\n n = jnp.linalg.norm(v)\n return n + 1\ng = jax.grad(f)(x * 0)", "root at zero", "norm", "div(0.5, 0) = inf"),
    ("def f(v):\n a = jnp.arccos(v)\n return a.sum()\ng = jax.grad(f)(x / 4)", "arccos", "arccos", "g has infinity"),
    ("p = x - 1\nl = jnp.log(p)\nh = (p * l).sum()", "log of zero", "jnp.log", "log(0) = -inf at index [0]"),
    ("e = jnp.exp(x * 40)\np = e / e.sum()", "softmax", "jnp.exp", "exp(120) = inf at index [2]"),
    ("s = jnp.exp(x * -400).sum()\nl = jnp.log(s)", "softmax", "jnp.log", "logsumexp"),
    ("c = jnp.linalg.cholesky(jnp.diag(x - 2.5))\ny = c @ x", "cholesky", "cholesky", "smallest eigenvalue is -1.5"),
    ("h = (x * 200).astype('float16')\ns = h * h\ny = s.mean()", "float16", "h * h", "mul(400, 400) = inf"),
    ("s = 16 ** jnp.arange(1, 12)\ny = x[0] / s", "wrap", "16 **", "does not fit int32"),
    ("n = jnp.arange(100_000) + x.size\ntotal = n.sum()", "wrap", "n.sum", "total comes from an integer overflow"),
    ("m = jnp.where(x > 9, x, -jnp.inf)\np = jax.nn.softmax(m)", "all masked", "softmax", "sub(-inf, -inf) = NaN"),
    ("y = jnp.median(\n jnp.sqrt(x - 2)\n)", "negative", "sqrt", "sqrt(-1)"),
    ("def f(v):\n a = jnp.log(v - 2.5)\n b = jnp.sqrt(3 - v)\n return jnp.concatenate([a, b])[2:].sum()\ny = f(x)", "negative", "sqrt", "at index [3]"),
    ("y = lax.cond(x[0] > 0,\n lambda: jnp.log(x - 2),\n lambda: jnp.sqrt(-x))", "negative", "jnp.log", "log(-1)"),
    ("y = jax.scipy.special.gammaln(x - 1)", "pole", "gammaln", "lgamma(0) = inf"),
    ("y = lax.digamma(x - 2)", "pole", "digamma", "has a pole"),
    ("y = jnp.arctanh(x / 4)", "pole", "arctanh", "atanh(1) = inf"),
    ("y = lax.lgamma(x * 8e37)", "overflow", "lgamma", "too large"),
    ("y = (x * 200).astype(jnp.float8_e4m3fn)", "float8", "e4m3fn", "has no infinity. float8_e4m3fn overflows past 448"),
    ("a = (x * 20).astype(jnp.float8_e4m3fn)\ny = a @ a", "float8", "a @ a", "overflows past 448"),
    ("a = (x - 2).astype(jnp.float8_e4m3fn)\ny = jnp.sqrt(a)", "negative", "sqrt", "sqrt(-1) = NaN at index [0]. "),
    ("y = (x * 20000).astype(jnp.float8_e5m2)", "float8", "e5m2", "overflows past 57,344"),
    ("y = (x * 200).astype(jnp.float4_e2m1fn)", "wrap", "e2m1fn", "does not fit float4_e2m1fn and is clamped"),
]  # fmt: skip


@pytest.mark.parametrize(("cell", "trap", "source", "says"), TRAPS, ids=[f"{case[1]}-{case[2]}" for case in TRAPS])
def test_the_origin_is_blamed_and_gets_its_fix(nb, cell, trap, source, says):
    note = only(nb.tenzr(cell))
    assert (note.fields["trap"], source in note.source, says in note.message) == (trap, True, True), note
    assert note.source == cell.splitlines()[note.line - 1].strip()


@pytest.mark.parametrize(
    "cell",
    [
        "m = jnp.where(x > 2, x, -jnp.inf)\np = jax.nn.softmax(m)\nq = jax.nn.log_softmax(m)",
        "y = jnp.where(x > 3, jnp.sqrt(x - 3), 0.0)",
        "r = jnp.sqrt(x - 3)\ny = jnp.where(x > 3, r, 0.0)",
        "v = jnp.where(x > 2, x, jnp.nan)\ny = jnp.nanmean(v * 2)",
        "y = x.at[0].set(jnp.nan)",
        "best, _ = lax.scan(lambda c, v: (c + v, None), jnp.where(x > 1, -jnp.inf, x), x)",
        "y = x[0] / 16 ** jnp.arange(1, 8)",
        "h = (x.astype(int) * 1103515245 + 12345) & 0xFFFF",
        "h = x.astype('uint32') * np.uint32(2654435761)",
        "h = (x.astype('uint32') * np.uint32(2654435761)).astype('int32') % 1000",
        "h = jax.random.bits(jax.random.key(0), (8,), 'uint8').astype('int8') + (x * 10).astype('int8')[0] * 0",
        "q = jnp.clip(jnp.round(x * 100), -128, 127).astype('int8'), jnp.round(x / x.max() * 128).astype('int8')",
        "packed = ((x * 100).astype('int32') & 0xFF).astype('int8')",
        "q = (x * 100).astype('int8').clip(-127, 127)",
        "y = jax.nn.logsumexp(jnp.where(x[:, None] > 2, x, -jnp.inf), 1)",
    ],
)
def test_no_false_alarm(nb, cell):
    assert found(nb.tenzr(cell)) == []


@pytest.mark.parametrize(
    ("cell", "says", "does_not_say"),
    [
        ("y = jax.scipy.special.xlogy(x, x - 1)", "inside xlogy", "use jax.scipy.special.xlogy"),
        ("y = jax.scipy.special.xlogy(x, x) + jnp.log(x - 1)", "add a small epsilon", "use jax.scipy.special.xlogy"),
        ("y = jax.vmap(jnp.log)(x - 1)", "use jax.scipy.special.xlogy", "inside"),
        ("m = jnp.where(x > 9, x, -jnp.inf)\ny = m - jax.nn.logsumexp(m, keepdims=True)", "all -inf", "by hand"),
        ("g = jax.grad(jax.nn.logsumexp)(jnp.where(x > 9, x, -jnp.inf))", "all -inf", "by hand"),
        ("g = jax.grad(lambda m: jnp.linalg.svd(m, full_matrices=True)[0][0, 0])(jnp.diag(x > 0) * 1.0)", "are equal", "divisor"),
        ("g = jax.jit(jax.grad(lambda m: jnp.linalg.eigh(m)[1][0, 0]))(jnp.diag(x > 0) * 1.0)", "are equal", "divisor"),
        ("g = jax.grad(lambda v: (v\n .std()))(x * 0)", "inside std", "under the root"),
        ("y = jnp.corrcoef(x, x * 0)", "inside corrcoef", "divisor"),
        ("y = x / (x - 1)", "divisor", "inside"),
        ("import optax\ny = optax.softmax_cross_entropy_with_integer_labels(x[None], jnp.array([7]))", "indices", "mode="),
    ],
)  # fmt: skip
def test_a_fix_is_one_that_the_user_can_make_and_has_not_made(nb, cell, says, does_not_say):
    message = only(nb.tenzr(cell)).message
    assert says in message and does_not_say not in message, message


@pytest.mark.parametrize(
    ("cell", "op", "says"),
    [
        ("y = jax.ops.segment_sum(big, bins[:3], 1)", "scatter-add", "gives 3.221e+09"),
        ("y = jax.jit(lambda b: jax.ops.segment_prod(b, bins[:3], 2) / 2)(big)", "scatter-mul", "gives 1.238e+27"),
        ("y = jnp.zeros(2, 'int8').at[bins].add(1)", "scatter-add", "gives 200 at index [0]"),
        ("y = jnp.zeros(2, 'int8').at[bins].subtract(1)", "scatter-sub", "gives -200"),
        ("y, _ = lax.scan(lambda c, b: (c.at[b].add(1), None), jnp.zeros(2, 'int8'), bins)", "scatter-add", "step 127"),
        ("y = lax.conv(small[None, None, 1:], small[None, None, 1:], (1,), 'VALID')", "conv_general_dilated", "2e+04"),
        ("y = lax.reduce_window(small[1:], np.int8(0), lax.add, (2,), (1,), 'VALID')", "reduce_window_sum", "gives 200"),
        ("y = jnp.abs(small)", "abs", "abs(-128) = 128"),
        ("y = -(big * -2)[0]", "neg", "neg(-2147483648)"),
        ("y = (x * 100).astype('int8') / 100", "convert_element_type", "200 at index [1], which does not fit int8 and is clamped"),
        ("y = (x * 1e9).astype('int32') % 60", "convert_element_type", "a cast of 3e+09"),
        ("y = jax.jit(lambda v: jnp.exp(v * 10).astype('int32'))(x)", "convert_element_type", "is clamped"),
        ("y = pixels.astype('int8')", "convert_element_type", "200 at index [0], which does not fit int8 and wraps"),
        ("y = small.astype(jnp.int4)", "convert_element_type", "does not fit int4"),
    ],
)  # fmt: skip
def test_a_value_that_does_not_fit_its_integer_type_is_found(nb, cell, op, says):
    nb.run("big, bins = jnp.full(3, 2**30), jnp.zeros(200, int)")
    nb.run("small, pixels = jnp.array([-128, 100, 100], 'int8'), jnp.array([200, 3], 'uint8')")
    note = only(nb.tenzr(cell))
    assert note.fields["op"] == op and says in note.message, note


def test_an_input_is_named_if_its_nan_gets_through(nb):
    nb.run("data = {'t': x.at[2].set(jnp.nan)}\nmask = jnp.where(x > 2, 0, -jnp.inf)")
    assert (
        "input data['t'], which has 1 NaN among 4 elements, the first at [2]"
        in only(nb.tenzr("y = data['t'].mean()")).message
    )
    assert only(nb.tenzr("y = jnp.log(data['t'][:2] - 2)")).fields["op"] == "log"
    assert found(nb.tenzr("y = x + mask")) == []
    assert "the infinity came in with mask" in only(nb.tenzr("y = (x - 1) * mask")).message


@pytest.mark.jax_at_least(0, 10)
def test_a_nan_that_hangs_on_the_last_bit_of_a_mean_is_found(nb):
    nb.run(
        "def spread(v):\n    return jnp.sqrt((v * v).mean(1) - v.mean(1) ** 2)\nrows = jnp.tile(jnp.linspace(1, 2, 50)[:, None], 7)"
    )
    for note in found(nb.tenzr("y = spread(rows)")):
        assert "only when compiled" not in note.message
    program, rows = tz.last().program, nb.ns["rows"]
    assert np.array_equal(parting.op_by_op(program, [rows], Budget())[0], nb.ns["y"], equal_nan=True)


def test_a_nan_is_followed_through_a_ref(nb):
    nb.run("@jax.jit\ndef f(v):\n    r = jax.new_ref(v)\n    w = jnp.log(v - 2)\n    r[...] = w\n    return r[...] * 2")
    report = nb.tenzr("y = f(x)", "--no-time --show numerics")
    assert (report.agrees, only(report).source) == (True, "w = jnp.log(v - 2)")


def test_a_fault_in_a_custom_derivative_is_found(nb):
    nb.run(
        "@jax.custom_vjp\ndef f(v): return v\ndef back(v, g):\n    return (g / (v - 2),)\nf.defvjp(lambda v: (v, v), back)"
    )
    note = only(nb.tenzr("g = jax.grad(lambda v: f(v).sum())(x)"))
    # An older JAX gives all the ops of a backward rule the line of the forward call.
    assert note.source in ("return (g / (v - 2),)", "g = jax.grad(lambda v: f(v).sum())(x)")
    assert "backward pass of a gradient: div(1, 0) = inf at index [1]" in note.message


def test_separate_faults_get_a_note_each(nb):
    notes = found(nb.tenzr("a = jnp.log(x - 2)\nb = jnp.exp(x * 99)\nc = a + 1"))
    assert [(note.line, note.message.split(" ha")[0]) for note in notes] == [(1, "a, c"), (2, "b")]


@pytest.mark.parametrize(
    ("cell", "op", "steps"),
    [
        ("y = jax.jit(lambda v: lax.scan(lambda c, _: (c - 1, jnp.log(c - 1)), v, length=10_000))(x[0] + 7035.5)", "log", (7036,)),
        ("y, _ = lax.scan(lambda c, v: (c + jnp.log(v), None), 0.0, x - 3, reverse=True)", "log", (2,)),
        ("y = lax.fori_loop(0, 99, lambda i, c: (c[0] * c[0], c[1] + c[0] - c[0]), (x, x))[1]", "mul", (5,)),
        ("y = lax.fori_loop(0, 200, lambda i, c: jnp.roll(c, 1).at[0].add(jnp.sqrt(jnp.where(i == 7, -1.0, 1.0))), x)", "sqrt", (7,)),
        ("y = lax.fori_loop(0, 9, lambda i, c: c + jnp.sqrt(5.0 - i), jnp.where(x > 1, -jnp.inf, x))", "sqrt", (6,)),
        ("y = jax.vmap(lambda v: lax.while_loop(lambda c: c[0] < v * 5, lambda c: (c[0] + 1, c[1] + jnp.sqrt(12 - c[0])), (0.0, 0.0))[1])(x)", "sqrt", (13,)),
        ("y = lax.fori_loop(0, 9, lambda i, c: lax.fori_loop(0, 9, lambda j, d: d + 1 / (i * 9.0 + j - 31), c), x)", "div", (3, 4)),
        ("g = jax.grad(lambda v: lax.scan(lambda c, u: (c + jnp.sqrt(jnp.abs(u * v - 3)), None), 0.0, x)[0])(1.0)", "div", (2,)),
        ("y = lax.fori_loop(1, 20, lambda i, c: c * i, x[0].astype(int))", "mul", (12,)),
    ],
)  # fmt: skip
def test_the_step_of_a_loop_is_found(nb, cell, op, steps):
    note = only(nb.tenzr(cell))
    assert (note.fields["op"], note.fields["steps"]) == (op, steps)
    assert f"step {steps[-1]} of the" in note.message


def test_a_long_loop_is_searched_compiled(nb, monkeypatch):
    evaluated = []
    monkeypatch.setattr(ops, "run", lambda op_id, op, operands: evaluated.append(op) or run(op_id, op, operands))
    assert only(nb.tenzr("y = lax.fori_loop(0, 10_000, lambda i, c: c + jnp.log(9000.0 - i), x)")).fields["steps"] == (
        9000,
    )
    assert 0 < len(evaluated) < 20


@pytest.mark.slow
def test_a_nan_planted_in_each_layer_of_a_transformers_gradient_is_located(nb):
    nb.run(TRANSFORMER.replace("LAYERS", "2"))
    nb.run("""
        def planted(params, h, gates):
            for p, gate in zip(params, gates):
                h = block(p, h)
                h = h + jnp.sqrt(h * h * gate[0])
                h = h * jnp.log(gate[1])
            return (h ** 2).mean()
    """)
    nb.run("gradient = jax.jit(jax.grad(planted))")
    assert found(nb.tenzr("g = gradient(params, tokens, [jnp.array([1.0, 2.0])] * 2)")) == []
    for layer in range(2):
        # The first leaves the loss finite, and spoils only its gradient.
        for gate, source in (([0.0, 2.0], "jnp.sqrt"), ([1.0, -1.0], "jnp.log")):
            nb.run(f"gates = [jnp.array({gate} if i == {layer} else [1.0, 2.0]) for i in range(2)]")
            note = only(nb.tenzr("g = gradient(params, tokens, gates)"))
            assert source in note.source and "gradient" in note.message, note
            assert f"round {layer} (from 0) of 2" in note.message


def test_a_folded_loop_that_ends_in_nan_says_what_is_known(nb, monkeypatch):
    monkeypatch.setattr("tenzr_lab.capture.nonfinite._SHARE", 0)
    nb.run("step = jax.jit(lambda w, rate: (w - rate * w, jnp.log(w.sum())))")
    cell = "w, losses = x, []\nfor i in range(300):\n    w, loss = step(w, {})\n    losses.append(loss)"
    late = only(nb.tenzr(cell.format("jnp.nan if i == 200 else 0.001")))
    assert (
        "losses[201] onwards" in late.message and "still finite" in late.message and "--show numerics" in late.message
    )
    assert "step 2 (from 0)" in only(nb.tenzr(cell.format("jnp.nan if i == 2 else 0.001"))).message
    assert "begins earlier" in only(nb.tenzr(cell.format("jnp.nan if i == 40 else 0.001"))).message
    assert found(nb.tenzr(cell.format("0.001"))) == []


@pytest.mark.parametrize(
    ("factor", "start", "keep"),
    [
        (3, "[]", "float(v)"),
        (3, "[math.inf]", "{'step': i, 'loss': v.item()}"),
        (1000, "[]", "v"),
    ],
)
def test_the_first_loss_that_is_not_finite_is_named(nb, factor, start, keep):
    nb.run(f"blow = jax.jit(lambda v: {factor} * v - v / 100)")
    cell = f"losses, v = {start}, x[1]\nfor i in range(100):\n    v = blow(v)\n    losses.append({keep})"
    message = only(nb.tenzr(cell)).message
    values = [entry["loss"] if type(entry) is dict else entry for entry in nb.ns["losses"]]
    first = 1 + int(np.argmin(np.isfinite(values[1:])))
    assert np.isinf(values[first]) and np.isnan(values[-1]) and f"losses[{first}] onwards" in message


def test_a_history_that_recovers_is_not_called_bad_from_there_on(nb):
    message = only(nb.tenzr("log = []\nfor i in range(100):\n    log.append(x[0] / ((i - 20) * (i - 99)))")).message
    assert "log[20] and, after finite values, 1 more" in message and "begins later" not in message


@pytest.mark.parametrize(
    ("setup", "cell"),
    [
        ("", "h = jnp.full(300, jnp.nan)\nfor i in range(200):\n    h = h.at[i].set(x[0] + i)"),
        ("", "h, unused = jnp.ones((99, 4)) * jnp.nan, jnp.full(3, jnp.nan)\nfor i in range(80):\n    h = h.at[i].set(x)"),
        ("", "h, g = np.full(99, np.nan), [float('nan')] * 99\nfor i in range(80):\n    h[i] = g[i] = float(x[0] + i)"),
        ("h = jnp.full(99, jnp.nan)", "for i in range(80):\n    y = x * i\n    if i % 10 == 0:\n        h = h.at[i].set(y[0])"),
        ("h = jnp.full(99, jnp.nan)", "filled = lax.fori_loop(0, 80, lambda i, h: h.at[i].set(x[0] + i), h)"),
        ("", "for i in range(80):\n    r = jnp.sqrt(x - 3)\n    y = jnp.where(x > 3, r, 0.0)"),
    ],
)  # fmt: skip
def test_nan_that_a_loop_leaves_as_padding_or_cleans_is_no_fault(nb, setup, cell):
    nb.run(setup)
    assert found(nb.tenzr(cell)) == []


@pytest.mark.slow
def test_padding_hides_no_fault(nb):
    fill = "h = jnp.full(99, jnp.nan)\nfor i in range(80):\n    h = h.at[i].set({})\n"
    assert "the input h" in only(nb.tenzr(fill.format("x[0]") + "m = h.mean()")).message
    assert "ends with NaN or infinity in h" in only(nb.tenzr(fill.format("jnp.log(70 * x[0] - i)"))).message
    assert "in y" in only(nb.tenzr("for i in range(80):\n    y = jnp.log(70.5 * x - i)")).message
    nb.run("h = jnp.full(9, jnp.nan)")
    cell = "w, h = lax.fori_loop(0, 5, lambda i, c: (jnp.sqrt(c[0] - 1), c[1].at[i].set(c[0][0])), (x, h))"
    assert only(nb.tenzr(cell)).fields["op"] == "sqrt"


def test_no_effect_is_repeated_and_the_note_says_so(nb):
    nb.run("calls = []\nf = jax.jit(lambda v: jnp.log(-jax.pure_callback(lambda a: calls.append(1) or a, v, v)))")
    note = only(nb.tenzr("y = f(x)", "--no-time --show numerics"))
    assert "y has NaN" in note.message and "stopped short" in note.message
    assert nb.ns["calls"] == [1]


def test_a_print_is_not_repeated(nb):
    nb.run("@jax.jit\ndef f(v):\n    jax.debug.print('once')\n    return jnp.log(-v)")
    assert nb.run("%%tenzr -q --no-time --show numerics\ny = f(x)\njax.effects_barrier()").out.count("once") == 1
    assert only(tz.last()).fields["op"] == "log"


def test_the_search_keeps_to_free_memory(nb, monkeypatch):
    nb.run("big = jnp.ones(100_000)")
    monkeypatch.setattr("tenzr_lab.analysis.numerics.checks.available_memory", lambda device=None: 2e6)
    report = nb.tenzr("y = (jnp.log(-big) * 2 + 1).sum()", "--no-time --show numerics")
    assert "stopped short, since it would hold" in only(report).message and "limit" in kinds(report)
    with pytest.raises(tz.TenzrError, match="stopped short"):
        _ = report.numerics


def test_the_search_keeps_to_its_time():
    program, x = tz.trace(jnp.log, -jnp.ones(2)), -jnp.ones(2)
    with pytest.raises(StoppedShort, match="raise --budget"):
        NanSearch(Budget(seconds=0.0)).follow(program, [x], [np.ones(2, bool)], BodyRun())


def test_a_finite_cell_is_not_evaluated_again(nb, monkeypatch):
    nb.run("table, ids = jnp.ones((9, 4)), jnp.arange(8)")
    monkeypatch.setattr(Budget, "running", None)
    assert nb.tenzr("y = lax.fori_loop(0, 500, lambda i, c: c + table[ids[i % 8] + 1].sum() * i, x)").agrees


@pytest.mark.parametrize(
    ("function", "may"),
    [
        (lambda n: n * n, False),
        (lambda n: n**4, True),
        (lambda n: lax.fori_loop(0, 1000, lambda i, c: c + i, n), False),
        (lambda n: lax.fori_loop(0, 100_000, lambda i, c: c + i, n), True),
        (lambda n: lax.fori_loop(0, 40, lambda i, c: c * 2, n), True),
        (lambda n: n.astype("int8"), True),
        (lambda n: jnp.abs(-n).at[jnp.zeros(50, int)].add(n[0]), False),
        (lambda n: (n / 7).astype(int), False),
        (lambda n: jnp.clip(jnp.round(n / 0.3), -128, 127).astype("int8"), False),
        (lambda n: (n * 1e7).astype(int) % 9, True),
    ],
)
def test_bounds_say_whether_an_integer_may_wrap(function, may):
    n = jnp.array([-1000, 3])
    assert wraps.may_wrap(tz.trace(function, n), [n], [function(n)]) is may


@pytest.mark.parametrize(
    "function",
    [
        lambda a: a.sum(1),
        lambda a: jnp.einsum("bij,kjb->bik", a, a.transpose(1, 2, 0)),
        lambda a: a[1:, ::2].T.reshape(-1),
        lambda a: jnp.pad(a, 1).cumsum(2),
        lambda a: a[jnp.array([1, 1]), 2],
        lambda a: a.at[0].set(a[1]),
        lambda a: a * a[:1, :, :1],
    ],
)
def test_dependence_is_where_a_nan_would_get_through(function):
    a = jnp.ones((2, 3, 4))
    program, shape = tz.trace(function, a), function(a).shape
    mask = np.zeros(shape, bool)
    mask.flat[np.random.default_rng(0).integers(mask.size, size=2)] = True
    poisoned = jax.vmap(function)(jnp.where(jnp.eye(24, dtype=bool).reshape(24, 2, 3, 4), jnp.nan, a))
    expected = (np.isnan(poisoned) & mask).reshape(24, -1).any(1).reshape(a.shape)
    (reaching,) = NanSearch(Budget()).follow(program, [a * jnp.nan], [mask], BodyRun())
    assert np.array_equal(dependence.union(reaching, np.zeros(a.shape, bool)), expected)


def test_a_fill_of_nan_that_was_asked_for_gets_no_note(nb):
    assert not nb.tenzr("y = x.at[11].get(mode='fill', fill_value=jnp.nan)").notes
    (note,) = nb.tenzr("y = x.at[11].get(mode='fill')").notes
    assert "out of bounds" in note.message


@pytest.mark.parametrize(
    ("cell", "says"),
    [
        ("y = jnp.log(big)", "log(-1) = NaN at index [70, 1]"),
        ("y = holed * 2", "the input holed, which has 2 NaNs among 400 elements, the first at [70, 1]"),
        ("y = (big * -3e4).astype('int16') * 2", "comes from an integer overflow"),
    ],
)
def test_a_search_by_rows_gives_the_indices_and_counts_of_the_whole_array(nb, monkeypatch, cell, says):
    nb.run("big = jnp.ones((100, 4)).at[70, 1].set(-1)\nholed = big.at[jnp.array([70, 99]), 1].set(jnp.nan)")
    whole = only(nb.tenzr(cell)).message
    monkeypatch.setattr(windows, "_LEAST_BYTES", 0)
    monkeypatch.setattr(windows, "_ELEMENTS", 64)
    assert says in whole and only(nb.tenzr(cell)).message == whole
