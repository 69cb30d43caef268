"""Sleeps give lower bounds that hold however busy the machine is. Accuracy is in `benchmarks/account.py`."""

import gc
import random
import re
import subprocess
import sys
import threading
import time
import weakref

import jax
import jax.numpy as jnp
import pytest

import tenzr_lab as tz
from tenzr_lab import units
from tenzr_lab.analysis.costs import account, samples
from tenzr_lab.analysis.costs.account import Key, PhaseSpan
from tenzr_lab.analysis.costs.samples import Observation, SeenCall, SeenLoop
from tenzr_lab.capture.tape import Tape
from tenzr_lab.compat import activity, jaxprs, observing, sources
from tenzr_lab.introspect.sampling import callee
from tenzr_lab.pipeline import stacks
from tenzr_lab.pipeline.accounting import Meter

CHURN = """
churn = jax.jit(lambda a: lax.fori_loop(0, 150, lambda i, b: jnp.tanh(b @ a), a))
big = jnp.eye(400)
float(churn(big).sum());
"""


def seconds(report, phase, function=None, line=None):
    rows = report.account.query("phase == @phase")
    rows = rows if function is None else rows[rows.function == function]
    return (rows if line is None else rows[rows.line == line]).seconds.sum()


def bar(report):
    return str(report).splitlines()[0]


def test_nested_jits_count_once_and_the_rows_add_up(nb):
    nb.run("@jax.jit\ndef inner(v):\n    time.sleep(0.2)\n    return v + 1\nouter = jax.jit(lambda v: inner(v) * 2)")
    start = time.perf_counter()
    report = nb.tenzr("y = outer(x)\ntime.sleep(0.1)\nz = outer(y)")
    wall, rows = time.perf_counter() - start, report.account
    assert list(rows.columns) == ["phase", "function", "line", "seconds", "count"] and 0.3 < rows.seconds.sum() <= wall
    assert seconds(report, "trace", "outer", 1) >= 0.2 and "inner" not in set(rows.function)
    assert seconds(report, "python") >= 0.09
    counts = rows.query("function == 'outer'").groupby("phase")["count"].sum()
    assert counts.to_dict() == {"trace": 1, "lower": 1, "compile": 1, "run": 2}
    assert "The cell took" in str(report) and "The cell took" in report.to_html() and "| Time |" in str(report)


def test_the_tracing_of_an_eager_gradient_is_tracing(nb):
    nb.run("def loss(v):\n    time.sleep(0.3)\n    return v.sum()")
    assert seconds(nb.tenzr("g = jax.grad(loss)(x)"), "trace", "loss", 1) > 0.2
    report = nb.tenzr("g = jax.grad(lambda v: time.sleep(0.2) or jnp.tan(v).sum())(jnp.ones(53))")
    assert seconds(report, "trace", "", 1) > 0.1, "it does not go by the name of an op inside it"


@pytest.mark.parametrize("wait", ["float(y)", "y.block_until_ready()", "np.asarray(y)", "y.item()"])
def test_a_wait_goes_to_the_function_and_the_line_that_waited(nb, wait):
    nb.run(CHURN)
    top = nb.tenzr(f"y = churn(big).sum()\nz = {wait}").account.query("phase == 'run'").iloc[0]
    assert (top.function, top.line) == ("churn", 2)


@pytest.mark.parametrize(
    ("function", "size", "is_brief"),
    [
        (jnp.tanh, 8, True),
        (jax.lax.sin, 8, True),
        (jnp.tanh, 200, False),
        (jax.lax.sin, 200, False),
        (jnp.linalg.eigh, 8, False),
        (lambda a: jax.lax.fori_loop(0, 9, lambda _, b: b, a), 8, False),
    ],
)
def test_only_small_simple_calls_are_too_brief_to_follow(function, size, is_brief):
    operand = jax.ShapeDtypeStruct((size, size), "float32")
    equation = jax.make_jaxpr(function)(operand).eqns[-1]
    assert activity.is_brief(jaxprs.current_call(equation.primitive, equation.params), [operand]) == is_brief


def test_searching_the_heap_for_a_function_counts_as_recording(nb, monkeypatch):
    nb.run("f = jax.jit(lambda v: v + 3)\nf(x);")
    search = gc.get_referrers
    monkeypatch.setattr(gc, "get_referrers", lambda *given: time.sleep(0.3) or search(*given))
    report = nb.tenzr("y = f(x)")
    assert seconds(report, "workbench", "recording") >= 0.3 > seconds(report, "run")


