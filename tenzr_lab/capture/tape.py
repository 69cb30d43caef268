"""The log of the calls that JAX made, with the arrays that went in and came out.

Code that runs between JAX's calls finds the processor's caches cold, and takes several times as long as in one go. So a
tape only appends an entry for each call, and `building.py` makes the ops afterwards.
"""

import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import jax
import numpy as np

from tenzr_lab import notes
from tenzr_lab.capture import building
from tenzr_lab.capture.building import BuiltTape, Entry, InputOperand, Operand, for_the_program
from tenzr_lab.capture.inputs import MAX_RETAINED_BYTES, Inputs, TooMuchRetained
from tenzr_lab.capture.kinds import LARGE_OPS, CallKind, kind_of
from tenzr_lab.capture.liveness import Liveness, Result, WeakIdentityMap
from tenzr_lab.compat import arrays, dispatch, jaxprs, refs, settings, sources
from tenzr_lab.compat.jaxprs import Call
from tenzr_lab.introspect.collector import collector_paused
from tenzr_lab.introspect.names import Names
from tenzr_lab.program.builder import body_of, number_or_constant
from tenzr_lab.program.ir import Step
from tenzr_lab.program.source import current_line

_MAX_NOTES = 20
_MAX_REF_BYTES = 2**26  # A ref is copied after each write, so work on a larger one is left out.


