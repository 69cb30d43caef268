"""No test here races the device or compares shares of real time.

Sleeps give lower bounds, events hold the device's work back, and shares are checked on made-up samples.
Accuracy is in `benchmarks/account.py`.
"""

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
from tenzr_lab.capture import outputs
from tenzr_lab.capture.kinds import kind_of
from tenzr_lab.capture.tape import Tape
from tenzr_lab.compat import activity, jaxprs, observing, sources
from tenzr_lab.introspect.bytecode import callee
from tenzr_lab.pipeline import stacks
from tenzr_lab.pipeline.accounting import Meter
from tenzr_lab.pipeline.sample_log import SampleLog


@pytest.fixture
def gated(nb, monkeypatch):
    """Gives the notebook device work that cannot end too early.

    After a call of this fixture, `held` is unfinished until `release.set()`, and then for `linger` more seconds.
    `churn(held)` also waits for `go.set()`, and then takes 0.3 s.
    """
    release, go = threading.Event(), threading.Event()

    def blocked_until(event, seconds):
        def wait(a):
            if threading.current_thread() is not threading.main_thread():
                event.wait(60)
                time.sleep(seconds())
            return a

        return lambda a: jax.pure_callback(wait, jax.ShapeDtypeStruct(a.shape, a.dtype), a)

    hold = jax.jit(blocked_until(release, lambda: nb.ns["linger"]))
    head_start = jax.jit(lambda a: jax.lax.fori_loop(0, 50, lambda _, b: jnp.tanh(b @ a), a)[0, :4])

    def start():
        # JAX runs a callback on the calling thread if the operands are ready, and that attempt is then made again.
        while (held := hold(head_start(jnp.eye(400)))).is_ready():
            pass
        nb.ns["held"] = held

    monkeypatch.setattr(jax, "effects_barrier", lambda: None)  # The notebook would wait for `held` after each cell.
    nb.ns.update(release=release, go=go, linger=0, body=blocked_until(go, lambda: 0.3))
    nb.run("@jax.jit\ndef churn(a):\n    return body(a)\nheld = churn(x)")
    yield start
    release.set()
    go.set()
    jax.block_until_ready(nb.ns["held"])


def after_the_last_line(monkeypatch, action):
    finish = outputs.finish
    monkeypatch.setattr(outputs, "finish", lambda *given: action() or finish(*given))


def observations(count, key, **fields):
    """Samples that are 4 ms apart. They find the thread off the CPU, unless the fields say otherwise."""
    return [Observation(0.0, key, 1.0, True, None)._replace(**fields)] * count


def spent_on(found, calls=()):
    found = [each._replace(time=0.004 * number) for number, each in enumerate(found, 1)]
    return account.apportion(0, found[-1].time, [], list(samples.interpreted(0, found, calls)))


def running(spent, function):
    return sum(seconds for key, seconds in spent.items() if key[:2] == ("run", function))


def seen_loop(function, each, rare="", rare_seconds=None):
    """A loop whose first 64 turns each called `function`. With `rare_seconds`, one of them called `rare` too."""
    calls = [SeenCall(turn * each, (turn + 1) * each, function, True, 0) for turn in range(-64, 0)]
    calls += [] if rare_seconds is None else [SeenCall(-rare_seconds, 0, rare, True, 0)]
    return SeenLoop(calls, 64, {name: name for name in (function, rare) if name})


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
def test_a_wait_goes_to_the_function_and_the_line_that_waited(nb, gated, wait):
    nb.run("held.sum()")
    gated()
    report = nb.tenzr(f"y = churn(held).sum(); release.set()\nz = go.set() or {wait}")
    assert seconds(report, "run", "churn", 2) >= 0.1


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
    assert seconds(report, "workbench", "recording") >= 0.3


def test_a_folded_loop_runs_its_function():
    loop = seen_loop("churn", 0.004)
    spent = spent_on(observations(100, Key("run", "", 3), loop=loop, turns=1), loop.calls)
    assert spent[Key("run", "churn", 3)] == pytest.approx(0.4)