def test_a_folded_loop_runs_its_function(nb):
    nb.run(CHURN.replace("150", "2"))
    report = nb.tenzr("for _ in range(150):\n    big = churn(big)\n    big.block_until_ready()")
    top = report.account.query("phase != 'workbench'").iloc[0]
    assert (top.phase, top.function) == ("run", "churn")


def test_dispatch_stays_asynchronous_and_sleep_stays_python(nb):
    nb.run(CHURN)
    report = nb.tenzr("y = churn(churn(big))\nwas_ready = y.is_ready()\ntime.sleep(0.1)")
    assert not nb.ns["was_ready"] and seconds(report, "python", line=3) >= 0.08


def test_a_loop_of_python_with_a_tiny_op_is_python(nb):
    nb.run("tiny = jax.jit(lambda v: -v)\ntiny(x);")
    report = nb.tenzr("for _ in range(200):\n    x = tiny(x)\n    s = sum(range(50_000))")
    assert seconds(report, "python") > seconds(report, "run")


def test_tz_jit_compiles_like_any_function(nb):
    nb.run("f = tz.jit(lambda v: jnp.sort(jnp.tanh(v)))")
    assert seconds(nb.tenzr("y = f(x)"), "compile", "f") > 0


def test_the_bar_covers_the_work_that_was_left_running(nb):
    nb.run(CHURN)
    report = nb.tenzr("y = churn(big)\nwas_ready = y.is_ready()")
    total = report.account.query("function != 'this report'").seconds.sum()
    assert not nb.ns["was_ready"] and not report.account.query("function == 'churn' and line.isna()").empty
    assert f"The cell took {units.seconds(total)} " in bar(report) and " running " in bar(report)


def test_work_that_outlasts_the_report_makes_the_total_a_lower_bound(nb):
    nb.run(CHURN + "slow = jax.jit(lambda a: churn(churn(a))).lower(big).compile()")
    report = nb.tenzr("y = slow(big)")
    assert nb.ns["y"].is_ready() or "The cell took at least" in bar(report)
    nb.ns["y"].block_until_ready()


@pytest.mark.parametrize("cell", ["z = float((y + 1)[0, 0])", "z = y + 1", "z = np.asarray(y)\nw = x + 1"])
def test_a_wait_for_an_earlier_cell_is_not_charged_to_this_one(nb, cell):
    nb.run(CHURN.replace("150", "400") + f"y = big\n{cell}")
    nb.run("y = churn(big)")
    report = nb.tenzr(cell)
    assert seconds(report, "run", "earlier work") > seconds(report, "run") / 2
    assert "waiting for earlier work" in bar(report)


def test_a_cell_that_starts_nothing_does_not_count_earlier_work(nb):
    nb.run(CHURN + "y = churn(big)")
    report = nb.tenzr("n = 1")
    assert seconds(report, "run") == 0 and "at least" not in bar(report)
    nb.ns["y"].block_until_ready()


@pytest.mark.parametrize(
    "rarely",
    [
        "if i == 99: s = float(churn(big).sum())",
        "if i == 99: h = churn(big)",  # The loop's next calls block behind it.
        "if i == 149: h = churn(big)",  # It outlasts the cell.
        "if i == 99: s = float(evaluate())",
        "if i == 99: s = float(tools.rate(big)[0, 0])",
        "if i in (20, 99): s = float(churn(big).sum())",
    ],
)
def test_a_rare_heavy_call_in_a_folded_loop_goes_to_its_function(nb, rarely):
    nb.run("""
        import types
        @jax.jit
        def churn(a):
            return lax.fori_loop(0, 600, lambda i, b: jnp.tanh(b @ a), a)
        def evaluate():
            return churn(big).sum()
        big, inc, tools = jnp.eye(400), jax.jit(lambda v: v + 1), types.SimpleNamespace(rate=churn)
        inc(x), float(evaluate()), float(big[0, 0])
    """)
    report = nb.tenzr(f"for i in range(150):\n    x = inc(x)\n    {rarely}")
    assert seconds(report, "run", "churn") > 3 * seconds(report, "run", "inc")


def test_a_cheap_rare_call_is_not_blamed_for_the_backlog_of_the_loop(nb):
    nb.run(CHURN.replace("150", "3") + "peek = jax.jit(lambda a: a[0, 0])\nfloat(peek(big))")
    report = nb.tenzr("for i in range(170):\n    big = churn(big)\n    if i % 80 == 79: s = float(peek(big))")
    assert seconds(report, "run", "churn") > 3 * seconds(report, "run", "peek")


