import html
import re
import sys

import graphviz
import jax
import jax.numpy as jnp
import pytest

import tenzr_lab as tz
from tenzr_lab import units
from tenzr_lab.views import explorer, graph
from tests.support.pages import HOSTILE, Parsed, labels, text_of


def test_text_and_html_say_the_same(nb):
    nb.run("jnp.tanh(x) * 2")  # Or the report would also list JAX's own compiles of these ops.
    report = nb.tenzr("y = jnp.tanh(x) * 2", "--budget 100ms")
    text, page = str(report), Parsed(report.to_html())
    bar, _, header, row, status, _, tabs = text.splitlines()
    assert bar.startswith("The cell took ") and row.startswith("x: f32[4] ") and not re.search("[?±†]", text)
    assert header.split()[:5] == ["inputs", "eager", "jit", "speed-up", "compile"]
    assert status == "Cache MISS: first seen · 0 hits, 1 miss · 2 ops → 1 kernel · peak 48 B"
    assert tabs == "Explorer | Graph | Time | Memory | Numerics | Cache"
    assert set(re.sub(r"\[[█░▒▓ ]+\]", "", text).split()) - set(page.text.split()) <= {"|", "·"}
    assert f"cpu, jax {jax.__version__}" in page.text and "agrees with eager" in page.text
    assert "stablehlo.tanh %x : tensor<4xf32>" in page.text
    assert {"x", "tanh", "y"} <= set(labels(page.picture()))
    assert not re.search(r'(src|href)="(?!data:)', report.to_html()), "nothing comes from the network"
    assert len(report.to_html().encode()) < 60_000


def test_show_opens_views(nb):
    report = nb.tenzr("y = x + 1", "--no-time --show hlo,program")
    asked = re.findall(r'tz-asked" open><summary>([^<]*)', report.to_html())
    assert asked == ["Program", "Optimised HLO"] and report.to_html().count('"tz-tab" open') == 1
    assert "add(x, 1.0)" in str(report)
    assert "ENTRY" in str(report)
    assert "stablehlo.add" not in str(report)


def test_traffic_that_depends_on_values_is_unknown(nb):
    report = nb.tenzr("y = lax.while_loop(lambda c: c[1] < 99, lambda c: c * c, x)")
    assert "memory traffic is unknown" in text_of(report, "fusion")


def test_the_users_text_stays_text():
    data = {HOSTILE[:20]: jnp.ones(2), HOSTILE[20:]: jnp.ones(2)}
    report = tz.explore(lambda d: sum(d.values()), data, name=HOSTILE, budget=0.02)
    page = Parsed(report.to_html())
    assert [script for script in page.all("script") if not script] == [{}]
    assert HOSTILE in page.text.replace("…", HOSTILE[39:])
    assert {f"d[{key!r}]" for key in data} <= set(labels(page.picture()))


def test_a_large_report_is_bounded_and_says_what_it_left_out(nb):
    report = nb.tenzr("y = x\nfor i in range(50):\n    y = y" + " + x" * 14)
    page = report.to_html()
    assert len(page) < 200_000
    assert Parsed(page).text.count("= add(") >= 700, "no listing is cut short"
    assert "fold=False) draws all" in Parsed(page).text


@pytest.mark.parametrize(("stage", "shown"), [("program", "end scan"), ("stablehlo", "while"), ("hlo", "while")])
def test_graphs_display_without_a_system_dot(nb, monkeypatch, stage, shown):
    graph = nb.tenzr("y, z = lax.scan(lambda c, v: (c + v, c), 0.0, jnp.tile(x, 9))").graph(stage)
    monkeypatch.setenv("PATH", "")
    assert isinstance(graph, graphviz.Digraph)
    drawn = set(labels(graph._repr_mimebundle_()["image/svg+xml"]))
    assert {"x", "y", "z"} <= drawn
    assert shown in drawn


def test_a_graph_that_is_not_there(nb):
    with pytest.raises(ValueError, match="did you mean stablehlo"):
        nb.tenzr("y = x + 1").graph("stablhlo")
    with pytest.raises(tz.InvalidProgramError):
        nb.tenzr("y = 1").graph()


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for dot is a shell script")
def test_the_systems_dot_comes_first_and_may_fail_or_hang(tmp_path, monkeypatch):
    dot = tmp_path / "dot"
    dot.touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    dot.write_text("#!/bin/sh\necho '<svg>system</svg>'")
    assert graph.svg("digraph {first}").strip() == "<svg>system</svg>"
    dot.write_text("#!/bin/sh\nexit 1")
    assert labels(graph.svg("digraph {second}")) == ["second"]
    dot.write_text("#!/bin/sh\nexec /bin/sleep 60")
    with pytest.raises(tz.LimitError):
        graph.svg("digraph {third}", timeout=0.2)


