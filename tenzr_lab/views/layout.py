"""Laying out a graph, in a subprocess: Graphviz can take minutes, and in-process it ignores Ctrl-C."""

import functools
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tenzr_lab.errors import LimitError, TenzrError
from tenzr_lab.units import clip

TIMEOUT = 5.0
_WORKER = Path(__file__).with_name("layout_worker.py")


def svg(source: str, timeout: float = TIMEOUT) -> str:
    """DOT as SVG, by the system's `dot` or else the bundled one.

    Raises:
        LimitError: it took longer than `timeout` seconds.
        TenzrError: Graphviz failed.
    """
    if (picture := _svg(source, timeout)) is None:
        raise LimitError(f"laying out the graph took over {timeout:g} s")
    return picture


@functools.lru_cache(maxsize=32)
def _svg(source: str, timeout: float) -> str | None:
    # -P keeps this folder off the path, where its modules would shadow Python's own.
    commands = [[sys.executable, "-P", str(_WORKER)]]
    if (dot := shutil.which("dot")) is not None:
        commands.insert(0, [dot, "-Tsvg"])
    problem = ""
    for command in commands:
        try:
            done = subprocess.run(command, input=source.encode(), capture_output=True, timeout=timeout, check=False)
        except subprocess.TimeoutExpired:
            return None
        except OSError as error:
            problem = str(error)
            continue
        if done.returncode == 0 and b"<svg" in done.stdout:
            picture = done.stdout.decode(errors="replace")
            return re.sub(r"<!--.*?-->\n|<title>[\w&#;]*</title>\n", "", picture[picture.index("<svg") :])
        problem = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    raise TenzrError(f"Graphviz could not lay out the graph: {clip(problem, 300)}")
