import contextlib
import json
import re
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import tenzr_lab as tz
from tenzr_lab.testing import limits

MODEL = """
import jax.numpy as jnp

def step(x, w):
    h = x @ w
    y = jnp.tanh(h) * 2
    return y
"""
TEST = """
import sys
import jax.numpy as jnp, tenzr_lab as tz
from model import step

def test_step():
    tz.expect(tz.explore(step, jnp.ones((64, 64)), jnp.ones((64, 64)), no_time=True), baseline="budgets/step.json")
    assert "IPython" not in sys.modules
"""


def failure(*args, **kwargs):
    with pytest.raises(AssertionError) as caught:
        tz.expect(*args, **kwargs)
    return str(caught.value)


@pytest.mark.slow
def test_in_plain_pytest_a_copy_fails_with_its_line(tmp_path, monkeypatch, request):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "test_model.py").write_text(TEST)
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)

    def run():
        return subprocess.run(
            [sys.executable, "-B", "-m", "pytest", "-q"],
            cwd=tmp_path,
            capture_output=True,
            encoding="utf-8",
            check=False,
        ).stdout

    with monkeypatch.context() as patch:
        patch.setenv("TENZR_UPDATE_BASELINES", "1")
        assert "1 passed" in run()
    (tmp_path / "model.py").write_text(
        "# Moved down a line.\n" + MODEL.replace("return y", "kept = jnp.copy(x)\n    return y, kept")
    )
    out = run()
    assert "1 failed" in out and "budgets.py" not in out
    assert "peak memory grew from" in out and "model.py:8: kept = jnp.copy(x)   (new line" in out
    assert "x @ w" not in out


@pytest.fixture
def baseline(nb, tmp_path):
    nb.run("a = jnp.ones((64, 64))")
    nb.tenzr("h = a @ a\ny = jnp.tanh(h) * 2", "--no-time --show memory").save(tmp_path / "step.json")
    return tmp_path / "step.json"


def test_a_limit_is_the_most_that_passes(nb, baseline):
    counts = tz.last().counts
    figures = {
        "ops": counts.ops,
        "kernels": counts.kernels,
        "flops": counts.flops,
        "peak_bytes": counts.peak,
        "traffic_bytes": counts.traffic[1],
    }
    for report in (None, baseline):
        tz.expect(report, **figures, collectives=0, compiles=0)
        for name, value in figures.items():
            assert "over the limit" in (said := failure(report, **{name: value - 1})) and "line " in said
    assert f"{counts.peak:,.0f} B, over the limit of {counts.peak - 1:,.0f} B" in failure(peak_bytes=counts.peak - 1)
    assert failure(flops=1000).splitlines()[2].startswith("    line 1: h = a @ a   (its share: 524 k)")


def test_a_baseline_blames_what_changed(nb, baseline):
    nb.tenzr("# renamed and moved\ng = a @ a\ny = jnp.tanh(g) * 2")
    tz.expect(baseline=baseline)
    nb.tenzr("h = a @ a @ a\ny = jnp.tanh(h) * 2")
    said = failure(baseline=baseline)
    assert (
        "FLOPs grew from 532 k to 1.06 M (+98%)\n    line 1: h = a @ a @ a   (edited line; its share: 524 k → 1.05 M)\n"
        in said
    )
    assert "TENZR_UPDATE_BASELINES=1" in said and "was made" not in said
    tz.expect(baseline=baseline, tolerance="150 %")
    assert "FLOPs grew" in failure(baseline=baseline, tolerance=0.9)
    nb.run("a = jnp.ones((128, 128))")
    nb.tenzr("h = a @ a\ny = jnp.tanh(h) * 2")
    assert "The inputs changed too: a: f32[64,64] → a: f32[128,128]" in failure(baseline=baseline)
    tz.expect(baseline, baseline=tz.last(), kernels=None)


def test_a_baseline_from_elsewhere_says_so(nb, baseline):
    data = json.loads(baseline.read_bytes())
    data["versions"].update(jax="0.4.1", jaxlib="0.4.1")
    data["report"]["program"]["device"] = "TPU v4"
    baseline.write_text(json.dumps(data))
    with pytest.warns(UserWarning, match=f"made with jax 0.4.1, not {jax.__version__} and for TPU v4"):
        tz.expect(baseline=baseline)
    nb.tenzr("y = a @ a @ a")
    assert "made with jax 0.4.1" in failure(baseline=baseline)


