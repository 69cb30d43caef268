"""What happens once in a process. Each side is a new process, and they take turns.

A jitted step compiles once. Over half of the rest of a first run goes to the views, most of it to Memory and Graph.
"""

import compileall
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator

from benchmarks.harness import REFERENCE, STEP, Notebook, Result, seconds, versus

JITTED = "grads = jax.block_until_ready(jit(gradient)(params, tokens))"


def first_run_with_magic() -> float:
    nb = Notebook()
    return seconds(lambda: nb.run("%%tenzr --no-time\n" + REFERENCE))


def first_run_and_compile() -> float:
    nb = Notebook(extension=False)
    return seconds(lambda: nb.run(REFERENCE + "\njax.jit(gradient).lower(params, tokens).compile()"))


def first_step_with_magic() -> float:
    nb = Notebook()
    return seconds(lambda: nb.run("%%tenzr --no-time\n" + STEP))


def first_step_without_a_report() -> float:
    nb = Notebook()
    return seconds(lambda: nb.run("%%tenzr --no-time -q\n" + STEP))


def first_step() -> float:
    nb = Notebook(extension=False)
    return seconds(lambda: nb.run(STEP))


def restart_with_tenzr() -> float:
    os.environ["TENZR_CACHE_DIR"] = os.path.join(sys.argv[2], "tenzr")
    nb = Notebook()
    nb.run("from tenzr_lab import jit")
    return seconds(lambda: nb.run(JITTED))


def restart_with_jax() -> float:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = os.path.join(sys.argv[2], "jax")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    nb = Notebook(extension=False)
    nb.run("from jax import jit")
    return seconds(lambda: nb.run(JITTED))


def load_extension() -> float:
    nb = Notebook(extension=False)
    return seconds(lambda: nb.run("%load_ext tenzr_lab"))


def import_jax() -> float:
    import IPython  # noqa: F401 (a kernel has it already)

    return seconds(lambda: __import__("jax"))


def _in_turns(*sides: Callable[[], float], rounds: int = 5, warm: int = 0) -> list[float]:
    """The `warm` rounds fill the disk caches, and do not count."""
    with tempfile.TemporaryDirectory() as folder:
        commands = [[sys.executable, "-m", __spec__.name, side.__name__, folder] for side in sides]
        found = [[float(subprocess.check_output(command)) for command in commands] for _ in range(warm + rounds)]
    return [statistics.median(column) for column in zip(*found[warm:], strict=True)]


def run(_: Notebook) -> Iterator[Result]:
    # As `pip install` does. An editable install under PYTHONDONTWRITEBYTECODE would compile its source each time.
    compileall.compile_dir(os.path.dirname(importlib.import_module("tenzr_lab").__file__ or ""), quiet=1)
    ours, theirs = _in_turns(first_run_with_magic, first_run_and_compile, rounds=3)
    yield Result(
        "First run, --no-time / first plain run and a compile", ours / theirs, None, detail=versus(ours, theirs)
    )
    ours, quiet, theirs = _in_turns(first_step_with_magic, first_step_without_a_report, first_step)
    yield Result("First run of one jitted step, --no-time / plain", ours / theirs, 1.2, detail=versus(ours, theirs))
    yield Result("The same with -q, which draws no report", quiet / theirs, None, detail=versus(quiet, theirs))
    ours, theirs = _in_turns(restart_with_tenzr, restart_with_jax, warm=1)
    yield Result("Restart: JAX's persistent cache / the disk level", theirs / ours, None, detail=versus(theirs, ours))
    ours, theirs = _in_turns(load_extension, import_jax, rounds=3)
    yield Result("%load_ext tenzr_lab / importing JAX", ours / theirs, 0.3, detail=versus(ours, theirs))


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
