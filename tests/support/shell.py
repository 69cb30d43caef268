"""An in-process notebook, and the comparison of a `%%tenzr` run with a plain one."""

import contextlib
import dataclasses
import functools
import io
import itertools
import re
import textwrap
from unittest import mock

import jax
import numpy as np
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import tenzr_lab as tz

PRELUDE = """
import functools, itertools, math, time
import jax, jax.numpy as jnp, numpy as np
import tenzr_lab as tz
from jax import lax
x = jnp.arange(1.0, 5.0)
"""

TRANSFORMER = """
def norm(h):
    return (h - h.mean(-1, keepdims=True)) / jnp.sqrt(h.var(-1, keepdims=True) + 1e-5)
def block(p, h):
    n = norm(h)
    h += jax.nn.softmax((n @ p['q']) @ (n @ p['k']).T / 4) @ (n @ p['v'])
    return h + jax.nn.gelu(norm(h) @ p['up']) @ p['down']
def loss(params, h):
    for p in params:
        h = block(p, h)
    return (h ** 2).mean()
rng = np.random.default_rng(0)
params = [{k: jnp.asarray(rng.normal(size=(16, 16)) / 4) for k in ('q', 'k', 'v', 'up', 'down')} for _ in range(LAYERS)]
tokens = jnp.asarray(rng.normal(size=(8, 16)))
"""


@functools.cache
def the_shell():
    config = Config({"HistoryManager": {"enabled": False}, "InteractiveShell": {"colors": "nocolor"}})
    shell = InteractiveShell.instance(config=config)
    shell.run_line_magic("load_ext", "tenzr_lab")
    return shell


@dataclasses.dataclass
class Outcome:
    out: str
    err: str
    value: object
    error: BaseException | None


class Notebook:
    def __init__(self):
        self.shell = the_shell()
        self.ns = self.shell.user_ns
        self._initial = set(self.ns)
        exec(PRELUDE, self.ns)

    def close(self):
        with mock.patch("gc.collect"):  # IPython would collect all garbage, which takes longer than most tests.
            self.shell.displayhook.flush()
        for name in set(self.ns) - self._initial:
            del self.ns[name]

    def attempt(self, code):
        with (
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.redirect_stderr(io.StringIO()) as err,
        ):
            result = self.shell.run_cell(code, store_history=True)
            jax.effects_barrier()
        return Outcome(out.getvalue(), err.getvalue(), result.result, result.error_before_exec or result.error_in_exec)

    def run(self, code):
        outcome = self.attempt(textwrap.dedent(code))
        if outcome.error:
            raise outcome.error
        return outcome

    def tenzr(self, code, flags="--no-time"):
        """Run a cell under the magic, and return its report, which must have no `failed` note."""
        before = tz.last()
        self.run(f"%%tenzr -q {flags}\n{textwrap.dedent(code).strip()}\n")
        report = tz.last()
        assert report is not before
        assert "failed" not in kinds(report), [note.traceback for note in report.notes]
        return report

    def timed(self, code, flags=""):
        """The newest timing row of a cell."""
        return self.tenzr(code, f"--budget 200ms {flags}").timings.iloc[-1]

    def variables(self):
        names = sorted(name for name in set(self.ns) - self._initial if not name.startswith("_"))
        return {name: observable(self.ns[name]) for name in names}


def kinds(report):
    return {note.kind for note in report.notes}


def names(values):
    return [value.name for value in values]


def observable(value, depth=0):
    """All that a user could tell about a value, bit for bit."""
    if isinstance(value, jax.core.Tracer):
        return "tracer"
    if isinstance(value, jax.Array):
        if value.is_deleted():
            return "deleted"
        data = jax.random.key_data(value) if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key) else value
        return str(jax.typeof(value)), value.committed, str(value.sharding), np.asarray(data).tobytes()
    if isinstance(value, (np.ndarray, np.generic)):
        return str(value.dtype), value.shape, value.tobytes()
    if isinstance(value, (bool, int, float, str, type(None), itertools.count)):
        return repr(value)
    if depth > 6 or (callable(value) and type(value).__module__ != "__main__"):
        return "opaque"
    if isinstance(value, dict):
        return [(repr(key), observable(item, depth + 1)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value).__name__, [observable(item, depth + 1) for item in value]
    if type(value).__module__ == "__main__":
        return observable(vars(value), depth + 1)
    return type(value).__name__


def run_both_ways(setup, cell, after, flags):
    """What is seen when `cell` runs twice plainly, and when it runs twice under the magic; and the reports."""
    seen, reports = [], []
    for magic in ("", f"%%tenzr -q {flags}\n"):
        notebook, trail = Notebook(), []
        tz.get_cache().clear()  # Or defining a function for the second run would count as a recompile.
        try:
            notebook.run(setup)
            for code in (magic + cell, magic + cell, after):
                before = tz.last()
                outcome = notebook.attempt(code)
                output = outcome.out if outcome.error is None else outcome.out.partition("-" * 20)[0]
                trail.append(
                    (
                        without_prompts(output),
                        observable(outcome.value),
                        type(outcome.error),
                        notebook.variables(),
                    )
                )
                reports += [tz.last()] if tz.last() is not before else []
        finally:
            notebook.close()
        seen.append(trail)
    return *seen, reports


def without_prompts(output):
    return re.sub(r"(In|Out) ?\[\d+\]|input-\d+|<cell line: \d+>\S*|<module>", "", output)