def test_only_the_switch_writes_a_baseline(nb, baseline, monkeypatch):
    nb.tenzr("y = a @ a @ a")
    missing, before = baseline.with_name("new.json"), baseline.read_bytes()
    monkeypatch.setenv("TENZR_UPDATE_BASELINES", "0")
    assert "does not exist" in failure(baseline=missing) and not missing.exists()
    monkeypatch.setenv("TENZR_UPDATE_BASELINES", " True")
    failure(baseline=baseline, flops=1)
    assert baseline.read_bytes() == before
    tz.expect(baseline=baseline)
    nb.tenzr("pass")
    assert "was not written: the report has no program" in failure(baseline=missing)
    monkeypatch.delenv("TENZR_UPDATE_BASELINES")
    tz.expect(nb.tenzr("y = a @ a @ a"), baseline=baseline)


def test_an_unknown_figure_fails(nb, tmp_path):
    report = tz.explore(lambda v: lax.while_loop(lambda c: c.sum() < 99, lambda c: c * 2, v), jnp.ones(4), no_time=True)
    assert re.search(r"FLOPs: unknown.* the loop at test_budgets.py:.*while_loop", failure(report, flops=1e30))
    report.save(tmp_path / "loop.json")
    assert "flops=None leaves it out" in failure(report, baseline=tmp_path / "loop.json")
    tz.expect(report, baseline=tmp_path / "loop.json", flops=None, traffic_bytes=None)
    assert "no array operation ran" in failure(nb.tenzr("pass"), kernels=99)
    assert "not all of the code was recorded" in failure(
        nb.tenzr("y = jnp.sin(jnp.cos(jnp.exp(x)))", "--no-time --max-ops 2"), kernels=99
    )


def test_kernels_under_iree_are_unknown(iree):
    assert "kernels: unknown" in failure(tz.explore(jnp.sin, jnp.ones(2), no_time=True, compiler="iree"), kernels=99)


def test_every_part_is_held_to_the_limit(nb):
    report = nb.tenzr(
        "y = x\nfor _ in range(300):\n    y = jnp.sin(y)\nz = jnp.outer(jnp.tile(y, 99), jnp.tile(y, 99))"
    )
    tz.expect(report.parts[0], peak_bytes="10kB")
    assert "line 4: z = jnp.outer" in failure(report, peak_bytes="10kB")


PYTHON_LOOP = "h = a * 2\nfor i in range({}):\n    h = jnp.tanh(h @ a)\nz = h.sum()"


@pytest.mark.parametrize(
    ("cell", "few", "many", "says"),
    [
        (PYTHON_LOOP, 100, 2000, "the loop at line 2 grew from 100 to 2,000 rounds"),
        (PYTHON_LOOP, 5, 5000, "the loop at line 2 now has 5,000 rounds"),
        (PYTHON_LOOP, 2, 4, "`for i in range(2):` → `for i in range(4):`"),
        ("h = a\nfor i in range({}):\n    h = step(h)", 5, 5000, "the loop at line 2 now has 5,000 rounds"),
        ("h = lax.fori_loop(0, {}, lambda i, h: h @ a, a)", 5, 5000, "h @ a, a)) grew from 5 to 5,000 rounds"),
        ("h, _ = lax.scan(lambda h, _: (h @ a, 0), a, length={})", 5, 50, "length=50)) grew from 5 to 50 rounds"),
    ],
    ids=["folded", "across the fold", "unrolled", "jitted step", "fori_loop", "scan"],
)
def test_a_loop_that_grew_fails_its_baseline_by_name(nb, tmp_path, cell, few, many, says):
    nb.run("a = jnp.eye(8) / 2\nstep = jax.jit(lambda h: jnp.tanh(h @ a))")
    short, long = tmp_path / "short.json", tmp_path / "long.json"
    nb.tenzr(cell.format(few)).save(short)
    tz.expect(baseline=short)
    assert not tz.diff(short).changed and str(tz.diff(short)).endswith("No difference.")
    nb.tenzr(cell.format(many)).save(long)
    for report in (tz.last(), long):
        said = failure(report, baseline=short)
        assert says in said and "FLOPs grew" in said and "inputs changed" not in said
        changes = tz.diff(short, report)
        assert changes.changed and "No difference" not in str(changes)
        assert many < 50 or re.search(rf"(?m)^rounds of the loop at line \d .* {many:,} ", str(changes))
    tz.expect(short, baseline=long, peak_bytes=None)


def test_a_limit_counts_every_round(nb):
    nb.run("a = jnp.eye(8) / 2")
    report = nb.tenzr("h = a\nfor i in range(1000):\n    h = h @ a")
    in_all = 1000 * 2 * 8**3
    tz.expect(report, flops=in_all, kernels=1000, peak_bytes=report.counts.peak)
    assert "the loop at line 2 has 1,000 rounds" in failure(report, flops=in_all - 1)
    assert "kernels: 1,000 in all" in failure(report, kernels=999)


