"""Counts and attribution are exact, so they are tested on real profiles. Times are tested on events that are given."""

import dataclasses
import math
import xml.etree.ElementTree as ET

import jax
import jax.numpy as jnp
import pytest

import tenzr_lab as tz
from tenzr_lab import units
from tenzr_lab.analysis.costs.profile import _Step
from tenzr_lab.analysis.stages import hlo
from tenzr_lab.api.report import findings_of
from tenzr_lab.compat import profiling
from tenzr_lab.compat.profiling import Span
from tenzr_lab.timing import kernels
from tenzr_lab.timing.machine import Machine
from tenzr_lab.views import memory as memory_view
from tenzr_lab.views import profile as view
from tenzr_lab.views.page import Links
from tests.support import need

PROFILE = "--no-time --budget 50ms --show profile"
ROOFS = Machine("test", {"float32": 1e11}, 1e10, 5e10, 2e9, 5e-6, 1e-7, "")


def profile_of(report):
    return findings_of(report).main.results["profile"]


def test_lines_get_their_own_flops_and_the_rows_add_up(nb, capfd):
    nb.run("a = jnp.ones((96, 96))")
    report = nb.tenzr("b = a + 1\nc = b * b * 3\nd = c @ a\ndel b, c", PROFILE)
    spots = report.hotspots()
    assert dict(zip(spots.source, spots.flops, strict=True)) == {
        "b = a + 1": 96**2,
        "c = b * b * 3": 2 * 96**2,
        "d = c @ a": 2 * 96**3,
    }
    first, second = (spots[spots.line == line].seconds.item() for line in (1, 2))
    assert second == pytest.approx(2 * first), "one kernel, shared by the work of its lines"
    assert spots.seconds.is_monotonic_decreasing and spots.share.sum() == pytest.approx(1)
    assert spots.seconds.sum() == pytest.approx(report.profile.time_s.sum())
    assert spots.seconds.sum() <= profile_of(report).call_seconds * 1.001
    assert spots.bytes.sum() == pytest.approx(5 * 4 * 96**2)
    assert list(report.profile.columns) == ["kernel", "time_s", "share", "launches", "lines", "source"]
    assert report.hotspots(" Functions").function.tolist() == ["(top level)"]
    with pytest.raises(ValueError, match="'line', 'function' or 'scope', not by 'op'"):
        report.hotspots("op")
    assert capfd.readouterr().err == ""


def test_without_the_flag_the_tab_and_the_error_say_how_to_get_them(nb):
    report = nb.tenzr("y = x + 1", "--no-time")
    assert "Add --show profile" in report.to_html()
    with pytest.raises(tz.TenzrError, match="add --show profile"):
        report.hotspots()
    with pytest.raises(tz.TenzrError, match="notes say why"):
        tz.explore(jnp.sin, jax.ShapeDtypeStruct((3,), "float32"), show="profile").hotspots()


@pytest.mark.parametrize("wrap", ["", "jax.jit"])
def test_one_line_is_told_apart_by_scope_and_by_direction(nb, wrap):
    nb.run(
        "def layer(h, w, name):\n    with jax.named_scope(name):\n        return h @ w\n"
        "def loss(ws, h):\n    return jnp.sin(layer(layer(h, ws[0], '<in & out>'), ws[1], 'last')).sum()\n"
        f"ws, h, gradient = [jnp.ones((32, 64)), jnp.ones((64, 128))], jnp.ones((16, 32)), {wrap}(jax.grad(loss))"
    )
    report = nb.tenzr("g = gradient(ws, h)", PROFILE)
    spots = report.hotspots("scope").set_index("scope")
    assert spots.flops["<in & out>"] == 2 * (2 * 16 * 32 * 64) and spots.flops["last"] == 3 * (2 * 16 * 64 * 128)
    costs = [cost for kernel in profile_of(report).kernels for cost in kernel.costs if cost.origin.scope == "last"]
    assert sum(cost.flops for cost in costs if cost.origin.is_backward) == 2 * (2 * 16 * 64 * 128)
    assert (spots.forward_s + spots.backward_s).tolist() == pytest.approx(spots.seconds.tolist())
    assert set(report.hotspots("function").function) == {"layer", "loss"}

    # With equal times, what is drawn does not depend on the clock.
    even = [dataclasses.replace(kernel, seconds=1e-3) for kernel in profile_of(report).kernels]
    shown = view.content(dataclasses.replace(profile_of(report), kernels=even), Links(())).with_pictures()
    assert any(text.startswith("<in & out>") for text in ET.fromstring(shown.svg).itertext())
    assert "return h @ w" in "".join(ET.fromstring(shown.sections[0].content.svg).itertext())


