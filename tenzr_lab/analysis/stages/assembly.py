"""Reading the functions out of the compiler's output: LLVM IR, PTX, and object files, which are disassembled."""

import io
import re
from collections.abc import Iterator, Mapping
from typing import Any

_LLVM = re.compile(r'(?ms)^define [^@\n]*@"?([^"(\n]+)"?\(.*?^\}')
# A function's closing brace is the one before a blank line or the end; inline assembly has braces of its own.
_PTX = re.compile(
    r"(?ms)^(?:\.\w+ +)*?\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)[^;{]*\{"
    r".*?^\}[ \t]*(?=\n\s*(?:\Z|//|\.[a-z]+ )|\Z)"
)
_ARCHITECTURES = {
    "EM_X86_64": ("CS_ARCH_X86", "CS_MODE_64"),
    "EM_AARCH64": ("CS_ARCH_ARM64", "CS_MODE_ARM"),
}
_BRANCH = re.compile(r"j\w+|call|loop\w*|bl?|b\.\w+|[ct]bn?z")
_ADDRESS = re.compile(r"#?\b(0x[0-9a-f]+|[0-9])$")


def functions(stage: str, data: bytes) -> dict[str, str]:
    """The text of each function that a file defines, by its symbol. Empty for an object file of an unknown kind."""
    if stage == "asm":
        return dict(_disassembled(data))
    text = data.decode(errors="replace")
    if stage == "llvm":
        return {match[1]: match[0] for match in _LLVM.finditer(text)}
    header = "".join(re.findall(r"(?m)^\.(?:version|target|address_size) .*\n", text))
    return {match[1]: f"{header}\n{match[0]}" if ".entry" in match[0] else match[0] for match in _PTX.finditer(text)}


def with_callees(symbol: str, defined: Mapping[str, str]) -> str:
    """A function's text, followed by the text of each function that it calls, at any depth."""
    order = [symbol]
    for name in order:
        words = dict.fromkeys(re.findall(r"[\w.$]+", defined[name]))
        order += [word for word in words if word in defined and word not in order]
    return "\n\n".join(defined[name] for name in order)


def _disassembled(data: bytes) -> Iterator[tuple[str, str]]:
    """The symbol and the assembly of each function in an ELF object file."""
    import capstone
    from elftools.elf.elffile import ELFFile

    if not data.startswith(b"\x7fELF"):
        return
    file: Any = ELFFile(io.BytesIO(data))
    if (kind := _ARCHITECTURES.get(file["e_machine"])) is None:
        return
    reader = capstone.Cs(*(getattr(capstone, name) for name in kind))
    reader.skipdata = True  # An instruction that is newer than the disassembler shows as bytes.
    symbols = list(file.get_section_by_name(".symtab").iter_symbols())
    for symbol in symbols:
        if symbol["st_info"]["type"] == "STT_FUNC" and isinstance(section := symbol["st_shndx"], int):
            # The addresses of constants and of other functions are filled in only when the code is loaded.
            relocations = {
                entry["r_offset"]: symbols[entry["r_info_sym"]].name
                for table in file.iter_sections("SHT_RELA")
                if table["sh_info"] == section
                for entry in table.iter_relocations()
            }
            start = symbol["st_value"]
            code = file.get_section(section).data()[start : start + symbol["st_size"]]
            yield symbol.name, _listing(symbol.name, list(reader.disasm_lite(code, start)), relocations)


def _listing(name: str, steps: list[tuple[int, int, str, str]], relocations: Mapping[int, str]) -> str:
    """A function's assembly, with a label for each address that it jumps to, and a comment for each relocation."""
    refers, jumps = {}, {}
    starts = {address for address, *_ in steps}
    for address, size, mnemonic, operands in steps:
        if (at := next((at for at in range(address, address + size) if at in relocations), None)) is not None:
            refers[address] = relocations[at] or "a constant"
        elif _BRANCH.fullmatch(mnemonic) and (to := _ADDRESS.search(operands)) and int(to[1], 0) in starts:
            jumps[address] = int(to[1], 0)
    labels = {address: f".L{number}" for number, address in enumerate(sorted(set(jumps.values())))}
    lines = [f"{name}:"]
    for address, _, mnemonic, operands in steps:
        if address in labels:
            lines.append(f"{labels[address]}:")
        if address in jumps:
            operands = _ADDRESS.sub(labels[jumps[address]], operands)
        comment = f"  ; {refers[address]}" if address in refers else ""
        lines.append(f"    {mnemonic:<12} {operands}".rstrip() + comment)
    return "\n".join(lines)