def test_rounds_are_compared_where_the_work_is_unknown(nb):
    cell = "y = lax.while_loop(lambda c: c.sum() < 99, lambda c: lax.fori_loop(0, n, lambda i, d: d + 1, c), x)"
    nb.run("n = 5")
    before = nb.tenzr(cell)
    nb.run("n = 500")
    assert "grew from 5 to 500 rounds" in failure(nb.tenzr(cell), baseline=before, flops=None, traffic_bytes=None)


def test_a_diff_covers_every_part(nb):
    cell = "y = x\nfor _ in range(300):\n    y = jnp.sin(y)\nz = y.{}()"
    changes = tz.diff(nb.tenzr(cell.format("sum")), nb.tenzr(cell.format("max")))
    assert changes.changed and re.search(r"(?m)^\+ .*reduce_max", str(changes))


def test_a_file_that_lists_no_loops_is_compared_by_its_totals(nb, tmp_path):
    cell = "y = lax.fori_loop(0, {}, lambda i, v: jnp.sin(v), x)"
    data = nb.tenzr(cell.format(5)).to_dict()
    del data["report"]["loops"]
    (old := tmp_path / "old.json").write_text(json.dumps(data))
    tz.expect(baseline=old)
    assert not tz.diff(old).changed and "rounds of" not in str(tz.diff(old))
    assert "now has 500 rounds" in failure(nb.tenzr(cell.format(500)), baseline=old)


@pytest.mark.parametrize("rest", ["", "z = jnp.cos(x)"], ids=["no program", "a program"])
def test_work_that_was_not_seen_fails_every_budget(nb, tmp_path, monkeypatch, rest):
    whole = nb.tenzr("y = jnp.sin(x)")
    report = nb.tenzr(f"{rest}\n%prun -q y = jnp.exp(x)")
    assert (report.program is None) == (not rest)
    report.save(path := tmp_path / "partial.json")
    for each in (report, path):
        for name in limits.FIGURES:
            assert "not all of the code was recorded" in failure(each, **{name: 1e9})
        left_out = dict.fromkeys(limits.FIGURES)
        assert "not all of the code was recorded" in failure(each, baseline=whole, **left_out)
        assert "unknown in the baseline" in failure(whole, baseline=each)
    for each in (report, tz.load(path)):
        assert "not all of the code was recorded" in str(tz.check(nb.ns["x"], nb.ns["x"], compiles=9, report=each))
    assert not rest or "leave work out" in str(tz.diff(path, report))
    monkeypatch.setenv("TENZR_UPDATE_BASELINES", "1")
    assert "was not written" in failure(report, baseline=tmp_path / "new.json")


@pytest.mark.parametrize("jit", ["jax.jit", "tz.jit"])
def test_compiles_are_those_of_the_users_functions(nb, jit, tmp_path):
    nb.run(f"def double(v):\n    return v * 2\nf = {jit}(double)")
    assert "compiles: 3, over the limit of 1\n    double ×3" in failure(
        nb.tenzr("for n in (31, 32, 33):\n    y = f(jnp.ones(n))"), compiles=1
    )
    (warm := nb.tenzr("y = f(jnp.ones(33))")).save(tmp_path / "warm.json")
    tz.expect(warm, compiles=0)
    tz.expect(nb.tenzr("y = f(jnp.ones(30))"), baseline=tmp_path / "warm.json")
    assert "compiles grew to 2, where the baseline allows 1" in failure(
        nb.tenzr("f(jnp.ones(2))\ny = f(jnp.ones(3))"), baseline=tmp_path / "warm.json"
    )


def test_collectives_name_their_line(nb):
    nb.run("s = jax.device_put(x, jax.NamedSharding(jax.sharding.Mesh(jax.devices('cpu'), 'i'), jax.P('i')))")
    said = failure(nb.tenzr("y = s * 2\nz = y.sum()"), collectives=0)
    assert (
        textwrap.dedent(said.partition("\n")[2])
        == "collectives: 1, over the limit of 0\n  line 2: z = y.sum()   (its share: 1)"
    )


@pytest.mark.parametrize(
    "typed",
    ["50MB", " 50 mb ", "50M", "0.05 GB", "5e7", "50_000_000", "50,000,000", "50\u00a0MB", "50 * 10**6 bytes", 5e7],
)
def test_sizes_as_typed(typed):
    assert limits.read({"peak_bytes": typed, "flops": "2 GFLOPs", "traffic_bytes": "1.5 MiB"}) == {
        "peak_bytes": 5e7,
        "flops": 2e9,
        "traffic_bytes": 1.5 * 2**20,
    }


