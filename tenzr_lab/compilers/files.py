"""The files of an XLA dump that describe memory and machine code, kept compressed and bounded in size."""

import dataclasses
import re
import zlib
from collections.abc import Mapping
from pathlib import Path

LLVM_OPTION = "xla_dump_emitter_re"
LLVM_ONLY = "^(llvm|ptx)"
"""A newer XLA dumps its code only if that option asks. Unanchored, it gets every pass of `triton-to-llvm` too."""
MAX_BYTES = 128 * 2**20
"""The most bytes that are kept of one dump, counted before compression, which leaves about a tenth."""
_MODULE = re.compile(r"module_([0-9]+)\.[^.]*\.(.*)")
# The files that are kept, by the ends of their names. If the dump is too large, the last kinds go first.
_KINDS = (
    "buffer-assignment.txt",
    "live-range.txt",
    "buffer-assignment-values.txt",
    "memory-usage-report.txt",
    "thunk_sequence.txt",
    ".ptx",
    ".o",
    "ir-with-opt.ll",
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DumpFiles:
    """The files that one compile dumped, by their names without the `module_0001.jit_main.` before them."""

    hlo: str
    """The optimised HLO of that compile. The files use the names of its instructions."""
    compressed: Mapping[str, bytes]
    left_out: tuple[str, ...] = ()
    """The files that did not fit in `MAX_BYTES`."""

    def ending(self, suffix: str) -> dict[str, bytes]:
        """The files whose names have this suffix, such as `.ptx`."""
        return {name: zlib.decompress(data) for name, data in self.compressed.items() if name.endswith(suffix)}

    def text(self, suffix: str) -> str:
        """The text of the file with this suffix, such as `buffer-assignment.txt`; empty if there is none."""
        return next(iter(self.ending(suffix).values()), b"").decode(errors="replace")


def read(folder: Path, hlo: str, max_bytes: int = MAX_BYTES) -> DumpFiles | None:
    """The files worth keeping from a dump's folder; None if it has none of them."""
    named = [(int(match[1]), match[2], path) for path in folder.iterdir() if (match := _MODULE.fullmatch(path.name))]
    named = [(number, name if "." in name else f"module.{name}", path) for number, name, path in named]
    # A GPU's autotuner compiles small modules of its own along the way, which get later numbers.
    first = min((number for number, name, _ in named if name.endswith(_KINDS)), default=None)
    ours = sorted((name, path) for number, name, path in named if number == first)
    kept, left_out = {}, []
    for name, path in ((name, path) for kind in _KINDS for name, path in ours if name.endswith(kind)):
        if (size := path.stat().st_size) > max_bytes:
            left_out.append(name)
        else:
            kept[name], max_bytes = zlib.compress(path.read_bytes(), 1), max_bytes - size
    return DumpFiles(hlo, kept, tuple(left_out)) if kept or left_out else None
