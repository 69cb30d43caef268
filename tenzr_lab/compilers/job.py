"""The interface of a compiler: a `Compiler` starts a `Job` for each module, which leaves a reproducer on failure."""

import abc
import contextlib
import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from tenzr_lab.compilers import module, reproducer
from tenzr_lab.compilers.executable import Compiled
from tenzr_lab.compilers.files import DumpFiles
from tenzr_lab.compilers.module import Module, module_of
from tenzr_lab.errors import CompileError, TenzrError, UnsupportedOpError
from tenzr_lab.program.program import Program
from tenzr_lab.units import clip

CompilerOptions = Mapping[str, bool | int | float | str]


def checked(options: object) -> dict[str, bool | int | float | str]:
    """The options without any leading `--`. Raises `CompileError` for a name or value that no compiler could take."""
    if not isinstance(options, Mapping):
        raise CompileError(f"options must be a dict of names and values, got {type(options).__name__}")
    for name, value in options.items():
        if not isinstance(name, str) or not re.fullmatch(r"(--)?[A-Za-z][\w.-]*", name, re.ASCII):
            raise CompileError(f"{name!r} is not the name of a compiler option")
        if not isinstance(value, (bool, int, float, str)) or "\0" in str(value):
            raise CompileError(f"option {name} must be a bool, a number or text, got {clip(repr(value), 60)}")
    return {name.removeprefix("--"): value for name, value in options.items()}


def typed(text: str) -> bool | int | float | str:
    """An option's value: `true`, `false` and numbers are read as such."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


class Job(abc.ABC):
    """One compile. Each compiler adds the compile itself, and the command that repeats it."""

    def __init__(self, compiler: "Compiler") -> None:
        self.compiler = compiler
        self.flags: CompilerOptions = {}
        self.diagnostics: list[str] = []
        """The compiler's messages so far."""
        self._module: Module | None = None

    @abc.abstractmethod
    def _compile(self) -> Compiled: ...

    @abc.abstractmethod
    def _arguments(self, folder: Path) -> list[str]:
        """The command that compiles what was dumped in `folder`."""

    def _dumped_text(self) -> str:
        """The module's text as this compiler's command takes it."""
        return self.module.text

    @property
    def module(self) -> Module:
        if self._module is None:
            raise CompileError("the job has no module yet; call parse first")
        return self._module

    def set_flags(self, options: CompilerOptions) -> None:
        self.flags = {**self.flags, **checked(options)}

    def parse(self, source: str | bytes | Module) -> Module:
        """Take the module to compile: StableHLO as text or bytecode, or one that is parsed already."""
        try:
            self._module = source if isinstance(source, Module) else module.parse(source)
        except TenzrError as error:
            self.diagnostics.append(str(error))
            raise
        return self._module

    def compile(self) -> Compiled:
        """Compile the module. On failure, write a reproducer and raise a `TenzrError` with its `dump` and `command`."""
        try:
            return self._compile()
        except TenzrError as error:
            self.diagnostics = self.diagnostics or [str(error)]
            error.diagnostics = "\n".join(self.diagnostics)
            # A folder that cannot be written must not hide the compiler's error.
            with contextlib.suppress(OSError):
                error.dump, error.command = self.dump(), self.command_line()
                error.args = (f"{error}\nTo reproduce: {error.command}",)
            raise

    def passes(self) -> list[tuple[str, str]]:
        """Compile, and return the module as it arrived and after each pass, with the pass's name."""
        raise CompileError(f"{self.compiler.name} does not show its passes; use the compiler xla")

    def files(self) -> DumpFiles | None:
        """Compile, and return what XLA dumps of memory and machine code. None if the compiler is not XLA."""
        return None

    def dump(self) -> Path:
        """Write a reproducer, and return its folder."""
        about = {"compiler": self.compiler.name, "revision": self.compiler.revision()}
        return reproducer.write(about, self._dumped_text(), self.flags, self.diagnostics, self._arguments)

    def command_line(self) -> str:
        """A shell command that repeats the compile, on the dumped module."""
        return reproducer.command_line(self._arguments(self.dump()))

    def unsupported(self, op: str, line: int, why: str) -> UnsupportedOpError:
        """The error for an op that cannot be compiled, at this line of the module's text."""
        return UnsupportedOpError(f"{self.compiler.name} cannot compile {op}{self.at(line)}: {why}")

    def at(self, line: int) -> str:
        """The user's line behind a line of the module's text, in brackets; empty if that is not known."""
        return f" ({clip(where, 120)})" if (where := self.module.where(line)) else ""

    def find(self, pattern: str) -> tuple[re.Match[str], int] | None:
        """The first match in the module's text, and its line."""
        match = re.search(pattern, self.module.text)
        return match and (match, self.module.text.count("\n", 0, match.start()) + 1)

    def refuse_what_needs_jax(self) -> None:
        """Raise `UnsupportedOpError` if the module has a callback, which would crash without JAX's help."""
        if found := self.find(r"@(xla_(?:ffi_)?(?:partitioned_)?python\w*callback\w*)"):
            raise self.unsupported(f"the callback {found[0][1]}", found[1], "only JAX itself can call back to Python")


class Compiler(Protocol):
    """Turns StableHLO into something that runs."""

    name: str
    platform: str | None
    """The platform that JAX lowers a program for, such as `cuda`; None for its own backend."""

    def revision(self) -> str:
        """Everything about the compiler and its client that could change an executable."""

    def devices(self) -> list[str]:
        """The kind of each device that it can run on."""

    def start(self) -> Job:
        """A new job."""

    def load(self, header: dict[str, Any], blobs: Sequence[bytes], program: Program, stablehlo: str) -> Compiled:
        """Load what `Compiled.dump` wrote for this program. The caller has checked that the bytes are intact."""


@dataclasses.dataclass(frozen=True)
class CompilerChoice:
    """A compiler, and the options to give it."""

    compiler: Compiler
    options: CompilerOptions

    @property
    def label(self) -> tuple[str, str]:
        """The `compiler` and `options` of its rows in a timing table."""
        return self.compiler.name, " ".join(f"{name}={value}" for name, value in sorted(self.options.items()))

    def start(self, program: Program) -> tuple[Job, Module]:
        """A job that has the options and the program's module. It leaves the cache and its counters alone."""
        job = self.compiler.start()
        job.set_flags(self.options)
        return job, job.parse(module_of(program, self.compiler.platform))

    def compile(self, program: Program) -> tuple[Module, Compiled]:
        """Compile outside the cache."""
        job, module = self.start(program)
        return module, job.compile()
