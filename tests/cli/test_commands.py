"""The installed command `tenzr`, run outside the checkout, against `python`."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tenzr_lab as tz

pytestmark = pytest.mark.slow

TENZR = str(Path(sys.executable).with_name("tenzr"))
MODEL = """
import jax, jax.numpy as jnp

def start(layers):
    weights = jnp.ones(8)
    for _ in range(layers):  # Over the limit on ops, as an eager init is.
        weights = jax.lax.add(weights, weights * 0)
    return weights

def loss(weights, batch):
    guess = jnp.log(batch @ weights)
    return (guess * guess).mean()

@jax.jit
def step(weights, batch, rate):
    return weights - rate * jax.grad(loss)(weights, batch)
"""
TRAIN = """
import argparse, os, sys, time
assert "jax" not in sys.modules
os.environ["JAX_ENABLE_X64"] = "1"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=3"
import model
import jax, jax.numpy as jnp

def main():
    parser = argparse.ArgumentParser()
    for flag, default in {"--lr": 0.1, "--steps": 12, "--sleep": 0.0, "--save": "", "--end": ""}.items():
        parser.add_argument(flag, type=type(default), default=default)
    given, _ = parser.parse_known_args()
    print(__name__, __file__, sys.argv, sys.path[0], sys.modules["__main__"].main is main, sorted(globals()))
    print(input(), jax.device_count(), file=sys.stderr)
    weights, batch = model.start(40), jnp.ones((4, 8))
    os.chdir("..")
    for number in range(given.steps):
        time.sleep(given.sleep)
        weights = model.step(weights, batch, given.lr)
        if number == 200:
            print("under way", flush=True)
    print(repr(weights))
    if given.end == "error":
        model.step(weights, batch[:, :3], given.lr)
    return 3

if __name__ == "__main__":
    sys.exit(main())
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("project")
    (made / "model.py").write_text(MODEL)
    (made / "train.py").write_text(TRAIN)
    (made / "graphviz.py").write_text("print('a file of the user that nothing imports')")
    return made


def run(folder, *command):
    return subprocess.run(command, cwd=folder, input="typed\n", capture_output=True, text=True, timeout=240)


def report_after(plain, recorded):
    """What the command printed after all that `python` did."""
    assert (recorded.stdout, recorded.returncode) == (plain.stdout, plain.returncode), recorded.stderr
    assert recorded.stderr.startswith(plain.stderr)
    return recorded.stderr.removeprefix(plain.stderr)


@pytest.fixture(scope="module")
def first_run(folder):
    words = ["train.py", "--lr", "0.1", "--save", "mine", "--", "-m"]
    flags = ["--max-ops", "30", "--save", "out/a.json", "--json", "out/summary.json"]
    return run(folder, sys.executable, *words), run(folder, TENZR, "run", *flags, *words)


def test_a_script_runs_as_under_python_and_its_set_up_leaves_room_for_its_loop(folder, first_run):
    report = report_after(*first_run)
    assert first_run[0].returncode == 3 and "float64" in first_run[0].stdout and first_run[0].stderr == "typed 3\n"
    assert "The script took " in report and "one round of the loop in main at line 18" in report and "!" not in report
    saved = tz.load(folder / "out/a.json")
    assert saved.repeats == 12 and "call step" in str(saved.program)
    assert run(folder, TENZR, "show", "out/a.json").stdout.strip() == report.strip()


def test_the_summary_is_small_and_is_that_of_the_saved_report(folder, first_run):
    text = (folder / "out/summary.json").read_text()
    summary = json.loads(text)
    assert len(text) < 3000 and summary == tz.load(folder / "out/a.json").summary()
    assert summary["compiles"] == {"step": 1} and summary["parts"][0]["rounds"] == 12
    total, *phases = summary["seconds"].values()
    assert total == pytest.approx(sum(phases), rel=0.02)


def test_findings_have_their_file_and_a_diff_has_the_time_and_the_rounds(folder, first_run):
    flags = ["--save", "out/b.json", "--json", "out/b-summary.json", "--show", "Time"]
    done = run(folder, TENZR, "run", *flags, "train.py", "--steps", "20", "--sleep", "0.25", "--lr", "100")
    assert "\n! model.py:11   " in done.stderr and "\n! train.py:19   the device is idle" in done.stderr
    findings = json.loads((folder / "out/b-summary.json").read_text())["findings"]
    places = {finding["kind"]: (finding["file"], finding["line"]) for finding in findings}
    assert (places["numerics"], places["overhead"]) == (("model.py", 11), ("train.py", 19))
    rows = [
        " ".join(line.split()) for line in run(folder, TENZR, "diff", "out/a.json", "out/b.json").stdout.split("\n")
    ]
    assert "rounds of the loop in main at line 18 12 20 1.7×" in rows
    assert any(row.startswith("Python ") and row.endswith("×") for row in rows), rows