def test_passing_through_the_idle_recorder_is_not_recording():
    def loop():
        return jnp.sin(1.0)

    recorder = observing._Recorder.process_primitive.__code__
    stack = [(jax.lax.sin.__code__, 0), (recorder, 0), (loop.__code__, 2)]
    assert stacks.read(stack, __file__, is_sample=True).key.phase == "python"
    stack[1] = (Tape.executed.__code__, 0)
    assert stacks.read(stack, __file__, is_sample=True).key == Key("workbench", "recording")


def test_a_long_folded_loop_is_not_called_recording(nb):
    nb.run("""
        step, rows = jax.jit(lambda v, batch: v + batch.sum(0)), jnp.ones((8, 4))
        def train(v):
            for _ in range(4000):
                v = step(v, rows[:4])
            return v
        step(x, rows[:4])
    """)
    report = nb.tenzr("y = train(x)")
    assert seconds(report, "workbench", "recording") < seconds(report, "python") + seconds(report, "run")


def test_the_screen_has_one_time_for_one_compile(nb):
    nb.run("@jax.jit\ndef f(v):\n    time.sleep(0.1)\n    return jnp.sin(v) + 1")
    report = nb.tenzr("y = f(x)", "--budget 100ms --show compiles cache")
    took, text = units.seconds(report.executable.compile_seconds), str(report)
    assert report.compiles.seconds.sum() == pytest.approx(report.timings.compile_s.iloc[0])
    assert f"compiling f {took}" in text and f" {took}\nCache MISS" in text
    assert set(re.findall(r"compil\w+ [^·;\n\d]*([\d.]+ [mµ]?s)\b", text.partition("▾")[0])) == {took}


def test_two_compile_times_have_two_names(nb):
    report = nb.tenzr("y = jnp.ones((3, 59))\nfor _ in range(100):\n    y = jnp.tanh(y) * 2")
    assert f"compiled in {units.seconds(report.executable.compile_seconds)} · 2 ops → 1 kernel in one round" in str(
        report
    )
    assert f"compiling {units.seconds(report.compiles.seconds.sum())}" in bar(report)


def test_an_unfinished_result_can_be_donated_and_dies_on_time(nb):
    nb.run(CHURN + "import weakref\nbump = jax.jit(lambda a: a + 1, donate_argnums=0)")
    nb.tenzr(
        "y = churn(big)\nz = bump(y)\nwas_donated = y.is_deleted()\nr = weakref.ref(churn(big))\ndied = r() is None"
    )
    assert nb.ns["was_donated"] and nb.ns["died"]


def test_the_meter_keeps_no_jaxpr_of_a_call_alive():
    x, meter = jnp.ones(3), Meter(__file__)
    (equation,) = jax.make_jaxpr(jax.jit(lambda v: jax.lax.sin(v)))(x).eqns
    call, body = jaxprs.current_call(equation.primitive, equation.params), weakref.ref(equation.params["jaxpr"])
    meter.starting(call, [x], sources.stack_traceback(), time.perf_counter())
    meter.returned(call, [x], [x.block_until_ready()], time.perf_counter())
    del call, equation
    for _ in range(3):  # Each of JAX's weak caches frees the key of the next.
        gc.collect()
    assert body() is None and len(meter.finished_calls()) == 1


def test_calls_between_two_samples_keep_their_own_rows(nb):
    cell = "y = lax.sin(lax.sin(lax.cos(x)))\nz = lax.sin(y)"
    nb.run(cell)
    rows = nb.tenzr(cell).account.query("phase == 'run' and count > 0")
    assert set(zip(rows.function, rows.line, rows["count"], strict=True)) == {
        ("cos", 1, 1),
        ("sin", 1, 2),
        ("sin", 2, 1),
    }


def test_a_slow_function_says_which_lines_made_its_ops(nb):
    nb.run("@jax.jit\ndef f(v):\n    time.sleep(0.2)\n    for _ in range(30):\n        v = jnp.sin(v)\n    return -v")
    text = " ".join(str(nb.tenzr("y = f(x)", "--no-time --show account")).split())
    assert "f's 31 ops" in text and "f, line 5 v = jnp.sin(v) 30" in text


