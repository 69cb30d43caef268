"""Moved to `executable` and `job`."""

from tenzr_lab.compilers.executable import CappedForm, Compiled, Executable
from tenzr_lab.compilers.job import Compiler, CompilerChoice, CompilerOptions, Job

__all__ = ["CappedForm", "Compiled", "Compiler", "CompilerChoice", "CompilerOptions", "Executable", "Job"]