def test_a_hit_shows_the_scopes_of_this_program(nb):
    cell = "def f(v):\n    with jax.named_scope('{}'):\n        return v @ v\ny = jax.jit(f)(a)"
    nb.run("a = jnp.ones((48, 48))")
    nb.tenzr(cell.format("old"), PROFILE)
    report = nb.tenzr(cell.format("new"), PROFILE)
    assert report.lookup.hit and report.hotspots("scope").scope.tolist() == ["new"]


MODELS = {
    "flax.linen": """
import flax.linen as nn
Dense = functools.partial(nn.Dense, kernel_init=nn.initializers.ones, bias_init=nn.initializers.ones)
class Block(nn.Module):
    @nn.compact
    def __call__(self, h):
        return Dense(8, name="down")(Dense(64, name="up")(h))
params = jax.jit(Block().init)(jax.random.key(0), jnp.ones((1, 32)))
model = lambda h: Block().apply(params, h)
""",
    "flax.nnx": """
from flax import nnx
class Block(nnx.Module):
    def __init__(self):
        ones = dict(kernel_init=nnx.initializers.ones, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        self.up, self.down = nnx.Linear(32, 64, **ones), nnx.Linear(64, 8, **ones)
    def __call__(self, h):
        return self.down(self.up(h))
model = Block()
""",
    "equinox": """
import equinox as eqx
class Block(eqx.Module):
    up: eqx.nn.Linear
    down: eqx.nn.Linear
    def __call__(self, h):
        return self.down(self.up(h))
make = lambda key: Block(eqx.nn.Linear(32, 64, key=key), eqx.nn.Linear(64, 8, key=key))
shapes = jax.eval_shape(make, jax.random.key(0))
model = jax.vmap(jax.tree.map(lambda leaf: jax.device_put(np.full(leaf.shape, 2, "f4")), shapes))
""",
}


@pytest.mark.parametrize("library", MODELS)
def test_modules_go_by_their_path_and_a_library_line_by_its_file(nb, library):
    need(library)
    nb.run(MODELS[library] + "h, jitted = jnp.ones((16, 32)), jax.jit(lambda h: model(h))")
    for call in ("model", "jitted"):
        report = nb.tenzr(f"y = {call}(h)", PROFILE)
        for by in ("function", "scope"):
            flops = report.hotspots(by).set_index(by).flops
            assert (flops["Block/up"], flops["Block/down"]) == (16 * 64 * 65, 16 * 8 * 129)
        top = report.hotspots().sort_values("flops").iloc[-1]
        assert "down" in top.source and top.library.startswith(library.replace(".", "/")) and top.scope == "Block"


LAYERS = """
import equinox as eqx
class Layer(eqx.Module):
    w: jax.Array
    def __call__(self, h):
        return jnp.tanh(h @ self.w)
class Net(eqx.Module):
    layers: list
    heads: dict
    def __call__(self, h):
        for layer in self.layers:
            h = wrap(layer)(h)
        return sum(head(h) for head in self.heads.values())
def make():
    return Layer(jax.device_put(np.random.rand(32, 32).astype("f4")))
def loss(net, h):
    return net(h).sum()
net, h = Net([make(), make(), make()], {"a": make(), "b": make()}), jnp.ones((16, 32))
wrap = lambda layer: layer
"""
PRODUCT = 2 * 16 * 32 * 32


