import re

import pytest

import tenzr_lab as tz
from tenzr_lab.analysis.explorer import graph
from tenzr_lab.api.report import findings_of
from tests.support.jupyter import find_chromium
from tests.support.manual import ROOT
from tests.support.pages import HOSTILE, Parsed, labels
from tests.support.shell import TRANSFORMER

GPT = """
import flax.linen as nn, optax
from flax.training.train_state import TrainState
class Attention(nn.Module):
    @nn.compact
    def __call__(self, h):
        q, k, v = jnp.split(nn.Dense(24, name="qkv")(h), 3, -1)
        return nn.Dense(8, name="out")(jax.nn.softmax(q @ k.mT) @ v)
class Block(nn.Module):
    @nn.compact
    def __call__(self, h):
        h = h + Attention(name="attention")(nn.LayerNorm()(h))
        return h + nn.Dense(8, name="down")(nn.gelu(nn.Dense(32, name="up")(nn.LayerNorm()(h))))
class GPT(nn.Module):
    @nn.compact
    def __call__(self, ids):
        h = nn.Embed(50, 8)(ids)
        h = h + nn.Embed(4, 8)(jnp.arange(ids.shape[1]))
        for i in range(3):
            h = Block(name=f"block{i}")(h)
        return nn.Dense(50, name="head")(nn.LayerNorm()(h))
@jax.jit
def train_step(state, ids):
    def loss_fn(params):
        logits = state.apply_fn(params, ids[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()
    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss
ids = jnp.ones((2, 5), int)
shapes = jax.eval_shape(GPT().init, jax.random.key(0), ids[:, :-1])
params = jax.tree.map(lambda each: jax.device_put(np.ones(each.shape, "f")), shapes)
state = TrainState.create(apply_fn=GPT().apply, params=params, tx=optax.sgd(0.1))
"""
MODULES = """
import equinox as eqx
class Block(eqx.Module):
    mlp: eqx.nn.MLP
    def __call__(self, h):
        return h + self.mlp(h)
class Net(eqx.Module):
    blocks: list
    def __call__(self, h):
        for block in self.blocks:
            h = block(h)
        return h
net = Net([Block(eqx.nn.MLP(4, 4, width, 1, key=jax.random.key(0))) for width in (8, 8, 8, 64, 8)])
"""
MEASURE = """element => {
    const frame = element.getBoundingClientRect(), texts = [...element.querySelectorAll("text")];
    const isInView = (box) => box.left >= frame.left && box.right <= frame.right
        && box.top >= frame.top && box.bottom <= Math.min(frame.bottom, frame.top + 600);
    return {
        hidden: texts.filter((text) => !isInView(text.getBoundingClientRect())).map((text) => text.textContent),
        smallest: Math.min(...texts.map((text) => text.getAttribute("font-size") * text.getScreenCTM().a)),
    };
}"""


def drawn(picture):
    return [label.replace("\xa0", " ") for label in labels(picture.pipe("svg", encoding="utf-8"))]


def drawings(report):
    return dict(graph.stage_graph(findings_of(report).main, "program").drawings)


def boxes(report):
    return [node.title for node in drawings(report)[""] if node.kind in ("box", "repeat")]


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium())
        page, errors = browser.new_page(viewport={"width": 1366, "height": 768}), []
        page.on("pageerror", errors.append)
        yield page
        browser.close()
    assert not errors


def show(page, report, is_light=True):
    """The report is as wide as in JupyterLab with its side bar open."""
    page.set_content(f'<body data-jp-theme-light="{str(is_light).lower()}" style="width: 914px">{report.to_html()}')
    page.get_by_role("button", name="Graph", exact=True).click()
    page.locator(".tz-graph svg").first.wait_for()
    return page.locator(".tz-graph").first


