"""Reading a stack of the cell's thread: the phase, function and line that it points to."""

import functools
import itertools
import os
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import NamedTuple

from tenzr_lab.analysis.costs.account import RECORDER, Key
from tenzr_lab.analysis.costs.samples import Frames
from tenzr_lab.compat import activity, sources
from tenzr_lab.introspect import bytecode, sampling

_TZ_JIT = os.path.join("api", "jit.py")
# JAX's calls pass through these modules even while nothing is recorded, and samples gather in a trace function.
_PASSED_THROUGH = (
    os.path.join("compat", "observing.py"),
    os.path.join("compat", "dispatch.py"),
    os.path.join("compat", "shard_map.py"),
    os.path.join("capture", "turns.py"),
)
NAMELESS = ("<lambda>", "<unnamed function>")


class Place(NamedTuple):
    """The phase, function and line that one stack points to."""

    key: Key
    """The phase is `python` if the stack shows nothing else."""
    site: object
    """Tells one call in the source from another."""
    callee: str
    """The name that the user's innermost frame is calling."""
    is_in_jax: bool = False
    is_in_numpy: bool = False
    is_on_slow_path: bool = False
    frames: Frames = ()

    def name_for(self, function: str) -> str:
        """The name to show for a function. A lambda gets the name that it was called by."""
        return self.callee if function in NAMELESS and self.callee else function


@functools.lru_cache(maxsize=4096)
def place_of(traceback: sources.Traceback, file: str) -> Place:
    """The place of a call that a hook saw. A cell that runs again has the same tracebacks."""
    stack = []
    for frame in sources.frames_of(traceback):
        stack.append(frame)
        if frame[0].co_filename == file and sources.is_top_level(frame[0]):
            break
    return read(stack, file, is_sample=False)


class Sample:
    """A sampled stack, which is read when its place is first needed."""

    def __init__(self, stack: sampling.Stack, file: str) -> None:
        self.stack, self._file = stack, file
        self._place: Place | None = None

    def place(self) -> Place:
        self._place = self._place or read(self.stack, self._file, is_sample=True)
        return self._place


def read(stack: sampling.Stack, file: str, *, is_sample: bool) -> Place:
    """`file` is the cell's. Unless the stack is a sample, its innermost frames are our own hooks, and are ignored."""
    stack = [frame for frame in stack if not _is_passed_through(frame[0].co_filename)]
    own = [index for index, (code, _) in enumerate(stack) if code.co_filename == file]
    if not own:
        is_own = bool(stack) and sources.is_own_file(stack[0][0].co_filename) and is_sample
        return Place(RECORDER if is_own else Key("python"), None, "")
    stack = stack[: own[-1] + 1]
    frames = tuple(frame for frame in stack if _is_users(frame[0].co_filename))
    return _place(stack, own, is_sample=is_sample)._replace(frames=frames)


def library_called(stack: sampling.Stack) -> str:
    """The module of the library, other than JAX, that the user's innermost frame is calling. Empty if there is none."""
    files = list(itertools.takewhile(lambda file: not _is_users(file), (code.co_filename for code, _ in stack)))
    file = next((file for file in reversed(files) if not sources.is_internal(file)), "")
    return file.rpartition(f"-packages{os.sep}")[2].replace(os.sep, ".")


def _place(stack: sampling.Stack, own: Sequence[int], *, is_sample: bool) -> Place:
    """`own` has the indices of the cell's frames."""
    user = next((i for i, (code, _) in enumerate(stack) if _is_users(code.co_filename)), own[0])
    outside = next(frame for frame in stack if not sources.is_internal(frame[0].co_filename) or frame is stack[-1])
    site, callee = (id(outside[0]), outside[1], id(stack[user][0]), stack[user][1]), bytecode.callee(*stack[user])
    works = [activity.work_of(code.co_filename, code.co_qualname) for code, _ in stack]
    inside = [code for code, _ in stack[:user]] if is_sample else []

    def line_from(index: int) -> int:
        return sources.line_at(*stack[next(i for i in own if i >= index)])

    # `equinox.filter_jit` waits for each call itself, in C++.
    if is_sample and ("wait" in works[:user] or (user and bytecode.callee(*stack[0]) == "block_until_ready")):
        return Place(Key("run", "", line_from(0)), site, callee)
    stages = [index for index, work in enumerate(works) if work not in (None, "wait")]
    innermost = inside[: stages[0] if stages else None]
    if any(sources.is_own_file(code.co_filename) for code in innermost):
        if any(code.co_filename.endswith(_TZ_JIT) for code in inside) and any(map(_is_lookup, inside)):
            return Place(Key("compile", callee, line_from(0)), site, callee)
        # `tz.jit` runs the user's function, whereas the workbench's other frames do its own work.
        if not all(code.co_filename.endswith(_TZ_JIT) for code in innermost if sources.is_own_file(code.co_filename)):
            return Place(RECORDER, site, callee)
    is_in_jax = sources.is_jax_file(stack[0][0].co_filename)
    if stages:
        outermost = stages[-1]
        traced = _first_name(code for code, _ in reversed(stack[:outermost]))
        key = Key(works[outermost], traced, line_from(outermost))  # type: ignore[arg-type]
        return Place(key, site, callee, is_in_jax and activity.dispatches(stack[0][0]))
    if any(map(activity.runs_an_executable, inside)):
        return Place(Key("run", callee, line_from(0)), site, callee)
    function = "" if stack[user][0].co_name.startswith("<") else stack[user][0].co_name
    is_in_numpy = not is_in_jax and f"{os.sep}numpy{os.sep}" in stack[0][0].co_filename
    is_on_slow_path = any(map(activity.is_slow_path, inside))
    return Place(Key("python", function, line_from(0)), site, callee, is_in_jax, is_in_numpy, is_on_slow_path)


@functools.lru_cache(maxsize=4096)
def _is_passed_through(file: str) -> bool:
    return file.endswith(_PASSED_THROUGH) and sources.is_own_file(file)


@functools.lru_cache(maxsize=4096)
def _is_users(file: str) -> bool:
    return file != "<string>" and sources.is_user_file(file)  # A dataclass's `__init__` has that file name.


def _is_lookup(code: CodeType) -> bool:
    return code.co_name == "find_or_compile"


def _first_name(codes: Iterable[CodeType]) -> str:
    named = (code for code in codes if _is_users(code.co_filename) and not code.co_name.startswith("<"))
    return next((code.co_name for code in named), "")
