import os
import subprocess
import sys

import pytest
from IPython.core.completer import provisionalcompleter

import tenzr_lab as tz
from tenzr_lab.notebook.flags import FLAGS
from tests.support.jupyter import isolated_environment


@pytest.fixture
def fresh(nb):
    yield nb
    nb.shell.config.pop("TenzrMagics", None)
    nb.run("%reload_ext tenzr_lab")


def completions(nb, text):
    with provisionalcompleter():
        return {text[: found.start] + found.text for found in nb.shell.Completer.completions(text, len(text))}


@pytest.mark.parametrize(
    ("typed", "wanted"),
    [
        ("%%tenzr --bu", "%%tenzr --budget"),
        ("%%tenzr -q --show program --no", "%%tenzr -q --show program --no-time"),
        ("%%tenzr --show sta", "%%tenzr --show stablehlo"),
        ("%%tenzr --compiler xla,ir", "%%tenzr --compiler xla,iree"),
        ("%%tenzr --only my_v", "%%tenzr --only my_variable"),
        ("%tenzr wa", "%tenzr watch"),
        ("%tenzr watch of", "%tenzr watch off"),
        ("%%tenzr\nmy_v", "%%tenzr\nmy_variable"),
    ],
)
def test_tab_completion(nb, typed, wanted):
    nb.run("my_variable = 1")
    assert completions(nb, typed) == {wanted}


def test_help_explains_every_option(nb):
    for text in (nb.run("%%tenzr --help\nx").out, nb.shell.object_inspect_text("%%tenzr")):
        assert all(flag in text for flag in FLAGS) and "%config TenzrMagics" in text


def test_config_sets_defaults_and_flags_override_them(fresh):
    fresh.run(
        "%config TenzrMagics.max_ops = 1\n%config TenzrMagics.no_time = True\n%config TenzrMagics.show = 'program'"
    )
    assert "▾ Program" in fresh.run("%%tenzr\ny = x + 1 + 1").out
    assert len(tz.last().program.ops) == 1 and tz.last().timings.empty
    report = fresh.tenzr("y = x + 1 + 1", "--max-ops 5 --budget 50ms")
    assert len(report.program.ops) == 2 and len(report.timings) == 1


def test_a_default_budget_does_not_make_a_hit_measure_again(fresh):
    fresh.run("%config TenzrMagics.budget = '50ms'")
    first, second = (fresh.tenzr("y = x + 1", "").timings.jit_s[0] for _ in range(2))
    assert first == second


def test_a_bad_default_is_refused(fresh, caplog):
    fresh.attempt("%config TenzrMagics.show = 'programme'")
    assert "did you mean program?" in caplog.text
    fresh.run("%reload_ext tenzr_lab")
    assert fresh.tenzr("y = x + 1").agrees


def test_loading_twice_reloading_and_unloading_leave_nothing_behind(fresh):
    shell = fresh.shell

    def state():
        hooks = {name: len(chain.chain) for name, chain in shell.strdispatchers["complete_command"].strs.items()}
        events = {name: len(callbacks) for name, callbacks in shell.events.callbacks.items()}
        return len(shell.input_transformers_post), len(shell.configurables), hooks, events

    loaded = state()
    fresh.run("%tenzr watch\n%load_ext tenzr_lab\n%reload_ext tenzr_lab\ntz.load_ipython_extension(get_ipython())")
    assert state() == loaded and fresh.tenzr("y = x + 1").agrees
    fresh.run("%unload_ext tenzr_lab")
    assert state()[:2] == (loaded[0] - 1, loaded[1] - 1) and "%%tenzr" not in state()[2]
    assert "not found" in str(fresh.attempt("%%tenzr\nx").error)


@pytest.mark.slow
def test_terminal_ipython_gets_the_text_report(tmp_path):
    cell = "import jax.numpy as jnp; get_ipython().run_cell('%%tenzr --no-time\\ny = jnp.ones(2) * 2')"
    command = [sys.executable, "-m", "IPython", "--ext", "tenzr_lab", "--TenzrMagics.show=program", "-c", cell]
    done = subprocess.run(command, env=isolated_environment(tmp_path), capture_output=True, encoding="utf-8")
    assert "Cache MISS" in done.stdout and "▾ Program" in done.stdout and "<div" not in done.stdout


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ)


@pytest.mark.slow
def test_the_python_api_needs_no_ipython_and_loading_is_light():
    done = run_python(
        "import sys; sys.modules.update(IPython=None, ipywidgets=None, traitlets=None)\n"
        "import importlib, pkgutil, tenzr_lab as tz\n"
        "assert 'tenzr_lab.pipeline' not in sys.modules and tz.explore and 'jit' in dir(tz)\n"
        "assert not {'pandas', 'matplotlib', 'jinja2', 'graphviz', 'iree'} & set(sys.modules)\n"
        "names = [m.name for m in pkgutil.walk_packages(tz.__path__, 'tenzr_lab.') if '.notebook' not in m.name]\n"
        "[importlib.import_module(name) for name in names]\n"
        "print(bool(names) and set(names) <= set(sys.modules), tz.explore(abs, 1.0, no_time=True).agrees)"
    )
    assert done.stdout == "True True\n", done.stderr


@pytest.mark.slow
def test_a_newer_jax_gives_one_warning():
    done = run_python("import jax; jax.__version_info__ = (0, 99, 0)\nimport tenzr_lab, tenzr_lab.compat.versions")
    assert done.stderr.count("tenzr-lab is tested up to jax") == 1
    assert "tested up to" not in run_python("import tenzr_lab").stderr
