"""A bundle, decoded: its model, and what it holds for each signature."""

from __future__ import annotations

import contextlib
import logging
from typing import Any, Iterator, NamedTuple

from torch import nn

from hal.errors import ArtifactError, HalWarning, InputError, summarize
from hal.model.calls import Call
from hal.model.constants import imported
from hal.model.context import Context
from hal.model.results import ResultSpec
from hal.model.saved import saved_model
from hal.store.layouts import decode_context, decode_results, encode_signature, key_of, plain_class
from hal.store.manifest import Bundle, VariantRecord
from hal.store.weights import restore_tensor, restore_tensors, unpickle_model

log = logging.getLogger("hal")


class SavedVariant(NamedTuple):
    """One signature of an artifact."""

    record: VariantRecord
    results: ResultSpec
    graph: Any
    """None where the model itself is pickled."""
    native: dict[str, bytes]


class Artifact:
    """With `plain`, its results are built of plain data alone, whatever classes it names."""

    def __init__(self, bundle: Bundle, plain: bool) -> None:
        self.manifest = bundle.manifest
        self.plain = plain
        self.variants: dict[str, SavedVariant] = {}
        graphs: dict[str, Any] = {}
        for record in bundle.manifest.variants:
            name = repr((record.graph, record.constants))
            if record.graph is not None and name not in graphs:
                from hal.graph.serializing import restore

                constants = [restore_tensor(constant, bundle.tensors) for constant in record.constants]
                graphs[name] = restore(bundle.files[record.graph], constants)
            results = decode_results(record.layout, plain_class if plain else imported)
            native = {name: bundle.files[file] for name, file in record.native.items()}
            self.variants[key_of(record.signature)] = SavedVariant(record, results, graphs.get(name), native)

    def model(self, bundle: Bundle) -> tuple[nn.Module, Any]:
        """The pickled model and its optimizer, if there are such and they load; or else a `SavedModel`."""
        record = self.manifest.model
        tensors = restore_tensors(record.tensors, bundle.tensors)
        if record.pickle is not None:
            try:
                return unpickle_model(bundle.files[record.pickle], tensors)
            except Exception as error:
                if not self.variants or any(variant.graph is None for variant in self.variants.values()):
                    raise ArtifactError(
                        f"the pickled model does not load: {summarize(error)}",
                        help="make the model's own modules importable here, as they were where it was saved",
                    ) from error
                log.info("the pickled model does not load, so only its compiled signatures work: %s", summarize(error))
        return saved_model(self, tensors), None

    def get(self, call: Call) -> SavedVariant | None:
        """What is saved for exactly this call's signature."""
        with contextlib.suppress(ArtifactError):
            return self.variants.get(key_of(encode_signature(call.signature)))
        return None

    def as_saved(self, call: Call) -> Call:
        """The call; or the same without its strides and repeats, or in another context, if that is what was saved."""
        simple = call.simplified(self.manifest.model.mutating)
        contexts = dict.fromkeys(
            [call.spec.context, Context(), *(decode_context(v.record) for v in self.variants.values())]
        )
        forms = (form.with_fields(context=context) for context in contexts for form in (call, simple))
        return next((form for form in forms if self.get(form)), call)

    def doubts(self, call: Call, as_saved: Call) -> Iterator[HalWarning]:
        """Warnings for what a saved graph cannot follow, and there is cause to think that the model did."""
        help = "it runs as it was saved; to have that followed, make such a call before saving the model"
        if as_saved.spec.context != call.spec.context:
            message = "the artifact was not compiled under this autocast and default dtype"
            yield HalWarning(message, code="context", help=help)
        if (as_saved.spec.strides, as_saved.spec.positions) != (call.spec.strides, call.spec.positions):
            writes = dict(call.spec.strides).keys() & set(self.find(as_saved).results.mutated)
            signatures = [variant.record.signature for variant in self.variants.values()]
            if writes or any("strides" in s or len(set(s["positions"])) < len(s["positions"]) for s in signatures):
                message = "the artifact was not compiled for these strides or repeated inputs, which may show"
                yield HalWarning(message, code="context", help=help)

    def find(self, call: Call) -> SavedVariant:
        """As `get`, or an `InputError`."""
        found = self.get(call)
        if found is None:
            taken = [variant.record.report.get("inputs", {}) for variant in self.variants.values()]
            given, *others = (", ".join(map("{0[0]}={0[1]}".format, t.items())) for t in (call.describe(), *taken[:8]))
            raise InputError(
                f"the artifact was not compiled for {given or 'a call with no inputs'}",
                code="signature",
                notes=[f"it takes {inputs}" for inputs in others],
                help="pass such inputs; or call the model with these too, or give it buckets, before saving it",
                stage="inputs",
            )
        return found