def test_a_module_that_raises_has_the_same_traceback(folder):
    words = ["-m", "train", "--end", "error"]
    plain, recorded = run(folder, sys.executable, *words), run(folder, sys.executable, "-m", "tenzr_lab", "run", *words)
    assert plain.returncode == 1 and "TypeError" in plain.stderr and report_after(plain, recorded) == ""


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
def test_ctrl_c_in_a_long_loop_gives_the_report_and_ends_as_python_does(folder):
    # A test run that was started in the background ignores the signal, and so would its children.
    restore = (
        "import os, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
    )
    command, pipe = [sys.executable, "-c", restore, TENZR, "run", "train.py", "--steps", "100000000"], subprocess.PIPE
    with subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as p:
        try:
            print("typed", file=p.stdin, flush=True)
            assert "under way\n" in (p.stdout.readline(), p.stdout.readline())
            p.send_signal(signal.SIGINT)
            said = p.communicate(timeout=240)[1]
        finally:
            p.kill()
    traceback, _, report = said.partition("\nThe script took ")
    assert p.returncode == -signal.SIGINT and "KeyboardInterrupt" in traceback and "tenzr_lab" not in traceback
    assert "one round of the loop in main" in report and "\nCache MISS" in report


@pytest.mark.parametrize(
    "text", ["print(1 +)", "import sys; sys.exit('no data')", "import sys; print(sys.argv, __spec__); 1 / 0"]
)
def test_a_script_that_never_imports_jax_ends_as_under_python(tmp_path, text):
    (tmp_path / "s.py").write_text(text)
    plain, recorded = run(tmp_path, sys.executable, "./s.py", "-h"), run(tmp_path, TENZR, "run", "./s.py", "-h")
    said = recorded.stderr.replace("tenzr: there is no report, since the script did not import JAX\n", "")
    assert (recorded.stdout, said, recorded.returncode) == (plain.stdout, plain.stderr, 1)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("", "required"),
        ("run", "name a script"),
        ("run missing.py", "cannot read missing.py"),
        ("run -m missing.module", "no module missing.module"),
        ("run --tune train.py", "tz.explore"),
        ("run --sweep n=1,2 train.py", "tz.explore"),
        ("run --time train.py", "tz.explore"),
        ("run --nonsense train.py", "--nonsense"),
        ("run --show tme train.py", "there is no view 'tme'"),
        ("run --save model.py train.py", "write over a Python file"),
        ("run --json . train.py", "is a folder"),
        ("run --save train.py/a.json train.py", "cannot be written"),
        ("show missing.json", "cannot read missing.json"),
        ("diff train.py train.py", "not JSON"),
    ],
)
def test_a_bad_path_or_flag_gets_one_line_and_runs_nothing(folder, words, said):
    done = run(folder, TENZR, *words.split())
    (message,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "") and said in message


def test_help_does_not_import_jax(folder):
    done = run(folder, sys.executable, "-X", "importtime", "-m", "tenzr_lab", "run", "--help")
    assert "--save PATH" in done.stdout and " jax" not in done.stderr


LIBRARY = """
import jax, jax.numpy as jnp
train = jax.jit(lambda w: jax.lax.scan(lambda w, _: (jnp.tanh(w @ w), None), w, length=50)[0])
predict = jax.jit(lambda w, x: (w.sum() + x).sum())
def evaluate(w):
    for i in range(12):
        predict(w, jnp.ones(1 + i % 4))
"""
PACKAGE_MAIN = """
import threading, time
from . import library
import jax.numpy as jnp, statistics
library.evaluate(library.train(jnp.ones((8, 8))))
def later():
    time.sleep(0.2)
    import late
threading.Thread(target=later).start()
"""


def test_a_package_keeps_its_own_modules_its_earlier_training_and_the_lines_of_its_loop(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/library.py").write_text(LIBRARY)
    (tmp_path / "package/__main__.py").write_text(PACKAGE_MAIN)
    for name in ("statistics", "late"):
        (tmp_path / f"{name}.py").write_text(f"print('my {name}')")
    done = run(tmp_path, TENZR, "run", "--no-time", "--json", "s.json", "-m", "package")
    assert (done.returncode, done.stdout) == (0, "my statistics\nmy late\n"), done.stderr
    summary = json.loads((tmp_path / "s.json").read_text())
    assert [(part["code"], part["rounds"]) for part in summary["parts"]][-1] == (
        "the loop in evaluate at library.py:6",
        12,
    )
    assert summary["figures"]["flops"] > 50 * 2 * 8**3, "the scan before the loop is no set-up"
    assert [(f["file"], f["line"]) for f in summary["findings"] if f["kind"] == "recompile"] == [
        ("package/library.py", 7)
    ]


def test_a_file_that_was_asked_for_and_not_written_is_a_failure(tmp_path):
    (tmp_path / "s.py").write_text("print(1)")
    assert run(tmp_path, TENZR, "run", "--json", "s.json", "s.py").returncode == 2