def test_dispatch_stays_asynchronous_and_sleep_stays_python(nb, gated):
    gated()
    report = nb.tenzr("y = churn(held)\nwas_ready = y.is_ready()\ntime.sleep(0.2)\nrelease.set(); go.set()")
    assert not nb.ns["was_ready"] and seconds(report, "python", line=3) >= 0.08


def test_a_loop_of_python_with_a_tiny_op_is_python():
    """Python holds the GIL, so the samples come late, and all find the thread in the op, where it next lets go."""
    loop = seen_loop("tiny", 1e-5)
    found = observations(100, Key("run", "tiny", 2), idle=0.0, is_prompt=False, loop=loop, turns=4)
    assert spent_on(found, loop.calls)[Key("python")] == pytest.approx(0.4)


def test_tz_jit_compiles_like_any_function(nb):
    nb.run("f = tz.jit(lambda v: jnp.sort(jnp.tanh(v)))")
    assert seconds(nb.tenzr("y = f(x)"), "compile", "f") > 0


def test_the_bar_covers_the_work_that_was_left_running(nb, gated, monkeypatch):
    gated()
    after_the_last_line(monkeypatch, nb.ns["go"].set)
    report = nb.tenzr("y = churn(held)\nrelease.set()\nwas_ready = y.is_ready()")
    total = report.account.query("function != 'this report'").seconds.sum()
    assert not nb.ns["was_ready"] and not report.account.query("function == 'churn' and line.isna()").empty
    assert f"The cell took {units.seconds(total)} " in bar(report) and " running " in bar(report)


def test_work_that_outlasts_the_report_makes_the_total_a_lower_bound(nb, gated):
    nb.run("ahead = jax.jit(lambda a: a + 1).lower(held).compile()")
    gated()
    report = nb.tenzr("y = ahead(held)")
    assert not nb.ns["y"].is_ready() and "The cell took at least" in bar(report)


@pytest.mark.parametrize("cell", ["z = float((held + 1)[0])", "z = held + 1", "z = np.asarray(held)\nw = x + 1"])
def test_a_wait_for_an_earlier_cell_is_not_charged_to_this_one(nb, gated, cell):
    nb.run(f"linger = 0.4\n{cell}")
    gated()
    report = nb.tenzr(f"release.set()\n{cell}")
    assert seconds(report, "run", "earlier work") >= 0.2 and "waiting for earlier work" in bar(report)


def test_a_cell_that_starts_nothing_does_not_count_earlier_work(nb, gated):
    gated()
    report = nb.tenzr("n = 1")
    assert not nb.ns["held"].is_ready() and seconds(report, "run") == 0 and "at least" not in bar(report)


@pytest.mark.parametrize("rare_seconds", [None, 1.0], ids=["never seen", "seen once"])
@pytest.mark.parametrize(
    ("key", "device"),
    [(Key("run", "", 3), None), (Key("run", "inc", 2), None), (Key("run", "", 4), samples.LOOP_BACKLOG)],
    ids=["its result is read", "the next calls block behind it", "it outlasts the loop"],
)
def test_a_rare_heavy_call_in_a_folded_loop_goes_to_its_function(key, device, rare_seconds):
    loop = seen_loop("inc", 1e-4, "churn", rare_seconds)
    turning = observations(2, Key("run", "inc", 2), idle=0.0, loop=loop, turns=40)
    spent = spent_on(turning + observations(250, key, loop=loop, device=device), loop.calls)
    assert running(spent, "churn") > 0.95 and running(spent, "inc") < 0.05


