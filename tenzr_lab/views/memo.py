"""Rendered views, remembered, so that a hit lays out and highlights nothing that it has before."""

import collections
import threading
from collections.abc import Callable, Sequence

from tenzr_lab.compilers.executable import Executable
from tenzr_lab.program.ir import Op, Value
from tenzr_lab.program.key import digest
from tenzr_lab.program.program import Program
from tenzr_lab.views.page import Content, View

_MAX_CHARACTERS = 16 * 10**6
_MAX_VIEWS = 512

_rendered: collections.OrderedDict[tuple[str, ...], str] = collections.OrderedDict()
_lock = threading.Lock()


def appearance(program: Program, executable: Executable | None) -> str:
    """A digest of all that the views of a program's stages show: its key, and the names and lines that that omits."""
    parts = [program.key, *(value.name for value in program.outputs)]
    if executable is not None:
        parts += [executable.key, str(hash((executable.stablehlo, executable.compiled.optimised_text())))]
    # A cell has a new file name on each run, which is never shown. Only which lines share a file is.
    files: dict[str, int] = {}
    bodies: dict[int, int] = {}

    def add(inputs: Sequence[Value], ops: Sequence[Op]) -> None:
        parts.extend(value.name for value in inputs)
        for op in ops:
            where = op.source and (files.setdefault(op.source.file, len(files)), str(op.source), op.source.text)
            parts.append(f"{op.name} {op.call.params.get('name')} {[value.name for value in op.outputs]} {where}")
            for body in op.operator.bodies:
                is_new = id(body) not in bodies
                parts.append(f"{body.name} {bodies.setdefault(id(body), len(bodies))}")
                if is_new:
                    add(body.inputs, body.ops)

    add(program.inputs, program.ops)
    return digest(ascii(parts))


def rendered(view: View, medium: str, content: Callable[[], Content], render: Callable[[Content], str]) -> str:
    """It holds only text, so it keeps no executable alive."""
    if view.appearance is None:
        return render(content())
    key = (medium, view.name, view.appearance())
    with _lock:
        if key in _rendered:
            _rendered.move_to_end(key)
            return _rendered[key]
    text = render(made := content())
    if not made.is_whole:
        return text  # It may work next time.
    with _lock:
        _rendered[key] = text
        while len(_rendered) > _MAX_VIEWS or sum(map(len, _rendered.values())) > _MAX_CHARACTERS:
            _rendered.popitem(last=False)
    return text
