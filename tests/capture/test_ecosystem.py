"""Libraries, meshes and mutable state: the same as a plain cell, and recorded."""

import re

import pytest

from tests.support.shell import kinds, names, run_both_ways

pytestmark = pytest.mark.slow

MESH = """
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
mesh = Mesh(jax.devices(), 'i')
explicit = jax.make_mesh((2,), ('i',), axis_types=(jax.sharding.AxisType.Explicit,))
shmap = functools.partial(jax.shard_map, mesh=mesh, in_specs=P('i'))
"""
PALLAS = "from jax.experimental import pallas as pl\ndef kernel(a, out):\n    out[...] = a[...] * 2"
CASES = {
    "shard_map": (MESH, "def f(v):\n    print('once')\n    return lax.psum(v * 2, 'i')\ny = shmap(f, out_specs=P())(x)"),
    "shard_map closure": (MESH + "w = jnp.ones(2)", "y = shmap(lambda v: (jax.nn.relu(v * w) + lax.axis_index('i'), w), out_specs=(P('i'), P()))(x)"),
    "shard_map grad": (MESH, "g = jax.grad(lambda v: shmap(lambda b: lax.psum(jnp.sin(b).sum(), 'i'), out_specs=P())(v))(x)"),
    "shard_map unchecked": (MESH, "y = shmap(lambda v: lax.all_gather(v, 'i', tiled=True), out_specs=P(), check_vma=False)(x)"),
    "set_mesh": (MESH, "with jax.set_mesh(explicit):\n    y = jnp.sin(jax.device_put(x, P('i'))).sum()"),
    "set_mesh shard_map": (MESH, "with jax.set_mesh(explicit):\n    y = jax.shard_map(lambda v: lax.pmean(v, 'i'), out_specs=P())(jax.device_put(x, P('i')))"),
    "pmap": ("f = jax.pmap(lambda v: lax.psum(v, 'i'), 'i')", "y = f(x.reshape(2, 2)) + 1"),
    "new ref": ("", "r = jax.new_ref(x)\nr[1] = 7.0\nr[...] *= 2\ny = jax.ref.freeze(r) + 1\ndel r"),
    "old ref": ("r = jax.new_ref(x)", "r[0] += x[1]\ny = r[:2]"),
    "ref in jit": ("r = jax.new_ref(x)\n@jax.jit\ndef bump(v):\n    r[...] += v\n    return r[0]", "y = bump(x) + bump(x)"),
    "ref argument": ("r = jax.new_ref(0.0)\n@jax.jit\ndef bump(ref, v):\n    ref[...] += v.sum()", "bump(r, x)\ny = r[...]"),
    "unused ref": ("r = jax.new_ref(x)\nf = jax.jit(lambda ref, v: v * 2)", "y = f(r, x)"),
    "checkify": ("from jax.experimental import checkify\nf = checkify.checkify(jnp.log, checkify.float_checks)", "error, y = f(x - 2)\nprint(error.get())"),
    "sparse": ("from jax.experimental import sparse\nm = sparse.BCOO.fromdense(jnp.eye(4))", "y = (m * 2) @ x"),
    "pallas": (PALLAS, "y = pl.pallas_call(kernel, jax.ShapeDtypeStruct((4,), 'float32'), interpret=True)(x)"),
    "linen": ("import flax.linen as nn\nm = nn.Dense(2)", "p = m.init(jax.random.key(0), x)\ny = m.apply(p, x)"),
    "nnx": ("from flax import nnx\nm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))", "y = m(x[None])\nmean = m.mean[...]"),
    "equinox": ("import equinox as eqx\nm = eqx.nn.MLP(4, 1, 4, 1, key=jax.random.key(0))", "g = eqx.filter_grad(lambda m: m(x)[0])(m).layers[0].weight"),
    "donation": ("f = jax.jit(lambda v, k: (v + 1, jax.random.split(k)[0]), donate_argnums=(0, 1))\nk = jax.random.key(0)", "y = x * 2\nx, k = f(x, k)"),
}  # fmt: skip


NEWER = pytest.mark.jax_at_least(0, 9, 2)


@pytest.mark.parametrize(
    ("setup", "cell"),
    [pytest.param(*case, id=name, marks=[NEWER] * bool(re.search("map", name))) for name, case in CASES.items()],
)
def test_same_as_plain_and_recorded_whole(setup, cell):
    plain, recorded, reports = run_both_ways(setup, cell, "x", "--budget 50ms")
    assert recorded == plain and plain[0][2] is type(None)
    assert len(reports) == 2
    for report in reports:
        # The cell that checkify guards does take the logarithm of a negative number.
        assert report.agrees and kinds(report) == ({"numerics"} if "checkify" in setup else set()), report.notes


@NEWER
@pytest.mark.parametrize("case", ["shard_map", "shard_map closure", "old ref", "ref in jit"])
def test_running_it_again_hits(nb, case):
    setup, cell = CASES[case]
    nb.run(setup)
    assert [nb.tenzr(cell).lookup.hit for _ in range(3)][::2] == [False, True]  # A first write may commit a ref.


@NEWER
def test_a_shard_map_shows_its_collective(nb):
    nb.run(MESH)
    report = nb.tenzr(CASES["shard_map"][1])
    assert [op.name for op in report.program.ops] == ["shard_map"] and "all-reduce" in report.hlo


def test_a_ref_goes_in_and_comes_out_under_its_name(nb):
    nb.run("r = jax.new_ref(x)")
    program = nb.tenzr("r[...] += x").program
    assert names(program.inputs) == ["r", "x"] and names(program.outputs) == ["r"]