@pytest.mark.slow
def test_a_gpts_step_opens_whole_and_legible_and_its_boxes_open_in_place(nb, page, tmp_path):
    pytest.importorskip("flax")
    nb.run(GPT)
    report = nb.tenzr("state, loss = train_step(state, ids)")
    report.save(tmp_path / "saved.json")
    for shown, is_light in ((report, True), (tz.load(tmp_path / "saved.json"), False)):
        frame = show(page, shown, is_light)
        seen = frame.evaluate(MEASURE)
        assert seen["hidden"] == [] and seen["smallest"] >= 10
        assert (frame.locator("svg").evaluate("svg => getComputedStyle(svg).filter") == "none") == is_light
        forward, backward = (
            frame.get_by_role("button", name=name) for name in ("block0 … block2 ×3", "block2 … block0 ×3")
        )
        assert forward.bounding_box()["x"] < backward.bounding_box()["x"]
    forward.hover()
    start = forward.bounding_box()
    page.mouse.down()
    page.mouse.move(start["x"] + start["width"] / 2 + 30, start["y"] + start["height"] / 2, steps=3)
    page.mouse.up()
    assert "attention" not in frame.text_content(), "a drag opens nothing"
    forward.click()
    frame.get_by_role("button", name="attention").click()
    frame.get_by_role("button", name="qkv").press("Enter")
    assert all(text in frame.text_content() for text in ("['qkv']['kernel']", "f32[8,24]", "apply_gradients"))
    assert frame.evaluate(MEASURE)["smallest"] >= 10
    forward.click()
    assert frame.evaluate(MEASURE)["hidden"] == []
    page.locator(".tz-canvas").get_by_role("button", name="Fill window").click()
    assert frame.bounding_box()["width"] > 1300
    page.keyboard.press("Escape")
    assert frame.bounding_box()["width"] < 914


@pytest.mark.slow
def test_a_box_with_no_drawing_lists_its_ops_and_an_old_report_shows_its_graph(nb, page, monkeypatch):
    monkeypatch.setattr(graph, "MAX_DRAWN", 0)
    report = nb.tenzr("y = x" + "".join(f"\ny = jnp.sin(y) * {index}.5" for index in range(27)))
    show(page, report).locator("g.tz-folded").first.click()
    page.locator(".tz-ops > span").first.wait_for()
    assert page.locator(".tz-ops > span").count() == 6
    assert show(page, tz.load(ROOT / "tests/fixtures/report-1.json")).locator("g.node").count() > 2


def test_a_cell_that_is_one_call_opens_it_and_groups_nest(nb):
    nb.run("@jax.jit\ndef helper(v):\n    return lax.scan(lambda c, _: (jnp.cos(c), None), jnp.sin(v), length=3)[0]")
    report = nb.tenzr("y = helper(x)")
    assert {"x", "helper", "sin", "scan", "scan of 3 steps", "cos", "y"} <= set(drawn(report.graph()))
    assert drawn(report.graph()).count("helper") == 1 and not boxes(report)
    assert re.search(r"subgraph cluster_\d+ \{[^}]*subgraph cluster_\d+ \{[^}]*cos", report.graph().source)
    assert {"sine", "cosine"} <= set(drawn(report.graph("stablehlo")))
    assert {"sine", "cosine"} <= set(drawn(report.graph("hlo")))
    assert "max(·, 0.0)" in drawn(nb.tenzr("y = jax.nn.relu(x)").graph())


