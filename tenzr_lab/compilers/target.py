"""XLA's GPU compiler, for a card that is not here.

JAX lowers the program for CUDA in this process. The plugin is loaded only in a child, so that neither its crashes
nor its log lines reach the notebook. What comes back is text and figures: there is nothing to run.
"""

import dataclasses
import json
import os
import shutil
import subprocess
import tempfile
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from tenzr_lab.compat import assignment, settings, topology
from tenzr_lab.compat.versions import JAXLIB
from tenzr_lab.compilers import cards, children, files, module, reproducer, toolchain
from tenzr_lab.compilers.cards import Target
from tenzr_lab.compilers.executable import Compiled
from tenzr_lab.compilers.files import DumpFiles
from tenzr_lab.compilers.job import CompilerOptions
from tenzr_lab.compilers.pjrt import REFUSALS, REFUSED, PjrtJob
from tenzr_lab.errors import CompileError, ExecuteError, LimitError, PluginError
from tenzr_lab.program.ir import digest
from tenzr_lab.program.program import Program

PREFIX = "xla:"
_MAX_SECONDS = 1800  # Nobody may be waiting for the child any more, so one that hangs must be stopped.
_TRITON = "xla_gpu_enable_triton_gemm"
_RESULT, _SETTINGS, _DUMP = "result.json", "settings.json", "dump"
NO_CUDNN = (
    "cuDNN's attention cannot be compiled for a target, since JAX and XLA both need cuDNN itself for it. With "
    'implementation="xla" it compiles, but keeps the whole matrix of scores, so its peak is higher than on the card'
)


def lacks_cudnn(error: BaseException) -> bool:
    """Whether JAX refused to trace `dot_product_attention` with `implementation="cudnn"` on this machine."""
    return isinstance(error, RuntimeError) and "cuDNN is not detected" in str(error)


class TargetCompiler:
    """The compiler for one target. Making it raises `PluginError` if the toolchain is not installed."""

    platform: str | None = "cuda"

    def __init__(self, target: Target) -> None:
        self.target, self.toolchain, self.name = target, toolchain.find(), PREFIX + target.name

    def revision(self) -> str:
        # The child reads the flags afresh, where this process read them once.
        given = digest(self.target.card.config(), os.environ.get("XLA_FLAGS", ""), str(self.toolchain.plugin))
        return f"{self.toolchain.versions}, jaxlib {JAXLIB}, figures and flags {given[:16]}"

    def devices(self) -> list[str]:
        return [self.target.card.title] * self.target.count

    def start(self) -> "TargetJob":
        return TargetJob(self)

    def load(self, header: dict[str, Any], blobs: Sequence[bytes], program: Program, stablehlo: str) -> Compiled:
        kept = dict(zip(header["files"], blobs[1:], strict=True))
        dumped = DumpFiles(zlib.decompress(blobs[0]).decode(), kept, tuple(header["left_out"]))
        return _compiled(self.target, header["result"], dumped)


