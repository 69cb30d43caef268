"""Recording leaves alone what is not the cell's: other tasks, and the lifetime of the user's arrays and executables."""

import asyncio
import concurrent.futures
import contextlib
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tenzr_lab as tz
from tenzr_lab.compat import bodies as copying
from tenzr_lab.compat import dispatch, private
from tests.support.shell import kinds, names, run_both_ways

OTHER_TASK = """
import asyncio
async def other_task():
    global theirs
    theirs = jax.jit(lambda v: jnp.cos(v) * 3)(x)
    float(theirs[0])
"""
WIDE = """
import jax.experimental
with (jax if hasattr(jax, 'enable_x64') else jax.experimental).enable_x64(True):
    wide, whole = jnp.ones(3) / 3, jnp.arange(3) + 2**40
"""
CLOSURES = {
    "jit": "jax.jit(lambda v: v.sum() + table)",
    "nested jit": "jax.jit(lambda v: jax.jit(lambda u: u.sum() + table)(v) * 2)",
    "branch": "jax.jit(lambda v: lax.cond(v[0] > 0, jax.jit(lambda: table + 1), lambda: table))",
}


def op_names(report):
    return [op.name for op in report.program.ops]


def test_a_cell_that_awaits_records_only_its_own_task(nb):
    nb.run(OTHER_TASK)
    report = nb.tenzr("a = lax.sin(x)\nawait asyncio.create_task(other_task())\nb = lax.exp(a)")
    assert (op_names(report), names(report.program.outputs)) == (["sin", "exp"], ["a", "b"])
    assert report.agrees
    np.testing.assert_allclose(nb.ns["theirs"], np.cos([1, 2, 3, 4]) * 3, rtol=1e-5)


def test_a_cell_that_awaits_counts_only_its_own_compiles(nb):
    nb.run(OTHER_TASK + "def own(v):\n    return v * 7")
    report = nb.tenzr("await asyncio.create_task(other_task())\ny = jax.jit(own)(x)")
    assert report.compiles.function.tolist() == ["own"]


def test_a_coroutine_that_the_cell_awaits_or_runs_is_recorded(nb):
    nb.run("import asyncio\nasync def f(v):\n    await asyncio.sleep(0)\n    return lax.sin(v)")
    assert op_names(nb.tenzr("y = await f(x)")) == ["sin"]
    nb.run("loop = asyncio.new_event_loop()")
    assert op_names(nb.tenzr("y = loop.run_until_complete(f(x))\nloop.close()")) == ["sin"]


def test_two_tasks_can_record_at_once_and_end_in_any_order():
    async def task(function, turns):
        with tz.record(no_time=True) as recording:
            for _ in range(turns):
                await asyncio.sleep(0)
            y = function(x)
        return op_names(recording.report), y.shape

    async def both():
        return await asyncio.gather(task(jax.lax.sin, 1), task(jax.lax.cos, 3))

    x, before = jnp.ones(3), private.trace_ctx.trace
    assert asyncio.run(both()) == [(["sin"], (3,)), (["cos"], (3,))]
    assert private.trace_ctx.trace is before


WARM = "f = jax.jit(lambda v: v * 2)\nf(x), x + x, lax.sin(x);"
NO_TRACING = {
    "warm": "with jax.no_tracing():\n    y = lax.sin(f(x) + x)",
    "warmed in the cell": "g = jax.jit(lambda v: v * 3)\ng(x)\nwith jax.no_tracing():\n    y = g(x)",
    "in a loop that folds": "y = x\nwith jax.no_tracing():\n    for _ in range(70):\n        y = f(y)",
    "cold": "z = x + x\nwith jax.no_tracing():\n    y = jax.jit(lambda v: v * 5)(x)",
    "another shape": "z = jnp.ones(7)\nwith jax.no_tracing():\n    y = f(z)",
    "under grad": "with jax.no_tracing():\n    y = jax.vjp(f, x)[0]",
}


@pytest.mark.parametrize("name", NO_TRACING)
def test_no_tracing_allows_warm_calls_and_refuses_cold_ones(name):
    plain, recorded, reports = run_both_ways(WARM, NO_TRACING[name], "", "--budget 20ms")
    assert recorded == plain
    assert [report.agrees for report in reports] == ([] if plain[0][2] is RuntimeError else [True, True])
    assert (plain[0][2] is RuntimeError) == (name in ("cold", "another shape", "under grad"))


