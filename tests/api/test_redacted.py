import base64
import gzip
import json
import re
import urllib.parse
from pathlib import Path

import jax.numpy as jnp
import pytest

import tenzr_lab as tz

FIXTURE = Path(__file__).parents[1] / "fixtures" / "report-1.json"
SETUP = """
data = np.array([71234.0, 82345.0, 93456.0, 1.0], "f")
whole, long, given = data.astype("i"), np.tile(data, 100), jnp.asarray(data)
names = ["Alice", "Bob"]
"""
# Each as it is printed, rounded, inverted, and in the bits of a float32 and a float64.
SECRET = re.compile(
    r"(?<![\w.])(?:71,?234|82,?345|93,?456)(?![\d])|(?<!\d)(?:7\.123|8\.23[45]|9\.34[56])\d*[eE]|1\.4038\d*[eE]"
    r"|(?i:478B2100|00218B47|40F16420)|Alice|Bob"
)
STAGES = ("program", "stablehlo", "hlo")


def unpacked(text):
    """The text, with that of its compressed views and its pictures."""
    for packed in re.findall(r"H4sI[A-Za-z0-9+/=]+", text):
        text = text.replace(packed, urllib.parse.unquote(gzip.decompress(base64.b64decode(packed)).decode()))
    return re.sub(r"(?<=;base64,)[A-Za-z0-9+/=]+", lambda match: base64.b64decode(match[0]).decode(), text)


def saved_texts(report, folder):
    paths = [folder / "report.json", folder / "report.html"]
    for path in paths:
        report.save(path)
    return [unpacked(path.read_text(encoding="utf-8")) for path in paths]


def leaks(text):
    return [text[max(0, match.start() - 60) : match.end() + 20] for match in SECRET.finditer(text)][:5]


@pytest.mark.parametrize(
    ("cells", "flags"),
    [
        (["y = jax.jit(lambda v: v * data + whole + given + (v[0] * long).sum())(x)"], "--show all"),
        (["y = jax.jit(lambda v: v * np.full(4, data[0]))(x)"], "--show code,passes"),
        (["y = x * data[0]\nz = x / data[0] + float(given[1])\nn = x.astype('i') * whole[2]"], "--show all"),
        (["y = x * complex(data[0], data[1])\nz = x.at[9].get(mode='fill', fill_value=int(whole[2]))"], "--show code"),
        (["y = x\nfor _ in range(200):\n    y = jnp.minimum(y, data[0])\nz = lax.map(lambda v: v - data[1], y)"], ""),
        (["y = lax.composite(lambda v, k: v * k, 'my.op')(x, k=int(whole[0]))"], ""),
        (["y = jax.export.export(jax.jit(lambda v: v * data + data[1]))(x).call(x)"], "--show code"),
        (["y = x * data[0]", "y = x * data[1]"], ""),
        (["k = next(each)\ny = x * k"] * 3, ""),
        (["other = x * 71234.0", "y = jnp.sort(x)"], ""),
        (["y = jnp.log(-given)\nz = given.astype('i') * given.astype('i')\nc = jnp.cumprod(jnp.tile(given, 9))"], ""),
        (["for k, name in zip(whole[:2].tolist(), names):\n    y = static(x, k, name)"], ""),
        (["y = stale(x)", "rate, label = float(data[1]), names[1]\ny = stale(x)"], ""),
        (["if n > 5:\n    raise ValueError(data, names)\ny = x * n"], "--sweep n=8"),
    ],
    ids=[
        "arrays",
        "one value in an array",
        "scalars",
        "complex and a parameter",
        "loops",
        "a composite",
        "an exported function",
        "a miss",
        "churn",
        "another cell",
        "numerics",
        "static arguments",
        "stale",
        "a sweep's error",
    ],
)
def test_no_value_of_the_data_is_saved(nb, tmp_path, cells, flags):
    nb.run(SETUP)
    nb.run("""
        static, each, n = jax.jit(lambda v, k, name: v + 1, static_argnums=(1, 2)), iter(data), 2
        rate, label = float(data[0]), names[0]
        stale = jax.jit(lambda v: v * rate * len(label))
    """)
    for cell in cells:
        report = nb.tenzr(cell, flags if "--sweep" in flags else f"--no-time {flags}")
    assert leaks(unpacked(report.to_html()))
    for text in saved_texts(report, tmp_path):
        assert not leaks(text)
    loaded = tz.load(tmp_path / "report.json")
    assert loaded.to_dict() == json.loads((tmp_path / "report.json").read_bytes())
    assert not any(tz.diff(loaded, report, stage=stage).changed for stage in STAGES)


