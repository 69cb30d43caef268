import json
import random
import re
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import pandas as pd
import pytest

import tenzr_lab as tz
from tenzr_lab.api import saved
from tenzr_lab.compat import monitoring
from tenzr_lab.views import report as report_view
from tenzr_lab.views.untrusted import is_plain_drawing
from tests.support.pages import HOSTILE, Parsed

FIXTURE = Path(__file__).parents[1] / "fixtures" / "report-1.json"
FRAMES = ("timings", "account", "compiles", "collectives", "targets")


def fixture_data():
    return json.loads(FIXTURE.read_bytes())


def again(report, tmp_path):
    report.save(tmp_path / "report.json")
    return tz.load(tmp_path / "report.json")


def loaded_from(data, tmp_path):
    (tmp_path / "edited.json").write_text(json.dumps(data))
    return tz.load(tmp_path / "edited.json")


def assert_alike(loaded, report):
    assert isinstance(loaded, tz.Report)
    assert str(loaded) == str(report)
    assert loaded.to_html() == report.to_html()
    assert [(n.kind, n.line, n.message, n.source) for n in loaded.notes] == [
        (n.kind, n.line, n.message, n.source) for n in report.notes
    ]
    assert (loaded.lookup, loaded.agrees, loaded.repeats, len(loaded.parts)) == (
        report.lookup,
        report.agrees,
        report.repeats,
        len(report.parts),
    )
    for name in FRAMES:
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(report, name), check_index_type=False)


@pytest.mark.slow
def test_every_analysis_comes_back_with_no_compile(nb, tmp_path, cache):
    nb.run("a = jnp.linspace(0, 1, 4096).reshape(64, 64)")
    report = nb.tenzr("h = a @ a\ny = jnp.log(h - h - 1)\nz = jnp.tanh(h).sum(0)", "--show all --eager --budget 200ms")
    report.save(tmp_path / "report.json")
    before = cache.stats()
    with monitoring.counting_compiles() as compiles:
        loaded = tz.load(tmp_path / "report.json")
        assert_alike(loaded, report)
    assert (compiles.without(1.0), cache.stats(), tz.last()) == (1.0, before, report)
    assert "numerics" in {note.kind for note in loaded.notes}
    assert loaded.counts == report.counts and loaded.program.signature == report.program.signature
    assert (loaded.memory.peak_bytes, loaded.memory.eager_peak_bytes) == (
        report.memory.peak_bytes,
        report.memory.eager_peak_bytes,
    )
    for get in (
        lambda r: r.memory.at_peak,
        lambda r: r.memory.timeline,
        lambda r: r.numerics,
        lambda r: r.profile,
        lambda r: r.op_by_op,
        lambda r: r.hotspots(),
        lambda r: r.hotspots("Functions"),
    ):
        pd.testing.assert_frame_equal(get(loaded), get(report))
    assert loaded.to_dict() == report.to_dict() == json.loads((tmp_path / "report.json").read_bytes())


@pytest.mark.parametrize(
    ("cell", "flags"),
    [
        ("print()", ""),
        ("y = x\nfor _ in range(300):\n    y = jnp.sin(y)\nz = y.sum()", "--no-time"),
        ("y = jnp.ones(n, dtype) * x[0]", "--sweep n=2,4 --sweep dtype=f32,f16 --budget 100ms"),
        (
            "y = jax.device_put(x, jax.NamedSharding(jax.sharding.Mesh(jax.devices('cpu'), 'i'), jax.P('i')))\nz = y.sum()",
            "--no-time",
        ),
    ],
    ids=["no program", "parts", "sweep", "sharded"],
)
def test_other_kinds_of_report_come_back(nb, tmp_path, cell, flags):
    nb.run("n, dtype = 2, jnp.float32")
    report = nb.tenzr(cell, flags)
    loaded = again(report, tmp_path)
    assert (str(loaded), loaded.to_html()) == (str(report), report.to_html())
    assert [(str(part), part.repeats, part.counts) for part in loaded.parts] == [
        (str(part), part.repeats, part.counts) for part in report.parts
    ]
    assert loaded.timings._repr_html_() == report.timings._repr_html_()
    if "--sweep" in flags:
        assert tz.plot(loaded.timings).axes


