"""What happens on a JAX whose private names have moved: tried on copies of JAX in which they really have."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import tenzr_lab as tz
from tenzr_lab.compat import private

PACKAGE = Path(tz.__file__).parent
SESSION = """
import json, sys, warnings
import jax, jax.numpy as jnp
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
def run(cell):
    shell.run_cell(cell).raise_error()
run("%load_ext tenzr_lab")
import tenzr_lab as tz
run("%%tenzr -q\\nimport jax, jax.numpy as jnp\\njax.config.update('jax_num_cpu_devices', 3)")
run("x, n = jnp.arange(4.0), 2")
run("%%tenzr --no-time\\ny = jax.nn.relu(x * 2 + 1)[n:]")
report = tz.last()
run("%%tenzr -q --sweep n=3 --budget 50ms\\nz = x[n:] * 2")
x, cache = shell.user_ns["x"], tz.Cache(directory=sys.argv[1])
with warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always", RuntimeWarning)
    results = [float(tz.jit(jnp.sum, cache=cache)(x)) for _ in range(2)]
double = jax.jit(lambda v: v * 2)
with tz.watch() as watch:
    double(x), double(x[1:])
try:
    explored = tz.explore(jnp.sin, x, no_time=True).agrees
except tz.TenzrError as error:
    explored = str(error)
print(json.dumps({
    "values": [jax.device_count(), shell.user_ns["y"].tolist(), shell.user_ns["z"].tolist(), results],
    "ops": report.program and len(report.program.ops),
    "notes": [note.message for note in report.notes],
    "lookups": cache.stats().hits + cache.stats().misses,
    "warnings": [str(warning.message) for warning in warned if "tenzr" in str(warning.message)],
    "watch": [note.kind for note in watch.notes],
    "explored": explored,
}))
"""


def session_after_renaming(folder, *names):
    """Use each feature on a copy of JAX in which these names are others. The results must be the plain ones."""
    shutil.copytree(Path(jax.__file__).parent, folder / "jax", copy_function=os.symlink)
    pattern, changed = re.compile(rf"\b({'|'.join(names)})\b"), 0
    for file in (folder / "jax").rglob("*.py"):
        if any(map((text := file.read_text()).__contains__, names)):
            file.unlink()
            file.write_text(pattern.sub(r"\1_moved", text))
            changed += 1
    assert changed
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), str(PACKAGE.parent)])}
    command = [sys.executable, "-c", SESSION, folder / "cache"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    assert seen["values"] == [3, [5, 7], [4, 6], [6, 6]]
    return seen


@pytest.mark.slow
def test_without_the_function_that_runs_a_jitted_call_nothing_is_recorded(tmp_path):
    seen = session_after_renaming(tmp_path, "_run_python_pjit", "_python_pjit_helper")
    (note,) = seen["notes"]
    assert seen["ops"] is None and "turned off recording" in note and "_run_python_pjit" in note
    assert (seen["lookups"], seen["warnings"], seen["explored"], seen["watch"]) == (2, [], True, ["failed"])


@pytest.mark.slow
def test_without_the_fast_path_tz_jit_is_jax_jit_and_cells_are_recorded(tmp_path):
    seen = session_after_renaming(tmp_path, "_get_fastpath_data", "make_args_info", "_dce_jaxpr")
    (warning,) = seen["warnings"]
    assert seen["lookups"] == 0 and "tz.jit is plain jax.jit" in warning and "_get_fastpath_data" in warning
    assert seen["ops"] >= 4 and (seen["notes"], seen["explored"], seen["watch"]) == ([], True, ["recompile"])


@pytest.mark.slow
def test_without_the_basics_everything_runs_plainly(tmp_path):
    names = "eval_trace _value_holders PRNGKeyArray UNSPECIFIED JAXPR_TRACE_EVENT TracingContext _lowerings"
    seen = session_after_renaming(tmp_path, *names.split())
    assert seen["ops"] is None and len(seen["notes"]) == len(seen["warnings"]) == 1
    assert "turned off tracing and compiling" in seen["explored"]


@pytest.mark.slow
def test_the_self_test_finds_a_change_that_the_table_does_not_list(tmp_path):
    seen = session_after_renaming(tmp_path, "get_bind_params")
    (note,) = seen["notes"]
    assert seen["ops"] is None and "self-test failed with AttributeError" in note


@pytest.mark.slow
def test_the_self_test_finds_jitted_calls_that_pass_the_recorder_by():
    code = (
        "import functools, jax.numpy as jnp, tenzr_lab as tz\n"
        "from jax._src import core\n"
        "is_clean = core.trace_state_clean\n"
        "core.trace_state_clean = functools.wraps(is_clean)(lambda: is_clean())\n"
        "x = jnp.ones(2) * 2\n"
        "with tz.record() as block:\n"
        "    y = x * 2\n"
        "print(y.tolist(), block.report.program, *block.report.notes)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.startswith("[4.0, 4.0] None failed") and "self-test" in done.stdout, done.stderr


@pytest.mark.slow
def test_private_jax_is_reached_only_through_the_table():
    found = []
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                paths = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                paths = [f"{node.module}.{alias.name}" for alias in node.names]
            else:
                paths = [ast.unparse(node)] if isinstance(node, ast.Attribute) and node.attr[0] == "_" else []
            found += [(file.name, path) for path in paths if re.match(r"jax(\.\w+)*\._(?!_)|jaxlib\.(?!__)", path)]
    assert not found


def test_each_name_that_the_code_asks_for_has_one_row():
    aliases = [alias for rows in private.TABLE.values() for alias in rows]
    assert len(aliases) == len(set(aliases))
    for file in (PACKAGE / "compat").glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "private":
                assert hasattr(private, node.attr), (file.name, node.attr)
    with pytest.raises(AttributeError, match="no row"):
        private.no_such_name  # noqa: B018
