"""Laying out graphs, in a subprocess: Graphviz can take minutes, and in-process it ignores Ctrl-C."""

import functools
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from tenzr_lab.errors import LimitError, TenzrError
from tenzr_lab.units import clip

TIMEOUT = 5.0
_PAUSE = 120.0  # After a timeout. A hit must not wait again at once, but a busy moment is not for good.
_retry_after: dict[int, float] = {}
_WORKER = Path(__file__).with_name("layout_worker.py")
# Half of Graphviz's SVG is of no use here, and its ids would clash between two graphs on one page.
_SURPLUS = re.compile(
    r'<!--.*?-->|<title>[\w&#;]*</title>| id="\w+"| class="(?:edge|cluster)"| xml:space="preserve"|\n'
)
_FONT = re.compile(r' font-family="[^"]*"')


def svg(source: str, timeout: float = TIMEOUT) -> str:
    return svgs([source], timeout)[0]


def svgs(sources: Sequence[str], timeout: float = TIMEOUT) -> Sequence[str]:
    """DOT graphs as SVG, by the system's `dot` or else the bundled one.

    Raises:
        LimitError: it took longer than `timeout` seconds.
        TenzrError: Graphviz failed.
    """
    key = hash((*sources, timeout))
    if time.monotonic() >= _retry_after.get(key, 0.0):
        try:
            return _svgs(tuple(sources), timeout)
        except subprocess.TimeoutExpired:
            _retry_after[key] = time.monotonic() + _PAUSE
    raise LimitError(f"laying out the graph took over {timeout:g} s")


@functools.lru_cache(maxsize=48)
def _svgs(sources: tuple[str, ...], timeout: float) -> list[str]:
    # -P keeps this folder off the path, where its modules would shadow Python's own.
    commands = [([sys.executable, "-P", str(_WORKER)], "\0")]
    if (dot := shutil.which("dot")) is not None:
        commands.insert(0, ([dot, "-Tsvg"], "\n"))
    problem = ""
    for command, separator in commands:
        try:
            done = subprocess.run(
                command, input=separator.join(sources).encode(), capture_output=True, timeout=timeout, check=False
            )
        except OSError as error:
            problem = str(error)
            continue
        pictures = re.findall(r"<svg.*?</svg>", done.stdout.decode(errors="replace"), re.DOTALL)
        if done.returncode == 0 and len(pictures) == len(sources):
            return [*map(_compact, pictures)]
        problem = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    raise TenzrError(f"Graphviz could not lay out the graph: {clip(problem, 300)}")


def _compact(picture: str) -> str:
    font = _FONT.search(picture)
    picture = _SURPLUS.sub("", _FONT.sub("", picture))
    # Only inside tags, so that a number in a label stays as it is.
    picture = re.sub(r"<(?:path|polygon|text)[^>]*>", lambda tag: re.sub(r"(\.[0-9])[0-9]", r"\1", tag[0]), picture)
    return picture.replace("<svg", f"<svg{font[0]}", 1) if font else picture