@pytest.mark.slow
def test_a_gradient_of_plain_functions_has_a_box_for_each_call(nb, tmp_path):
    nb.run("LAYERS = 4" + TRANSFORMER)
    report = nb.tenzr("grads = jax.grad(loss)(params, tokens)")
    assert [title for title in boxes(report) if "block" in title] == ["block", "block  ×3", "block  ×3", "block"]
    assert {"forward pass", "backward pass", "tokens", "grads", "20 arrays"} <= set(drawn(report.graph()))
    assert [node.title for node in drawings(report)["forward pass / block"]].count("norm") == 2
    html = report.to_html()
    assert len(html.encode()) < 200_000 and "Not drawn" not in html and "failed" not in Parsed(html).text
    without_scripts = Parsed(
        re.sub(r"(?s)<script.*?</script>", "", html.partition("tz-view-graph")[2].partition("</details>")[0])
    )
    assert "forward pass" in labels(without_scripts.picture()) and "click" not in without_scripts.text.lower()
    for stage in ("stablehlo", "hlo"):
        assert {"tokens", "grads", "norm", "block"} <= set(drawn(report.graph(stage)))
    assert "tanh" in report.graph(part="block").source and "tanh" not in report.graph(part="norm").source
    assert report.graph(fold=False).source.count("dot_general") > 50
    with pytest.raises(ValueError, match="there are norm, line"):
        report.graph(part=99)
    for name in ("g.dot", "g.svg"):
        report.graph().export(tmp_path / name)
    assert (tmp_path / "g.dot").read_text().startswith("digraph")
    assert "grads" in labels((tmp_path / "g.svg").read_text())


@pytest.mark.slow
def test_a_wider_block_is_not_folded_with_the_others(nb):
    pytest.importorskip("equinox")
    nb.run(MODULES)
    assert boxes(nb.tenzr("y = net(x)")) == ["blocks[0] … blocks[2]  ×3", "blocks[3]", "blocks[4]"]


@pytest.mark.parametrize(
    ("body", "counts"),
    [
        ("y = jnp.sin(y) * 2 + x", ["15"]),
        ("y = jnp.sin(y) * (i + 2) + x", []),
        ("y, z = jax.tree.map(lambda v: jnp.sin(v) * 2, (y, z))", ["30"]),
    ],
)
def test_a_count_is_of_copies_that_are_the_same(nb, body, counts):
    report = nb.tenzr(f"y = z = x\nfor i in range(15):\n    {body}")
    assert re.findall(r"×(\d+)", " ".join(boxes(report))) == counts
    assert ("round of" in report.graph().source) == ("tree.map" not in body)


@pytest.mark.slow
def test_a_scan_has_its_body_once_and_a_checkpoint_its_own_box(nb):
    nb.run("LAYERS = 3" + TRANSFORMER + "stacked = jax.tree.map(lambda *each: jnp.stack(each), *params)")
    nb.run("scanned = lambda p: lax.scan(lambda h, p: (jax.checkpoint(block)(p, h), None), tokens, p)[0].sum()")
    shown = drawn(nb.tenzr("grads = jax.jit(jax.grad(scanned))(stacked)").graph())
    assert shown.count("scan of 3 steps") == 2 and {"block", "recomputed", "5 arrays of stacked"} <= set(shown)


@pytest.mark.slow
def test_a_program_of_many_lines_has_few_boxes_that_hold_every_op(nb):
    report = nb.tenzr("y = x\n" + "".join(f"y = y * {index}.5\n" for index in range(300)))
    overview = [node for node in drawings(report)[""] if node.kind == "box"]
    assert len(overview) <= 9 and sum(int(node.detail.split()[0]) for node in overview) == 300
    assert len(set(re.findall(r"tz-s\d+", report.graph().source))) == 300, "a box is linked to each of its lines"


def test_a_boxs_title_stays_text_and_a_saved_box_has_no_data(nb, tmp_path):
    nb.run(f"data = np.float32([71234.0])\ndef named(v):\n    return v * v + v\nnamed.__name__ = {HOSTILE!r}")
    report = nb.tenzr("y = jax.jit(named)(x)" + "\ny = y * data[0] + x" * 30)
    page = Parsed(report.to_html())
    assert [script for script in page.all("script") if not script] == [{}]
    assert any("</script>&am" in label for label in labels(page.picture()))
    report.save(tmp_path / "saved.json")
    assert "71234" in report.graph(fold=False).source and "71234" not in (tmp_path / "saved.json").read_text()
