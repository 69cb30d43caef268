"""A long Python list given to a jitted function or to `jnp.array` → `np.asarray` of it."""

import ast
from collections.abc import Iterator

from tenzr_lab.advice import syntax
from tenzr_lab.advice.proposal import UNKNOWN, Proposal, SearchedProgram, rule
from tenzr_lab.advice.syntax import Edit, Site
from tenzr_lab.compat import arrays
from tenzr_lab.program.ir import Constant

_LEAST_ARGUMENTS, _LEAST_ELEMENTS = 32, 500  # Shorter lists are converted too quickly to matter.
_SECONDS_PER_NUMBER = 1e-6
_BAKED_IN = "The JIT time of this report has the list's numbers built in, so a real call does not reach it."


@rule(
    "list-argument",
    "JAX treats a list as a container, and checks and converts each of its numbers separately on every call. "
    "NumPy converts the whole list in one go, and JAX then sees a single array.",
)
def list_argument(subject: SearchedProgram) -> Iterator[Proposal]:
    if not subject.is_eager:
        return
    scope = subject.scopes[0]
    for op in scope.ops:
        if op.is_call and len(op.inputs) >= _LEAST_ARGUMENTS and (site := syntax.site_of(op)) is not None:
            numbers = sum(isinstance(atom, Constant) for atom in op.inputs)
            if numbers >= _LEAST_ARGUMENTS and isinstance(site.node, ast.Call):
                for node in (*site.node.args, *(given.value for given in site.node.keywords)):
                    if _may_be_a_list(subject, site.at(node)):
                        yield _proposal(subject, site.at(node), subject.line_of(scope, op), numbers, _BAKED_IN)
    sizes = (data.size for data in subject.record.inputs if arrays.is_host_array(data))
    if (longest := max(sizes, default=0)) >= _LEAST_ELEMENTS and (file := syntax.file_named(subject.file)) is not None:
        for node in (node for node in ast.walk(file.tree) if isinstance(node, ast.Call) and node.args):
            call, given = Site(file, node), Site(file, node.args[0])
            conversions = subject.fill(call, "jnp.array("), subject.fill(call, "jnp.asarray(")
            if call.text.startswith(conversions) and _may_be_a_list(subject, given):
                yield _proposal(subject, given, given.line, longest)


def _may_be_a_list(subject: SearchedProgram, argument: Site) -> bool:
    if isinstance(argument.node, ast.Name):
        value = subject.value_of(argument)
        return type(value) in (list, tuple) or (value is UNKNOWN and argument.function is not argument.file.tree)
    return isinstance(argument.node, (ast.List, ast.ListComp, ast.Subscript)) or argument.callee in ("list", "tolist")


def _proposal(subject: SearchedProgram, argument: Site, line: int | None, length: int, caveat: str = "") -> Proposal:
    edit = Edit(argument, subject.fill(argument, "np.asarray(_0)", [argument.text]))
    return Proposal(argument, (edit,), saving=length * _SECONDS_PER_NUMBER, caveat=caveat, line=line)
