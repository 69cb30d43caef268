"""`python -m tenzr_lab.compilers COMPILER FOLDER` compiles a dumped module again, with no guard against an abort."""

import argparse
import json
import sys
from pathlib import Path

import jax

from tenzr_lab import compilers
from tenzr_lab.compat import pjrt
from tenzr_lab.compilers import module, target
from tenzr_lab.compilers.cards import target_named
from tenzr_lab.compilers.pjrt import REFUSALS, REFUSED, PjrtJob
from tenzr_lab.compilers.reproducer import FLAGS, MODULE, SCRIPT
from tenzr_lab.errors import TenzrError


def main() -> str | None:
    """Compile the module, and return why that failed, or None."""
    parser = argparse.ArgumentParser(prog="python -m tenzr_lab.compilers", description=__doc__)
    parser.add_argument("compiler", help="xla, plugin:PATH, or a target as in xla:a100")
    parser.add_argument("folder", type=Path, help=f"has {MODULE} and {FLAGS}")
    parser.add_argument("--trial", metavar="PLATFORM", help="fail unless the compiler is this platform's")
    parser.add_argument("--keep", action="store_true", help="leave a target's results in the folder")
    given = parser.parse_args()
    if given.trial or given.keep:
        pjrt.forbid_core_dumps()
    try:
        if given.compiler.startswith(target.PREFIX):
            compiler = target.TargetCompiler(target_named(given.compiler.removeprefix(target.PREFIX)))
            return target.compile_folder(compiler, given.folder, keep=given.keep)
        parsed = module.parse((given.folder / MODULE).read_text(encoding="utf-8"), for_calling=False)
        jax.config.update("jax_num_cpu_devices", parsed.devices)
        job = compilers.find(given.compiler).start()
        flags = json.loads((given.folder / FLAGS).read_text(encoding="utf-8"))
        job.parse(parsed)
    except (TenzrError, OSError, ValueError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"
    if not isinstance(job, PjrtJob):
        return f"{given.compiler} has a command of its own; run {SCRIPT} in the folder"
    if given.trial not in (None, job.client.platform):  # JAX falls back on the CPU if it cannot open a device.
        return f"it could not open the {given.trial} device, and got {job.client.platform}"
    try:
        job.compile_text(flags)
    except REFUSALS as error:
        return f"{REFUSED}{error}"
    return None


if __name__ == "__main__":
    if (failure := main()) is None:
        print("It compiles.")
    sys.exit(failure)
