import re
import sys

import jax
import jax.numpy as jnp
import pytest

import tenzr_lab as tz
from tenzr_lab.capture.parts import MAX_PARTS
from tests.support.pages import text_of
from tests.support.shell import kinds, names, run_both_ways

BIG_STEP = "@jax.jit\ndef step(v):\n    for _ in range(OPS):\n        v = lax.neg(v)\n    return v\n"


def outline(report):
    return [(" ".join(names(part.program.ops)), part.repeats) for part in report.parts]


def test_before_a_loop_one_iteration_and_after(nb):
    cell = "y = jnp.exp(x)\nfor _ in range(500):\n    y = jnp.cos(y)\nz = -y"
    report = nb.tenzr(cell)
    assert outline(report) == [("exp", 1), ("cos", 500), ("neg", 1)]
    assert report.program is report.parts[1].program and report.repeats == 500
    assert [(*names(p.program.inputs), *names(p.program.outputs)) for p in report.parts] == [
        ("x", "y"),
        ("y", "y"),
        ("y", "z"),
    ]
    assert all(part.agrees for part in report.parts) and kinds(report) == {"loop"}
    hits = tz.get_cache().stats().hits
    assert all(part.lookup.hit for part in nb.tenzr(cell).parts)
    assert tz.get_cache().stats().hits == hits + 3


@pytest.mark.parametrize(
    ("loop", "turns"),
    [
        ("for i in range(999):\n    y = jnp.cos(y)\n    if i == 149:\n        break", 150),
        ("i = 0\nwhile i < 150:\n    i += 1\n    y = jnp.cos(y)", 150),
        ("for i in range(300):\n    if i % 2:\n        continue\n    y = jnp.cos(y)", 150),
        ("y = [jnp.cos(y) for i in range(300) if i % 2][0]", 150),
        ("for i in range(150): y = jnp.cos(y)", 150),
        ("i = 0\nwhile i < 150: y = jnp.cos(y); i += 1", 150),
        ("y = [jnp.cos(y) for e in range(50) for i in range(3)][0]", 150),
        ("y = list(jnp.cos(y) for i in range(150))[0]", 150),
        ("y = functools.reduce(lambda y, _: jnp.cos(y), range(150), y)", 150),
        ("def f(y):\n    for i in range(999):\n        y = jnp.cos(y)\n        if i == 149:\n            return y\ny = f(y)", 150),
        ("def f():\n    global y\n    for i in range(999):\n        y = jnp.cos(y)\n        1 / (149 - i)\ntry:\n    f()\nexcept ZeroDivisionError:\n    pass", 150),
        ("for i in range(150):\n    y = jnp.cos(y)\n    [abs(j) for j in range(2000)]", 150),
        ("for e in range(50):\n    for i in range(3):\n        y = jnp.cos(y)", 150),
        ("for i in range(64):\n    y = jnp.cos(y)", 64),
    ],
)  # fmt: skip
def test_the_turns_are_counted_however_the_loop_ends(nb, loop, turns):
    assert outline(nb.tenzr(f"y = x\n{loop}\nz = -y")) == [("cos", turns), ("neg", 1)]
    assert sys.gettrace() is None or "tenzr" not in sys.gettrace().__module__


CALLEES = """
import sys
kept, tracers = [], []
class Done(Exception): pass
def step(y, i, then):
    tracers.append(sys.gettrace())
    y = jnp.cos(y)
    if then == 'keeps each frame' or (then == 'keeps one frame' and i == 80):
        kept[:] = [sys._getframe()]
    if then == 'loses Ctrl-C' and i == 80 and hasattr(sys._getframe().f_trace, 'number'):
        sys._getframe().f_trace.number = -1  # As if its finaliser were cut short.
    if then == 'raises' and i % 10 == 9:
        raise Done
    return y
"""
CAUGHT_OUTSIDE = "try:\n    for i in range(999):\n        y = step(y, i, 'raises' * (i > 90))\nexcept Done:\n    "


@pytest.mark.parametrize(
    ("head", "then"),
    [
        *(("for _ in range(100)", then) for then in ("returns", "keeps each frame", "raises", "loses Ctrl-C")),
        ("while i < 100", "keeps one frame"),
    ],
)
def test_a_function_that_the_loop_calls_runs_untraced_and_hides_no_turn(nb, head, then):
    nb.run(CALLEES)
    loop = f"{head}:\n    try: y = step(y, (i := i + 1) - 1, {then!r})\n    except Done: pass"
    tracer, report = sys.gettrace(), nb.tenzr(f"y, i = x, 0\n{loop}\nz = -y")
    assert outline(report) == [("cos", 100), ("neg", 1)]
    assert sys.gettrace() is tracer and (nb.ns["tracers"][70] is tracer or then == "keeps each frame")


