import re

import jax
import pytest
from IPython.core.error import UsageError

import tenzr_lab as tz
from tests.support.shell import kinds, names, without_prompts


def test_miss_then_hit_then_a_miss_that_names_the_variable(nb):
    first, second = (nb.tenzr("y = jnp.tanh(x) * 2", "--budget 50ms") for _ in range(2))
    nb.run("x = jnp.ones(8)")
    third = nb.tenzr("y = jnp.tanh(x) * 2", "--budget 50ms")
    assert [report.lookup.hit for report in (first, second, third)] == [False, True, False]
    assert third.lookup.reason == "x changed shape, f32[4] → f32[8]"
    assert third.timings.signature.tolist() == ["x: f32[4]", "x: f32[8]"]
    assert first.timings.signature.tolist() == ["x: f32[4]"]
    stats = tz.get_cache().stats()
    assert (stats.hits, stats.misses, stats.compiles, stats.entries) == (1, 2, 2, 2)


def test_output_and_value_come_before_the_report(nb):
    out = nb.run("%%tenzr --no-time\nprint('hello')\nx + 1").out
    assert out.index("hello") < out.index("Array([2.") < out.index("The cell took")


def test_quiet_and_bind(nb):
    assert nb.run("%%tenzr -q -o found --no-time\ny = x + 1").out == ""
    assert nb.ns["found"] is tz.last()


def test_a_caller_of_the_magic_gets_the_value_and_the_error(nb):
    assert nb.shell.run_cell_magic("tenzr", "-q --no-time", "x.sum()") == 10
    with pytest.raises(ZeroDivisionError):
        nb.shell.run_cell_magic("tenzr", "-q", "1 / 0")


def test_every_expression_is_shown_if_the_shell_says_so(nb, monkeypatch):
    monkeypatch.setattr(nb.shell, "ast_node_interactivity", "all")
    assert re.findall(r"Array\((\d+)", nb.run("%%tenzr -q --no-time\nx.sum()\nx.max()").out) == ["10", "4"]


@pytest.mark.parametrize(
    "cell",
    ["y = x + 1\ndef f(v):\n    return v / len(None)\nf(y)", "y = (x +", "if x:\nx", "y = x @ jnp.ones(3)"],
)
def test_an_error_has_the_plain_traceback(nb, cell):
    before = tz.last()
    nb.attempt(cell)
    plain, recorded = nb.attempt(cell), nb.attempt(f"%%tenzr\n{cell}")
    assert type(recorded.error) is type(plain.error)
    assert without_prompts(recorded.out) == without_prompts(plain.out)
    assert tz.last() is before
    assert "showtraceback" not in vars(nb.shell)


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--budgt 1s", "did you mean --budget?"),
        ("--max 3", "did you mean --max-ops?"),
        ("-only y", "did you mean --only?"),
        ("quiet", "did you mean --quiet?"),
        ("--show grpah", "did you mean graph?"),
        ("--only yy1", "did you mean yy?"),
        ("--only y[0]", "names of variables"),
        ("--compiler xal", "did you mean 'xla'?"),
        ("--budget soon", "such as 500ms"),
        ("--budget 0", "positive"),
        ("--max-ops 0", "at least 1"),
        ("--max-ops many", "whole number"),
        ("--time --no-time", "contradict"),
        ("-o 1st", "name of a variable"),
        ("-o", "expected one argument"),
        ("--name 'open", "no closing quotation"),
    ],
)
def test_a_bad_line_is_refused_before_anything_runs(nb, flags, says):
    outcome = nb.attempt(f"%%tenzr {flags}\nyy = x + 1")
    assert isinstance(outcome.error, UsageError)
    (message,) = outcome.err.splitlines()
    assert says in message
    assert "yy" not in nb.ns


def test_help_does_not_run_the_cell(nb):
    assert "--max-ops N" in nb.run("%%tenzr --help\ny = x + 1").out
    assert "y" not in nb.ns


def test_a_label_is_text_and_joins_tables(nb):
    nb.tenzr("y = x + 1", "--name '{x} $x' --budget 20ms")
    nb.run("z = jnp.ones(3)")
    report = nb.tenzr("y = z * 2", "--name '{x} $x' --budget 20ms")
    assert report.timings.signature.tolist() == ["x: f32[4]", "z: f32[3]"]
    assert set(tz.get_cache().entries().name) == {"{x} $x"}


def test_prun_runs_unrecorded(nb):
    report = nb.tenzr("y = x * 2\n%prun -q x + 1")
    assert names(report.program.ops) == ["mul"]
    assert [(note.kind, note.line) for note in report.notes] == [("unrecorded", 2)]


def test_loading_again_and_unloading_are_clean(nb):
    transformers = len(nb.shell.input_transformers_post)
    nb.run("%unload_ext tenzr_lab")
    assert isinstance(nb.attempt("%%tenzr\nx").error, UsageError)
    nb.run("%load_ext tenzr_lab\n%reload_ext tenzr_lab")
    assert len(nb.shell.input_transformers_post) == transformers
    assert nb.tenzr("y = x + 1").agrees


def test_ctrl_c_inside_a_transformation_leaves_jax_clean(nb):
    state = jax._src.core.get_opaque_trace_state()
    nb.run("def f(v):\n    raise KeyboardInterrupt")
    assert isinstance(nb.attempt("%%tenzr\ny = jax.vmap(jax.grad(f))(x + 1)").error, KeyboardInterrupt)
    assert jax._src.core.get_opaque_trace_state() == state
    assert names(nb.tenzr("y = x * 3").program.ops) == ["mul"]


def test_the_workbench_own_failure_is_a_note(nb):
    nb.run("""
        from jax.extend.core import Primitive
        from jax.interpreters import mlir
        broken = Primitive('broken')
        broken.def_impl(lambda v: v * 2)
        broken.def_abstract_eval(lambda v: v)
        mlir.register_lowering(broken, lambda ctx, v: jax.ffi.ffi_lowering('no_such_target')(ctx, v))
    """)
    out = nb.run("%%tenzr\ny = broken.bind(x)").out
    assert nb.ns["y"].tolist() == [2, 4, 6, 8]
    assert kinds(tz.last()) == {"failed"}
    assert "no_such_target" in out
    assert "Traceback" in tz.last().notes[0].traceback
