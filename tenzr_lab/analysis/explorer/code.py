"""The code that the compiler generated for each kernel, with the source lines behind it and its vector width."""

import dataclasses
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tenzr_lab.analysis.explorer import fusion
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import assembly, hlo, recompiling
from tenzr_lab.errors import InvalidProgramError
from tenzr_lab.program.sites import Locator
from tenzr_lab.program.source import Source

STAGES = {"llvm": "LLVM IR", "asm": "Assembly", "ptx": "PTX"}
_FILES = {"llvm": "ir-with-opt.ll", "asm": ".o", "ptx": ".ptx"}
_COMMENTS = {"llvm": ";", "asm": ";", "ptx": "//"}
_CALLEE = re.compile(r'custom_call_target="([^"]*)"|"kind":"(__(?:ynn|xnn|onednn|cudnn)[^"]*)"')
_LIBRARIES = {
    "cublas": "cuBLAS",
    "cudnn": "cuDNN",
    "cusolver": "cuSOLVER",
    "cusparse": "cuSPARSE",
    "cub$": "CUB",
    "cub_": "CUB",
    "lapack": "LAPACK",
    "onednn": "oneDNN",
    "ynn_": "YNNPACK",
    "xnn_": "XNNPACK",
}
_COLLECTIVE = re.compile(r"all-|reduce-scatter|collective-|ragged-all")
_VECTOR = re.compile(r"(?m)^\s*(?:%\S+ = )?(\w+)[^<\n]*<([0-9]+) x (float|double|half|bfloat|i8|i16|i32|i64)>")
_ELEMENTS = {"float": "f32", "double": "f64", "half": "f16", "bfloat": "bf16"}
_GLOBAL_ACCESS = re.compile(r"\b(?:ld|st)\.global[\w.:]*?(?:\.v([0-9]))?\.([bfus][0-9]+)\b")
_ASYNC_COPY = re.compile(r"\bcp\.async\.c[ag]\.shared[\w.:]* *\[[^\]]*\], *\[[^\]]*\], *(0x[0-9a-f]+|[1-9][0-9]*)")
_NOT_STRUCTURE = re.compile(r', metadata=\{(?:[^"}]|"(?:[^"\\]|\\.)*")*\}')


@dataclasses.dataclass(frozen=True)
class VectorWidth:
    """The elements that one CPU instruction works on, or the most that a GPU thread loads or stores at once."""

    lanes: int
    element: str

    @property
    def bits(self) -> int:
        return self.lanes * _bits(self.element)

    def __str__(self) -> str:
        return "scalar" if self.lanes == 1 else f"{self.lanes} × {self.element} ({self.bits} bits)"


@dataclasses.dataclass(frozen=True)
class KernelCode:
    name: str
    """The name of its instruction in the optimised HLO."""
    sources: tuple[Source, ...]
    ops: tuple[str, ...]
    texts: Mapping[str, str]
    """The code at each stage. Empty if the compiler generated none."""
    library: str | None
    """The library that does its work, such as `cuBLAS`."""
    vector: VectorWidth | None
    remark: str
    """A phrase that says that the kernel is a library call, whose code it shares, or why it has none. Often empty."""

    def text(self, stage: str) -> str:
        """The kernel's code at one stage, under a comment with its source lines."""
        facts = [self.remark, "" if self.vector is None else f"vector width: {self.vector}"]
        heading = [self.name, *(f"{source}: {source.text}" for source in self.sources), *filter(None, facts)]
        return "".join(f"{_COMMENTS[stage]} {line}\n" for line in heading) + self.texts.get(stage, "")


@dataclasses.dataclass(frozen=True)
class MachineCode:
    kernels: Sequence[KernelCode]
    """In the order in which they are scheduled."""
    stages: tuple[str, ...]
    """The keys of `STAGES` that this device has."""
    device: str


def analyse(part: Part) -> MachineCode | None:
    """A part's generated code. None if the compiler dumps nothing."""
    if part.executable is None or (dumped := recompiling.dump_of(part)) is None:
        return None
    module, files, compiled = dumped.module, dumped.files, part.executable.compiled
    locator = Locator(dumped.sites, part.program.ops)
    is_gpu = any(name.endswith(".ptx") for name in files.compressed) or compiled.target is not None
    stages = ("llvm", "ptx") if is_gpu else ("llvm", "asm")
    texts = _texts(dumped, stages)
    # XLA generates code once for fusions that are alike.
    generated = {_structure(module, step): step.name for step in module.launched if step.name in texts}
    kernels = []
    for step in module.launched:
        twin = None if step.name in texts else generated.get(_structure(module, step))
        own, library = texts.get(twin or step.name, {}), library_of(step)
        if library is None and not own and not files.left_out:
            library = _built_in(module, step, is_gpu)
        if library is not None and own:
            remark = f"a library call to {library}; this is the part that XLA generated"
        elif library is not None:
            remark = f"a library call to {library}; no code was generated"
        elif twin is not None:
            remark = f"it shares the code of {twin}"
        elif own:
            remark = ""
        elif files.left_out:
            remark = "the compiler's dump was too large to keep its code"
        else:
            remark = "the compiler's dump has no code for it"
        behind = fusion.of_instruction(module, step, locator)
        vector = None if library is not None else _vector_width(own)
        kernels.append(KernelCode(step.name, behind.sources, behind.ops, own, library, vector, remark))
    # Object files that cannot be read, as on macOS, leave a stage with nothing to show.
    readable = [stage for stage in stages if not texts or any(stage in each for each in texts.values())]
    return MachineCode(kernels, tuple(readable), compiled.device)