def test_a_loop_that_a_function_ends_with_an_error_is_not_lost_in_silence(nb):
    nb.run(CALLEES + "y = x\n-x")
    assert outline(nb.tenzr(CAUGHT_OUTSIDE + "pass\nz = -y")) == [("cos", 100), ("neg", 1)]
    tracer, report = sys.gettrace(), nb.tenzr(CAUGHT_OUTSIDE + "z = -y")
    assert outline(report) == [("cos", 100), ("neg", 1)] or "hid its end" in str(report)
    assert sys.gettrace() is tracer


def test_turns_that_kept_errors_hide_are_not_stated_as_an_exact_count(nb):
    nb.run("errors = []\ndef step(y, i):\n    if 100 <= i < 120:\n        raise ValueError\n    return jnp.cos(y)")
    loop = "y = x\nfor i in range(200):\n    try: y = step(y, i)\n    except ValueError as e: errors.append(e)"
    assert re.search(r"went round (200|at least 1[89]\d) times", str(nb.tenzr(loop).notes))
    ended = "y = x\ntry:\n    for i in range(200): y = step(y, i)\nexcept ValueError as e: errors.append(e)"
    assert "debugger" not in str(nb.tenzr(ended))


def test_two_loops_in_one_function(nb):
    nb.run("def f(y):\n    for _ in range(90):\n        y = jnp.cos(y)\n    for _ in range(80):\n        y = jnp.exp(-y)\n    return -y")  # fmt: skip
    assert outline(nb.tenzr("z = f(x)")) == [("cos", 90), ("neg exp", 80), ("neg", 1)]


@pytest.mark.parametrize(("epochs", "batches"), [(4, 70), (6, 30)])
def test_epochs_add_up(nb, epochs, batches):
    cell = f"y = x\nfor e in range({epochs}):\n    for _ in range({batches}):\n        y = jnp.cos(y)\n    z = -y"
    assert outline(nb.tenzr(cell)) == [("cos", epochs * batches), ("neg", epochs - 1), ("neg", 1)]


@pytest.mark.slow
def test_the_same_loop_on_other_shapes_is_another_part_up_to_a_bound(nb):
    nb.run("ys = [jnp.ones(4), jnp.ones(2)]")
    cell = "for y in ys:\n    for _ in range(70):\n        y = jnp.cos(y)"
    assert [(p.program.signature, p.repeats) for p in nb.tenzr(cell).parts] == [("y: f32[4]", 70), ("y: f32[2]", 70)]
    report = nb.tenzr("for _ in range(64):\n    x = jnp.cos(x)\n" * (MAX_PARTS + 2))
    assert len(report.parts) <= MAX_PARTS
    assert any("nothing after this loop" in note.message for note in report.notes)


