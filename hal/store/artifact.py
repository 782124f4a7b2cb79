"""A bundle, decoded: its model, and its saved programs by signature."""

from __future__ import annotations

import contextlib
import logging
import re
from functools import cached_property
from typing import Any, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from hal.errors import ArtifactError, InputError, summarize
from hal.frontend.calls import Call, Signature
from hal.frontend.context import Context
from hal.frontend.entries import ENTRY
from hal.frontend.library import model_library
from hal.frontend.results import ResultSpec
from hal.frontend.saved import saved_model
from hal.frontend.tensors import name_of_dtype
from hal.sizes.buckets import Bucket
from hal.sizes.plan import SizePlan, describe_sizes, shapes_of
from hal.sizes.symbolic import SymbolicGraph
from hal.store.encoding import (
    Classes,
    alias_key,
    decode_bucket,
    decode_call,
    decode_config,
    decode_context,
    decode_plan,
    decode_results,
    encode_signature,
    key_of,
    plain_class,
    sizeless_key,
)
from hal.store.manifest import Bundle, CheckRecord, SignatureRecord, VariantRecord
from hal.store.screening import constant_class, data_class
from hal.store.weights import TensorTable, restore_tensor, restore_tensors, unpickle_model

log = logging.getLogger("hal")

_DEVICE = re.compile(rb'"device": "(?!cpu"|meta")[\w:]+"')


class Check(NamedTuple):
    """The test that cross-compiled code must pass as it is loaded: synthetic inputs, and eager's results for them."""

    inputs: Sequence[Tensor] = ()
    results: Sequence[Tensor] = ()
    """Empty if the saved graph is to compute the expected results."""
    others: Sequence[Tensor] = ()
    """The results of a run in another precision, which show eager's own rounding error."""
    computed: torch.dtype | None = None
    """The coarsest type that eager computed in. None if the results are random."""

    def record(self, name: str, table: TensorTable) -> CheckRecord:
        """The check's record. Its tensors are added to the table, under keys that begin with `name`."""
        tensors = {
            part: [table.add(f"{name}.{part}.{index}", tensor) for index, tensor in enumerate(getattr(self, part))]
            for part in self._fields[:3]
        }
        return CheckRecord.model_validate({**tensors, "computed": self.computed and name_of_dtype(self.computed)})

    @classmethod
    def restored(cls, record: CheckRecord, tensors: dict[str, Tensor]) -> Check:
        """The inverse of `record`."""
        parts = (record.inputs, record.results, record.others)
        inputs, results, others = ([restore_tensor(each, tensors) for each in part] for part in parts)
        return cls(inputs, results, others, record.computed and getattr(torch, record.computed))


class SavedVariant(NamedTuple):
    """What an artifact holds for one signature, one size bucket or one size plan."""

    record: VariantRecord
    results: ResultSpec
    graph: Any
    """None where the model itself is pickled."""
    native: dict[str, bytes]
    check: Check | None = None
    plan: SizePlan | None = None
    bucket: Bucket | None = None


class Trust(NamedTuple):
    """How far an artifact is trusted."""

    native: bool
    """Whether its native code may run."""
    screened: bool
    """Whether it is subject to the limits of `hal.store.screening`."""
    plain: bool
    """Whether its results and its config are plain data, whatever classes it names."""

    def classes(self) -> Classes:
        """The classes that the artifact's results may use."""
        if self.plain:
            return Classes(plain_class, plain_class)
        return Classes(data_class, constant_class) if self.screened else Classes()


