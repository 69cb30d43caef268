"""Running a compiler in a child process, where a crash cannot take the notebook with it."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from tenzr_lab.units import clip


def environment() -> dict[str, str]:
    """The variables for a child that must find this very package, and leave an accelerator's memory to its parent."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def run(arguments: Sequence[str], variables: Mapping[str, str], seconds: float | None = None) -> tuple[int, str]:
    """Run a command, and return its exit status and its standard error."""
    # In a session of its own, since Ctrl-C goes to a whole process group and must not look like a crash.
    done = subprocess.run(
        arguments, input=b"", env=variables, capture_output=True, check=False, start_new_session=True, timeout=seconds
    )
    return done.returncode, done.stderr.decode(errors="replace").strip()


def crash(status: int) -> str | None:
    """The signal or the status that shows a child crashed; None if it ended by itself."""
    if status < 0:
        return signal.Signals(-status).name
    return f"status {status}" if status > 2 else None


def last_words(said: str) -> str:
    """Why a child ended, from what it wrote to its standard error."""
    if fatal := re.search(r"(?m)^F[0-9]{4} [^\]]*\] (.*)", said):
        return clip(fatal[1], 300)
    lines = [line for line in said.splitlines() if not re.match(r"[IW][0-9]{4} |WARNING: All log|\s|$", line)]
    return clip(lines[-1], 300) if lines else "it said nothing"
