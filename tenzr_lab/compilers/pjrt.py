"""The compilers behind PJRT: XLA through JAX's own client, and a plugin loaded beside it."""

import contextlib
import dataclasses
import difflib
import functools
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tenzr_lab.compat import arrays, assignment, pjrt, rewrites, serialise, settings
from tenzr_lab.compat.versions import JAXLIB
from tenzr_lab.compilers import bridge, children, files, job, reproducer
from tenzr_lab.compilers.executable import Compiled
from tenzr_lab.compilers.files import DumpFiles
from tenzr_lab.compilers.job import Compiler, CompilerOptions, Job
from tenzr_lab.errors import CompileError, InvalidProgramError, PluginError, TenzrError, UnsupportedOpError, first_line
from tenzr_lab.program.program import Program
from tenzr_lab.units import clip

_DUMP = re.compile(r"\.[0-9]{4}\.(.*?)\.after_(.*?)(?:\.before_.*)?\.txt$")
_NO_HANDLER = re.compile(r"(?:No FFI handler registered for|custom call (?:target|to)) '?(\w+)", re.IGNORECASE)
REFUSALS = (RuntimeError, ValueError, TypeError)
REFUSED = "The compiler refused it: "
"""A child process writes this before the compiler's error, so that its parent can tell that from a failure to start."""
TRIAL_VARIABLE = "TENZR_OPTION_TRIAL"


class PjrtJob(Job):
    """One compile with a PJRT client. `spec` names the compiler for a child process, as `compilers.find` takes it."""

    def __init__(self, compiler: Compiler, client: pjrt.Client, spec: str) -> None:
        super().__init__(compiler)
        self.client, self._spec = client, spec

    def _compile(self) -> Compiled:
        if self.flags:
            self._try_in_a_child()
        return self.compile_here(self.flags)

    def compile_here(self, flags: CompilerOptions) -> Compiled:
        """Compile without first trying the flags in a child process, so an abort ends this process."""
        module = self.module
        self.refuse_what_needs_jax()
        start = time.perf_counter()
        with self.explaining():
            loaded = self.compile_text(flags)
        seconds = time.perf_counter() - start
        constants = bridge.host_constants(module.constants)
        return _wrap(loaded, module.inputs, module.outputs, constants, _working_memory(loaded), seconds)

    def compile_text(self, flags: CompilerOptions) -> pjrt.Loaded:
        text = self.module.located_text()
        try:
            return pjrt.compile_text(self.client, text, self.module.devices, flags)
        except RuntimeError as error:
            if "vhlo.fma" not in str(error):
                raise
        return pjrt.compile_text(self.client, rewrites.without_fma(text), self.module.devices, flags)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn the client's errors into the workbench's."""
        try:
            yield
        except REFUSALS as error:
            raise self._refusal(str(error).strip()) from error

    def _refusal(self, message: str) -> TenzrError:
        self.diagnostics.append(message)
        if unknown := re.search(r"No such compile option: '(.*)'", message):
            close = difflib.get_close_matches(unknown[1], _option_names(), n=1, cutoff=0.7)
            advice = f"did you mean {close[0]}?" if close else "XLA_FLAGS=--help lists them"
            return CompileError(f"{self.compiler.name} has no option {unknown[1]}; {advice}")
        if (handler := _NO_HANDLER.search(message)) and (found := self.find(re.escape(handler[1]))):
            return self.unsupported(f"the custom call {handler[1]}", found[1], message)
        if (new := re.search(r"vhlo\.(\w+)_v[0-9]", message)) and (found := self.find(rf"stablehlo\.{new[1]}\b")):
            return self.unsupported(found[0][0], found[1], "its version of StableHLO is too old for that")
        return CompileError(f"{self.compiler.name} could not compile the program: {clip(message, 2000)}")

    def _try_in_a_child(self) -> None:
        """Compile in a child process first. Some valid options make XLA abort, or corrupt its process."""
        if os.environ.get(TRIAL_VARIABLE, "").strip().lower() in ("off", "0", "false", "no"):
            return
        with tempfile.TemporaryDirectory(prefix="tenzr-trial-") as name:
            reproducer.write_inputs(Path(name), self.module.text, self.flags)
            arguments = [*self._arguments(Path(name)), f"--trial={self.client.platform}"]
            status, said = children.run(arguments, children.environment())
        why = children.last_words(said)
        if (how := children.crash(status)) is not None:
            self.diagnostics.append(said)
            raise CompileError(f"{self.compiler.name} aborted ({how}) in a trial with these options: {why}")
        if message := said.partition(REFUSED)[2]:
            # A custom call's handler may have been registered in this process only.
            if not _NO_HANDLER.search(message):
                raise self._refusal(message)
        elif status != 0:
            self.diagnostics.append(said)
            raise CompileError(
                f"the options could not be tried in a second process: {why}. Some options abort XLA; "
                f"to take that risk in this process, set {TRIAL_VARIABLE}=off"
            )

    def _arguments(self, folder: Path) -> list[str]:
        return [sys.executable, "-m", "tenzr_lab.compilers", self._spec, str(folder)]

    def passes(self) -> list[tuple[str, str]]:
        with tempfile.TemporaryDirectory(prefix="tenzr-passes-") as folder, pjrt.without_persistent_cache():
            self.compile_here({**self.flags, "xla_dump_to": folder, "xla_dump_hlo_pass_re": ".*"})
            named = ((_DUMP.search(path.name), path) for path in sorted(Path(folder).iterdir()))
            return [(_pass_name(*match.groups()), path.read_text(encoding="utf-8")) for match, path in named if match]

    def files(self) -> DumpFiles | None:
        with tempfile.TemporaryDirectory(prefix="tenzr-dump-") as folder, pjrt.without_persistent_cache():
            flags = {name: value for name, value in self.flags.items() if not name.startswith("xla_dump_")}
            flags["xla_dump_to"] = folder
            if pjrt.has_option(self.client, files.LLVM_OPTION):
                flags[files.LLVM_OPTION] = files.LLVM_ONLY
            return files.read(Path(folder), self.compile_here(flags).optimised_text())


@functools.cache
def _option_names() -> list[str]:
    """The names of XLA's options. It lists them only when asked for help, and then ends its process."""
    environment = {**children.environment(), "XLA_FLAGS": "--help", "JAX_PLATFORMS": "cpu"}
    code = "from tenzr_lab.compat import pjrt; pjrt.forbid_core_dumps(); pjrt.jax_client()"
    _, said = children.run([sys.executable, "-c", code], environment)
    return re.findall(r"--(xla_\w+)=", said)


