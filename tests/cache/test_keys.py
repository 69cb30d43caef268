"""No false hit: whatever changes an executable changes its key, and a miss says what changed."""

import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tenzr_lab as tz
from tests.support.shell import observable

X = jnp.arange(4.0)
DEVICES = jax.devices("cpu")


def sharded(devices, *spec):
    return jax.device_put(X, NamedSharding(Mesh(np.array(devices), "i"), PartitionSpec(*spec)))


def nested(constant):
    inner = jax.jit(lambda v: v * jnp.asarray(constant)[-4:])
    return lambda v: lax.scan(lambda c, _: (lax.cond(c[0] < 9, inner, jnp.sin, c), None), v, length=2)[0]


def large(last):
    return np.append(np.ones(2000, "float32"), np.float32(last))


def nan(bits):
    return np.array(0x7FC00000 + bits, "uint32").view("float32")[()]


def under(context, fn):
    def wrapped(v):
        with context():
            return fn(v)

    return wrapped


def blocks(index_map):
    def copy(source, target):
        target[...] = source[...]

    specs = {"in_specs": [pallas.BlockSpec((2,), index_map)], "out_specs": pallas.BlockSpec((2,), lambda i: (i,))}
    return pallas.pallas_call(copy, jax.ShapeDtypeStruct((4,), "float32"), grid=(2,), interpret=True, **specs)


def primitive(fn):
    made = Primitive("same_name")
    made.def_abstract_eval(lambda v: v)
    mlir.register_lowering(made, mlir.lower_fun(fn, multiple_results=False))
    return made.bind


def bits(v):
    return jax.random.bits(jax.random.key(v[0].astype("int32")), (4,))


