"""A diff marks the lines of source that changed, and calls each side what the user did."""

import re

import pytest

import tenzr_lab as tz
from tests.support.pages import HOSTILE, Parsed


def marked(diff):
    return [line for line in str(diff).splitlines() if line.startswith(("  - ", "  + "))]


def test_only_the_changed_line_is_marked(nb):
    nb.tenzr("h = x * 2\ny = jnp.sin(h)\nz = y + 1")
    nb.tenzr("h = x * 2\n# Now the cosine.\ny = jnp.cos(h)\nz = y + 1")
    diff = tz.diff()
    assert marked(diff) == ["  - y = jnp.sin(h)", "  + # Now the cosine.", "  + y = jnp.cos(h)"]
    assert str(diff).count("  │ h = x * 2") == 2
    assert diff.to_html().count("tz-changed") == 3 and "+ y = jnp.cos(h)</span>" in diff.to_html()


def test_a_change_far_down_or_in_a_helper_is_in_view(nb):
    filler = "".join(f"n{i} = {i}\n" for i in range(60))
    for op in ("sin", "cos"):
        nb.run(f"def f(v):\n    return jnp.{op}(v)")
        nb.tenzr(f"{filler}y = f(x) * {len(op) + (op == 'cos')}\n{filler}")
    old, new = ["y = f(x) * 3", "    return jnp.sin(v)"], ["y = f(x) * 4", "    return jnp.cos(v)"]
    assert marked(tz.diff()) == [*(f"  - {line}" for line in old), *(f"  + {line}" for line in new)]
    assert "n30" not in str(tz.diff()) and "│ …" in str(tz.diff())


def test_the_same_source_on_a_new_shape_has_no_mark(nb):
    nb.tenzr("y = x * 2")
    nb.run("x = jnp.ones(8)")
    nb.tenzr("y = x * 2")
    assert tz.diff().changed and not marked(tz.diff()) and "│ y = x * 2" in str(tz.diff())


def test_the_sides_go_by_their_names(nb, tmp_path):
    nb.tenzr("y = jnp.sort(x)", "--no-time --name slow").save(tmp_path / "slow.json")
    nb.tenzr("y = x * 2", "--no-time --name fast -o r")
    for diff in (tz.diff(), tz.diff(tmp_path / "slow.json")):
        assert "before (slow" in str(diff) and "after (fast, r):" in str(diff)
    assert "before (fast, r):" in nb.run("%tenzr diff fast slow").out
    with pytest.raises(Exception, match="there is no variable quick"):
        nb.run("%tenzr diff quick slow")


def test_names_and_source_stay_text(nb):
    nb.ns["label"] = HOSTILE
    nb.run("tz.explore(jnp.sin, x, name=label, no_time=True)")
    nb.tenzr("y = x * 2  # <script>alert(1)</script>")
    page = Parsed(tz.diff().to_html())
    assert "<script>alert(1)</script>" in page.text and HOSTILE[:20] in page.text and not page.all("script")


@pytest.mark.slow
def test_a_diff_of_one_program_has_its_wall_time_and_its_compiles(nb):
    nb.run("f = jax.jit(lambda v: v * 3)")
    before, after = (nb.run(f"pause = {pause}") and nb.tenzr("time.sleep(pause)\ny = f(x)") for pause in (0, 3))
    text = " ".join(str(tz.diff(before, after)).split())
    assert "The program is the same, but the wall time and the number of compiles changed." in text
    assert re.search(r"compiles of \S+ 1 0 -1 ", text) and re.search(r" Python \S+ \S+ 3\.\d s ", text)