def _pass_name(pipeline: str, name: str) -> str:
    # What happens between two pipelines, such as scheduling, has no name of its own.
    return f"before {pipeline}" if name == "pipeline-start" else name


def _figures(memory: int | None, seconds: float) -> dict[str, Any]:
    """The working memory and the compile time, as a cache file's header has them. Nothing reads the traffic."""
    return {"costs": {"traffic_before": None, "traffic_after": None, "working_memory": memory}, "seconds": seconds}


def _load(client: pjrt.Client, header: dict[str, Any], blobs: Sequence[bytes], program: Program) -> Compiled:
    loaded, constants = pjrt.deserialise(client, blobs[0]), bridge.load_constants(header, blobs)
    return _wrap(loaded, *program.types, constants, header["costs"]["working_memory"], header["seconds"])


def _wrap(
    loaded: pjrt.Loaded,
    inputs: Sequence[arrays.Aval],
    outputs: Sequence[arrays.Aval],
    constants: Sequence[np.ndarray],
    memory: int | None,
    seconds: float,
) -> Compiled:
    """A PJRT executable for one device, as a `Compiled`. With a plugin's client, arrays go by way of the host."""
    device = loaded.local_devices()[0]

    def put(array: Any) -> Any:
        return jax.device_put(array, device)

    def run_in_jax(*given: Any) -> list[Any]:
        with settings.without_recording():
            pairs = zip(given, inputs, strict=True)
            return loaded.execute([put(jax.numpy.asarray(value, aval.dtype)) for value, aval in pairs])

    def dump() -> tuple[dict[str, Any], list[bytes]]:
        code = functools.partial(loaded.client.serialize_executable, loaded)
        return bridge.dump(code, constants, **_figures(memory, seconds))

    text = functools.cache(lambda: pjrt.optimised_text(loaded))
    nbytes = pjrt.code_bytes(loaded) + sum(constant.nbytes for constant in constants)
    if loaded.client is pjrt.jax_client():
        read = functools.partial(assignment.from_executable, loaded)
        return Compiled(run_in_jax, text, dump, memory, seconds, nbytes, device.device_kind, allocations=read)
    way = bridge.Bridge(
        put, lambda placed: jax.block_until_ready(loaded.execute(placed)), np.array, inputs, outputs, constants
    )
    return Compiled(way.run, text, dump, memory, seconds, nbytes, device.device_kind, way.resident)


def _working_memory(loaded: pjrt.Loaded) -> int | None:
    """The bytes of an executable's outputs and temporary buffers; None if its client does not give them."""
    try:
        memory = loaded.get_compiled_memory_stats()
    except RuntimeError:
        return None
    return memory.temp_size_in_bytes + memory.output_size_in_bytes


class Xla:
    name = "xla"
    platform: str | None = None

    def revision(self) -> str:
        return f"jax {jax.__version__}, {pjrt.client_revision()}"

    def devices(self) -> list[str]:
        return [device.device_kind for device in jax.devices()]

    def start(self) -> "XlaJob":
        return XlaJob(self, pjrt.jax_client(), self.name)

    def load(self, header: dict[str, Any], blobs: Sequence[bytes], program: Program, stablehlo: str) -> Compiled:
        pjrt.prepare_for(stablehlo)
        if "host_constants" in header:
            return _load(pjrt.jax_client(), header, blobs, program)
        compiled = serialise.load(header, blobs, *program.types)
        return _wrap_stage(compiled, header["costs"]["working_memory"], header["seconds"], sum(map(len, blobs)))


