"""Which code is JAX's, which is the user's, and where an operation came from.

JAX keeps source locations in `source_info_util`. Only that knows the line behind an op of a backward
pass: the Python stack shows just the call to `grad`.
"""

import dis
import functools
import itertools
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util

from tenzr_lab.compat import private

Traceback = Any
"""XLA's cheap traceback. It holds code objects and no frames, so it keeps no array alive."""
SourceInfo = Any
"""An op's `name_stack`, and its `traceback` if that is not the stack, as in a backward pass."""
Span = tuple[int, int, int, int]
"""The line and column where an expression starts, and where it ends. Columns count bytes, as in `ast`."""

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_INSTALLED = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    *(path + os.sep for path in (*site.getsitepackages(), site.getusersitepackages())),
)
_TRANSFERS = re.compile(r"device_put|^(as)?array$|^make_array_from|from_dlpack")
_TRACING = private.frame_names(private.tracing_frame)

# The recorder sits between the user's code and JAX. Like JAX's own frames, it belongs neither in
# tracebacks nor in the locations that reach the compiler.
if private.hide_from_tracebacks is not None:
    private.hide_from_tracebacks(_PACKAGE)
source_info_util.register_exclusion(_PACKAGE)


def is_jax_file(filename: str) -> bool:
    return filename.startswith(JAX_FOLDER)


def is_own_file(filename: str) -> bool:
    return filename.startswith(_PACKAGE)


@functools.lru_cache(maxsize=4096)
def is_user_file(filename: str) -> bool:
    """Whether code is a cell or the user's module, and not Python, a library or the workbench."""
    if filename.startswith((_PACKAGE, JAX_FOLDER, "<frozen ")):
        return False
    # A script or notebook may live in a folder beside the standard library, but never in it.
    return not filename.startswith(_INSTALLED) and "site-packages" not in filename.split(os.sep)


def current_traceback() -> Traceback:
    """The traceback that JAX would give to an op that is bound now."""
    return source_info_util.current().traceback


def source_info() -> SourceInfo:
    """The name stack, and any traceback, that JAX was given for the ops bound now. This does not walk the stack."""
    return private.source_context.context


def stack_traceback() -> Traceback:
    """The Python stack as it is now. Two are equal if they have the same code and offsets, so one can key a memo."""
    return private.Traceback.get_traceback()


def stacks_from_here() -> AbstractContextManager[object]:
    """Inside this context, tracebacks leave out the frame that entered it and those around that. In 0.7 they do not."""
    return private.TracebackScope() if private.TracebackScope is not None else nullcontext()


def frames_of(traceback: Traceback) -> Iterable[tuple[CodeType, int]]:
    """The code and bytecode offset of each frame of a traceback, innermost first. None has no frames."""
    return () if traceback is None else zip(*traceback.raw_frames(), strict=True)


def line_at(code: CodeType, offset: int) -> int:
    return private.Traceback.code_addr2line(code, offset)


def span_at(code: CodeType, offset: int) -> Span:
    return tuple(private.Traceback.code_addr2location(code, offset))


def position(code: CodeType, offset: int) -> tuple[int, int]:
    """The line and column at which the expression at a bytecode offset starts."""
    return span_at(code, offset)[:2]


def user_frames(traceback: Traceback, *, inside_trace: bool = False) -> Iterator[tuple[CodeType, int]]:
    """The user's code and line in each frame of a traceback, innermost first.

    In 0.7 an equation's traceback goes on past the function being traced, to whichever line first called that.
    With `inside_trace`, the frames end at that function.
    """
    for code, offset in frames_of(traceback):
        if inside_trace and code.co_name in _TRACING:
            return
        if is_user_file(code.co_filename) and not is_timed_statement(code):
            yield code, line_at(code, offset)


def user_calls(traceback: Traceback) -> list[tuple[CodeType, int]]:
    """The code and bytecode offset of each of the user's frames, innermost first."""
    return [call for call in frames_of(traceback) if is_user_file(call[0].co_filename)]


def user_spans(traceback: Traceback) -> Iterator[tuple[CodeType, Span]]:
    """The expression that each of the user's frames was evaluating, innermost first, within the traced function."""
    for code, offset in frames_of(traceback):
        if code.co_name in _TRACING:
            return
        if is_user_file(code.co_filename):
            yield code, span_at(code, offset)