def test_the_suffix_chooses_the_format(tmp_path):
    report = tz.explore(jnp.sin, jnp.ones(2), no_time=True)
    for name in ("a.JSON", "b.html", "c"):
        report.save(tmp_path / name)
    assert str(tz.load(str(tmp_path / "a.JSON"))) == str(report)
    for name in ("b.html", "c"):
        with pytest.raises(tz.ReportFileError, match="is HTML"):
            tz.load(tmp_path / name)


def test_a_file_of_version_1_opens_whole():
    loaded = tz.load(FIXTURE)
    assert str(loaded) == FIXTURE.with_suffix(".txt").read_text(encoding="utf-8").rstrip("\n")
    assert loaded.to_dict() == fixture_data()
    assert loaded.program.signature == "a: f32[512,512], v: f32[512]"
    assert [(advice.rule, advice.change) for advice in loaded.advice] == [("product-order", "y = a @ (a @ v)")]
    assert loaded.hotspots().source[0] == "y = a @ a @ v"
    assert loaded.memory.at_peak.bytes[0] == 4 * 512 * 512
    assert "dot" in loaded.hlo and "dot_general" in loaded.stablehlo and loaded.executable is None
    assert sum("tz-graph" in div.get("class", "") for div in Parsed(loaded.to_html()).all("div")) >= 3


def test_what_needs_the_program_says_so(tmp_path):
    loaded = again(tz.explore(jnp.sin, jnp.ones(2), no_time=True), tmp_path)
    for action in (loaded.graph, loaded.passes, loaded.code, lambda: loaded.for_target("t4")):
        with pytest.raises(tz.TenzrError, match="run the code again"):
            action()
    for flag, action in {
        "profile": loaded.hotspots,
        "numerics": lambda: loaded.numerics,
        "memory": lambda: loaded.memory,
    }.items():
        with pytest.raises(tz.TenzrError, match=f"--show {flag}"):
            action()


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent="\t").encode() + b"\n\n",
        lambda text: json.dumps(json.loads(text), sort_keys=True, separators=(",", ":")).encode(),
        lambda text: re.sub(r"(?<=[0-9])\.0(?=,\n|\n)", "", json.dumps(json.loads(text), indent=1)).encode(),
    ],
    ids=["CRLF", "BOM", "UTF-16", "tabs", "sorted", "whole numbers"],
)
def test_it_loads_the_same_however_an_editor_saved_it(tmp_path, edit):
    (tmp_path / "edited.json").write_bytes(edit(FIXTURE.read_text(encoding="utf-8")))
    assert_alike(tz.load(tmp_path / "edited.json"), tz.load(FIXTURE))


@pytest.mark.parametrize(
    ("edit", "says"),
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data[:10], "cut short"),
        (lambda data: b" \n", "is empty"),
        (lambda data: b"\x80\x04pickle", "not JSON"),
        (lambda data: b'{"cells": []}', "not a saved report"),
        (lambda data: b"[1]", "not a saved report"),
        (lambda data: b"[" * 100_000, "not JSON"),
        (lambda data: data.replace(b'"version": 1', b'"version": 2'), "newer tenzr-lab.*version 2"),
        (lambda data: data.replace(b'"version": 1', b'"version": "one"'), "damaged.*version"),
        (lambda data: data.replace(b'"version": 1', b'"version": NaN'), "NaN is not a JSON value"),
        (lambda data: data.replace(b'\n "versions"', b'\n<<<<<<< HEAD\n "versions"'), "merge conflict"),
        (lambda data: data.replace(b'"page"', b'"leaf"'), "damaged.*page"),
    ],
)
def test_a_bad_file_gets_a_clear_error(tmp_path, edit, says):
    (tmp_path / "bad.json").write_bytes(edit(FIXTURE.read_bytes()))
    with pytest.raises(tz.ReportFileError, match=rf"bad\.json .*{says}"):
        tz.load(tmp_path / "bad.json")


def test_past_the_limit_nothing_is_read_or_overwritten(tmp_path, monkeypatch):
    loaded = tz.load(FIXTURE)
    (path := tmp_path / "kept.json").write_text("earlier")
    monkeypatch.setattr(saved, "MAX_BYTES", 5000)
    with pytest.raises(tz.LimitError, match=r"5\.00 kB"):
        tz.load(FIXTURE)
    with pytest.raises(tz.LimitError):
        loaded.save(path)
    assert path.read_text() == "earlier"


