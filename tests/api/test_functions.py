import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tenzr_lab as tz
from tenzr_lab.compat import settings
from tests.support.shell import kinds, names


def affine(p, v):
    v *= p["w"]
    return jnp.tanh(v + 1)


def test_explore_reports_on_a_function():
    data = np.ones(4)
    reports = [tz.explore(affine, {"w": jnp.full(n, 2.0, "float32")}, data[:n], budget=0.2) for n in (4, 4, 2)]
    assert [report.lookup.hit for report in reports] == [False, True, False]
    assert "p['w'] changed shape, f32[4] → f32[2]" in reports[2].lookup.reason
    assert reports[2].timings.eager_method.tolist() == ["python", "python"]
    assert reports[2] is tz.last()
    assert reports[2].agrees
    assert data.tolist() == [1] * 4


def test_explore_has_a_functions_effects_once(capsys):
    calls = []

    def f(v):
        calls.append(1)
        jax.debug.print("{}", v)
        return v * 2

    report = tz.explore(f, jnp.ones(2), budget="100ms")
    assert (len(calls), capsys.readouterr().out) == (1, "")
    assert (report.agrees, kinds(report), report.timings.eager_method[0]) == (True, {"effect"}, "replay")


def test_explore_does_not_let_a_function_donate_its_argument():
    v = jnp.ones(2)
    assert tz.explore(jax.jit(lambda a: a + 1, donate_argnums=0), v, budget=0.05).agrees
    assert not v.is_deleted()


def test_explore_with_shapes_only_compiles():
    report = tz.explore(jnp.sin, jax.ShapeDtypeStruct((3,), "float32"))
    assert report.executable is not None
    assert (report.agrees, kinds(report)) == (None, {"unrecorded"})


@pytest.mark.slow
def test_record_in_a_function_names_locals_and_keeps_none():
    def run(size):
        data = {"v": jnp.ones(size)}
        with tz.record(budget=0.05) as recording:
            doubled = data["v"] * 2
        gone = weakref.ref(doubled)
        del doubled
        gc.collect()
        assert gone() is None
        return recording.report

    run(2)
    report = run(3)
    assert names(report.program.outputs) == ["doubled"]
    assert report.timings.signature.tolist() == ["data['v']: f32[2]", "data['v']: f32[3]"]
    assert set(report.timings.eager_method) == {"replay"}


def test_an_error_in_a_block_passes_through():
    with pytest.raises(KeyError), tz.record() as recording:
        raise KeyError
    assert recording.report is None


def test_record_under_a_transformation_changes_nothing():
    def f(v):
        with tz.record():
            return v * 2

    assert jax.grad(f)(1.0) == 2
    assert kinds(tz.last()) == {"unrecorded"}


def test_bad_options():
    with pytest.raises(TypeError, match="did you mean budget"):
        tz.record(buget=1)
    with pytest.raises(ValueError, match="cannot run again"):
        tz.record(time=True)
    with pytest.raises(ValueError, match="positive"):
        tz.explore(jnp.sin, 1.0, budget=float("nan"))


def test_a_64_bit_argument_with_x64_off():
    with settings.applied((("jax_enable_x64", True),)):
        wide = jnp.ones(3, jnp.float64)
    report = tz.explore(lambda v: v * 2, wide, no_time=True)
    assert report.agrees and not report.notes and report.program.signature == "v: f64[3]"


def test_a_stage_is_taken_in_any_letter_case_or_by_its_label():
    report = tz.explore(jnp.sin, jnp.ones(3), no_time=True)
    assert report.graph("HLO").source == report.graph("hlo").source
    assert tz.diff(report, report, stage="Optimised HLO").stage == "hlo"


@pytest.mark.parametrize("options", [{"no_time": True}, {"time": True, "budget": "20ms"}], ids=["unasked", "time"])
def test_the_compiled_result_is_compared_with_the_functions_own_and_not_with_its_trace(options):
    report = tz.explore(lambda v: v * len(repr(v)), jnp.ones(3), **options)
    assert report.agrees is False and "numerics" in [note.kind for note in report.notes]