def outside_frames(traceback: Traceback, *, inside_trace: bool) -> list[tuple[CodeType, int]]:
    """The code and bytecode offset of each frame that is not JAX's or the workbench's, from the cell's inwards."""
    found = []
    for code, offset in frames_of(traceback):
        if inside_trace and code.co_name in _TRACING:
            break
        if is_top_level(code):
            found.append((code, offset))
            break
        if not is_internal(code.co_filename):
            found.append((code, offset))
    return found[::-1]


def is_in_tree_map(traceback: Traceback) -> bool:
    """Whether `jax.tree.map` is among the callers."""
    return traceback is not None and any(code.co_name == "tree_map" for code in traceback.raw_frames()[0])


def is_computed_elsewhere(array: Any, root: CodeType | None) -> bool:
    """Whether another thread or async task computed an array. `root` is the function whose block is recorded."""
    traceback = None if array.is_deleted() else getattr(array, "traceback", None)
    for code in traceback.raw_frames()[0] if traceback else ():
        if code is root or is_top_level(code) or (is_jax_file(code.co_filename) and _TRANSFERS.search(code.co_name)):
            return False
        if code.co_qualname in ("Thread._bootstrap", "Handle._run"):
            return True
    return False


def is_timed_statement(code: CodeType) -> bool:
    """Whether IPython made this code for `%time` or `%timeit`. It has no source, so the magic's line stands for it."""
    return code.co_filename == "<magic-timeit>" or (code.co_filename.startswith("<timed e") and is_top_level(code))


def way_into_jax(traceback: Traceback) -> object:
    """A key that tells apart the calls on one line: whether JAX is in a backward pass, and the call's columns."""
    is_backward = False
    for code, offset in frames_of(traceback):
        if is_user_file(code.co_filename):
            return is_backward, span_at(code, offset)[1::2]
        is_backward |= "backward_pass" in code.co_name
    return None


def is_top_level(code: CodeType) -> bool:
    """Whether this is the code of a cell or a module, and not of a function."""
    # Old IPythons give each statement of a cell a name of its own.
    return code.co_name.startswith(("<module>", "<cell line"))


def located_at(traceback: Traceback) -> AbstractContextManager[None]:
    """Give the ops bound inside this context the location of an earlier op."""
    return source_info_util.user_context(traceback)


class NameStack(NamedTuple):
    """The named scopes and the transformations that an op was bound inside, outermost first."""

    scopes: tuple[str, ...] = ()
    """The names given to `jax.named_scope`, which is also how Flax and Equinox mark their modules."""
    transforms: tuple[str, ...] = ()
    """`jvp`, `transpose` and `vmap`. An op of a backward pass has `transpose`."""

    def inside(self, outer: "NameStack") -> "NameStack":
        return NameStack(outer.scopes + self.scopes, outer.transforms + self.transforms)


NO_NAMES = NameStack()


def name_stack_in(info: SourceInfo) -> NameStack:
    if not (entries := info.name_stack.stack):
        return NO_NAMES
    return NameStack(
        tuple([entry.name for entry in entries if type(entry) is private.Scope]),
        tuple([entry.name for entry in entries if type(entry) is private.Transform]),
    )


def name_stack_of(equation: Any) -> NameStack:
    return name_stack_in(equation.source_info)


def named(stack: NameStack) -> AbstractContextManager[object]:
    """Give the ops bound inside this context the name stack of an earlier op."""
    entries = (*map(private.Transform, stack.transforms), *map(private.Scope, stack.scopes))
    return source_info_util.set_name_stack(source_info_util.current_name_stack() + source_info_util.NameStack(entries))


CallSite = tuple[tuple[CodeType, int], ...]
"""Each frame's code and bytecode offset, outermost first."""

_CONVERSIONS = {
    "__bool__": "bool",
    "__int__": "int()",
    "__float__": "float()",
    "__complex__": "complex()",
    "__index__": "index",
    "__array__": "NumPy",
    "__format__": "a number format",
    "_patched_item": ".item()",
    "tolist": ".tolist()",
    "tobytes": ".tobytes()",
}
# JAX's functions that need an array's value. The others read one only for a shortcut, and do without it when tracing.
INDEXING = private.frame_names(private.expand_bool_indices, private.check_slice_element)
_NEEDS_A_VALUE = INDEXING | private.frame_names(private.canonicalize_shape, private.to_static_slice)


def stack() -> Iterator[FrameType]:
    """The frames around the caller's, innermost first. A caller that held its own frame would keep all alive."""
    frame = sys._getframe(1).f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def is_internal(filename: str) -> bool:
    """Whether a file is JAX's or the workbench's."""
    return is_jax_file(filename) or is_own_file(filename)


