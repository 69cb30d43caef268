"""Reproducers: the folder that a failed compile leaves, with its module, its flags and a command that repeats it."""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax

from tenzr_lab.compat.versions import JAXLIB
from tenzr_lab.files import own_folder
from tenzr_lab.program.ir import digest
from tenzr_lab.version import VERSION

MODULE, FLAGS, SCRIPT = "module.mlir", "flags.json", "reproduce.py"
_KEPT = 20  # Each folder may hold a large module, so older ones are removed.
_NAME = re.compile(r"tenzr-[0-9a-f]{16}")


def write(
    compiler: Mapping[str, str],
    text: str,
    flags: Mapping[str, object],
    diagnostics: Sequence[str],
    arguments: Callable[[Path], list[str]],
) -> Path:
    """Write a reproducer, and return its folder. The same compile always goes to the same folder.

    `compiler` has the `compiler` and `revision` for `versions.json`. `arguments` gives the command for a folder.
    """
    folder = (
        own_folder("dumps", "TENZR_DUMP_DIR") / f"tenzr-{digest(compiler['revision'], text, json.dumps(flags))[:16]}"
    )
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)  # A module holds the user's constants.
    write_inputs(folder, text, flags)
    files = {
        "versions.json": json.dumps({**compiler, **_versions()}, indent=2),
        "diagnostics.txt": "\n".join(diagnostics),
        "reproduce.sh": f"#!/bin/sh\n{shlex.join(arguments(folder))}",
        SCRIPT: _script(arguments(folder), folder),
    }
    for name, content in files.items():
        (folder / name).write_text(content.rstrip("\n") + "\n", encoding="utf-8", errors="replace")
    os.utime(folder)
    ours = [path for path in folder.parent.iterdir() if _NAME.fullmatch(path.name) and path != folder]
    for old in sorted(ours, key=os.path.getmtime, reverse=True)[_KEPT - 1 :]:
        shutil.rmtree(old, ignore_errors=True)
    return folder


def command_line(arguments: Sequence[str], *, for_windows: bool = os.name == "nt") -> str:
    """The command, quoted for this system's shell."""
    if not for_windows:
        return shlex.join(arguments)
    words = (subprocess.list2cmdline([argument]) for argument in arguments)
    # `list2cmdline` quotes for the program, and leaves bare the characters that are special to cmd.exe.
    return " ".join(f'"{word}"' if word[0] != '"' and re.search(r"[&|<>^()]", word) else word for word in words)


def _script(arguments: Sequence[str], folder: Path) -> str:
    """A Python script that runs the command. It needs no shell, and still works once the folder is moved."""

    def expression(argument: str) -> str:
        if argument == sys.executable:
            return "sys.executable"
        if Path(argument).is_relative_to(folder):
            return f"folder / {str(Path(argument).relative_to(folder))!r}"
        return ascii(argument)

    lines = "".join(f"    {expression(argument)},\n" for argument in arguments)
    return (
        '"""Compiles the module in this folder again."""\n\n'
        "import subprocess\nimport sys\nfrom pathlib import Path\n\n"
        f"folder = Path(__file__).resolve().parent\ncommand = [\n{lines}]\nsys.exit(subprocess.call(command))"
    )


def write_inputs(folder: Path, text: str, flags: Mapping[str, object]) -> None:
    (folder / MODULE).write_text(text, encoding="utf-8")
    (folder / FLAGS).write_text(json.dumps(flags, indent=2) + "\n", encoding="utf-8")


def _versions() -> dict[str, str]:
    return {
        "jax": jax.__version__,
        "jaxlib": JAXLIB,
        "tenzr-lab": VERSION,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""),
    }