class TargetJob(PjrtJob):
    def __init__(self, compiler: TargetCompiler) -> None:
        super().__init__(compiler, None, compiler.name)
        self._target = compiler.target

    def _compile(self) -> Compiled:
        return self.compile_here(self.flags)

    def files(self) -> DumpFiles | None:
        return self._compile().files

    def compile_here(self, flags: CompilerOptions) -> Compiled:
        parsed, target = self.module, self._target
        if parsed.devices > target.count:
            fitting = Target(target.card, parsed.devices).name
            raise CompileError(
                f"the program is sharded over {parsed.devices} devices, and the target {target.name} has "
                f"{target.count}; use the target {fitting}"
            )
        self.refuse_what_needs_jax()
        with tempfile.TemporaryDirectory(prefix="tenzr-target-") as name:
            folder = Path(name)
            reproducer.write_inputs(folder, parsed.located_text(), flags)
            late = settings.after_lowering(settings.current())
            plain = {name: value for name, value in late if isinstance(value, (bool, int, float, str))}
            (folder / _SETTINGS).write_text(json.dumps(plain), encoding="utf-8")
            self._run_child(folder)
            result = json.loads((folder / _RESULT).read_text(encoding="utf-8"))
            hlo = result.pop("hlo")
            dumped = files.read(folder / _DUMP, hlo) or DumpFiles(hlo, {})
            if wanted := flags.get("xla_dump_to"):
                shutil.copytree(folder / _DUMP, str(wanted), dirs_exist_ok=True)
        if result["shardings"]:
            inputs, outputs = ([topology.tiling(each, parsed.lowered) for each in side] for side in result["shardings"])
            # Large constants and effect tokens come before the program's own arrays.
            result["shardings"] = [
                inputs[len(inputs) - len(parsed.inputs) :],
                outputs[len(outputs) - len(parsed.outputs) :],
            ]
        result["devices"] = parsed.devices
        return _compiled(target, result, dumped)

    def _run_child(self, folder: Path) -> None:
        environment = {**children.environment(), "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
        # While XLA dumps passes, it takes stack traces. Where `llvm-symbolizer` is installed, each costs seconds.
        environment["LLVM_DISABLE_SYMBOLIZATION"] = "1"
        try:
            status, said = children.run([*self._arguments(folder), "--keep"], environment, _MAX_SECONDS)
        except subprocess.TimeoutExpired:
            limit = f"{_MAX_SECONDS // 60} minutes"
            raise LimitError(f"the compile for {self._target.name} was stopped after {limit}") from None
        if status == 0:
            return
        if message := said.partition(REFUSED)[2]:
            raise self._refusal(message)
        self.diagnostics.append(said)
        why = children.last_words(said)
        if (how := children.crash(status)) is not None:
            raise CompileError(f"the compiler for {self._target.name} crashed ({how}): {why}")
        raise PluginError(
            f"the compiler for {self._target.name} could not start: {why}. "
            f"If it is damaged, delete {toolchain.folder()} and run %tenzr targets install"
        )


class _Device(NamedTuple):
    id: int


@dataclasses.dataclass(frozen=True)
class _Sharding:
    """Stands for a JAX sharding, which needs real devices."""

    spec: str
    tiles: Sequence[int]
    """The number of parts that each axis is cut into. Any further entries count copies."""
    devices: Sequence[int]

    @property
    def device_set(self) -> set[_Device]:
        return set(map(_Device, self.devices))

    def devices_indices_map(self, shape: tuple[int, ...]) -> dict[_Device, tuple[slice, ...]]:
        found = {}
        for place, device in enumerate(self.devices):
            index = []
            for axis in reversed(range(len(self.tiles))):
                place, position = divmod(place, self.tiles[axis])
                if axis < len(shape):
                    step = -(-shape[axis] // self.tiles[axis])
                    index.append(slice(position * step, (position + 1) * step))
            found[_Device(device)] = (*reversed(index), *[slice(None)] * (len(shape) - len(index)))
        return found


def _compiled(target: Target, result: dict[str, Any], dumped: DumpFiles) -> Compiled:
    def run(*_: Any) -> NoReturn:
        raise ExecuteError(
            f"this executable was compiled for the target {target.name}, which is not here, so it cannot run; "
            "compile without a target to run the program on this machine"
        )

    def dump() -> tuple[dict[str, Any], list[bytes]]:
        header = {"result": result, "files": list(dumped.compressed), "left_out": dumped.left_out}
        return header, [zlib.compress(dumped.hlo.encode()), *dumped.compressed.values()]

    def shardings() -> tuple[Sequence[Any], Sequence[Any]]:
        everywhere = range(result["devices"])
        inputs, outputs = (
            [_Sharding(spec, tiles, devices or everywhere) for spec, tiles, devices in side]
            for side in result["shardings"]
        )
        return inputs, outputs

    used = result["devices"]
    return Compiled(
        run,
        lambda: dumped.hlo,
        dump,
        result["working_memory"],
        result["seconds"],
        len(dumped.hlo) + sum(map(len, dumped.compressed.values())),
        target.card.title if used == 1 else f"{used} × {target.card.title}",
        shardings=shardings if result["shardings"] else None,
        files=dumped,
        target=target,
        fell_back=result.get("fell_back", False),
    )


def compile_folder(compiler: TargetCompiler, folder: Path, *, keep: bool) -> str | None:
    """Compile the module in a folder, and return why the compiler refused it, or None. This runs in the child.

    With `keep`, the result and XLA's dump stay in the folder.
    """
    found, text = compiler.toolchain, (folder / reproducer.MODULE).read_text(encoding="utf-8")
    # The GPU's libraries are not installed, so XLA must accept calls to functions that nobody has registered.
    flags: dict[str, Any] = {"xla_gpu_mock_custom_calls": True}
    if found.cuda is not None:
        flags["xla_gpu_cuda_data_dir"] = str(found.cuda)
    flags |= json.loads((folder / reproducer.FLAGS).read_text(encoding="utf-8"))
    if keep:
        (folder / _DUMP).mkdir()
        flags |= {"xla_dump_to": str(folder / _DUMP), files.LLVM_OPTION: files.LLVM_ONLY}
    late = json.loads((folder / _SETTINGS).read_text(encoding="utf-8")) if keep else {}
    count = module.parse(text, for_calling=False).devices
    devices = topology.load_devices(str(found.plugin), compiler.target.card.config(), cards.topology(count))
    start = time.perf_counter()
    try:
        with settings.applied(tuple(late.items())):
            result = _compile_for(devices, text, flags, folder / _DUMP)
    except REFUSALS as error:
        return f"{REFUSED}{error}"
    if keep:
        result["seconds"] = time.perf_counter() - start
        if "hlo" not in result:
            result |= _from_dump(folder / _DUMP)
        (folder / _RESULT).write_text(json.dumps(result), encoding="utf-8")
    return None


def _from_dump(dump: Path) -> dict[str, Any]:
    """The HLO and the working memory, read from the dump, since an old jaxlib cannot ask the executable."""
    hlo, buffers = (
        next(dump.glob(f"*after_optimizations{ending}.txt")).read_text(encoding="utf-8")
        for ending in ("", "-buffer-assignment")
    )
    made = [each for each in assignment.from_text(buffers) if each.is_returned or not each.is_given]
    return {"hlo": hlo, "working_memory": sum(each.size for each in made if not each.is_elsewhere)}


def _compile_for(
    devices: list[Any], text: str, flags: dict[str, Any], dump: Path, *, fell_back: bool = False
) -> dict[str, Any]:
    """Compile, and try again with other flags after an error that those can avoid.

    Older plugins lack one option, and must be told not to autotune. Some matrix products have no generated kernel.
    """
    try:
        return topology.compile_for(devices, text, flags) | {"fell_back": fell_back}
    except RuntimeError as error:
        if f"No such compile option: '{files.LLVM_OPTION}'" in str(error) and files.LLVM_OPTION in flags:
            flags = {name: value for name, value in flags.items() if name != files.LLVM_OPTION}
        elif "deviceless" in str(error).lower() and "xla_gpu_autotune_level" not in flags:
            flags = {**flags, "xla_gpu_autotune_level": 0}
        elif "Couldn't find output tile sizes" in str(error) and _TRITON not in flags:
            flags, fell_back = {**flags, _TRITON: False}, True
        else:
            raise
    for stale in dump.glob("*"):
        if stale.is_file():
            stale.unlink()
    return _compile_for(devices, text, flags, dump, fell_back=fell_back)