def test_save_writes_a_whole_document(nb, tmp_path):
    nb.tenzr("y = x + 1").save(tmp_path / "report.html")
    page = Parsed((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert {"charset": "utf-8"} in page.all("meta")
    assert "1 op → 1 kernel" in page.text


@pytest.mark.parametrize(
    ("value", "text"),
    [(9.24e-5, "92 µs"), (9.97e-4, "1.0 ms"), (1.44e-4, "140 µs"), (1234.0, "1,200 s"), (float("nan"), "?")],
)
def test_durations(value, text):
    assert units.seconds(value) == text


def test_a_hit_draws_nothing_again_unless_its_names_or_lines_differ(nb, monkeypatch):
    cell = "once = jnp.sin(x) * 41"
    first = nb.tenzr(cell).to_html()
    calls = []
    for module, name in ((graph, "svgs"), (explorer, "_line")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, real=real: calls.append(real) or real(*args))
    again = nb.tenzr(cell).to_html()
    assert not calls and "HIT" in again
    assert (
        again.partition('tz-views">')[2].partition("tz-view-account")[0]
        == first.partition('tz-views">')[2].partition("tz-view-account")[0]
    )
    for edited, shown in (
        (cell.replace("once", "twice"), "twice"),
        ("\n".join(["a = 1", cell]), "line 2"),
        (cell + " # why", "# why"),
    ):
        assert shown not in first and shown in nb.tenzr(edited).to_html()


def test_a_view_that_failed_is_tried_again(nb, monkeypatch):
    report = nb.tenzr("y = jnp.cos(x) * 43")
    with monkeypatch.context() as broken:
        broken.setenv("PATH", "")
        broken.setattr(graph, "_WORKER", "missing.py")
        assert "Not drawn" in report.to_html()
    assert "Not drawn" not in report.to_html()


@pytest.mark.parametrize(("flags", "name"), [("", "report"), ("-o mine", "mine")])
def test_the_instructions_in_captions_work_when_pasted(nb, flags, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = Parsed(nb.tenzr("y = jnp.sin(x) * 47", f"--no-time {flags}").to_html()).text
    found = set(re.findall(rf"print\({re.escape(name)}\.\w+\)|{re.escape(name)}\.graph\(\S+\)", text))
    assert len(found) >= 4 and "tz.last()" not in text and ("-o report" in text) == (not flags)
    nb.tenzr("y = jnp.sin(x) * 47", f"--no-time -o {name}")
    for instruction in found:
        nb.run(instruction)


def test_the_source_is_whole_and_indented_with_helpers_under_their_names(nb):
    nb.run(
        "class Model:\n    def other(self): ...\n    def apply(self, v):\n        # Squash.\n        return jnp.tanh(v)"
    )
    text = str(nb.tenzr("n = 2\nif n:\n    y = Model().apply(x) * n", "--no-time --show source"))
    assert "1 │ n = 2\n2 │ if n:\n3 │     y = Model().apply(x) * n\n" in text
    assert "Model.apply\n3 │     def apply(self, v):\n4 │         # Squash.\n5 │         return jnp.tanh(v)" in text
    assert "other" not in text


def test_notes_come_before_the_table_by_worth_and_link_to_their_line(nb):
    report = nb.tenzr("a = x + 1\nn = float(a[0])\nb = jnp.log(-a)", "--budget 50ms")
    text = str(report)
    assert text.index("! line 3   b has NaN") < text.index("! line 2   jax.jit would") < text.index("inputs")
    classes = [div["class"] for div in Parsed(report.to_html()).all("div") if "tz-note " in div.get("class", "")]
    assert classes == ["tz-note tz-s2", "tz-note tz-s1"]


def test_the_graph_takes_its_colour_from_memory_when_that_is_known(nb):
    page = Parsed(nb.tenzr("a = jnp.sin(x)\nb = jnp.tile(a, 9000)", "--no-time --show memory").to_html())
    fills = dict(re.findall(r'class="node tz-s(\d)">\s*<polygon fill="#(\w+)"', html.unescape(page.picture())))
    assert int(fills["1"][4:], 16) < 60 < 240 < int(fills["0"][4:], 16)
    assert "share of the memory at the peak" in page.text


def test_a_long_signature_names_its_pytrees(nb):
    nb.run("params = {f'layer_{i}': {'kernel': x + i} for i in range(9)}")
    report = nb.tenzr("y = sum(p['kernel'] for p in params.values()) * x", "--budget 50ms")
    assert "\nparams: 9 arrays, x: f32[4] " in str(report)