@pytest.mark.parametrize(
    "rarely",
    [
        "if i == 99: h = churn(big)",
        "if i == 99: s = float(evaluate())",
        "if i == 99: s = float(tools.rate(big)[0, 0])",
    ],
)
def test_a_folded_loop_knows_the_jitted_function_that_it_has_not_called_yet(nb, monkeypatch, rarely):
    nb.run("""
        import types
        @jax.jit
        def churn(a):
            return a @ a
        def evaluate():
            return churn(big).sum()
        big, inc, tools = jnp.eye(4), jax.jit(lambda v: v + 1), types.SimpleNamespace(rate=churn)
    """)
    loops, folded = [], SampleLog.folded
    monkeypatch.setattr(SampleLog, "folded", lambda log, loop, watch: loops.append(loop) or folded(log, loop, watch))
    nb.tenzr(f"for i in range(150):\n    x = inc(x)\n    {rarely}")
    (loop,) = loops
    assert set(loop.jitted.values()) == {"inc", "churn"}
    assert [call.function for call in loop.calls] == ["inc"] * loop.turns


def test_a_cheap_rare_call_is_not_blamed_for_the_backlog_of_the_loop():
    loop = seen_loop("churn", 0.01, "peek")
    queueing = observations(1, Key("run", "churn", 2), idle=0.0, loop=loop, turns=30)
    spent = spent_on(queueing + observations(75, Key("run", "", 3), loop=loop), loop.calls)
    assert running(spent, "churn") >= 0.3 and running(spent, "peek") == 0


def test_passing_through_the_idle_recorder_is_not_recording():
    def loop():
        return jnp.sin(1.0)

    recorder = observing._Recorder.process_primitive.__code__
    stack = [(jax.lax.sin.__code__, 0), (recorder, 0), (loop.__code__, 2)]
    assert stacks.read(stack, __file__, is_sample=True).key.phase == "python"
    stack[1] = (Tape.executed.__code__, 0)
    assert stacks.read(stack, __file__, is_sample=True).key == Key("workbench", "recording")


def test_jaxs_own_python_in_a_folded_loop_is_not_called_recording(nb):
    nb.run("""
        import sys
        step, rows, seen = jax.jit(lambda v, batch: v + batch.sum(0)), jnp.ones((8, 4)), []
        def sample(frame, *_):
            seen.append([])
            while frame is not None:
                seen[-1].append((frame.f_code, frame.f_lasti))
                frame = frame.f_back
        def train(v):
            for i in range(100):
                sys.setprofile(sample if i == 90 else None)
                v = step(v, rows[:4])
            return v
    """)
    nb.tenzr("y = train(x)")
    file = nb.ns["train"].__code__.co_filename
    in_jax = [stack for stack in nb.ns["seen"] if sources.is_jax_file(stack[0][0].co_filename)]
    assert {stacks.read(stack, file, is_sample=True).key.phase for stack in in_jax} == {"python"}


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


def test_an_unfinished_result_can_be_donated_and_dies_on_time(nb, gated):
    nb.run("import weakref\nbump = jax.jit(lambda a: a + 1, donate_argnums=0)\nbump(churn(x))")
    gated()
    nb.tenzr("""
        y = churn(held)
        z = bump(y)
        was_donated = y.is_deleted()
        r = weakref.ref(churn(held))
        died = r() is None
        release.set(); go.set()
    """)
    assert nb.ns["was_donated"] and nb.ns["died"]


@pytest.mark.slow
def test_the_meter_keeps_no_jaxpr_of_a_call_alive():
    x, meter = jnp.ones(3), Meter(__file__)
    (equation,) = jax.make_jaxpr(jax.jit(lambda v: jax.lax.sin(v)))(x).eqns
    call, body = jaxprs.current_call(equation.primitive, equation.params), weakref.ref(equation.params["jaxpr"])
    meter.log.starting(call, kind_of(call), [x], sources.stack_traceback(), time.perf_counter())
    meter.log.returned(call, [x], [x.block_until_ready()], time.perf_counter())
    del call, equation
    for _ in range(3):  # Each of JAX's weak caches frees the key of the next.
        gc.collect()
    assert body() is None and len(meter.device.finished_calls()) == 1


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


@pytest.mark.slow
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
    monkeypatch.setattr("tenzr_lab.pipeline.call_log.SLOW_SECONDS", 0.0)
    nb.run("r = jax.new_ref(x)\n@jax.jit\ndef bump(v):\n    r[...] += v\n    return r[0]")
    assert "bump" in set(nb.tenzr("y = bump(x)").account.function)