Entries = dict[Traceback, list[tuple[int, CallSite]]]
"""For each stack, the places where it enters JAX: how deep that frame is, and the call site that leads to it."""


class CallSites:
    """Finds where the code below the frames `roots` calls into JAX.

    It keeps its findings on each stack in `entries`. A later run can reuse them if its roots are at the same place.
    """

    def __init__(self, roots: Iterable[FrameType], entries: Entries) -> None:
        self.roots, self._entries = set(roots), entries

    def new(self, now: Traceback) -> tuple[CallSite | None, CallSite]:
        """The site of the call into JAX that is in progress, or None if an op has come from that call before.

        `now` is the current stack. For the first op under a transformation, the site is the call of the transformed
        function. The second result is the site of the innermost new call.

        A frame cannot be told from the next call's by its `id`, and holding on to it would keep its arrays alive. So
        the frames through which JAX was entered get a mark, in a flag that only a line-by-line debugger reads.
        """
        if now is None or (entries := self._entries.get(now)) is None:
            entries = self._entries[now] = self._find_entries()
        outermost: CallSite | None = None
        innermost: CallSite = ()
        for depth, origin in entries:
            if (entry := sys._getframe(depth)).f_trace_lines:
                entry.f_trace_lines = False
                outermost, innermost = origin, innermost or origin
            elif outermost is None:
                break
        return outermost, innermost

    def _find_entries(self) -> list[tuple[int, CallSite]]:
        """For each frame through which JAX was entered, innermost first: its distance from `new`, and its call site."""
        path: list[tuple[CodeType, int]] = []
        depths, was_internal = [], False
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            is_inside = is_internal((code := frame.f_code).co_filename)
            if was_internal and not is_inside:
                depths.append(len(path))
            path.append((code, frame.f_lasti))
            was_internal = is_inside
            frame = None if frame in self.roots else frame.f_back
        while path and is_own_file(path[-1][0].co_filename):
            path.pop()
        return [(depth - 1, tuple(path[: depth - 1 : -1])) for depth in depths]


def refused_read() -> str | None:
    """How the user's code is now reading an array's value, such as `float()`; None if `jax.jit` would allow that."""
    inside = []
    for frame in stack():
        if not is_internal(frame.f_code.co_filename):
            if not is_user_file(frame.f_code.co_filename):
                return None  # A plot, say, which belongs outside `jit` anyway.
            break
        inside.append(frame)
    if any(frame.f_code.co_name == "cache_miss" and is_jax_file(frame.f_code.co_filename) for frame in stack()):
        return None  # `jax.jit` is tracing this very line, which reads an array that the function closed over.
    name = inside[-1].f_code.co_name
    if name in _CONVERSIONS:
        return None if name == "__format__" and not inside[-1].f_locals.get("format_spec") else _CONVERSIONS[name]
    called = {frame.f_code.co_name for frame in inside}
    insists = "_patched_concrete_or_error" in called and not any(map(_would_catch, inside))
    return "index" if insists or called & _NEEDS_A_VALUE else None


def _would_catch(frame: FrameType) -> bool:
    """Whether a frame would catch the error for a tracer. `jnp.roll` does: it wants a value only for a shortcut."""
    code = frame.f_code
    if not any(name in code.co_names for name in ("TypeError", "ConcretizationTypeError")):
        return False
    return any(entry.start <= frame.f_lasti < entry.end for entry in dis.Bytecode(code).exception_entries)  # type: ignore[attr-defined]


def never_returned(computed_at: Traceback, frame: FrameType) -> bool:
    """Whether a result is dying as a local of the library call that computed it, which `frame` is still making."""
    return any(
        code is frame.f_code and offset == frame.f_lasti and not is_user_file(callee.co_filename)
        for (callee, _), (code, offset) in itertools.pairwise(frames_of(computed_at))
    )


def is_library_at_work(frame: FrameType | None) -> bool:
    """Whether JAX, or a library built on it, is running this frame or one of its callers."""
    while frame is not None:
        file = frame.f_code.co_filename
        if not is_user_file(file):
            if is_jax_file(file):
                if not file.endswith(("tree.py", "tree_util.py")):
                    return True
            elif "jax" in frame.f_globals and not is_own_file(file):
                return True  # A library built on JAX, with its own `grad`.
        elif is_top_level(frame.f_code):
            return False
        frame = frame.f_back
    return False