class Artifact:
    """The decoded programs of a bundle, and the search for the one that serves a call."""

    def __init__(self, bundle: Bundle, trust: Trust) -> None:
        self.manifest = manifest = bundle.manifest
        self.trust, self.plain, self.signed = trust, trust.plain, bundle.signed
        self.attributes: dict[str, Any] = {}
        """The cache of `ModelLibrary.saved_attribute`."""
        self.processor_files = {name: bundle.files[file] for name, file in manifest.model.processor.items()}
        graphs: dict[str, Any] = {}

        def decode(record: VariantRecord) -> SavedVariant:
            name = repr((record.graph, record.constants))
            if record.graph is not None and name not in graphs:
                from hal.graph.stored.restored import RestoredGraph

                constants = [restore_tensor(constant, bundle.tensors) for constant in record.constants]
                graphs[name] = RestoredGraph(bundle.files[record.graph], constants)
            results = decode_results(record.layout, trust.classes())
            native = {name: bundle.files[file] for name, file in record.native.items() if trust.native}
            check = Check.restored(record.check, bundle.tensors) if record.check else None
            return SavedVariant(record, results, graphs.get(name), native, check)

        self.plans: list[SavedVariant] = []
        for own in manifest.ladders:
            saved, example = decode(own), decode_call(own, manifest.model.state)
            self.plans.append(saved._replace(plan=decode_plan(own, example, saved.results, saved.graph)))
        self.variants: dict[str | Bucket, SavedVariant] = {}
        for saved in map(decode, manifest.variants):
            if saved.record.rung is not None:
                plan: Any = self.plans[saved.record.rung.ladder].plan
                saved = saved._replace(plan=plan, bucket=decode_bucket(saved.record.rung, plan))
            self.variants[saved.bucket or key_of(saved.record.signature)] = saved
        self._by_signature = [saved for saved in (*self.variants.values(), *self.plans) if saved.bucket is None]
        self._contexts = [decode_context(saved.record) for saved in self._by_signature]

    @cached_property
    def config(self) -> Any:
        """The model's config as plain data, if it had one."""
        return self.manifest.model.config and decode_config(self.manifest.model.config.data)

    def native_plans(self) -> list[SizePlan]:
        """The plans whose graphs are for the same backend and precision as the native code."""
        pairs = zip(self.plans, self.manifest.ladders)
        return [saved.plan for saved, record in pairs if saved.plan and not record.foreign]

    def model(self, bundle: Bundle) -> nn.Module:
        """A `SavedModel` with the bundle's weights."""
        return saved_model(self, restore_tensors(self.manifest.model.tensors, bundle.tensors))

    def get(self, call: Call) -> SavedVariant | None:
        """The variant with exactly this call's signature; or else a size plan whose graph takes the call."""
        with contextlib.suppress(ArtifactError):
            signature, shapes = encode_signature(call.signature), shapes_of(call)
            return self.variants.get(key_of(signature)) or next(
                (saved for saved, symbolic in self._plans_like(signature) if symbolic.domain.admits(shapes)), None
            )
        return None

    def compiled(self, key: Signature | Bucket) -> SavedVariant | None:
        """The variant that a table would list under this key."""
        with contextlib.suppress(ArtifactError):
            return self.variants.get(key if isinstance(key, Bucket) else key_of(encode_signature(key)))
        return None

    def as_saved(self, call: Call) -> Call:
        """The call; or the same without its strides and repeats, or in another context, if that is what was saved."""
        simple = call.simplified(self.manifest.model.mutating)
        contexts = dict.fromkeys([call.spec.context, Context(), *self._contexts])
        forms = (form.with_fields(context=context) for context in contexts for form in (call, simple))
        return next((form for form in forms if self.get(form)), call)

    def context(self) -> Context:
        """The context to call the artifact in: the default one if a program has it, or else the first program's."""
        return self._contexts[0] if self._contexts and Context() not in self._contexts else Context()

    def doubts(self, call: Call, as_saved: Call) -> Iterator[InputError]:
        """An error for each way in which a call differs from the saved call that may change the model's answer."""
        given, saved = call.spec, as_saved.spec
        if given == saved or self._is_alias(call.signature):
            return
        problems = []
        devices = {tensor.device.type for tensor in call.tensors} or {"cpu"}
        autocast = {device for device, _ in set(given.context.autocast) ^ set(saved.context.autocast)}
        if given.context.default_dtype != saved.context.default_dtype or autocast & devices:
            problems.append(f"was compiled with {_described(saved.context)}, not {_described(given.context)}")
        if (saved.strides, saved.positions) != (given.strides, given.positions):
            writes = dict(given.strides).keys() & set(self.find(as_saved).results.mutated)
            signatures = [variant.record.signature for variant in self._by_signature]
            if writes or any("strides" in s or len(set(s["positions"])) < len(s["positions"]) for s in signatures):
                problems.append("was not compiled for these strides or repeated inputs, which may change its answer")
        for problem in problems:
            help = "call it as it was compiled, or make such a call before saving the model"
            yield InputError(f"the artifact {problem}", code="signature", help=help, stage="inputs")

    def _is_alias(self, signature: Signature) -> bool:
        with contextlib.suppress(ArtifactError):
            return any(alias_key(each) in self.manifest.aliases for each in (signature, signature.sizeless()))
        return False

    def find(self, call: Call) -> SavedVariant:
        """As `get`, but it raises an `InputError` that says what the artifact takes."""
        found = self.get(call)
        if found is not None:
            return found
        limits = []
        with contextlib.suppress(ArtifactError):  # Some arguments cannot be encoded, and so were never saved.
            signature = encode_signature(call.simplified(self.manifest.model.mutating).signature)
            limits = [describe_sizes(saved.plan) for saved, _ in self._plans_like(signature) if saved.plan]
        notes = [f"{name}: {text}" for sizes in limits[:2] for name, text in sizes.items()]
        notes += ["no size may be 0"] * bool(notes and any(0 in tensor.shape for tensor in call.tensors))
        programs = self.programs_of(call.spec.entry)
        taken = [saved.record.report.get("inputs", {}) for saved in programs if saved.graph is not None]
        given, *others = (", ".join(map("{0[0]}={0[1]}".format, t.items())) for t in (call.describe(), *taken[:8]))
        if call.lengths:
            given += f" (the inputs as padded to buckets, from a length of {' and '.join(map(str, call.lengths))})"
        help = "call the model with these too" + ("" if self.plans else ", or compile it with dynamic=True,")
        error = InputError(
            f"the artifact was not compiled for {given or 'a call with no inputs'}",
            code="signature",
            notes=notes if notes and not call.spec.entry else [f"it takes {inputs}" for inputs in others],
            help=f"pass such inputs; or {help} before saving it",
            stage="inputs",
        )
        raise model_library().missing_program_error(self, call.spec.entry, error)

    def programs_of(self, entry: str | None) -> list[SavedVariant]:
        """The saved signatures and size plans of one entry, or of forward."""
        node = entry and {"value": entry}
        return [saved for saved in self._by_signature if dict(saved.record.signature["arguments"]).get(ENTRY) == node]

    def _plans_like(self, signature: SignatureRecord) -> list[tuple[SavedVariant, SymbolicGraph]]:
        """The plans that have a graph, and whose signatures differ from this one in sizes alone."""
        with_graphs = [(saved, saved.plan.symbolic) for saved in self.plans if saved.plan and saved.plan.symbolic]
        return [pair for pair in with_graphs if sizeless_key(pair[0].record.signature) == sizeless_key(signature)]