@pytest.mark.parametrize(("ops", "steps", "repeats"), [(40, 50, 50), (40, 25, 25), (40, 5, 1), (520, 2, 2)])
def test_a_loop_folds_by_its_cost(nb, ops, steps, repeats):
    nb.run(BIG_STEP.replace("OPS", str(ops)))
    report = nb.tenzr(f"for _ in range({steps}):\n    x = step(x)")
    assert outline(report) == [(" ".join(["step"] * (steps // repeats)), repeats)]
    assert "limit" not in kinds(report) and report.agrees


def test_the_page_leads_with_the_longest_part(nb):
    cell = "for _ in range(70):\n    x = jnp.cos(x)\ntime.sleep(1 + time.perf_counter() - start)\nz = -x"
    report = nb.tenzr("start = time.perf_counter()\n" + cell, "--no-time --show program")
    assert names(report.program.ops) == ["cos"]
    assert "1 kernel in line 5" in str(report) and "neg" in str(report) and "in line" not in str(report.parts[0])
    assert re.search(r"0 +the loop at line 2 +70 .*\n1 +line 5 +1 ", text_of(report, "parts"))


def test_one_compile_budget_covers_all_parts(nb):
    cell = "y = x * 1.2345\nfor _ in range(70):\n    y = y * 0.54321\nz = y - 9.8765"
    nb.run(cell)
    report = nb.tenzr(cell, "--no-time --compile-budget 1us")
    assert sum(note.kind == "limit" for note in report.notes) <= 1
    assert [part.agrees for part in report.parts] == [True] * 3


@pytest.mark.parametrize("is_in_a_function", [False, True])
def test_a_tracer_that_comes_in_halfway_keeps_its_place_and_its_variables(is_in_a_function):
    seen = []

    def hook(frame, event, _):
        seen.append(frame.f_code.co_name)

    def debug(hook):
        sys._getframe().f_trace = hook
        sys.settrace(hook)

    def fit(y):
        for i in range(100):
            y = jnp.cos(y)
            if i == 80:
                (debug if is_in_a_function else sys.settrace)(hook)
        return -y

    previous = sys.gettrace()
    sys.settrace(None)
    try:
        with tz.record(no_time=True) as recording:
            y = fit(jnp.ones(4))
            assert sys.gettrace() is hook
            sys.settrace(None)
    finally:
        sys.settrace(previous)
    assert outline(recording.report)[-2:] == [("cos", 100), ("neg", 1)] and seen and y.shape == (4,)


def test_a_loop_holds_no_array_of_an_earlier_iteration(nb):
    nb.run("""
        import weakref
        def fit(y):
            for i in range(100):
                y = jnp.cos(y)
                if i == 63:
                    old = weakref.ref(y)
            return old() is None
    """)
    nb.tenzr("freed = fit(x)")
    assert nb.ns["freed"]


def test_parts_with_donation_are_the_same_as_plain():
    setup = "step = jax.jit(lambda w: w * 0.5 + 1, donate_argnums=0)"
    cell = "w = x + 1\nfor i in range(70):\n    w = step(w)\nprint(w.sum())\nfor i in range(70):\n    w = step(w)\nw"
    plain, recorded, reports = run_both_ways(setup, cell, "w", "--budget 20ms")
    assert plain == recorded
    assert [(part.repeats, part.agrees) for part in reports[0].parts] == [(1, True), (70, True)] * 2


def test_the_backward_pass_after_a_loop_is_a_part():
    def f(y):
        for _ in range(70):
            y = y + y
        return y.sum()

    y = jnp.ones(4)
    with tz.record(no_time=True) as recording:
        y = jax.grad(f)(y)
    assert recording.report.repeats == 70 and names(recording.report.parts[-1].program.outputs) == ["y"]


@pytest.mark.parametrize(
    ("body", "has_exp"),
    [
        ("unused = jnp.exp(v)", False),
        ("jnp.exp(v)", False),
        ("unused = jnp.exp(v) * np.float32(2)", False),
        ("a, _ = pair(v)", False),
        ("kept = [jnp.exp(v)]", False),
        ("v = pair(v)[0]", False),
        ("print(np.asarray(jnp.exp(v)))", True),
        ("h = jnp.exp(v); show(h)", True),
        ("jnp.exp(v).block_until_ready()", True),
    ],
)
def test_what_a_helper_drops_is_no_output_unless_it_may_have_read_it(nb, body, has_exp):
    nb.run("pair = lambda v: (v, jnp.exp(v))\nshow = lambda h: np.asarray(h)")
    nb.run(f"def f(v):\n    {body}\n    return -v")
    assert ("exp" in names(nb.tenzr("y = f(x)").program.ops)) == has_exp


def test_what_the_cell_itself_drops_is_an_output(nb):
    nb.run("def f(v):\n    return jnp.exp(v)\ndef g(v):\n    jnp.exp(v)")
    assert names(nb.tenzr("f(x)\ny = -x").program.ops) == ["exp", "neg"]
    assert names(nb.tenzr("g(x)").program.ops) == ["exp"]


def test_a_cell_of_definitions_gives_the_line_that_explores_one(nb):
    report = nb.tenzr("@jax.jit\ndef double(x, by=2):\n    return x * by\ndef helper(v):\n    return v")
    (note,) = report.notes
    assert report.program is None and "double" in note.message and "helper" in note.message
    assert note.fields["line"] == "tz.explore(double, x)"
    assert names(eval(note.fields["line"], nb.ns).program.ops)


@pytest.mark.parametrize(("store", "name"), [("box.last = v + 1", "box.last"), ("log.append(v)", "log[0]")])
def test_a_tracer_left_behind_is_named(nb, store, name):
    nb.run(f"class Box: pass\nbox, log = Box(), []\n@jax.jit\ndef f(v):\n    {store}\n    return -v")
    (note,) = nb.tenzr("y = f(x)").notes
    assert (note.kind, note.fields["names"]) == ("effect", [name])
