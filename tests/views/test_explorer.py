import html
import re

import jax
import jax.experimental.compilation_cache.compilation_cache
import jax.extend
import jax.numpy as jnp
import pytest
from jax.ad_checkpoint import checkpoint_name

import tenzr_lab as tz
from tenzr_lab.analysis.stages import listing
from tenzr_lab.api.report import findings_of
from tenzr_lab.pipeline.options import STAGES
from tests.support.pages import HOSTILE, Parsed, text_of

HELPER = "@jax.jit\ndef {name}(v):\n{gap}    a = jnp.sin(v)\n    return lax.scan(lambda c, _: (jnp.cos(c), None), a, length=3)[0]"


def where(report, stage, op):
    lines = listing.of_stage(stage, findings_of(report).main).lines
    return {str(line.source) for line in lines if re.search(rf"[ .]{op}[ (]", line.text.partition("=")[2])}


@pytest.mark.parametrize("level", ["program", "disk"])
def test_links_refer_to_this_cell_after_a_hit(nb, cache, tmp_path, monkeypatch, level):
    monkeypatch.setenv("TENZR_CACHE_DIR", str(tmp_path))
    nb.run(HELPER.format(name="first", gap=""))
    nb.tenzr("y = jnp.exp(first(jnp.tanh(x)))")
    if level == "disk":
        cache.clear()
    nb.run(HELPER.format(name="second", gap="    pass\n"))
    report = nb.tenzr("pass\nz = second(jnp.tanh(x))\nz = jnp.exp(z)")
    assert report.lookup.level == level
    for stage in STAGES:
        found = [where(report, stage, op) for op in ("tanh", "sine?", "cos(ine)?", "exp(onential)?")]
        assert found == [{"line 2"}, {"second, line 4"}, {"second, line 5"}, {"line 3"}]


def test_links_after_a_hit_on_another_programs_stablehlo():
    def named(v):
        v = checkpoint_name(v, "a")
        v = jnp.sin(v)
        return jnp.exp(v)

    tz.explore(lambda v: jnp.exp(jnp.sin(v)), jnp.ones(2), no_time=True)
    report = tz.explore(named, jnp.ones(2), no_time=True)
    assert report.lookup.level == "stablehlo"
    assert where(report, "hlo", "sine") == {f"named, line {named.__code__.co_firstlineno + 2}"}


def test_a_line_has_one_tint_everywhere(nb):
    page = Parsed(nb.tenzr("a = jnp.sin(x)\nb = jnp.sort(a)").to_html())
    tints = {
        (span["class"], span["style"])
        for span in page.all("span")
        if span.get("class", "").startswith("tz-s") and "style" in span
    }
    assert len(tints) == len({style for _, style in tints}) == 2
    assert set(re.findall(r"tz-s\d", html.unescape(page.picture()))) == {name for name, _ in tints}


def test_the_ir_is_readable_and_the_raw_text_stays_valid(nb):
    nb.run("p = {'w': x + 1}\nf = jax.jit(lambda v: v.sum() * np.sqrt(np.arange(99, dtype='f')))")
    report = nb.tenzr("y = f(jnp.tanh(p['w']))", "--no-time --show stablehlo,hlo")
    text = str(report)
    assert "@main(%p.w: tensor<4xf32>)" in text
    assert re.search("dense<… [0-9a-f]{8}>", text)
    assert re.search(r"▾ Optimised HLO\n *│ ENTRY", text)
    assert "%p.w = f32[4] parameter(0)" in text
    assert not re.search("metadata=|backend_config|FileNames|result_info", text)
    assert {"title": "Squashes each element into (-1, 1)."} in Parsed(report.to_html()).all("b")
    backend = jax.extend.backend
    backend.get_backend().compile_and_load(report.stablehlo, jax.devices()[:1], backend.get_compile_options(1, 1))


def test_fusion_says_which_ops_went_into_which_kernel(nb):
    text = str(nb.tenzr("a = jnp.sin(jnp.sin(x)) * 2\na = jnp.exp(a)\na = jnp.sort(a)", "--no-time --show fusion"))
    assert re.search(r"f32\[4\] +sin ×2, mul, exp +line 1, line 2\n", text)
    assert re.search(r"\nsort\S* +f32\[4\] +sort +line 3\n", text)
    assert f"as compiled. This is jax {jax.__version__} on " in text


def test_source_text_stays_text(nb):
    report = nb.tenzr(f"y = x\nfor _ in range(45): y = y * x * x # {HOSTILE[:30]}")
    page = Parsed(report.to_html())
    assert [script for script in page.all("script") if not script] == [{}]
    assert HOSTILE[:30] in page.text