def products(report):
    """How many matrix products each module makes by itself."""
    spots = report.hotspots("function")
    return {name: flops // PRODUCT for name, flops in zip(spots.function, spots.flops, strict=True) if flops >= PRODUCT}


@pytest.mark.parametrize(
    ("setup", "in_layers"),
    [
        ("slope = jax.grad(loss)", (2, 3, 3)),
        ("slope = eqx.filter_jit(eqx.filter_grad(loss))\nslope(net, h)", (2, 3, 3)),
        ("slope = jax.jit(jax.grad(loss, 1))", (2, 2, 2)),
        ("slope, wrap = jax.jit(jax.grad(loss)), eqx.filter_checkpoint", (2, 3, 3)),
        ("slope = jax.jit(jax.grad(loss))\nnet.layers[1] = Layer(net.layers[0].w)", (2, 3, 3)),
    ],
)
def test_blocks_of_equal_shapes_do_not_merge(nb, setup, in_layers):
    need("equinox")
    nb.run(LAYERS + setup)
    report = nb.tenzr("g = slope(net, h)", PROFILE)
    # Some versions of XLA merge what a checkpoint recomputes with the forward pass.
    again = 1 if "checkpoint" in setup and sum(products(report).values()) > 14 else 0
    layers = {f"Net/layers[{index}]": count + again for index, count in enumerate(in_layers)}
    assert products(report) == layers | dict.fromkeys(("Net/heads['a']", "Net/heads['b']"), in_layers[1])
    spots = report.hotspots("function").set_index("function")
    assert spots.total_s["Net"] == pytest.approx(spots.seconds[spots.index.str.startswith("Net")].sum())
    assert spots.total_s["Net/layers[1]"] == spots.seconds["Net/layers[1]"] > spots.backward_s["Net/layers[1]"] > 0


def test_a_module_whose_instance_is_unknown_goes_by_its_class(nb):
    need("equinox")
    nb.run(LAYERS + "net.layers[1] = Layer(net.layers[0].w)\nforward = eqx.filter_jit(loss)")
    found = products(nb.tenzr("y = forward(net, h)", PROFILE))
    assert found == {"Net/Layer": 2, "Net/layers[2]": 1, "Net/heads['a']": 1, "Net/heads['b']": 1}


def test_plain_classes_that_are_closed_over_are_named_in_a_scan(nb):
    nb.run("""
class Cell:
    def __init__(self):
        self.w = jax.device_put(np.random.rand(32, 32).astype("f4"))
    def forward(self, h):
        return jnp.tanh(h @ self.w)
class Chain:
    def __init__(self):
        self.cells = [Cell(), Cell()]
    def forward(self, h):
        def step(h, _):
            for cell in self.cells:
                h = cell.forward(h)
            return h, None
        return lax.scan(step, h, length=3)[0]
chain, h = Chain(), jnp.ones((16, 32))
forward = jax.jit(chain.forward)
""")
    assert products(nb.tenzr("y = forward(h)", PROFILE)) == {"Chain/cells[0]": 3, "Chain/cells[1]": 3}


@pytest.mark.nnx
def test_nnx_layers_are_named_under_its_own_jit(nb):
    need("flax.nnx")
    nb.run("""
from flax import nnx
ones = dict(kernel_init=nnx.initializers.ones, use_bias=False, rngs=nnx.Rngs(0))
net, h = nnx.Sequential(*(nnx.Linear(32, 32, **ones) for _ in range(2))), jnp.ones((16, 32))
slope = nnx.jit(nnx.grad(lambda net, h: (net(h) ** 2).sum()))
""")
    assert products(nb.tenzr("g = slope(net, h)", PROFILE)) == {"Sequential/layers[0]": 2, "Sequential/layers[1]": 3}


def test_linen_blocks_keep_their_path_in_methods_and_checkpoints_and_both_tabs_show_the_tree(nb):
    need("flax.linen")
    nb.run("""
import flax.linen as nn
class Net(nn.Module):
    def setup(self):
        self.blocks = [nn.remat(nn.Dense)(32, use_bias=False, kernel_init=nn.initializers.ones) for _ in range(2)]
    def encode(self, h):
        return self.blocks[1](self.blocks[0](h))
    def __call__(self, h):
        return (self.encode(h) ** 2).sum()
h = jnp.ones((16, 32))
params, slope = jax.jit(Net().init)(jax.random.key(0), h), jax.jit(jax.grad(Net().apply))
""")
    report = nb.tenzr("g = slope(params, h)", f"{PROFILE} --show memory")
    assert products(report) == {"Net/blocks_0": 2, "Net/blocks_1": 3}
    even = [dataclasses.replace(kernel, seconds=1e-3) for kernel in profile_of(report).kernels]
    tree = view.content(dataclasses.replace(profile_of(report), kernels=even), Links(())).tables[0]
    assert tree.header[-1] == "weights"
    assert {row[0]: row[-1] for row in tree.rows} == {
        "Net": "8.19 kB",
        "· blocks_0": "4.10 kB",
        "· blocks_1": "4.10 kB",
    }
    arrays = report.memory.at_peak
    tree = memory_view.content(report.memory, Links(())).tables[0]
    inside = units.size(arrays.bytes[arrays.function.str.startswith("Net")].sum())
    assert {row[0]: row[2] for row in tree.rows}["Net"] == inside and "· blocks_1" in report.to_html()


def test_a_tree_opens_the_costly_modules_and_counts_the_rows_that_it_leaves_out():
    shares = {"Net": 1.0, "Net/wide": 0.7, "Net/wide/up": 0.6, "Net/b0/up": 0.02} | {
        f"Net/b{i}": 0.03 for i in range(10)
    }
    names = [name for _, name in view.outline(shares)]
    assert names == ["Net", "· wide", "· · up", *(f"· b{i}" for i in range(7)), "· and 3 more"]


def test_while_loops_have_their_rounds(nb):
    nb.run("def halve(v):\n    return lax.while_loop(lambda v: v[0] > 1, lambda v: v / 2, v)")
    nb.run("a, n = jnp.full(3, 1024.0), jnp.int32(7)\nm = jnp.eye(64)")
    for before in ("", "# The same loops are a hit, on other lines.\n"):
        report = nb.tenzr(f"{before}b = halve(a)\nc = lax.while_loop(lambda v: v[0] < 50, lambda v: v + 7, b)", PROFILE)
        loops = [(str(origin.source), rounds) for origin, rounds in profile_of(report).loops]
        assert loops == [("halve, line 2", 10), (f"line {2 + bool(before)}", 7)] and "rounds in one call" in str(report)
    report = nb.tenzr("d = lax.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, c[1] @ m), (0, m))", PROFILE)
    assert [loop.rounds for loop in profile_of(report).loops] == [7]

    for launches, each, is_said in (
        (5000, 1e-6, True),
        (math.nan, 1e-6, True),
        (100, 1e-6, False),
        (5000, 1e-4, False),
    ):
        kernel = dataclasses.replace(
            profile_of(report).kernels[0], seconds=5e-3, launches=launches, launch_seconds=each
        )
        caption = view.content(dataclasses.replace(profile_of(report), kernels=[kernel]), Links(())).caption
        assert ("about 5,000 launches of tiny kernels" in caption) == is_said


def test_an_interpreted_pallas_kernel_is_named(nb):
    nb.run("from jax.experimental import pallas as pl\ndef double(x, out):\n    out[...] = x[...] * 2")
    cell = "y = pl.pallas_call(double, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)"
    assert "The Pallas kernel (line 1) is only interpreted" in str(nb.tenzr(cell, PROFILE))


def test_what_xla_adds_or_rewrites_has_a_line(nb):
    nb.run("a = jnp.ones((64, 64))")
    report = nb.tenzr("b = a.at[3].set(0)\nc = jnp.cumsum(a, 1)\nd = jnp.linalg.cholesky(a + jnp.eye(64))", PROFILE)
    assert set(report.hotspots().line) == {1, 2, 3} and all(report.profile.lines)
    nb.run("def power(m):\n    return lax.scan(lambda h, _: (h @ m, None), m, length=9)[0]")
    kernels = nb.tenzr("e = power(a)", PROFILE).profile
    copies = kernels[kernels.kernel.str.contains("copy")]
    assert set(copies.source) == {"power, line 2"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "loop", ["lax.scan(step, a, length=20_000)[0]", "lax.while_loop(lambda c: c[0] < n, counted, (0, a))"]
)
def test_a_long_loop_is_sampled_in_windows(nb, monkeypatch, loop):
    sizes, capture = [], profiling.capture
    monkeypatch.setattr(profiling, "capture", lambda *given: sizes.append(given[0]) or capture(*given))
    nb.run("a, n = jnp.eye(32), jnp.int32(20_000)\ndef step(h, _=None):\n    return jnp.tanh(h @ a), None")
    nb.run("counted = lambda c: (c[0] + 1, step(c[1])[0])")
    report = nb.tenzr(f"y = {loop}", "--no-time --budget 2s --show profile")
    found, spots = profile_of(report), report.hotspots().set_index("function")
    assert found.windows and "short windows" in str(report)
    assert all(work.func.__name__ == "sleep" for work in sizes), "no whole call is traced"
    assert found.seconds == pytest.approx(found.call_seconds)
    assert spots.bound["step"] is not None
    assert spots.flops["step"] == pytest.approx(20_000 * 65 * 32**2 if "scan" in loop else math.nan, nan_ok=True)


def test_another_trace_is_left_alone_and_named(nb, tmp_path):
    with jax.profiler.trace(tmp_path):
        report = tz.explore(jnp.sin, jnp.ones(3), show="profile", no_time=True)
    assert "jax.profiler is tracing already" in report.notes[0].message and list(tmp_path.rglob("*.xplane.pb"))


def test_too_few_samples_say_so_and_a_diff_compares_lines(nb):
    nb.run("a = jnp.ones((64, 64))")
    old, new = (nb.tenzr(f"b = a @ a\n{line}", PROFILE) for line in ("c = jnp.sort(b)", "c = b.max()"))
    text = str(tz.diff(old, new))
    assert all(line in text for line in ("b = a @ a", "c = jnp.sort(b)", "c = b.max()", "gone", "new"))
    single = [dataclasses.replace(kernel, samples=kernel.samples[:1]) for kernel in profile_of(old).kernels]
    found = dataclasses.replace(profile_of(old), kernels=single, samples=1)
    for of_peak in (0.5, 2.0):
        faster = dataclasses.replace(found, kernels=[dataclasses.replace(k, of_peak=of_peak) for k in single])
        assert ("beat the measured limits" in view.content(faster, Links(())).caption) == (of_peak > 1)
    assert "cannot be trusted" in view.content(found, Links(())).caption and found.hotspots("line").spread.isna().all()


@pytest.mark.parametrize(
    ("function", "shape", "seconds", "expected"),
    [
        (lambda a: a @ a, (500, 500), 5e-3, ("compute", 0.5)),
        (lambda a: a + 1, (10**6,), 1.6e-3, ("memory", 0.5)),
        (lambda a: a + 1, (10**5,), 32e-6, ("memory", 0.5)),  # In the cache.
        (lambda a: a + 1, (10**7,), 80e-3, ("memory", 0.5)),  # Into new memory.
        (lambda a: a + 1, (4,), 10.2e-6, ("overhead", 0.5)),
    ],
)
def test_a_kernel_is_held_against_its_tightest_limit(function, shape, seconds, expected):
    module = hlo.of_executable(tz.compile(tz.trace(function, jax.ShapeDtypeStruct(shape, "float32"))))
    (kernel,) = (step for step in module.scheduled() if step.is_kernel)
    assert _Step.of(module, kernel).limit(ROOFS, seconds, ROOFS.launch_s) == pytest.approx(expected)


def test_the_machine_is_measured_once_and_leaves_no_trace(cache):
    with tz.watch() as watching:
        first = tz.machine()
    assert first == tz.machine("cpu") == tz.machine(jax.devices()[0]) and not len(cache) and watching.table().empty
    assert first.flops["f32"] == first.flops[jnp.float32] == first.flops["float32"] > 0
    assert first.cache_bandwidth >= first.bandwidth >= first.allocating_bandwidth > 0 < first.launch_s
    assert "FLOP/s" in repr(first) and first.method in repr(first)
    with pytest.raises(KeyError, match="float32, bfloat16, float16"):
        first.flops["int8"]
    with pytest.raises(TypeError, match=r"jax\.devices"):
        tz.machine(0)


def test_kernels_that_overlap_share_the_time_and_one_that_waits_gets_little():
    spans = [Span(0, 1e9, 1e9, "a"), Span(0, 1e9, 1e9, "b"), Span(2e9, 2e9, 3e9, "large"), Span(2e9, 2e9, 3e9, "small")]
    seconds = kernels._divide(spans, {"a": 1, "b": 9, "large": 99, "small": 1})
    assert seconds == pytest.approx({"a": 0.5, "b": 0.5, "large": 0.99, "small": 0.01})


def test_a_disturbed_sample_does_not_count_and_the_profilers_cost_comes_off_by_launches():
    seconds = [{"dot": 0.010, "tiny": 0.003}] * 3 + [{"dot": 0.010, "tiny": 0.5}] * 2
    samples = kernels.Samples(seconds, {"dot": 1, "tiny": 2000}, 0.011, False)
    assert kernels.reconciled(samples) == pytest.approx({"dot": 0.010, "tiny": 0.001}, rel=0.01)


def test_an_empty_window_goes_to_a_long_kernel_unless_it_is_in_the_middle_of_a_loop():
    subject = kernels.ProfiledModule(print, "", 1, {"dot": 0.01, "step": 1e-7}, {"dot": 1, "step": 10**6}, {}, True)
    windows = [{}, {}, {"step": 1.0}, {}, {"step": 1.0}]
    assert kernels._with_long_kernels(subject, windows) == [{"dot": 1}] * 2 + [{"step": 1}] * 2


def xspace(**planes):
    """A trace in the profiler's own format. Each event is a name, a start and a length in ns, and statistics."""
    text = []
    for plane, (line, events) in planes.items():
        keys = sorted({key for *_, stats in events for key in stats})
        text.append(f'planes {{ name: "{plane}" lines {{ name: "{line}"')
        for number, (_, start, length, stats) in enumerate(events, 1):
            text.append(f"events {{ metadata_id: {number} offset_ps: {start}000 duration_ps: {length}000")
            text += [f'stats {{ metadata_id: {keys.index(key) + 1} str_value: "{stats[key]}" }}' for key in stats]
            text.append("}")
        text.append("}")
        for kind, names in (("event", [event[0] for event in events]), ("stat", keys)):
            text += [f'{kind}_metadata {{ key: {n} value {{ id: {n} name: "{v}" }} }}' for n, v in enumerate(names, 1)]
        text.append("}")
    return jax.profiler.ProfileData.text_proto_to_serialized_xspace(" ".join(text))


def test_a_gpus_events_are_put_in_their_calls_without_a_run_id():
    def stats(launch, op="fusion.1", module="jit_main", **more):
        return {"correlation_id": launch, "hlo_op": op, "hlo_module": module, **more}

    host = [("tenzr sample", 100, 100, {}), ("cuLaunchKernel", 110, 5, stats(1))]
    host += [("tenzr sample", 200, 100, {}), ("cuLaunchKernel", 201, 5, stats(2)), ("cuGraphLaunch", 240, 5, stats(4))]
    device = [("fusion_1", 120, 30, stats(1)), ("fusion_1", 198, 40, stats(2))]  # Its clock is a little ahead.
    device += [("fusion_1", 240, 9, stats(3, module="other")), ("gemm", 250, 9, stats(4, "call.2", cuda_graph_id=7))]
    captured = xspace(**{"/host:CPU": ("python", host), "/device:GPU:0": ("Stream #13(Compute)", device)})
    samples = profiling.read(captured, "jit_main", {"fusion.1", "call.2"})
    assert [[(span.name, span.end - span.start) for span in sample.spans] for sample in samples] == [
        [("fusion.1", 30)],
        [("fusion.1", 40), ("command_buffer", 9)],
    ]


def test_a_tpus_events_go_by_the_instructions_text():
    device = ("XLA Ops", [("%fusion.1 = f32[8]{0} fusion(%a)", 120, 30, {})])
    captured = xspace(**{"/host:CPU": ("python", [("tenzr sample", 100, 100, {})]), "/device:TPU:0": device})
    assert profiling.read(captured, "jit_main", {"fusion.1"})[0].spans == [Span(120, 150, 150, "fusion.1")]


def test_hidden_kernels_are_profiled_in_a_copy_without_command_buffers(nb, monkeypatch, cache):
    first = iter([True, True])
    monkeypatch.setattr(kernels, "_has_hidden", lambda _: next(first, False))
    report = nb.tenzr("y = jnp.sort(x)", "--no-time --budget 2s --show profile")
    assert "without command buffers" in str(report) and "are missing" not in str(report)
    assert report.hotspots().source.tolist() == ["y = jnp.sort(x)"] and len(cache) == 1