def test_a_number_in_the_source_stays(nb, tmp_path):
    report = nb.tenzr("y = (x * 3.25 - 1e-5).mean() + 10_000", "--no-time --show code,program,stablehlo,hlo")
    report.save(tmp_path / "report.json")
    loaded = tz.load(tmp_path / "report.json")
    assert "mul(x, 3.25)" in str(loaded.program) and "dense<3.250000e+00>" in loaded.stablehlo
    assert "constant(3.25)" in loaded.hlo and "…" not in loaded.stablehlo and "define " in str(loaded)


@pytest.mark.parametrize("cell", ["y = x * data[0]", "y = jax.jit(lambda v: v * data)(x)"])
def test_a_diff_sees_that_a_hidden_value_changed(nb, tmp_path, cell):
    nb.run(SETUP)
    nb.tenzr(cell).save(path := tmp_path / "report.json")
    nb.run("data = data + 7")
    nb.tenzr(cell)
    for stage in STAGES:
        changes = tz.diff(path, stage=stage)
        assert changes.changed and "No difference" not in str(changes)


def test_an_exported_graph_has_no_value_of_the_data(nb, tmp_path):
    nb.run(SETUP)
    graph = nb.tenzr("y = x * -data[0] + 3.25").graph()
    assert leaks(graph.source)
    for name in ("graph.dot", "graph.svg"):
        graph.export(tmp_path / "new" / name)
        assert not leaks(text := (tmp_path / "new" / name).read_text(encoding="utf-8")) and "3.25" in text


@pytest.mark.slow
def test_no_traceback_and_no_home_folder_is_saved(tmp_path, monkeypatch):
    home = tmp_path / "carol"
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("TENZR_DUMP_DIR", str(home / "dumps"))
    report = tz.explore(jnp.sin, jnp.ones(2), no_time=True, options={"xla_no_such_option": True})
    assert "Traceback (most" in report.to_html() and "carol" in report.to_html()
    for text in saved_texts(report, tmp_path):
        assert "Traceback" not in text and "carol" not in text and str(Path(tz.__file__).parent) not in text
        assert "xla_no_such_option" in text and "~/dumps" in text


def test_an_old_file_loses_them_when_it_is_saved_again(tmp_path):
    data = json.loads(FIXTURE.read_bytes())
    report, trace = data["report"], 'Traceback (most recent call last):\n  File "/home/carol/model.py"'
    message = "reading /home/carol/pay.npy failed with ValueError: [71234. 82345.]"
    views = {view["name"]: view for view in report["page"]["views"]}
    report["notes"].append({"kind": "failed", "line": None, "message": message, "traceback": trace})
    report["page"]["notes"].append(["failed", None, message, trace, None])
    report["lookup"]["reason"] = report["page"]["headline"][0] = "literal 71234.0 → 82345.0 (line 1)"
    report["program"]["listings"]["program"].append("  w: f32[512] = mul(v, 71234.0)")
    report["program"]["listings"]["hlo"].append("  %constant.1 = f32[] constant(71234)")
    views["fusion"]["content"] = {"caption": message, "code": trace, "is_failure": True}
    views["graph"]["content"]["svg"] = views["graph"]["content"]["svg"].replace(">tanh<", ">mul(·, &#45;71234.0)<")
    (old := tmp_path / "old.json").write_text(json.dumps(data))
    assert tz.load(old).notes[-1].traceback == trace
    for text in saved_texts(tz.load(old), tmp_path):
        assert not leaks(text) and "Traceback" not in text and "carol" not in text


def test_a_baseline_has_no_value_of_the_data(nb, tmp_path, monkeypatch):
    nb.run(SETUP)
    monkeypatch.setenv("TENZR_UPDATE_BASELINES", "1")
    tz.expect(nb.tenzr("y = jax.jit(lambda v: v * data + data[1])(x)"), baseline=tmp_path / "step.json")
    assert not leaks((tmp_path / "step.json").read_text(encoding="utf-8"))


def test_a_size_of_a_run_that_is_not_shown_uncovers_no_constant(nb):
    for size in (731, 5, 6, 7, 8, 9):
        nb.run(f"v, scale = jnp.ones({size}), {731.0 if size == 9 else 3.0}")
        report = nb.tenzr("y = v * scale", "--budget 20ms --name sizes")
    assert "731" in str(report.program) and "731" not in str(report.to_dict()["report"]["program"]["listings"])