# name: (first function, its argument, second function, its argument, what the miss must say)
PAIRS = {
    "shape": (jnp.sin, X, jnp.sin, X[:2], "f32[4] → f32[2]"),
    "dtype": (jnp.sin, X, jnp.sin, X.astype("float16"), "f32[4] → f16[4]"),
    "weak type": (lambda s: s, jnp.asarray(1.0), lambda s: s, jnp.float32(1), "s changed type, weak f32[] → f32[]"),
    "commitment": (jnp.sin, X, jnp.sin, jax.device_put(X, DEVICES[0]), "uncommitted → committed to cpu:0"),
    "device": (
        jnp.sin,
        jax.device_put(X, DEVICES[0]),
        jnp.sin,
        jax.device_put(X, DEVICES[1]),
        "changed device, cpu:0 → cpu:1",
    ),
    "device order": (jnp.sin, sharded(DEVICES, "i"), jnp.sin, sharded(DEVICES[::-1], "i"), "cpu:1, cpu:0"),
    "partitioning": (jnp.sin, sharded(DEVICES, "i"), jnp.sin, sharded(DEVICES), "('i',)"),
    "literal": (lambda v: v * 0.25, X, lambda v: v * 0.75, X, "a number changed, 0.25 → 0.75 (line "),
    "signed zero": (lambda v: 1 / (v * 0.0), X, lambda v: 1 / (v * -0.0), X, "0.0 → -0.0"),
    "nan bits": (lambda v: (v, nan(1))[::-1], X, lambda v: (v, nan(2))[::-1], X, ""),
    "true and one": (lambda v: (v + 1, True), X, lambda v: (v + 1, 1), X, ""),
    "nested constant": (nested(X), X, nested(X + 1), X, "constant f32[4] has new values"),
    "large numpy constant": (nested(large(2)), X, nested(large(3)), X, "constant f32[2001] has new values"),
    "parameter": (lambda v: v**2, X, lambda v: v**3, X, "integer_pow changed its exponent, 2 → 3"),
    "operand order": (lambda v: v - v * v, X, lambda v: v * v - v, X, "arranged differently"),
    "op added": (lambda v: jnp.sin(v), X, lambda v: jnp.sin(v) + 1, X, "an op was added, add"),
    "op replaced": (lambda v: jnp.sin(v) + 1, X, lambda v: jnp.cos(v) + 1, X, "an op changed, sin → cos"),
    "output added": (lambda v: jnp.sin(v), X, lambda v: (jnp.sin(v), v), X, "an output was added"),
    "callback": (
        lambda v: jax.pure_callback(lambda h: h + 1, v, v),
        X,
        lambda v: jax.pure_callback(lambda h: h + 2, v, v),
        X,
        "different callback",
    ),
    "setting on an op": (bits, X, under(lambda: jax.threefry_partitionable(False), bits), X, "threefry_partitionable"),
    "precision": (
        lambda v: v @ v,
        X,
        under(lambda: jax.default_matmul_precision("highest"), lambda v: v @ v),
        X,
        "precision",
    ),
    "metadata": (lambda v: v + 1, X, under(lambda: set_xla_metadata(a="b"), lambda v: v + 1), X, "xla_metadata"),
    "pallas index map": (blocks(lambda i: (i,)), X, blocks(lambda i: (1 - i,)), X, ""),
    "user primitive": (primitive(jnp.sin), X, primitive(jnp.cos), X, ""),
    "unrelated": (jnp.sin, X, jnp.sort, X, "first seen"),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_difference_is_a_miss_with_a_reason(cache, name):
    first, a, second, b, says = PAIRS[name]
    for fn, argument in ((first, a), (second, b)):
        got = tz.compile(tz.trace(fn, argument))(argument)
        assert observable(got) == observable(jax.tree.leaves(jax.jit(fn)(argument)))
    events = cache.events()
    assert events.event.tolist() == ["miss", "miss"]
    assert says in events.reason[1]


def test_a_numpy_constant_that_changes_later_changes_no_program():
    data = np.ones(2000, "float32")
    inner = jax.jit(lambda v: v * data[:4].sum() + jnp.sum(data))
    before = tz.trace(lambda v: inner(v), X)
    key = before.key
    data[-1] = 5
    after = tz.trace(lambda v: inner(v), X)
    assert before.key == key
    assert tz.compile(before)(X)[0][0] == 2000
    assert observable(tz.compile(after)(X)[0]) == observable(jax.jit(lambda v: inner(v))(X))


@pytest.mark.slow
def test_settings_and_options_are_named(cache):
    tz.compile(tz.trace(jnp.sin, X))
    tz.compile(tz.trace(jnp.sin, X), options={"xla_cpu_enable_fast_math": True})
    level = jax.config.jax_optimization_level
    jax.config.update("jax_optimization_level", "O1")
    try:
        program = tz.trace(jnp.sin, X)
    finally:
        jax.config.update("jax_optimization_level", level)
    tz.compile(program)
    assert cache.events().reason.tolist()[1:] == [
        "option xla_cpu_enable_fast_math changed, unset → True",
        "jax_optimization_level changed, UNKNOWN → O1",
    ]


def test_a_miss_is_explained_against_the_closest_entry(nb):
    nb.run("sim = {'clock': {'t': jnp.asarray(0.0)}}\ndt = jnp.float32(1)")
    step = "sim = {'clock': {'t': sim['clock']['t'] + dt}}"
    nb.tenzr(step)
    nb.tenzr("y = x + x")
    assert nb.tenzr(step).lookup.reason == "sim['clock']['t'] changed type, weak f32[] → f32[]"


def test_programs_that_lower_alike_share_an_executable(cache):
    functions = [jnp.sin, lambda z: jnp.sin(checkpoint_name(z, "a")), lambda v: jnp.sin(checkpoint_name(v, "b"))]
    reports = [tz.explore(fn, X, no_time=True) for fn in functions]
    assert [report.lookup.level for report in reports] == [None, "stablehlo", "program"]
    assert reports[0].program.key != reports[1].program.key
    assert reports[1].executable.inputs[0].name == "z"
    assert (len(cache), cache.stats().compiles, cache.stats().hits) == (1, 1, 2)


def test_a_hit_does_not_lower(cache):
    program = tz.trace(lambda v: jnp.sin(v), X)
    tz.compile(program)
    events = []

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        tz.compile(program)
        assert events == []
        cache.clear()
        tz.compile(program)
        assert any("mlir" in event for event in events)
    finally:
        jax._src.monitoring._event_duration_secs_listeners.remove(listen)


STEPS = [
    "{a} * {c}",
    "{a} / {c}",
    "{a} - {b}",
    "{b} - {a}",
    "jnp.where({a} > 1, {b}, {c})",
    "jax.jit(lambda {t}: {t} * np.full(4, {c}))({a})",
    "lax.fori_loop(0, 2, lambda _, {t}: {t} * {c}, {a} * 1.0)",
]
CONSTANTS = ["0.0", "-0.0", "1", "1.0", "True", "np.float16(1)", "float('nan')"]


def generate(steps, words):
    values, lines = [words[0]], []
    for (template, constant, back), name in zip(steps, words[2:], strict=False):
        operands = {"a": values[-1], "b": values[-min(back, len(values))], "c": constant, "t": words[1]}
        lines.append(f"    {name} = {template.format(**operands)}")
        values.append(name)
    scope = {"jax": jax, "jnp": jnp, "lax": lax, "np": np}
    exec(
        "\n" * len(words[0]) + f"def {words[1]}_f({words[0]}):\n" + "\n".join(lines) + f"\n    return {values[-1]}",
        scope,
    )
    return scope[f"{words[1]}_f"]


@pytest.mark.parametrize("seed", range(6))
def test_programs_with_one_key_give_one_result_and_renaming_keeps_the_key(seed):
    rng = random.Random(seed)
    data = jnp.array([-2, 0, 1, 3], rng.choice(["float32", "int32", "float16"]))
    base = [(rng.choice(STEPS), rng.choice(CONSTANTS), rng.randint(1, 2)) for _ in range(2)]
    family = [base, *([(base[0][0], constant, 1), base[1]] for constant in CONSTANTS)]
    family += [[base[0], (rng.choice(STEPS), rng.choice(CONSTANTS), rng.randint(1, 2))] for _ in range(3)]
    results = []
    for steps in family:
        fn, renamed = generate(steps, ["v", "t", "p", "q"]), generate(steps, ["data", "u", "second", "first"])
        program = tz.trace(fn, data)
        assert tz.trace(renamed, data + 1).key == program.key
        expected = observable(jax.jit(fn)(data))
        assert observable(tz.compile(program)(data)[0]) == expected
        results.append((program.key, expected))
    shared = [(a, b) for (one, a), (other, b) in itertools.combinations(results, 2) if one == other]
    assert shared
    assert all(a == b for a, b in shared)


@pytest.mark.parametrize(
    ("first", "between", "second", "reason"),
    [
        (
            "y = (x * 0.25).mean()",
            "x = jnp.ones(8)",
            "y = (x * 0.75).mean()",
            "x changed shape, f32[4] → f32[8]; a number changed, 0.25 → 0.75 (line 1)",
        ),
        ("y = jnp.sin(x)", "", "y = jnp.cos(x)", "an op changed, sin → cos (line 1)"),
        ("y = x @ w", "c = x + 2", "z = c @ c", "first seen"),
        ("y = jax.nn.relu(x) + 1", "", "y = jnp.maximum(x, 0) + 1", "an op changed, relu → max (line 1)"),
    ],
)
def test_the_reason_after_an_edit(nb, first, between, second, reason):
    nb.run("w = x + 1")
    nb.tenzr(first)
    nb.run(between)
    assert nb.tenzr(second).lookup.reason == reason