class XlaJob(PjrtJob):
    """A program is compiled by JAX, which sees to its shardings and callbacks. Text goes straight to the client."""

    def compile_here(self, flags: CompilerOptions) -> Compiled:
        if (lowered := self.module.lowered) is None:
            if self.module.devices > 1:
                raise InvalidProgramError("StableHLO text runs on one device; for several, compile the Program")
            return super().compile_here(flags)
        start = time.perf_counter()
        with self.explaining():
            compiled = lowered.compile(dict(flags) or None)
        return of_stage(compiled, time.perf_counter() - start)


def of_stage(compiled: jax.stages.Compiled, seconds: float) -> Compiled:
    """An executable that JAX compiled in this many seconds, as a `Compiled`."""
    return _wrap_stage(
        compiled, _working_memory(compiled.runtime_executable()), seconds, pjrt.executable_bytes(compiled)
    )


def _wrap_stage(compiled: Any, memory: int | None, seconds: float, nbytes: int) -> Compiled:
    def dump() -> tuple[dict[str, Any], list[bytes]]:
        header, blobs = serialise.dump(compiled)
        return header | _figures(memory, seconds), blobs

    def shardings() -> tuple[Sequence[Any], Sequence[Any]]:
        return compiled.input_shardings[0], compiled.output_shardings

    text, devices = functools.cache(lambda: compiled.as_text() or ""), pjrt.devices_of(compiled)
    read = functools.partial(assignment.from_executable, compiled.runtime_executable())
    alone = Compiled(compiled, text, dump, memory, seconds, nbytes, devices[0].device_kind, allocations=read)
    if len(devices) == 1:
        return alone
    return dataclasses.replace(alone, device=f"{len(devices)} × {alone.device}", shardings=shardings)


PLUGIN_VARIABLE = "TENZR_PJRT_PLUGIN"


class Plugin:
    """A PJRT plugin, with a client of its own. `query` has the client's options, as in `a=1&b=true`."""

    name = "plugin"
    platform: str | None = None

    def __init__(self, path: str, query: str) -> None:
        options = {name.strip(): job.typed(value.strip()) for name, value in re.findall(r"([^&=]+)=([^&]*)", query)}
        try:
            self._client = pjrt.plugin_client(path, options)
        except RuntimeError as error:
            problem = f"made no client with {query}" if query else "is not a PJRT plugin that this jaxlib can use"
            raise PluginError(f"{path} {problem}: {first_line(error)}") from error
        # Plugins say little of their version, and may call their platform `cpu`, so the file stands for it.
        self._path, status = f"{path}?{query}" if query else path, os.stat(path)
        version = " ".join(self._client.platform_version.split())
        self._revision = (
            f"{self._path} ({status.st_size} bytes, modified at {status.st_mtime_ns}), "
            f"{self._client.platform} ({version}), jaxlib {JAXLIB}"
        )

    def revision(self) -> str:
        return self._revision

    def devices(self) -> list[str]:
        return [device.device_kind for device in self._client.devices()]

    def start(self) -> "PluginJob":
        return PluginJob(self, self._client, f"plugin:{self._path}")

    def load(self, header: dict[str, Any], blobs: Sequence[bytes], program: Program, stablehlo: str) -> Compiled:
        return _load(self._client, header, blobs, program)


class PluginJob(PjrtJob):
    def compile_here(self, flags: CompilerOptions) -> Compiled:
        if self.module.devices > 1:
            raise UnsupportedOpError(f"plugin runs on one device, and the program on {self.module.devices}; use xla")
        return super().compile_here(flags)


_load_plugin = functools.cache(Plugin)
_lock = threading.Lock()  # Two threads must not load one plugin at once.


def find_plugin(path: str | None) -> Plugin:
    """The plugin at this path, or else at the one in the environment. Its client's options may follow a `?`."""
    given = path or os.environ.get(PLUGIN_VARIABLE)
    if not given:
        raise PluginError(
            f"{PLUGIN_VARIABLE} is not set; set it to the path of a PJRT plugin, or use the compiler plugin:PATH"
        )
    query = ""
    if "?" in given and not os.path.isfile(os.path.expanduser(given)):
        given, _, query = given.rpartition("?")
        if not all(re.fullmatch(r"\s*\w+\s*=.*", item) for item in query.split("&")):
            raise PluginError(f"a plugin's options are NAME=VALUE, with & between them; got {query!r}")
    if not os.path.isfile(expanded := os.path.expanduser(given)):
        source = "" if path else f", which {PLUGIN_VARIABLE} names,"
        raise PluginError(f"the file {given}{source} does not exist; give the path of the plugin's shared library")
    with _lock:
        return _load_plugin(os.path.realpath(expanded), query)
