"""`report.memory`: the compiled peak against XLA's own total, the eager peak against a count by hand."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

import tenzr_lab as tz
from tenzr_lab import units
from tenzr_lab.analysis.costs import compiled_peak, counts, memory
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import buffers, recompiling
from tenzr_lab.api.report import findings_of
from tenzr_lab.compat import arrays
from tenzr_lab.compilers.job import CompilerChoice
from tenzr_lab.pipeline.options import Options
from tenzr_lab.program.program import Convention
from tests.support.pages import HOSTILE, Parsed, text_of
from tests.support.shell import TRANSFORMER, kinds


def of(*shape, dtype="float32", sharding=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def step(h, _):
    return jnp.tanh(h * 1.01), None


def through_time(h, body=step):
    return lax.scan(body, h, None, length=500)[0].sum()


def layers(weights, h):
    for w in weights:
        h = jnp.tanh(h @ w)
    return (h**2).mean()


def attention(q, k, v):
    return jax.nn.softmax(jnp.einsum("hqd,hkd->hqk", q, k)) @ v


A = of(256, 256)
PROGRAMS = {
    "elementwise": (lambda x: x * 2 + 1, of(10**6)),
    "attention": (attention, *[of(4, 256, 32)] * 3),
    "gradient": (jax.grad(layers), [of(64, 64)] * 4, of(2048, 64)),
    "scan": (jax.grad(through_time), of(100, 100)),
    "convolution": (
        lambda x, w: lax.conv(jax.nn.relu(lax.conv(x, w, (1, 1), "SAME")), w, (2, 2), "SAME"),
        of(4, 8, 64, 64),
        of(8, 8, 3, 3),
    ),
    "sort": (lambda p: jnp.sort(p @ p.T, axis=1)[:, 1], of(1000, 8)),
    "lapack": (lambda a: jnp.linalg.solve(a, a.T), A),
    "fft": (lambda a: jnp.abs(jnp.fft.fft2(a)).sum(0), A),
    "branch": (lambda a: lax.cond(a[0, 0] > 0, lambda b: (b @ b) @ b, jnp.sin, a).sum(0), A),
    "embedding": (jax.grad(lambda t, i: (t[i] ** 2).sum()), of(4096, 64), of(512, dtype="int32")),
}


@pytest.fixture
def compiles(monkeypatch):
    """The programs that the workbench compiles outside the cache."""
    found, start = [], CompilerChoice.start
    monkeypatch.setattr(
        CompilerChoice, "start", lambda choice, program: found.append(program) or start(choice, program)
    )
    return found


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_peak_is_within_a_tenth_of_xlas_buffer_total(name):
    report = tz.explore(*PROGRAMS[name])
    files = recompiling.dump_of(findings_of(report).main).files
    text = files.text("buffer-assignment.txt")
    total = sum(map(int, re.findall(r"(?m)^allocation \d+: size (\d+)", text)))
    found = report.memory
    assert found.peak_bytes == pytest.approx(total, rel=0.01)
    assert found.at_peak.bytes.sum() == found.timeline.bytes.max() == pytest.approx(total, rel=0.1)
    large = found.at_peak[found.at_peak.bytes > total / 100]
    assert large.line.notna().all(), large

    own, dumped = buffers.of_compiled(findings_of(report).main.executable.compiled), buffers.of_dump(files)
    assert sorted((b.bytes, b.start, b.end) for b in own.buffers) == sorted(
        (b.bytes, b.start, b.end) for b in dumped.buffers
    )
    ranges = files.text("live-range.txt") or text
    assert [step.name for step in dumped.steps] == re.findall(r"(?m)^ +\d+:([\w.-]+)$", ranges)
    ends = {name: int(end) for name, end in re.findall(r"(?m)^ +([\w.-]+)\{\}:\d+-(\d+)$", ranges)}
    if not re.search(r" (while|conditional)\(", files.hlo):  # There a buffer is several of XLA's values.
        for buffer in (each for each in dumped.buffers if each.writer.is_kernel and each.writer.name in ends):
            # It ends a step sooner if its last reader writes over it.
            assert ends[buffer.writer.name] - buffer.end in (0, 1), buffer


def test_what_a_gradient_keeps_belongs_to_the_line_that_made_it(nb):
    nb.ns.update(through_time=through_time, h=jnp.ones((100, 100)))
    report = nb.tenzr("g = jax.jit(jax.grad(through_time))(h)", "--no-time --show memory")
    top = report.memory.at_peak.iloc[0]
    assert (top.bytes, top["shape"], top["dtype"]) == (20e6, (500, 100, 100), "f32")
    assert (top.kind, top.source) == ("kept for the backward pass", "return jnp.tanh(h * 1.01), None")
    assert report.memory.eager_peak_bytes == pytest.approx(report.memory.peak_bytes, rel=0.01), "it was one call"
    assert "kept for the backward pass" in str(report)
    assert Parsed(report.to_html()).picture("Memory").startswith("<svg")


def test_inputs_outputs_and_constants_are_told_apart():
    table = jnp.sin(jnp.arange(3000.0))
    found = tz.explore(lambda x: lax.sort_key_val(x, table)[1][:500], of(3000)).memory.at_peak
    rows = {(row.kind, row.shape, row.name) for row in found.itertuples()}
    assert rows >= {("constant", (3000,), ""), ("input", (3000,), "x"), ("output", (500,), "result")}


def test_a_program_far_too_large_to_run():
    report = tz.explore(lambda p: jnp.sort(p @ p.T, axis=1)[:, 1], of(400_000, 8))
    assert report.memory.at_peak["shape"][0] == (400_000, 400_000)
    assert min(report.memory.peak_bytes, report.memory.eager_peak_bytes) >= 640e9
    assert re.search(r"peak [0-9.]+ [GT]B\n", str(report))


def test_a_donated_input_is_counted_once():
    program = tz.trace(lambda x: x * 2, of(10**6))
    donating = dataclasses.replace(program, convention=Convention(donated=(0,)))
    for each, expected in ((program, 8e6), (donating, 4e6)):
        part = Part(each, Options().choices[0], executable=tz.compile(each))
        assert counts.peak(part.executable) == pytest.approx(expected, rel=0.01)
        assert memory.analyse(part).at_peak.bytes.sum() == pytest.approx(expected, rel=0.01)


def test_a_sharded_program_is_counted_for_one_device():
    halves = NamedSharding(jax.make_mesh((2,), ("i",)), PartitionSpec("i"))
    report = tz.explore(lambda x: x * 2, of(10**6, sharding=halves))
    assert "peak 4.00 MB per device" in str(report) and "8.00 MB as compiled, on all devices" in text_of(
        report, "fusion"
    )
    assert set(report.memory.at_peak["shape"][:2]) == {(500_000,)}


@pytest.mark.parametrize(
    ("cell", "megabytes"),
    [
        ("y = (v * 2 + 1).sum()", 3),
        ("a = v * 2\nb = a + 1\nc = b * b", 4),
        ("a = v * 2\na = a + 1\na = a * a", 3),
        ("a = v * 2\nb = v * 3\nc = v * 4\ndel a, b, c\ny = v.sum()", 4),
        ("a = v * 2\nb = bump(a)\nc = bump(b)", 2),
        ("y = bump(v)", 1),
    ],
)
def test_the_peak_as_the_cell_ran(nb, compiles, cell, megabytes):
    nb.run("v = jnp.ones(250_000)\nbump = jax.jit(lambda a: a + 1, donate_argnums=0)")
    report = nb.tenzr(cell)
    compiles.clear()
    least = "at least " if "bump" in cell else ""  # A jitted call may have temporaries.
    said = f"{megabytes}.00 MB\n" if cell == "y = bump(v)" else f"{least}{megabytes}.00 MB"
    assert f"peak {said}" in str(report) and not compiles
    assert report.memory.eager_peak_bytes == pytest.approx(megabytes * 1e6, rel=0.01)


def test_the_peak_is_a_lower_bound_until_a_calls_temporaries_are_known(nb):
    nb.run("v = jnp.ones(500)\nspread = jax.jit(lambda a: jnp.sort(a[:, None] - a)[:, 1])")
    report = nb.tenzr("y = spread(v) + 1")
    assert "peak at least 6.00 kB as it ran" in str(report)
    assert report.memory.eager_peak_bytes > 1e6
    assert f"peak {units.size(report.memory.eager_peak_bytes)}\n" in str(report)
    alone = nb.tenzr("y = spread(v)")
    assert f"peak {units.size(alone.counts.peak)}\n" in str(alone) and alone.counts.peak > 1e6


@pytest.mark.parametrize(
    ("start", "turn", "least", "most"),
    [
        ("v", "kept.append(v := bump(v))", 15e6, 20.2e6),
        ("halves", "kept.append(v := bump(v)); v.addressable_shards", 15e6, 20.2e6),
        ("v", "kept.append(jax.device_put(big, big.device)); v = bump(v)", 0.2e6, 0.6e6),
        ("v", "v = bump(v)", 0.2e6, 0.2e6),
    ],
)
def test_what_a_folded_loop_piles_up_counts_for_the_peak(nb, start, turn, least, most):
    nb.run("""
        v, big, bump = jnp.ones(25_000), jnp.ones(25_000), jax.jit(lambda a: a + 1)
        halves = jax.device_put(v, jax.NamedSharding(jax.make_mesh((2,), ("i",)), jax.sharding.PartitionSpec("i")))
    """)
    report = nb.tenzr(f"kept, v = [], {start}\nfor _ in range(200):\n    {turn}\ndel kept")
    text, peak = str(report), report.memory.eager_peak_bytes
    assert least <= peak <= most and f"peak at least {units.size(peak)}" in text


def test_the_peak_of_a_cell_with_a_loop_may_be_in_any_part(nb):
    nb.run("v = jnp.ones(250_000)")
    cell = "y = x * (v * 2 + 1).sum()\nfor _ in range(100):\n    y = jnp.sin(y)"
    report = nb.tenzr(cell, "--no-time --show memory")
    assert report.memory.peak_bytes < 100
    assert report.memory.eager_peak_bytes == pytest.approx(3e6, rel=0.01)
    assert "As the code ran: at least 3.00 MB" in str(report)


@pytest.mark.parametrize("cell", ["y = spread(v)", "y = spread(v) + 1"])
def test_memory_compiles_nothing_and_a_hit_works_nothing_out_again(nb, compiles, monkeypatch, cell):
    nb.run("v = jnp.ones(500)\n@jax.jit\ndef spread(a):\n    gaps = a[:, None] - a\n    return jnp.sort(gaps)[:, 1]")
    report = nb.tenzr(cell)
    compiles.clear()
    for table in (report.memory.at_peak, report.memory.eager_at_peak):
        assert (table["shape"][0], table.function[0]) == ((500, 500), "spread")
    assert report.memory.is_whole and not compiles

    with monkeypatch.context() as patch:
        patch.setattr(compiled_peak, "_usage", None)
        again = nb.tenzr(f"{cell}  # again", "--no-time --show memory").memory
    assert again.at_peak.bytes.tolist() == report.memory.at_peak.bytes.tolist()
    assert again.at_peak.query("kind == 'input'").source.tolist() == [f"{cell}  # again"]
    renamed = nb.tenzr(f"u = v\ndel v\n{cell.replace('y', 'z')}".replace("(v)", "(u)")).memory.at_peak
    assert renamed.query("kind == 'input'").line.tolist() == [3]


def test_a_compiler_that_tells_of_its_buffers_only_in_a_dump(plugin):
    report = tz.explore(*PROGRAMS["sort"], compiler="plugin")
    assert report.memory.at_peak["shape"][0] == (1000, 1000)


@pytest.mark.slow
def test_a_training_step_names_its_largest_arrays(nb):
    nb.run(TRANSFORMER.replace("LAYERS", "2").replace("(8, 16)", "(512, 16)"))
    found = nb.tenzr("g = jax.jit(jax.grad(loss))(params, tokens)").memory.at_peak
    assert found["shape"][0] == (512, 512)
    assert "softmax" in found.source[0]
    assert "kept for the backward pass" in set(found.kind[:6])


def test_names_stay_text():
    report = tz.explore(lambda data: data[HOSTILE[:30]] * 2, {HOSTILE[:30]: of(1000)}, show="memory")
    assert HOSTILE[:16] in Parsed(report.to_html()).text
    assert HOSTILE[:13] not in report.to_html()


def test_a_compiler_that_tells_nothing_of_memory(iree):
    report = tz.explore(jnp.sin, jnp.ones(4), compiler="iree", no_time=True, show="memory")
    assert math.isnan(report.memory.peak_bytes)
    assert report.memory.at_peak.empty
    assert "does not say" in str(report)


# No machine has an address space this large, so each allocation fails at once.
HUGE = "f32[20000000,20000000]"


@pytest.mark.parametrize(
    ("cell", "line"),
    [
        ("y = x + 1\nz = jnp.ones((20_000_000, 20_000_000))", 2),
        ("d = v[:, None] * v\ne = d + 1\nprint(e.sum())", 1),
        ("y = x + 1\nd = nearest(v)\nprint(d[0])", 2),
    ],
)
def test_a_note_follows_the_traceback_when_memory_runs_out(nb, cell, line):
    nb.run("v = jnp.ones(20_000_000, 'float32')\nnearest = jax.jit(lambda a: jnp.sort(a[:, None] * a)[:, 1])")
    plain, recorded = nb.attempt(cell), nb.attempt(f"%%tenzr\n{cell}")
    assert (type(recorded.error), str(recorded.error)) == (type(plain.error), str(plain.error))
    assert not hasattr(recorded.error, "__notes__") or recorded.error.__notes__ == plain.error.__notes__
    (note,) = tz.last().notes
    assert (note.kind, note.line) == ("memory", line), note.traceback
    assert note.fields["arrays"][0].startswith(HUGE)
    assert recorded.out.index("Out of memory") < recorded.out.index("the memory ran out")
    assert "the memory ran out" not in nb.attempt("1").out


def test_the_note_also_comes_when_the_cell_did_not_wait_for_the_result(nb):
    nb.run("v = jnp.ones(20_000_000)")
    nb.attempt("%%tenzr -q\nd = v[:, None] * v")
    assert kinds(tz.last()) == {"memory"}
    with pytest.raises(jax.errors.JaxRuntimeError, match="Out of memory"):
        arrays.to_host(nb.ns["d"])


def test_the_note_names_what_a_long_loop_piled_up(nb):
    cell = (
        "kept = []\nfor i in range(100):\n    kept.append(v + 1)\n    z = jnp.ones((1 if i < 99 else 20_000_000,) * 2)"
        ".block_until_ready()"
    )
    nb.run("v = jnp.ones(250_001)")
    assert "Out of memory" in str(nb.attempt(f"%%tenzr\n{cell}").error)
    (note,) = tz.last().notes
    assert (note.kind, note.line) == ("memory", 4), note.traceback
    assert "× f32[250001]" in note.message


def test_other_errors_get_no_report(nb):
    before = tz.last()
    assert isinstance(nb.attempt("%%tenzr\ny = x + 1\nint('z')").error, ValueError)
    assert tz.last() is before


def test_the_peak_of_code_that_donates_counts_the_buffer_once(nb):
    nb.run("give = jax.jit(lambda v: v * 0.5, donate_argnums=0)\nstate = jnp.ones(10**6)")
    untimed = nb.tenzr("state = give(state)")
    assert "peak 4.00 MB\n" in str(untimed)
    assert "4.00 MB as it ran\n" in str(nb.tenzr("state = give(state)\nfirst = state[0]")), "compiled, it is unknown"
    explored = [
        tz.explore(nb.ns["give"], given, no_time=True)
        for given in (jnp.ones(10**6), jax.ShapeDtypeStruct((10**6,), "float32"))
    ]
    for report in (untimed, *explored):
        assert report.counts.peak == report.memory.peak_bytes == pytest.approx(4e6, abs=100)
        assert report.memory.eager_peak_bytes == pytest.approx(4e6, abs=100)
        assert "peak 4.00 MB\n" in str(report)
        tz.expect(report, peak_bytes="5MB")
    assert "peak 4.00 MB\n" in str(nb.tenzr("state = give(state)", "--budget 200ms"))


def test_an_array_inside_a_library_kernel_is_named_beside_the_peak():
    def attention(q, k, v):
        scores = q @ k.T
        return jax.nn.softmax(scores / 8) @ v

    report = tz.explore(attention, *[jax.ShapeDtypeStruct((10_000, 64), "float32")] * 3, show="memory")
    assert report.counts.peak + report.counts.library_bytes >= 400e6 and not report.notes
    assert "3 × f32[10000,64]" in str(report)
    with pytest.raises(AssertionError, match="over the limit"):
        tz.expect(report, peak_bytes="100MB")
    if report.counts.peak < 400e6:  # As on a CPU since jax 0.10.
        assert "peak at least " in str(report) and "leaves out an array of 400 MB" in str(report)
        assert report.memory.in_library.source.text == "scores = q @ k.T"


@pytest.mark.parametrize("cell", ["y = jnp.sort(big * 2) + 1", "y = spread(big) + 1", "big = give(big)"])
def test_the_memory_tab_is_filled_unasked_and_compiles_nothing(nb, compiles, cell):
    nb.run("""
        big, give = jnp.ones(500), jax.jit(lambda v: v * 0.5, donate_argnums=0)
        spread = jax.jit(lambda a: jnp.sort(a[:, None] - a)[:, 1])
    """)
    report = nb.tenzr(cell)
    compiles.clear()
    text = text_of(report, "memory")
    assert not compiles and re.search(r"As the code ran: .*\n.*f32\[500\] ", text)
    assert ("--show memory" in text) or "at least" not in text


def test_the_memory_tab_of_a_hit_is_of_this_run(nb):
    nb.run("big = jnp.ones(250_000)")
    cell = "a = big * 2\nb = a + 1\nif drop: del a\nc = b * b\nif not drop: del a\ndel b"
    peaks = []
    for drop in (True, False):
        nb.run(f"drop = {drop}")
        peaks += re.findall(r"As the code ran: (\S+ MB)", Parsed(nb.tenzr(cell).to_html()).text)[:1]
    assert tz.last().lookup.hit and peaks == ["3.00 MB", "4.00 MB"]