def places(value):
    for key in value if isinstance(value, dict) else range(min(len(value), 4)):
        yield value, key
        if isinstance(value[key], (dict, list)):
            yield from places(value[key])


@pytest.mark.slow
def test_any_edit_is_refused_or_stays_text(tmp_path):
    rng, data, shown = random.Random(0), fixture_data(), 0
    plain = {tag for tag, _ in Parsed(tz.load(FIXTURE).to_html()).tags}
    for holder, key in rng.sample(list(places(data)), 120):
        old = holder[key]
        hostile = f"\x1b[2J\ud800'>{HOSTILE}<iframe onload=x>"
        holder[key] = hostile if isinstance(old, str) else rng.choice([None, -1, 0, 10**30, 1e308, [], {}, hostile])
        try:
            loaded = loaded_from(data, tmp_path)
        except tz.ReportFileError:
            continue
        finally:
            holder[key] = old
        shown += 1
        assert loaded.to_dict()["format"] == "tenzr-report"
        page = Parsed(loaded.to_html())
        assert {tag for tag, _ in page.tags} <= plain and "\x1b" not in str(loaded)
        assert not any("onload" in attributes or "alert" in attributes.get("style", "") for _, attributes in page.tags)
        if loaded.program is not None and "dot" in str(loaded.program):
            changes = tz.diff(loaded, FIXTURE)
            assert "<iframe" not in changes.to_html() and "\x1b" not in str(changes)
        with warnings.catch_warnings(action="ignore"):
            try:
                tz.expect(loaded, baseline=FIXTURE)
            except AssertionError as error:
                assert "over its budget" in str(error)
    assert 30 < shown < 120


@pytest.mark.parametrize(
    "inside",
    [
        "<script>alert(1)</script>",
        '<g onclick="alert(1)"/>',
        '<path fill="url(//example.invalid/a)"/>',
        '<a href="javascript:alert(1)"/>',
        '<foreignObject><img xmlns="http://www.w3.org/1999/xhtml" src="x"/></foreignObject>',
        "<style>* { color: red }</style>",
        "<g>",
    ],
)
def test_only_shapes_and_text_are_put_into_the_page(tmp_path, inside):
    data = fixture_data()
    content = next(view for view in data["report"]["page"]["views"] if view["name"] == "graph")["content"]
    assert is_plain_drawing(content["svg"])
    content.update(svg=content["svg"].replace("</svg>", f"{inside}</svg>"), sections=[])
    assert not [
        div for div in Parsed(loaded_from(data, tmp_path).to_html()).all("div") if "tz-graph" in div.get("class", "")
    ]


def nested(depth):
    return {"sections": [{"title": "inside", "content": nested(depth - 1)}]} if depth > 1 else {}


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (nested(9), "nested too deeply"),
        ({"tables": [{"header": ["a"], "rows": [["a", "b"]]}]}, "differ in length"),
        ({"tables": [{"header": ["a"], "rows": [["a"]], "links": [[0], [0]]}]}, "differ in length"),
        ({"tables": [{"header": ["a" * 10**4], "rows": [[""]] * 10**4}]}, "table is too large"),
        ({"listing": [[[], "a" * 10**4, []], *[[[], "", []]] * 10**4]}, "listing is too large"),
        ({"listing": [[[], "", [-1]]]}, ">= 0"),
        ({"listing": [[[["gutter", "a", ""]], "", []]]}, "gutter"),
        ({"sections": [{"title": "a", "content": {}, "stage": '" onclick="'}]}, "stage"),
        ({"with_pictures": "print"}, "with_pictures"),
    ],
)
@pytest.mark.parametrize("key", ["content", "as_text"])
def test_a_view_that_cannot_be_rendered_is_refused_on_loading(tmp_path, key, content, says):
    data = fixture_data()
    data["parts"] = [fixture_data()["report"]]
    data["parts"][0]["page"]["views"][0][key] = content
    with pytest.raises(tz.ReportFileError, match=f"damaged report: .*{says}"):
        loaded_from(data, tmp_path)


def test_a_file_cannot_hide_text_behind_a_button(tmp_path):
    data = fixture_data()
    data["report"]["page"]["views"][0]["content"]["to_copy"] = "unseen()"
    assert "unseen()" not in Parsed(loaded_from(data, tmp_path).to_html()).text