@pytest.mark.parametrize("persistent", [False, True])
def test_passes(nb, cache, tmp_path, persistent):
    settings = (
        {"jax_compilation_cache_dir": str(tmp_path), "jax_persistent_cache_min_compile_time_secs": 0.0}
        if persistent
        else {}
    )
    old = {name: getattr(jax.config, name) for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        jax.experimental.compilation_cache.compilation_cache.reset_cache()
        report = nb.tenzr("y = jax.jit(jnp.sin)(x) + 1")
        found = {step.name: step for step in report.passes()}
    finally:
        for name, value in old.items():
            jax.config.update(name, value)
        jax.experimental.compilation_cache.compilation_cache.reset_cache()
    assert any(re.search(r"(?m)^- .* call\(", step.diff) and step.ops < step.ops_before for step in found.values())
    assert re.search(r"(?m)^\+ .* fusion\(", found["fusion"].diff)
    assert all(step.diff and step.text.startswith("HloModule") for step in found.values())
    assert cache.stats().compiles == 1
    assert "changed the module" in text_of(report, "passes"), "once they are known, they are shown"
    assert "· fusion: " in str(nb.tenzr("y = jax.jit(jnp.sin)(x) + 1", "--no-time --show passes"))


@pytest.mark.parametrize("stage", STAGES)
def test_a_diff_ignores_renumbering(nb, stage):
    tail = ".sum() + 3"
    a, b = (
        nb.tenzr(f"y = jnp.exp(jnp.sin(jnp.tanh({inner}))){tail}", "--budget 30ms") for inner in ("x", "jnp.cos(x)")
    )
    changed = [line for line in str(tz.diff(a, b, stage=stage)).splitlines() if line.startswith(("+", "-"))]
    assert any("cos" in line for line in changed)
    assert not any(re.search(r"[ .]exp(onential)?[ (]", line) for line in changed)
    assert not tz.diff(a, a.program, stage=stage).changed
    assert str(tz.diff(stage=stage)) == str(tz.diff(a, b, stage=stage))


def test_the_diff_magic(nb):
    nb.tenzr("y = x + 1", "-o one --no-time")
    nb.tenzr("y = jnp.sort(x + 2)", "-o two --no-time")
    nb.tenzr("n = 1")
    out = nb.run("%tenzr diff").out
    assert re.search(r"kernels +1 +2 +2.0×", out)
    assert "kernels" in out and "jit time" not in out
    assert "- " in nb.run("%tenzr diff two one --stage hlo").out
    for line, says in (
        ("one", "two reports"),
        ("one three", "no variable three"),
        ("one x", "got ArrayImpl"),
        ("--stage hl", "mean hlo"),
    ):
        assert says in nb.attempt(f"%tenzr diff {line}").err
    assert "add(x, 2.0)" in Parsed(tz.diff().to_html()).text


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("y = (h1 + h2) * h1", "y = (h1 + h2) * h2"),
        ("y = (h1 @ h2) / (h2 @ h2)", "y = (lambda a, b: b / a)(h1 @ h2, h2 @ h2)"),
        (
            "y = jax.jit(lambda v: v.sum() * np.arange(99.0))(h1)",
            "y = jax.jit(lambda v: v.sum() * np.arange(1, 100.0))(h1)",
        ),
    ],
)
def test_a_diff_sees_rewiring_and_large_constants(nb, stage, old, new):
    nb.run("h1, h2 = jnp.eye(2) + 1, jnp.eye(2) + 2")
    found = tz.diff(nb.tenzr(old), nb.tenzr(new), stage=stage)
    # XLA itself prints a large constant as `{...}`.
    assert found.changed or (stage == "hlo" and "keys differ" in str(found) and "arange" in old)


@pytest.mark.parametrize("stage", STAGES)
def test_a_diff_names_both_sides_shows_their_source_and_ignores_renaming(nb, stage):
    nb.run("other = x + 1")
    first = nb.tenzr("a = jnp.sin(x)\nmul = a * x", "--no-time -o first")
    second = nb.tenzr("b = jnp.sin(other)\nc = b * other", "--no-time -o second")
    found = tz.diff(first, second, stage=stage)
    assert not found.changed
    for shown in (str(found), Parsed(found.to_html()).text):
        assert all(text in shown for text in ("before (first)", "after (second)", "mul = a * x", "c = b * other"))


def test_a_diff_marks_no_op_that_only_became_an_output(nb):
    nb.tenzr("y = jnp.cos(jnp.sin(x)) * 2")
    nb.tenzr("a = jnp.sin(x)\ny = jnp.cos(a) * 2")
    assert [line.split()[1] for line in str(tz.diff()).splitlines() if line.startswith(("+", "-"))] == ["return"] * 2
