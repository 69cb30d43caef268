import pytest

from tenzr_lab.notebook.flags import ARGUMENTS, FLAGS
from tenzr_lab.pipeline.options import VIEWS
from tests.support.jupyter import Kernel
from tests.support.pages import Parsed, labels

pytestmark = pytest.mark.slow

CELL = "%%tenzr --budget 100ms\ny = jnp.tanh(x) * 2"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    kernel.check("%load_ext tenzr_lab\nimport jax, jax.numpy as jnp, tenzr_lab as tz")
    kernel.check("top_level = jax._src.core.trace_ctx.trace")
    yield kernel
    kernel.close()


def test_miss_hit_miss_with_no_dot_on_the_path(kernel):
    kernel.check("import shutil\nassert not shutil.which('dot')\ntz.get_cache().clear()\nx = jnp.ones(4)")
    (first,), (second,) = kernel.check(CELL), kernel.check(CELL)
    kernel.check("x = jnp.ones(9)")
    (third,) = kernel.check(CELL)
    assert "\nCache MISS: first seen" in first.data["text/plain"]
    assert "\nCache HIT" in second.data["text/plain"]
    assert "\nCache MISS: x changed shape, f32[4] → f32[9] · " in third.data["text/plain"]
    assert "\nx: f32[4] " in third.data["text/plain"]
    assert "tanh" in labels(Parsed(third.data["text/html"]).picture())


def test_the_usual_output_comes_first_and_once(kernel):
    kernel.check("import matplotlib.pyplot as plt\nx = jnp.ones(4)")
    outputs = kernel.check("%%tenzr --time --budget 300ms\nprint('hi')\nplt.figure()\nplt.plot(x * 2)\nx.sum()")
    assert [output.output_type for output in outputs] == ["stream", "execute_result", "display_data", "display_data"]
    assert "image/png" in outputs[2].data
    assert outputs[3].data["text/plain"].startswith("The cell took")


def test_an_error_fails_the_cell_with_only_the_users_frames(kernel):
    reply, (error,) = kernel.run("%%tenzr\ny = jnp.ones(2)\n1 / 0")
    assert (reply["status"], error.ename) == ("error", "ZeroDivisionError")
    assert "tenzr" not in "".join(error.traceback)


@pytest.mark.parametrize(
    ("typed", "wanted"),
    [
        ("%%tenzr ", list(FLAGS)),
        ("%%tenzr --", [flag for flag in FLAGS if flag.startswith("--")]),
        ("%%tenzr --no-t", ["--no-time"]),
        ("%%tenzr --budget 1s --NO", ["--no-time"]),
        ("%%tenzr --pri", []),
        ("%%tenzr --name pri", []),
        ("%%tenzr --show ", [*VIEWS, "all"]),
        ("%%tenzr --show=hlo,pro", ["program", "profile"]),
        ("%%tenzr --sweep top_", ["top_level"]),
        ("%%tenzr --sweep d=f32,bf", ["bf16", "bfloat16"]),
        ("%%tenzr --only I", []),
        ("%tenzr ", list(ARGUMENTS)),
        ("%tenzr diff --stage s", ["stablehlo"]),
        ("%%tenzr\ntop_l", ["top_level"]),
    ],
)
def test_the_whole_list_of_completions(kernel, typed, wanted):
    reply = kernel.client.complete(f"{typed}\ny = 1", len(typed), reply=True, timeout=180)["content"]
    assert reply["matches"] == wanted
    assert not wanted or wanted[0].startswith(typed[reply["cursor_start"] : reply["cursor_end"]].lower())


def test_help_needs_no_body(kernel):
    assert "--max-ops N" in kernel.check("%%tenzr --help")[0].text


def test_top_level_await(kernel):
    outputs = kernel.check("%%tenzr --no-time\nimport asyncio\nawait asyncio.sleep(0.01)\ny = jnp.ones(3) + 1")
    assert "agrees with eager" in outputs[-1].data["text/html"]


@pytest.mark.parametrize(
    "cell",
    [
        "%%tenzr --max-ops 10000000\nx = x + 1\nprint('now', flush=True)\nwhile True:\n    jax.grad(jnp.sin)(1.0)",
        "%%tenzr --budget 10min\nx = x + 1\nprint('now', flush=True)",
        "%%tenzr --budget 10min\nx = x + 1\ny = x\nfor i in range(600):\n    y = jnp.sort(y)\nprint('now', flush=True)",
    ],
    ids=["recording", "timing", "compiling"],
)
def test_ctrl_c_leaves_the_kernel_clean(kernel, cell):
    kernel.check("x = jnp.zeros(4)\njax.grad(jnp.sin)(1.0)")
    reply, _ = kernel.run(cell, interrupt_on="now")
    assert reply["ename"] == "KeyboardInterrupt"
    kernel.check("assert jax._src.core.trace_ctx.trace is top_level and x[0] == 1 and 'print' not in globals()")
    assert "agrees with eager" in kernel.check(CELL)[0].data["text/html"]