def test_a_summary_and_a_baseline_make_no_page(nb, tmp_path, monkeypatch):
    report = nb.tenzr("y = x\nfor _ in range(300):\n    y = jnp.sin(y)\nz = jnp.tile(y, 9)", "--no-time -q")
    monkeypatch.setattr(report_view, "page", None)
    monkeypatch.setenv("TENZR_UPDATE_BASELINES", "1")
    assert len(report.summary()["parts"]) == len(report.parts) > 1
    tz.expect(report, baseline=tmp_path / "step.json")
    last = json.loads((tmp_path / "step.json").read_bytes())["parts"][-1]
    assert any("peak_bytes" in line["figures"] for line in last["program"]["lines"]), "each part has its shares"


def test_a_diff_gives_no_ratio_for_times_from_another_machine(tmp_path):
    data = tz.explore(lambda v: v @ v, jnp.ones((8, 8)), budget="100ms").to_dict()
    data["report"]["program"].update(jit_s=5.0, jit_iqr_s=0.001)
    here = str(tz.diff(loaded_from(data, tmp_path), tz.last()))
    assert here.endswith("\nNo difference.") and re.search(r"(?m)^jit time .*×$", here)
    data["machine"]["processor"], data["versions"]["jax"] = "Z80", "0.1"
    elsewhere = str(tz.diff(loaded_from(data, tmp_path), tz.last()))
    caption = elsewhere.splitlines()[-1]
    assert re.search(r"(?m)^jit time .* not comparable", elsewhere) and "different machines (Z80" in caption
    assert f"made with jax 0.1, not {jax.__version__}" in caption


def test_the_magic_compares_paths(nb, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("old.json", "my run, 1.json"):
        nb.tenzr("y = jnp.sin(x)").save(name)
    nb.tenzr("y = jnp.cos(x)", "--no-time -o new")
    for line in ("old.json new", "old.json,new", "old.json", "--stage hlo 'my run, 1.json' new"):
        out = nb.run(f"%tenzr diff {line}").out
        assert re.search(r"(?m)^- .*sin", out) and re.search(r"(?m)^\+ .*cos", out) and "before (" in out
    out = nb.run('%tenzr diff old.json, "my run, 1.json"').out
    assert re.search("No difference|The program is the same, but the wall time", out), "the first run may have compiled"
    assert "cannot read gone.json" in str(nb.attempt("%tenzr diff gone.json new").error)


def test_a_change_to_paste_is_set_as_code():
    assert "write <code>y = a @ (a @ v)</code>: " in tz.load(FIXTURE).to_html()


def test_a_summary_has_each_finding_with_its_patch_also_from_a_file_of_version_1(nb):
    (old,) = tz.load(FIXTURE).summary()["findings"]
    assert (old["kind"], old["line"]) == ("advice", 1) and old["patch"].endswith("+y = a @ (a @ v)")
    nb.run("A, v = jnp.ones((900, 900)), jnp.ones(900)")
    summary = nb.tenzr("y = A @ A @ v", "--tune --budget 20s").summary()
    assert summary["findings"][0]["patch"] == "-y = A @ A @ v\n+y = A @ (A @ v)" in summary["patch"]
    assert summary["findings"][0]["file"] is None and len(json.dumps(summary, allow_nan=False)) < 3000


def test_a_result_that_is_read_from_a_part_is_saved_with_the_whole(nb, tmp_path):
    report = nb.tenzr("y = jnp.outer(x, x)\nfor _ in range(100):\n    y = jnp.tanh(y)")
    at_peak = report.parts[0].memory.at_peak
    assert report.parts[0].memory is report.parts[0].memory
    assert list(again(report, tmp_path).parts[0].memory.at_peak.bytes) == list(at_peak.bytes)


def test_a_diff_refuses_a_damaged_table_of_times(nb, tmp_path):
    data = nb.tenzr("y = x + 1").to_dict()
    account = data["report"]["tables"]["account"]
    account["rows"][0][[name for name, _ in account["columns"]].index("seconds")] = "abc"
    with pytest.raises(tz.ReportFileError, match="damaged"):
        tz.diff(loaded_from(data, tmp_path), tz.last())