class Tape:
    """A recording in progress. Call `starting` before each JAX call that is not plain, and `executed` after any.

    Args:
        names: The names that the arrays have when the tape starts.
        file: The code's file. Notes point at its lines.
        root: The function that the recorded code is a block of, if it is one.
        look_again: Returns newer names, or None. It is called for an input that has no name.
        for_numerics: Whether to keep large donated inputs, and NumPy's float64 values as they were before rounding.
        earlier: The tapes of the code's last run. If one has the same entries, its ops are used again.
        keeps_dropped: Whether to keep the executable of a jitted function that the code drops, for the report to use.
    """

    def __init__(
        self,
        names: Names,
        file: str,
        max_ops: int,
        root: CodeType | None = None,
        look_again: Callable[[], Names | None] = lambda: None,
        for_numerics: bool = False,
        earlier: Sequence[BuiltTape] = (),
        keeps_dropped: bool = False,
    ) -> None:
        self._names, self._file, self._max_ops, self._look_again = names, file, max_ops, look_again
        self._max_entries = 4 * max_ops + 100  # An entry may fold to no op at all.
        self.inputs, self.liveness = Inputs(for_numerics), Liveness(root)
        self.ref_contents = WeakIdentityMap[Any]()
        """For each ref, a copy of what it holds now. The program reads and writes these copies."""
        self.entries: list[Entry] = []
        self.notes: dict[str, notes.Note] = {}
        self.settings: dict[str, Any] = {}
        self.partial: str | None = None
        self.final_names: dict[int, str] | None = None
        """If the tape ended before the code did, the names that its results had then, by number."""
        self.acted = self.is_stopped = False
        self._types: list[arrays.Aval] = []
        """The type of each result, by its number."""
        self._most_ops = 0
        self._signatures: list[building.Signature] = []
        self._built, self._earlier, self._all_earlier = BuiltTape(), earlier, earlier
        self._keeps_dropped = keeps_dropped
        self._dropped: dict[weakref.ref[jaxprs.Jaxpr], object] = {}

    def starting(self, call: Call, args: Sequence[Any]) -> None:
        """Copy the inputs that the call is about to donate, and the refs that it may overwrite."""
        donated = [(array, self.liveness.find(array)) for array in jaxprs.donated(call, args)]
        self.inputs.keep_copies([a for a, result in donated if arrays.is_device_array(a) and result is None])
        for _, result in donated:
            if result is not None:
                self.liveness.donate(result)
        for ref in refs.involved(call, args):
            if self.ref_contents.get(ref) is None and refs.holds_an_array(ref, _MAX_REF_BYTES):
                self.ref_contents.set(ref, copy := refs.content(ref))
                self._names.alias(copy, ref)

    def executed(
        self, call: Call, kind: CallKind, args: Sequence[Any], results: Sequence[Any], stack: sources.Traceback
    ) -> None:
        try:
            if kind.is_plain and _are_arrays(*args, *results):
                call, as_made = self._copied(call) if kind.needs_copy else (call, None)
                self._append(call, as_made, kind.most_ops, args, results, stack)
            elif touched := refs.involved(call, args):
                with settings.applied((("jax_no_tracing", False),)):  # The call is traced to make it pure.
                    self._record_on_refs(call, args, results, stack, touched)
            elif call.primitive is not refs.NEW:
                self._record(call, args, results, stack)
            elif refs.holds_an_array(results[0], _MAX_REF_BYTES) and refs.starts_as(args[0]):
                self.ref_contents.set(results[0], args[0])
        except TooMuchRetained:
            megabytes = MAX_RETAINED_BYTES // 2**20
            self._stop_at_limit(
                f"the record would keep over {megabytes} MB of inputs alive; "
                "pass data as JAX arrays that the notebook keeps, or record less"
            )

    def _append(
        self,
        call: Call,
        as_made: Callable[[], Call] | None,
        most_ops: int,
        args: Sequence[Any],
        results: Sequence[Any],
        stack: sources.Traceback,
    ) -> None:
        """Add an entry. This runs for every call, so it calls as few Python functions as it can."""
        alive, number = self.liveness.by_identity, len(self._types)
        operands: list[Operand] = []
        used: list[Result] = []
        taken: list[Any] = []
        for arg in args:
            if (earlier := alive.get(id(arg))) is not None and earlier() is arg:
                operands.append(earlier.number)
                used.append(earlier)
            else:
                operands.append(self._operand(arg, stack, taken))
        entry = Entry(call, tuple(operands), number, number + len(results), stack, sources.source_info(), as_made)
        self.entries.append(entry)
        self._types += map(arrays.type_of, results)
        self._most_ops += most_ops
        if (self._most_ops > self._max_ops or len(self.entries) > self._max_entries) and self._is_over_the_limit():
            self._cut_entries(len(self.entries) - 1)
            return self._stop_at_limit(f"it reached {self._max_ops:,} ops; raise --max-ops to see more")
        self.settings = self.settings or dict(settings.current())
        self.settings.update(settings.whole_program())
        name, given, returned = call.primitive.name, {*map(id, args)}, {*map(id, results)}
        for earlier in used:
            if earlier.identity not in returned:  # A call that hands its argument back has not used it up.
                earlier.consumed = True
                if name == "random_wrap":
                    earlier.is_storage = True
        for array in results:
            if id(array) not in given and type(array) in arrays.DEVICE_ARRAYS:
                self.liveness.track(array, number, entry, is_storage=name == "random_unwrap")
            number += 1
        return None

    def _copied(self, call: Call) -> tuple[Call, Callable[[], Call]]:
        """The program's copy of a call, and a function that returns the call that ran.

        A jaxpr keeps its executable alive, and the arrays that its function closes over. So a jitted function's jaxpr
        is held weakly, and the copy takes its place in a replay if the code lets go of it.
        """
        copy = for_the_program(call)
        if call.primitive.name != "jit":
            return copy, lambda: call
        reference = weakref.ref(call.params["jaxpr"])
        if self._keeps_dropped and reference not in self._dropped and kind_of(call).is_jitted_by_user:
            self._keep_when_dropped(reference, copy)
        return copy, lambda: copy if (jaxpr := reference()) is None else jaxprs.with_body(copy, jaxpr)

    def _keep_when_dropped(self, reference: weakref.ref[jaxprs.Jaxpr], copy: Call) -> None:
        """Hold a function's jaxpr, and so its executable, from the moment at which the function dies.

        In `jax.jit(lambda v: ...)(x)` the function dies at once, and the report would have to compile it again.
        """
        jaxpr, dropped = copy.params["jaxpr"], self._dropped
        is_large, function = body_of(jaxpr).op_count >= LARGE_OPS, dispatch.function_being_called()
        dropped[reference] = None
        if function is not None and (is_large or not building.holds_arrays(jaxpr)):
            dropped[reference] = weakref.ref(function, lambda _: dropped.update({reference: reference()}))

    def missed(self, what: str, fix: str, args: Sequence[Any]) -> None:
        self.partial = f"the program leaves out {what}"
        self._leave_out(notes.NOT_RECORDED, args, what=what, fix=fix)
        self.ref_contents.clear()

    def follows(self, array: Any) -> bool:
        """Whether an array is one of the tape's inputs or results."""
        return self.liveness.find(array) is not None or array in self.inputs

    def _record_on_refs(
        self, call: Call, args: Sequence[Any], results: Sequence[Any], stack: sources.Traceback, touched: list[Any]
    ) -> None:
        contents = [self.ref_contents.get(ref) for ref in touched]
        pure = None if any(array is None for array in contents) else refs.as_pure(call, args, touched, contents)
        del contents
        if pure is None or call.primitive.name == "freeze":
            for ref in touched:
                self.ref_contents.drop(ref)
        if pure is None:
            return self._leave_out_effect("work on a ref (recording needs one of at most 64 MB)", args)
        written = [refs.content(ref) for ref in touched] if refs.writes(call) else []
        self.acted |= bool(written)
        self._record(*pure, [*results, *written], stack)
        for ref, array in zip(touched, written, strict=False):
            self.ref_contents.set(ref, array)
            if (result := self.liveness.find(array)) is not None:
                result.consumed = True  # It is an output only if the ref is still there at the end.
        return None

    def _record(self, call: Call, args: Sequence[Any], results: Sequence[Any], stack: sources.Traceback) -> None:
        """Add a call that is not plain, without its effects; or leave it out."""
        types = [jax.typeof(value) for value in (*args, *results)]
        if not all(map(arrays.is_array_type, types)) or jaxprs.closes_over_ref(call):
            return self._leave_out_effect("work on a ref", args)
        if jaxprs.reaches_outside(call, types[: len(args)]):
            return self._leave_out_effect(call.primitive.name, args)
        if jaxprs.donates(call):
            self.acted, call = True, jaxprs.without_donation(call)
        # A result that a jitted function closes over is data flow, and must not be baked into the key.
        call, captured = jaxprs.hoist_constants(call, lambda array: self.liveness.find(array) is not None)
        copy, as_made = self._copied(call)
        if jaxprs.prints(call):
            self.acted, as_made = True, lambda: copy
            self._leave_out(notes.PRINTS_RAN_ONCE)
        args, most_ops = (*captured, *args), 1 + sum(body_of(body).op_count for body in jaxprs.nested(copy.params))
        return self._append(copy, as_made, most_ops, args, results, stack)

    def _is_over_the_limit(self) -> bool:
        """Count the ops exactly. That means building them, so call this only once their upper bound is too high."""
        with collector_paused():
            self._most_ops = (self._matching() or [self._build()])[0].counts[len(self.entries)]
        return self._most_ops > self._max_ops or len(self.entries) > self._max_entries

    def _matching(self) -> Sequence[BuiltTape]:
        """The tapes of the last run that begin with this one's entries."""
        start, stop = len(self._signatures), len(self.entries)
        if new := building.signatures(self.entries[start:], self._types):
            self._earlier = [other for other in self._earlier if other.signatures[start:stop] == new]
            self._signatures += self._earlier[0].signatures[start:stop] if self._earlier else new
        return self._earlier

    def _build(self) -> BuiltTape:
        for index in range(len(self._built.signatures), len(self.entries)):
            self._built.add(self.entries[index], self._signatures[index])
        return self._built

    def built(self) -> BuiltTape:
        """The ops of the entries. Call this after the code has run."""
        same = (other for other in self._matching() if len(other.signatures) == len(self.entries))
        return next(same, None) or self._build()

    def steps(self, built: BuiltTape, indices: Sequence[int]) -> list[Step]:
        """Some of the built steps, with the calls that ran in place of the program's copies."""
        calls = [entry.as_made() if entry.as_made else entry.call for entry in self.entries]
        return [Step(calls[index], built.steps[index].inputs, built.steps[index].outputs) for index in indices]

    def _operand(self, arg: Any, stack: sources.Traceback, taken: list[Any]) -> Operand:
        """The input or the constant for an argument that is not the result of an earlier call."""
        if type(arg) in arrays.DEVICE_ARRAYS:
            found = self.inputs.of_device_array(arg, stack)
        elif (aval := jax.typeof(arg)).shape and aval.dtype != jax.dtypes.float0:
            found = self.inputs.of_host_array(arg, stack, taken)
        elif self.inputs.for_numerics and arrays.is_host_array(arg) and arg.dtype == np.float32:
            with np.errstate(all="ignore"):  # Look for the float64 number that JAX rounded.
                given = [n for n in arrays.host_arguments((np.float64,)) if np.float32(n) == np.asarray(arg)]
            return number_or_constant(given[0] if len(set(given)) == 1 else arg, aval)
        else:
            # A number is a constant, as under `jax.jit`. As an input, it would split one fused kernel into several.
            return number_or_constant(arg, aval)
        if found.name is None and found.original is not None:
            found.name = self._names.of(original := found.original())
            if found.name is None and (newer := self._look_again()) is not None:
                self._names, found.name = newer, newer.of(original)
        return found.operand

    def _leave_out_effect(self, what: str, args: Sequence[Any]) -> None:
        self.acted = True
        if what not in jaxprs.PRINTS:
            self.partial = f"the program leaves out {what}"
        self._leave_out(notes.PRINT_LEFT_OUT if what in jaxprs.PRINTS else notes.EFFECT_LEFT_OUT, args, what=what)

    def _leave_out(self, wording: notes.Wording, args: Sequence[Any] = (), **fields: str) -> None:
        """Add a note on work that the program leaves out. The arguments of that work become outputs."""
        for arg in args:
            self.liveness.show(arg)
        if (key := f"{wording}{fields}") not in self.notes and len(self.notes) < _MAX_NOTES:
            self.notes[key] = wording.at(current_line(self._file), **fields)

    def _stop_at_limit(self, why: str) -> None:
        self.notes["limit"] = notes.RECORDING_STOPPED.at(current_line(self._file), why=why)
        self.partial = "recording stopped at a limit"
        self.stop()

    def stop(self) -> None:
        """End the tape, while the code goes on."""
        self.is_stopped = True
        self.liveness.freeze()

    def cut(self, count: int) -> None:
        """Keep only the first entries. Any of their results that a later entry used becomes an output."""
        if later := self.entries[count:]:
            taken = {operand for entry in later for operand in entry.operands if isinstance(operand, int)}
            self.liveness.keep_only(later[0].first, taken)
        self._cut_entries(count)
        operands = (operand for entry in self.entries for operand in entry.operands)
        self.inputs.keep_only({operand.number for operand in operands if isinstance(operand, InputOperand)})

    def _cut_entries(self, count: int) -> None:
        del self.entries[count:], self._signatures[count:]
        self._built.cut(count)
        # The entries that are gone may be all that told this tape from an earlier one.
        own = self._signatures
        self._earlier = [other for other in self._all_earlier if other.signatures[: len(own)] == own]

    def stop_as_part(self, names: Names, partial: str) -> None:
        """End the tape, and keep the names that its results have now, since the code may assign them again."""
        for ref, array in self.ref_contents.items():
            names.alias(array, ref)
        self.final_names = {r.number: name for r, array in self.liveness.alive() if (name := names.of(array))}
        self.partial = partial
        self.stop()
        self.ref_contents.clear()

    def release(self) -> None:
        """Let go of every array."""
        self.is_stopped = True
        self._dropped.clear()
        self.inputs.release()
        self.liveness.release()
        self.ref_contents.clear()


def _are_arrays(*values: Any) -> bool:
    for value in values:
        if type(value) not in arrays.DEVICE_ARRAYS and not arrays.is_array_type(jax.typeof(value)):
            return False
    return True
