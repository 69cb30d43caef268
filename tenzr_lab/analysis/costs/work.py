"""The old names of `op_work` and `kernel_work`, until their users have moved."""

from tenzr_lab.analysis.costs.formulas import Work as Work  # MOVED
from tenzr_lab.analysis.costs.kernel_work import flops_of as flops_of  # MOVED
from tenzr_lab.analysis.costs.kernel_work import of_kernel as of_kernel  # MOVED
from tenzr_lab.analysis.costs.kernel_work import of_module as of_module  # MOVED
from tenzr_lab.analysis.costs.op_work import of_ops as of_ops  # MOVED
from tenzr_lab.analysis.costs.op_work import of_program as of_program  # MOVED