@pytest.mark.parametrize(
    ("given", "error", "says"),
    [
        ({}, TypeError, "needs a baseline or a limit"),
        ({"kernels": None}, TypeError, "needs a baseline or a limit"),
        ({"kernel": 2}, TypeError, "did you mean kernels"),
        ({"kernels": 2, "tolerance": 0.1}, TypeError, "for a baseline"),
        ({"peak_bytes": "1,500 MB"}, ValueError, "comma is ambiguous"),
        ({"peak_bytes": "50 ms"}, ValueError, "50MB"),
        ({"peak_bytes": float("nan")}, ValueError, "nan"),
        ({"kernels": True}, ValueError, "True"),
        ({"kernels": -1}, ValueError, "-1"),
        ({"baseline": "x.json", "tolerance": 5}, ValueError, 'write "5%"'),
        ({"report": tz.record(), "kernels": 1}, TypeError, r"pass its \.report"),
    ],
)
def test_a_mistake_is_not_a_pass(given, error, says):
    with pytest.raises(error, match=says):
        tz.expect(**given)


LOOPS = {
    "after folding": ("if i == 150: s = (big @ big).sum()", True),
    "before folding": ("if i == 20: s = (big @ big).sum()", True),
    "in the last round": ("if i == 199: s = (big @ big).sum()", True),
    "in a helper": ("s = now_and_then(i)", True),
    "compiled on the way": ("if i == 150: s = jax.jit(lambda a: a @ a)(big)", True),
    "ahead of time": ("if i == 150: s = ahead(big)", True),
    "new keys": ("first, second = jax.random.split(key)", False),
    "only a print": ("if i % 50 == 0: print(i, float(total := y))", False),
    "skipping rounds": ("if i % 7 == 0: continue", False),
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("is_generator", [False, True])
def test_work_that_a_folded_loop_does_now_and_then_fails_a_budget(nb, name, is_generator):
    line, is_uneven = LOOPS[name]
    nb.run(f"""
        big, step = jnp.ones((256, 256)), jax.jit(lambda v: v * 0.5 + 1)
        now_and_then = lambda i: i == 150 and big @ big
        def run(y):
            for i in range(200):
                y = step(y)
                {line}
            {"yield" if is_generator else "return"} y
        start, key, ahead = x.sum(), jax.random.key(0), jax.jit(jnp.sin).lower(big).compile()
    """)
    for _ in range(2):
        report = nb.tenzr("y = next(run(start))" if is_generator else "y = run(start)")
        assert report.repeats == 200
        assert ("made other calls, which this report leaves out" in str(report)) == is_uneven
        with pytest.raises(AssertionError) if is_uneven else contextlib.nullcontext():
            tz.expect(report, flops=1e5)


@pytest.mark.parametrize(
    "cell",
    [
        "for row in rows:\n    y = step(y, row)",
        "for row in rows[:90]: y = step(y, row)",
        "for i, row in enumerate(rows):\n    y = step(y, row)",
        "for key in keys:\n    y = step(y, jax.random.normal(key, (4,)))",
    ],
)
def test_a_loop_over_an_array_is_held_to_its_budget(nb, cell):
    nb.run("rows, keys, y, step = jnp.ones((300, 4)), jax.random.split(jax.random.key(0), 300), x, jax.jit(jnp.add)")
    report = nb.tenzr(cell)
    assert report.repeats == (90 if "90" in cell else 300)
    tz.expect(report, flops=1e6)


def test_a_round_on_new_shapes_fails_a_budget(nb):
    nb.run("square, batches = jax.jit(lambda a: a @ a), [x] * 150 + [jnp.ones((256, 256))] + [x] * 9")
    with pytest.raises(AssertionError, match="other calls"):
        tz.expect(nb.tenzr("for batch in batches:\n    y = square(batch)"), flops=1e5)


@pytest.mark.slow
def test_a_baseline_is_small_and_is_the_same_file_when_written_again(nb, tmp_path, monkeypatch):
    nb.run("@jax.jit\ndef f(v):\n    return jax.nn.softmax(jax.nn.gelu(v * 2.5))")
    cell, written = "y = f(x)\nfor _ in range(100):\n    y = f(y) + 1", []
    monkeypatch.setenv("TENZR_UPDATE_BASELINES", "1")
    for flags, host in (("--budget 50ms", "one"), ("--no-time --show profile", "another")):
        monkeypatch.setattr("platform.node", lambda host=host: host)
        tz.expect(nb.tenzr(cell, flags), baseline=tmp_path / "b.json")
        written.append((tmp_path / "b.json").read_bytes())
    assert written[0] == written[1] and len(written[0]) < 5000
    monkeypatch.delenv("TENZR_UPDATE_BASELINES")
    tz.expect(baseline=tmp_path / "b.json")
    assert "This is a baseline" in str(tz.load(tmp_path / "b.json")) and not tz.diff(tmp_path / "b.json").changed
    nb.tenzr(cell.replace("100", "200"))
    assert "grew from 100 to 200 rounds" in failure(baseline=tmp_path / "b.json")
    assert tz.diff(tmp_path / "b.json").changed and "only the figures" in str(tz.diff(tmp_path / "b.json"))