GUMBEL = "key = jax.random.key(0)\nf = jax.jit(lambda k: jax.random.gumbel(k, (4,)))"
# With gaps between its elements, the array cannot share its memory with XLA.
CLOSURE = "c = np.ones(8000, 'f')[::2]\nkey = jnp.ones(4000)\nf = jax.jit(lambda a: a * c)"
CHANGES = {
    "setting": (GUMBEL, "jax.config.update('jax_high_dynamic_range_gumbel', True)"),
    "closure": (CLOSURE, "c[:] = 2"),
    "closure, after clear_caches": (CLOSURE + "\njax.clear_caches()", "c[:] = 2"),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("first", ["", "%%tenzr -q --no-time\n"])
def test_a_warm_function_gives_what_the_dispatcher_gives(nb, name, first):
    def results(first, magic):
        try:
            nb.run(CHANGES[name][0])
            nb.run(f"{first}old = f(key).block_until_ready()")
            nb.run(CHANGES[name][1])
            nb.run(f"{magic}y = f(key)")
            report = tz.last()
            nb.run("after = f(key)\nf.clear_cache()")
            nb.run(f"{magic}fresh = f(key)")
        finally:
            jax.config.update("jax_high_dynamic_range_gumbel", False)
        return [nb.ns[name].tolist() for name in ("old", "y", "after", "fresh")], report

    (plain, _), (recorded, report) = results("", ""), results(first, "%%tenzr -q --no-time\n")
    assert recorded == plain
    if recorded[1] != recorded[3]:
        assert kinds(report) == {"stale"} and report.agrees is None


@pytest.mark.parametrize("cell", ["y = wide * 2", "y = lax.sin(wide)", "y = wide.sum() + x", "y = whole[1], whole + 1"])
@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
def test_a_64_bit_array_can_be_used_with_x64_off(cell):
    plain, recorded, reports = run_both_ways(WIDE, cell, "z = jnp.ones(1)", "--budget 20ms")
    assert recorded == plain
    wraps = {"numerics"} if "whole" in cell else set()  # JAX narrows 2**40 to 32 bits.
    assert [(report.agrees, kinds(report), len(report.timings)) for report in reports] == [(True, wraps, 1)] * 2


def test_only_jitted_functions_are_taken_for_jitted(nb):
    nb.run("n = 4\nclass ColorJitter:\n    def __call__(self, v):\n        return v[:n] * 2\njitter = ColorJitter()")
    assert {2, 3} <= set(nb.tenzr("y = jitter(x)", "--sweep n=2,3 --budget 30ms").timings.n.dropna())
    assert all(dispatch.keeps_its_trace(wrap(lambda v: v)) for wrap in (jax.jit, tz.jit))


def executables_named(name):
    gc.collect()
    return sum(found.hlo_modules()[0].name == f"jit_{name}" for found in jax.devices()[0].client.live_executables())


@pytest.mark.parametrize("call", ["f(x) + 1", "jax.jit(lambda v: f(v) + v)(x)"])
def test_clear_cache_frees_the_executable_of_a_recorded_call(nb, call):
    nb.run("def short_lived(v):\n    return lax.sin(v)\nf = jax.jit(short_lived)\nf(x);")
    report = nb.tenzr(f"y = {call}")
    assert executables_named("short_lived") == 1
    nb.ns["f"].clear_cache()
    assert executables_named("short_lived") == 0
    assert "sine" in report.program.stablehlo()


@pytest.mark.slow
@pytest.mark.parametrize("function", CLOSURES.values(), ids=CLOSURES)
def test_a_report_does_not_keep_an_array_that_a_function_closed_over(nb, function):
    nb.run(f"table = jnp.arange(777.0)\nf = (lambda table: {function})(table)")
    table, report = weakref.ref(nb.ns["table"]), nb.tenzr("y = f(x)")
    expected = nb.ns["y"]
    nb.run("del f, table")
    for _ in range(3):  # Each of JAX's weak caches frees the key of the next.
        gc.collect()
    assert table() is None
    np.testing.assert_array_equal(report.executable(nb.ns["x"])[0], expected)


@pytest.mark.parametrize(
    "table",
    ["jnp.arange(777.0)", "jnp.float32(2)", "jax.device_put(-x, jax.devices()[0])", "jnp.ones(300, 'bfloat16')"],
)
def test_copying_a_constant_leaves_the_key_as_it_is(nb, monkeypatch, table):
    define = f"table = {table}\nf = jax.jit(lambda v: v.sum() + table.astype('float16'))"
    nb.run(define)
    copied = nb.tenzr("y = f(x)")
    nb.ns["table"].delete()
    monkeypatch.setattr(copying, "MAX_COPIED_BYTES", 0)
    nb.run(define)
    shared = nb.tenzr("y = f(x)")
    assert (shared.program.key, copied.agrees, shared.agrees) == (copied.program.key, True, True)
    assert copied.program.stablehlo() == shared.program.stablehlo()


@pytest.mark.parametrize("placement", ["None", "jax.NamedSharding(jax.sharding.Mesh(jax.devices(), 'a'), jax.P('a'))"])
def test_a_result_that_was_compared_has_no_host_copy_and_is_freed_when_deleted(nb, placement):
    nb.run(f"x = jax.device_put(x, {placement})")
    assert nb.tenzr("y = x * 2", "--budget 20ms").agrees
    assert nb.ns["y"]._npy_value is None
    gc.disable()
    try:
        result = weakref.ref(nb.ns.pop("y"))
        assert result() is None
    finally:
        gc.enable()


def test_a_failure_of_the_recorder_is_a_note_and_the_cell_goes_on(nb, monkeypatch):
    def broken(*_):
        raise ZeroDivisionError("a fault in the recorder")

    for method in ("tenzr_lab.capture.loops.LoopFinder.advance", "tenzr_lab.capture.tape.Tape.executed"):
        with monkeypatch.context() as patch:
            patch.setattr(method, broken)
            nb.run("%%tenzr -q\nn = 2\na = x * n\nb = a + 1")
        assert nb.ns.pop("b").tolist() == [3, 5, 7, 9]
        (note,) = tz.last().notes
        assert (note.kind, note.line, tz.last().program) == ("failed", 2, None)
        assert "a fault in the recorder" in note.message
        assert nb.tenzr("y = x + 1").agrees


def test_a_recorded_call_warms_the_dispatcher(nb):
    nb.tenzr("f = jax.jit(lambda v: v * 7)\ny = jnp.arcsinh(f(x))")
    nb.run("with jax.no_tracing():\n    z = jnp.arcsinh(f(x))")
    assert nb.ns["z"].tolist() == nb.ns["y"].tolist()


def test_a_result_whose_class_computes_in_its_constructor_is_built_once():
    setup = """
        @jax.tree_util.register_pytree_node_class
        class Doubled:
            def __init__(self, v): self.v = v * 2
            def tree_flatten(self): return (self.v,), None
            tree_unflatten = classmethod(lambda cls, _, leaves: cls(*leaves))
        f = jax.jit(Doubled)
    """
    plain, recorded, reports = run_both_ways(setup, "y = f(x).v", "", "--no-time")
    assert recorded == plain and reports[0].agrees


UNSEEN = {
    "ahead of time": "y = ahead(x).sum()",
    "only ahead of time": "y = ahead(x)",
    "the workbench's executable": "y = own(x)[0] + 1",
    "a thread's input": "y = pool.submit(jnp.sin, x).result() + 1",
    "a thread's result": "z = pool.submit(jnp.sin, x).result()\ny = x + 1",
}


@pytest.mark.parametrize("name", [*UNSEEN, "a thread's transfer"])
def test_work_that_is_not_seen_gets_a_note_and_fails_a_budget(nb, name):
    nb.run("ahead, own = jax.jit(jnp.sin).lower(x).compile(), tz.compile(tz.trace(jnp.sin, x))")
    with concurrent.futures.ThreadPoolExecutor(1) as nb.ns["pool"]:
        report = nb.tenzr(UNSEEN.get(name, "y = pool.submit(jax.device_put, np.ones(3)).result() + 1"))
    assert kinds(report) == ({"unrecorded"} if name in UNSEEN else set())
    with pytest.raises(AssertionError) if name in UNSEEN else contextlib.nullcontext():
        tz.expect(report, flops=1e5)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_clear_cache_frees_an_executable_while_the_code_is_recorded():
    def cleared(v):
        return jax.lax.sin(v)

    x, f = jnp.ones(3), jax.jit(cleared)
    with tz.record(no_time=True) as recording:
        y = f(x) + 1
        assert executables_named("cleared") == 1
        f.clear_cache()
        assert executables_named("cleared") == 0
    assert recording.report.agrees and y.shape == (3,)


def test_a_function_and_what_it_closes_over_die_while_the_code_is_recorded(nb, no_collector):
    cell = """
        table = jnp.ones(10)
        f = (lambda table: jax.jit(lambda: table + earlier))(table)
        reference = weakref.ref(table)
        y = f() + f()
        del f, table
        is_alive = reference() is not None
    """
    nb.run("import weakref\nearlier = jnp.arange(10.0)")
    assert nb.tenzr(cell).agrees and not nb.ns["is_alive"]


@pytest.mark.parametrize("read", [float, bool, str, lambda array: bool(array == 1)])
def test_a_result_that_python_read_dies_when_it_is_dropped(read, no_collector):
    with tz.record(no_time=True) as recording:
        y = jax.device_put(1.0) * 1
        reference = weakref.ref(y)
        read(y)
        del y
        assert reference() is None
    assert recording.report.agrees


def test_a_cell_borrows_the_executable_of_a_function_that_it_drops(nb):
    report = nb.tenzr("y = jax.jit(lambda v: lax.sin(v) * 11)(x)")
    assert report.executable.compiled.borrowed_at is not None