@pytest.mark.parametrize(
    "cell",
    ["y = f(x)", "y = f(x) * 2", "w = x\nfor _ in range(100):\n    w = w - jax.grad(lambda v: (v * v).sum())(w) / 9"],
)
def test_the_table_and_the_cache_have_one_compile_time(nb, cache, cell):
    nb.run("@jax.jit\ndef f(v):\n    time.sleep(0.1)\n    return v + 1")
    for _ in range(2):  # The second run keeps the row's times, and compiles again.
        row, executable = nb.timed(cell), tz.last().executable
        assert row.compile_s == executable.compile_seconds == cache.entries().set_index("key").compile_s[row.key]
        assert row.compile_s == pytest.approx(row.trace_s + row.lower_s + row.backend_s)
        cache.evict(executable.key)


def test_blocks_and_functions_have_an_account_and_leave_no_thread():
    def dawdle(v):
        time.sleep(0.2)
        for _ in range(3):
            v = jnp.cos(v)
        return v

    x, before = jnp.ones(3), set(threading.enumerate())
    with tz.record(no_time=True) as block:
        threads = set(threading.enumerate())
        jax.jit(dawdle)(x)
    explored = tz.explore(dawdle, x, no_time=True, show="account")
    assert threads <= before and "dawdle's 3 ops" in str(explored) and "Preparing the function took" in str(explored)
    assert seconds(block.report, "trace", "dawdle") >= 0.2 and seconds(explored, "trace", "dawdle") >= 0.2


def test_a_load_from_jaxs_disk_cache_is_no_compile(tmp_path):
    code = f"""
import jax, numpy as np, tenzr_lab as tz
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
def double(v):
    return v * 2
for _ in range(2):
    jax.clear_caches()
    with tz.record(no_time=True) as block:
        y = jax.jit(double)(np.ones(3, "f4"))
    rows = block.report.account
    print((rows.phase == "compile").sum(), rows.function.str.contains("disk cache").sum(), block.report.compiles.compiles.sum())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["1 0 1", "0 1 0"], done.stderr


@pytest.mark.parametrize("seed", range(20))
def test_every_moment_is_counted_once(seed):
    rng, spans = random.Random(seed), []
    phases = ("trace", "lower", "compile", "run", "python", "workbench")
    for end in sorted(rng.uniform(1, 10) for _ in range(30)):
        account.cover(spans, PhaseSpan(end - rng.random(), end, Key(rng.choice(phases), "f")))
    found = [
        Observation(at, Key(rng.choice(phases)), rng.random(), rng.random() < 0.5, rng.choice([None, "", "g"]))
        for at in sorted(rng.uniform(0, 11) for _ in range(100))
    ]
    loop = SeenLoop([SeenCall(0, 0.1, "f", True, 0), SeenCall(0.2, 0.5, "h", False, 0)], 1, {"g": "g"})
    found[50:] = [one._replace(may_wait=True, loop=loop, turns=rng.randrange(2)) for one in found[50:]]
    spent = account.apportion(0, 11, spans, list(samples.interpreted(0, found, loop.calls)))
    assert sum(spent.values()) == pytest.approx(11) and min(spent.values()) >= -1e-12


@pytest.mark.parametrize(
    ("source", "name"),
    [("f(g)", "f"), ("a.b.f(g, k=a)", "f"), ("(a\n .f(g))", "f"), ("f(*[g])", "f"), ("t[0](g)", ""), ("m()(g)", "")],
)
def test_the_name_that_a_frame_is_calling(source, name):
    def f(*_, **__):
        return callee(sys._getframe(1).f_code, sys._getframe(1).f_lasti)

    holder = type("Holder", (), {"f": f})()
    holder.b = holder
    assert eval(source, {"f": f, "g": 1, "a": holder, "t": [f], "m": lambda: f}) == name


def test_the_tables_shares_are_of_the_cell_and_its_names_are_the_users(nb):
    text = str(nb.tenzr("m = jnp.ones((3, 47)).mean(axis=1)", "--no-time --show account")).partition(
        "▾ Where the time went"
    )[2]
    assert re.search(r"(?m)^backend compile +mean ", text) and re.search(
        r"(?m)this report +after the last +[\d.]+ [mµ]?s$", text
    )
    assert sum(map(int, re.findall(r" (\d+)%", text))) > 85


def test_a_slow_function_that_closes_over_a_ref_is_not_read(nb, monkeypatch):
    monkeypatch.setattr("tenzr_lab.pipeline.accounting._SLOW", 0.0)
    nb.run("r = jax.new_ref(x)\n@jax.jit\ndef bump(v):\n    r[...] += v\n    return r[0]")
    assert "bump" in set(nb.tenzr("y = bump(x)").account.function)