def unpickled(bundle: Bundle) -> tuple[nn.Module | None, Any]:
    """The pickled model and its optimizer. None if there is none, or if it fails to load and the graphs will do."""
    record, variants = bundle.manifest.model, bundle.manifest.variants
    if record.pickle is None:
        return None, None
    try:
        return unpickle_model(bundle.files[record.pickle], restore_tensors(record.tensors, bundle.tensors))
    except Exception as error:
        if not variants or any(variant.graph is None for variant in variants):
            raise ArtifactError(
                f"the pickled model does not load: {summarize(error)}",
                help="make the model's own modules importable here, as they were where it was saved",
            ) from error
        log.info("the pickled model does not load, so only its compiled signatures work: %s", summarize(error))
        return None, None


def _described(context: Context) -> str:
    unusual = [f"{name} at {dtype}" for name, dtype in context.describe().items()]
    return " and ".join(unusual) or "no autocast and the default dtype at torch.float32"


def on_cpu(bundle: Bundle) -> Bundle:
    """The bundle with the CPU for every torch device in its signatures and graphs, so that it loads on any machine."""

    def moved(types: Any) -> list[Any]:
        return [(*rest, "cpu") for *rest, _ in types]

    def moved_record(record: VariantRecord) -> VariantRecord:
        types = {"inputs": moved(record.layout.inputs), "results": moved(record.layout.results)}
        signature = {**record.signature, "tensors": moved(record.signature["tensors"])}
        return record.model_copy(update={"layout": record.layout.model_copy(update=types), "signature": signature})

    manifest = bundle.manifest
    files = {name: _DEVICE.sub(b'"device": "cpu"', bundle.files[name]) for name in manifest.graph_files()}
    records = {"variants": [*map(moved_record, manifest.variants)], "ladders": [*map(moved_record, manifest.ladders)]}
    return bundle._replace(manifest=manifest.model_copy(update=records), files={**bundle.files, **files})