def _texts(dumped: recompiling.Dump, stages: Sequence[str]) -> dict[str, dict[str, str]]:
    """The code in a dump, by kernel and by stage."""
    owners = _owners(dumped.module)
    texts: dict[str, dict[str, str]] = defaultdict(dict)
    for stage in stages:
        for data in dumped.files.ending(_FILES[stage]).values():
            defined = assembly.functions(stage, data)
            for symbol in defined:
                if (owner := _owner(symbol, owners)) is not None:
                    before = texts[owner].get(stage)
                    texts[owner][stage] = (f"{before}\n\n" if before else "") + assembly.with_callees(symbol, defined)
    return texts


def stage_named(text: str) -> str:
    """One of `STAGES`, given by its name or its label, in any letter case. Raises `ValueError`."""
    word = " ".join(str(text).lower().split())
    if (found := next((name for name, label in STAGES.items() if word in (name, label.lower())), None)) is None:
        raise ValueError(f"there is no code of the stage {text!r}; choose from {', '.join(STAGES)}")
    return found


def texts_of(stage: str, candidates: Iterable[MachineCode | None]) -> dict[str, str]:
    """Each kernel's text, from the first candidate that has this stage. Raises `InvalidProgramError`."""
    first = None
    for found in filter(None, candidates):
        if stage in found.stages:
            return {kernel.name: kernel.text(stage) for kernel in found.kernels}
        first = first or found
    if first is None:
        raise InvalidProgramError("this report has no machine code, which only a compile by xla gives")
    why = "add --target a100 to compile for a GPU" if stage == "ptx" else f"it has {' and '.join(first.stages)}"
    if stage == "asm" and "ptx" not in first.stages and first.device.endswith("cpu"):
        why = "only ELF object files for x86-64 and Arm can be disassembled; llvm is there"
    raise InvalidProgramError(f"this report has no {stage} for {first.device}; {why}")


def library_of(step: hlo.Instruction) -> str | None:
    """The library that an instruction calls, if any. An unknown library is named after the function that is called."""
    if step.opcode not in ("custom-call", "fusion") or (match := _CALLEE.search(step.text)) is None:
        return None
    callee = match[1] or match[2] or ""
    return next((name for word, name in _LIBRARIES.items() if word in callee.lower()), callee)


def _built_in(module: hlo.HloModule, step: hlo.Instruction, is_gpu: bool) -> str | None:
    """The library or the part of XLA's runtime that runs an instruction with no generated code."""
    if is_gpu and _COLLECTIVE.match(step.opcode):
        return "NCCL"
    if step.opcode != "fusion":
        return f"XLA's runtime ({step.opcode})"
    opcodes = {each.opcode for each in module.inside(step) if each.is_kernel}
    return "XLA's runtime (copy)" if opcodes <= {"copy", "slice", "dynamic-slice", "dynamic-update-slice"} else None


def _symbol(name: str) -> str:
    return re.sub(r"\W", "_", name)


def _owners(module: hlo.HloModule) -> dict[str, str]:
    """The kernel that each symbol can belong to.

    A function is named after its kernel, after an instruction inside that, or after the comparator of a sort.
    """
    owners: dict[str, str] = {}
    for step in module.kernels:
        owners |= {_symbol(name): step.name for name in (*step.called, *(each.name for each in module.inside(step)))}
    return owners | {_symbol(step.name): step.name for step in (*module.kernels, *module.launched)}


def _owner(symbol: str, owners: Mapping[str, str]) -> str | None:
    # A sort on a GPU is several functions, with numbers after its name.
    name = _symbol(symbol)
    spellings = (name, name.removesuffix("_kernel"), re.sub(r"_+[0-9]+$", "", name))
    return next((owners[each] for each in spellings if each in owners), None)


def _structure(module: hlo.HloModule, step: hlo.Instruction) -> str:
    """The text of an instruction and all that it calls, without names or source lines."""
    lines = [each.text for each in module.steps_in(*module.reachable(step.called))]
    numbers: dict[str, int] = {}
    own = step.text.removeprefix("  ROOT").strip()
    if step.opcode == "fusion":  # Its computation has the types, and the same array may be passed twice.
        own = "".join(re.findall(r"kind=\w+", own))
    text = _NOT_STRUCTURE.sub("", "\n".join([own, *lines]))
    return re.sub(r"%[\w.-]+", lambda match: f"%{numbers.setdefault(match[0], len(numbers))}", text)


def _bits(element: str) -> int:
    return int(re.sub(r"\D", "", element) or 0)


def _vector_width(texts: Mapping[str, str]) -> VectorWidth | None:
    if "ptx" in texts:
        accesses = [VectorWidth(int(lanes or 1), element) for lanes, element in _GLOBAL_ACCESS.findall(texts["ptx"])]
        accesses += [VectorWidth(int(size, 0) // 4, "b32") for size in _ASYNC_COPY.findall(texts["ptx"])]
        return max(accesses, key=lambda width: width.bits, default=None)
    if "llvm" not in texts:
        return None
    found = [
        VectorWidth(int(lanes), _ELEMENTS.get(kind, kind))
        for op, lanes, kind in _VECTOR.findall(texts["llvm"])
        if op not in ("define", "insertelement", "extractelement", "shufflevector")
    ]
    # Index arithmetic is often in vectors of integers, so floats decide if there are any.
    found = [width for width in found if not width.element.startswith("i")] or found
    if not found:
        return VectorWidth(1, "")
    element = statistics.mode(width.element for width in found)
    lanes = max(width.lanes for width in found if width.element == element)
    # LLVM's vectors can be wider than the machine's, and are then split over several registers.
    if code := texts.get("asm"):
        register = 512 if "zmm" in code else 256 if "ymm" in code else 128
        lanes = min(lanes, register // _bits(element))
    return VectorWidth(lanes, element)
