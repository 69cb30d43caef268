import base64
import json
import os
import re
import socket
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import tenzr_lab as tz
from tenzr_lab.analysis.costs import kernel_work
from tenzr_lab.analysis.stages import hlo, sharding
from tenzr_lab.program.sites import Locator, Sites
from tests.support.manual import examples
from tests.support.shell import kinds, run_both_ways

SETUP = """
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
mesh = Mesh(jax.devices(), 'i')
a = {'<b>': jax.device_put(jnp.ones((4, 8)), NamedSharding(mesh, P(None, 'i')))}
w = jax.device_put(jnp.ones((8, 3)), NamedSharding(mesh, P('i')))
"""


def test_an_inserted_collective_has_its_bytes_and_line(nb):
    nb.run(SETUP)
    report = nb.tenzr("h = a['<b>'] * 2\ny = h @ w")
    assert report.collectives.values.tolist() == [["all-reduce", "f32[4,3]", 48, True, 2, "y = h @ w"]]
    text = str(report)
    assert "1 collective" in text and re.search(r"w +in +f32\[8,3\] +P\('i',?\) +\[4,3\] +0 \| 1", text)
    view = report.to_html().partition("tz-view-sharding")[2]
    picture = ElementTree.fromstring(base64.b64decode(re.search(r'base64,([^"]*)', view)[1]))
    first = picture.find("{*}g")
    assert [text.text for text in first.findall("{*}text")] == ["a['<b>']: f32[4,8]", "0", "1"]
    assert [(float(tile.get("x")), float(tile.get("y"))) for tile in first.findall("{*}rect")] == [(0, 0), (80, 0)]
    assert "f32[4,4]" in view.partition("The program of each device")[2].partition("tz-view-")[0]


@pytest.mark.jax_at_least(0, 10)
def test_a_written_collective_and_none_at_all(nb):
    nb.run(SETUP)
    written = nb.tenzr("y = jax.shard_map(lambda v: lax.psum(v, 'i'), mesh=mesh, in_specs=P('i'), out_specs=P())(w)")
    assert written.collectives.inserted.tolist() == [False]
    assert "No collective is needed" in str(nb.tenzr("y = w * 2"))
    alone = nb.tenzr("y = x * 2")
    assert alone.collectives.empty and "Sharding" not in str(alone)


def test_arrays_are_shown_where_the_cell_has_them(nb):
    nb.run(SETUP)
    text = str(nb.tenzr("z = x + 1\ny = jax.device_put(z, NamedSharding(mesh, P('i')))"))
    assert re.search(r"z +out +f32\[4\] +one device +\[4\] +0 +P\(.*\) on 0", text)
    assert re.search(r"y +out +f32\[4\] +P\('i',?\) +\[2\] +0 \| 1", text)
    assert "when compiled" not in str(nb.tenzr("y = w * 2"))


# The forms that a GPU and a TPU give their collectives.
BACKGROUND = """HloModule m, num_partitions=2
%all-reduce-scatter.1 (p: f32[8]) -> f32[4] {
  %p = f32[8]{0} parameter(0)
  %whole = f32[8]{0} all-reduce(%p), to_apply=%add
  ROOT %half = f32[4]{0} dynamic-slice(%whole, %id), dynamic_slice_sizes={4}
}
ENTRY %main (x: f32[4]) -> f32[4] {
  %x = f32[4]{0} parameter(0)
  %start = (f32[4]{0}, f32[8]{0}) all-gather-start(%x), dimensions={0}, metadata={op_name="jit(main)/op0/all_gather"}
  %done = f32[8]{0} all-gather-done(%start)
  ROOT %fusion = f32[4]{0} fusion(%done), kind=kCustom, calls=%all-reduce-scatter.1
}
"""


def test_collectives_in_the_background_and_in_a_fusion():
    module = hlo.parse(BACKGROUND)
    found = sharding.of_module(module, Locator(Sites([], [], [], []), []))
    assert [(c.kind, c.bytes, c.inserted) for c in found] == [("all-gather", 32, False), ("reduce-scatter", 16, True)]
    assert module.kernel_count == 2
    assert kernel_work.of_module(module).bytes == 2 * (48 + 48)


@pytest.mark.parametrize("name", ["plugin", "iree"])
def test_other_compilers_refuse_several_devices(nb, request, name):
    request.getfixturevalue(name)
    nb.run(SETUP)
    with pytest.raises(tz.UnsupportedOpError, match="runs on one device"):
        tz.compile(nb.tenzr("y = w * 2").program, compiler=name)


@pytest.mark.jax_at_least(0, 12)
def test_a_pending_sum():
    setup = "mesh = jax.make_mesh((2,), ('i',), axis_types=(jax.sharding.AxisType.Explicit,))"
    cell = "with jax.set_mesh(mesh):\n    _u = jax.device_put(x, jax.P(None, unreduced={'i'}))\n    _v = _u + _u\n    y = jax.reshard(_v, jax.P())"
    plain, recorded, reports = run_both_ways(setup, cell, "y", "--no-time")
    assert plain == recorded and plain[0][2] is type(None)
    assert all(report.agrees and not kinds(report) and "failed with" not in report.to_html() for report in reports)


RANK = """
import functools, json, time
import jax, jax.numpy as jnp
jax.config.update("jax_num_cpu_devices", 1)
from jax._src.lib import _jax
# Gloo would listen on the address of this machine's name.
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
jax.distributed.initialize = functools.partial(jax.distributed.initialize, cluster_detection_method="deactivate")
"""
RANK += examples("sharding.md", "py")[0]
RANK += """
if rank:  # A clock that runs fast must not change how often this rank runs the program.
    clock = time.perf_counter
    time.perf_counter = lambda: 3 * clock()
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), jax.P("i"))
x = jax.make_array_from_process_local_data(sharding, np.arange(4.0, dtype="f4") + 4 * rank)
def f(x):
    return (x * x).sum(), x + 1
report = tz.explore(f, x, budget=0.3)
with tz.record(budget=0.3) as block:
    y = x - x.mean()
row = report.timings.iloc[0]
runs = [int(row.jit_runs), int(row.eager_runs), int(block.report.timings.jit_runs[0])]
notes = [str(note) + note.traceback for note in report.notes + block.report.notes]
total = [float(tz.jit(f)(x)[0]) for _ in range(2)]
print("RESULT", json.dumps([runs, total, report.collectives.kind.tolist(), report.agrees, block.report.agrees, notes, "0 | " in str(report)]))
"""


@pytest.mark.slow
def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
        "env": env | {"JAX_PLATFORMS": "cpu"},
    }
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, str(rank), address], **options) for rank in range(2)]
    try:
        outputs = [rank.communicate(timeout=240)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert all("RESULT" in output for output in outputs), outputs
    first, second = (json.loads(output.partition("RESULT")[2].splitlines()[0]) for output in outputs)
    assert first == second and min(first[0]) >= 1
    assert first[1:] == [[140.0, 140.0], ["all-reduce"], True, True, [], True]
