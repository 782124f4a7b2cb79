"""A job: one thing to compile. The pipeline, the table and the runner of trials see features only as jobs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TYPE_CHECKING, Any, Callable, Hashable, Iterable, Mapping, NamedTuple, Sequence

from torch import Tensor

from hal.compiler.reference import Reference, run_reference
from hal.compiler.selection import Selection
from hal.compiler.specialization import Specialization
from hal.errors import CompileError
from hal.frontend.calls import Call
from hal.frontend.entries import ENTRIES, Entry
from hal.frontend.results import ResultSpec
from hal.frontend.source import Source
from hal.runtime.variant import Variant
from hal.sizes.buckets import Bucket
from hal.sizes.plan import SizePlan
from hal.verify.trials import Trial, Verdict

if TYPE_CHECKING:
    from hal.graph import Graph


class Role(Enum):
    """How a program takes one of its flat arguments."""

    DATA = "data"
    """A tensor, which is sent to the device in each call."""
    RESIDENT = "resident"
    """A `Buffer` that the program only reads."""
    DONATED = "donated"
    """A `Buffer` that the program overwrites. The last results are the new values of these, in their order."""


class Trace(NamedTuple):
    """A graph that a job has traced by itself, to be compiled in the place of the model's."""

    graph: Graph
    result_names: Sequence[str]
    examples: Callable[[], Sequence[Tensor]] | None = None
    """Makes example arguments. Without it, they are zeros."""


class JobRefused(CompileError):
    """The model does not suit the job, so no other route or size plan is worth trying."""


@dataclass(frozen=True)
class Job:
    """Only `trials` is required. By default the model's call is traced, at fixed sizes, with data as arguments."""

    trials: Callable[[Reference, Variant], Iterable[Trial]]
    """The comparisons with eager that the compiled program must pass."""
    roles: Sequence[Role] = ()
    """The role of each flat argument. If there are none, any state that the eager run finds is donated."""
    resident_results: Sequence[int] = ()
    """The flat results, beside the donated ones, that stay on the device as buffers."""
    sizes: Callable[[Reference], SizePlan] | None = None
    """The size policy: it captures the call with symbolic sizes, and says how sizes are rounded to a program's."""
    trace: Trace | None = None
    run_eager: Callable[[Selection, Source, Call], Reference] = run_reference
    hints: Mapping[str, bool] = field(default_factory=dict)
    """Fields of the backend's `Request`, such as `lends_weights`."""
    report: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the variant's `Report`."""
    layout: Any = None
    """What the job's own code needs to arrange a call's arguments. The variant keeps it."""
    companions: Callable[[Variant | None], Mapping[Hashable, Job | None]] | None = None
    """Further jobs to compile once this one has its variant, which then keeps theirs. A dry run passes None."""
    verify_copy: Callable[[Reference, str | None], Verdict] | None = None
    """For a program whose runs cannot be undone: verifies a copy on a route, in the place of the trials."""
    typical_results: Callable[[Reference], Sequence[Tensor]] | None = None
    """Eager's results for realistic inputs, to measure quantization by, if the example is not realistic."""

    def reference(self, selection: Selection, source: Source, call: Call) -> Reference:
        """Run eager, and pair each donated argument with its result."""
        reference = self.run_eager(selection, source, call)
        return reference if reference.results.carried else replace(reference, results=self._paired(reference.results))

    def specialize(
        self, selection: Selection, call: Call, results: ResultSpec, bucket: Bucket | None = None, **known: Any
    ) -> Specialization:
        """The job for one signature or bucket. `known` has further fields of the `Specialization`."""
        if self.trace is not None:
            results = self._paired(results._replace(names=tuple(self.trace.result_names)))
        carried = dict(results.carried)  # A program from an older artifact may carry what is resident today.
        resident = [index for index, role in enumerate(self.roles) if role is Role.RESIDENT and index not in carried]
        fields = {"resident_inputs": tuple(resident), "resident_results": tuple(self.resident_results), **self.hints}
        return Specialization(selection, call, results, bucket, fields, self.trace and self.trace.graph, **known)

    def for_reference(self, reference: Reference, bucket: Bucket | None = None) -> Specialization:
        """The job for the reference's call."""
        return self.specialize(
            reference.selection, reference.call, reference.results, bucket, expected=reference.outlines
        )

    def _paired(self, results: ResultSpec) -> ResultSpec:
        donated, count = [index for index, role in enumerate(self.roles) if role is Role.DONATED], len(results.names)
        return results._replace(carried=tuple(zip(donated, range(count - len(donated), count))))


_JOBS: dict[str | None, Callable[[Call], Job]] = {}


def define_job(name: str | None, make_job: Callable[[Call], Job], entry: Entry | None = None) -> None:
    """Have calls that name this entry compiled as the job that `make_job` returns. None names the model's forward."""
    _JOBS[name] = make_job
    if name is not None and entry is not None:
        ENTRIES[name] = entry


def job_for(call: Call) -> Job:
    """The job that compiles a call."""
    return _JOBS[call.spec.entry](call)


def selection_for(selection: Selection, call: Call | None) -> Selection:
    """The selection to compile a call with. The config's sizes apply to forward alone: an entry takes any size."""
    if call is None or call.spec.entry is None:
        return selection
    config = selection.config.model_copy(update={"dynamic": True, "buckets": [], "recompile": True})
    return replace(selection, config=config, hints=job_for(call).hints)
