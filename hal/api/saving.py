"""Saving: from a program to the bundle of an artifact or a pickle."""

from __future__ import annotations

import logging
from contextlib import contextmanager, suppress
from typing import Any, Iterable, Iterator, Sequence

import cloudpickle
from torch import nn

from hal.compiler.job import selection_for
from hal.compiler.selection import Selection
from hal.compiler.targets.load_check import NO_INPUT, make_check
from hal.dispatch.variants import Variants
from hal.errors import ArtifactError, CompileError, HalError, HalWarning, InputError, summarize
from hal.frontend.constants import encode
from hal.frontend.isolation import isolated
from hal.frontend.saved import SavedModel
from hal.frontend.source import Source
from hal.integrations.transformers.processors import processor_files
from hal.integrations.transformers.saved import generation_settings, library_class, own_generation_code
from hal.integrations.transformers.wrappers import prompt_learning_code, unwrapped
from hal.jobs.generate.library import DECODE, STEP
from hal.jobs.train.by_backend.source import BackendSource
from hal.registry.discovery import choose_target
from hal.report import Report
from hal.runtime.variant import Variant
from hal.sizes.plan import SizePlan
from hal.store.artifact import Artifact
from hal.store.encoding import (
    alias_key,
    encode_bucket,
    encode_config,
    encode_layout,
    encode_signature,
    encode_sizes,
    key_of,
)
from hal.store.manifest import (
    Bundle,
    GenerationRecord,
    LadderRecord,
    Manifest,
    ModelRecord,
    VariantRecord,
    add_file,
    parameter_records,
)
from hal.store.weights import TensorTable, pickle_model
from hal.verify.verifier import HIDDEN_STATE

log = logging.getLogger("hal")

_NOT_SAVED = {"inputs", "optimizer", "source", "debug", "cache", "threads", "sync_weights"}
_REPORTED = (
    *("route", "inputs", "verified", "reason", "max_abs_error", "max_scaled_error", "second_input", "eager_error"),
    *("fallback_ops", "compiled_share", "arithmetic_share", "ties", "other_sizes", "quantization_error"),
)


def bundle_of(variants: Variants, with_model: bool, processor: Any = None) -> Bundle:
    """Every variant and the weights; and the pickled model, if the backend needs it or `with_model` asks for it."""
    compiled = _every_variant(variants, buckets=not with_model)
    return _Bundler(variants, with_model).bundle(compiled, processor)


class _Bundler:
    """Makes the records of one manifest, and collects the files and tensors that they name."""

    def __init__(self, variants: Variants, with_model: bool) -> None:
        self._variants, self._with_model = variants, with_model
        selection, source = self._selection, self._source = variants.selection, variants.table.source
        self._earlier = source.model.artifact if isinstance(source.model, SavedModel) else None
        """The artifact that the model was loaded from, if any."""
        self._pickled = _pickled(selection, source) if with_model or selection.plugin.backend.needs_model else None
        self._files: dict[str, bytes] = {}
        self._tensors = TensorTable()

    def bundle(self, compiled: Sequence[Variant], processor: Any) -> Bundle:
        selection, model = self._selection, self._model(processor)
        if not compiled and not self._pickled and self._source.live:
            raise ArtifactError("nothing is compiled yet", help="give the config inputs, or call the model, first")
        plans = self._plans([*self._variants.table.plans, *(each.plan for each in compiled)])
        with isolated():
            records = self._records(compiled, list(plans))
            toolchain = selection.plugin.toolchain(selection.request(self._source))
        for key, saved in self._earlier.variants.items() if self._earlier else ():
            if key not in records and saved.bucket is None:
                records[key] = saved.record.model_copy(update={"native": {}, "check": None, **self._graph(saved.graph)})
        manifest = Manifest(
            config={**_config(selection), **({"threads": selection.config.threads} if self._with_model else {})},
            versions=dict(toolchain.versions),
            target=toolchain.target,
            model=model,
            variants=list(records.values()),
            ladders=list(plans.values()),
            aliases=self._aliases(),
            foreign=bool(self._earlier and self._earlier.trust.screened),
        )
        # Trusting another user's native code once does not make it this user's.
        adopted = self._variants.native
        is_borrowed = adopted and not adopted.signed and any(saved.native for saved in adopted.variants.values())
        return Bundle(manifest, self._files, self._tensors.tensors, signed=not is_borrowed)

    def _aliases(self) -> list[str]:
        """A loaded model has no code to try other calls on, so it passes on only those that it came with."""
        if self._earlier is not None:
            return self._earlier.manifest.aliases
        keys = []
        for signature in self._variants.table.aliases:
            with suppress(ArtifactError):
                keys.append(alias_key(signature))
        return keys

    def _model(self, processor: Any) -> ModelRecord:
        source, earlier, pickled = self._source, self._earlier, self._pickled
        processing = processor_files(processor) if processor is not None else earlier.processor_files if earlier else {}
        return ModelRecord(
            name=type(source.model).__name__,
            parameters=parameter_records(source.binder.signature),
            tensors=self._tensors.add_model(source.reference if source.quantize and not pickled else source.model),
            state=list(source.state),
            mutating=source.mutating,
            pickle=add_file(self._files, "model.pickle", pickled) if pickled else None,
            defaults={name: encode(list(values)) for name, values in source.binder.defaults.items()},
            config=earlier.manifest.model.config if earlier and earlier.plain else encode_config(source.model),
            processor={name: add_file(self._files, "processor", content) for name, content in processing.items()},
            generation=_generation(self._variants, earlier, has_code=bool(pickled)),
        )

    def _plans(self, used: Iterable[SizePlan | None]) -> dict[SizePlan, LadderRecord]:
        """Records of the size plans in use, and then of any others in the artifact that the model came from."""
        own = [plan for plan in used if plan is not None]
        inherited = [saved.plan for saved in self._earlier.plans if saved.plan] if self._earlier else []
        records: dict[SizePlan, LadderRecord] = {}
        for plan in (*own, *inherited):
            symbolic = None if plan.mode == "static" else plan.symbolic
            if self._pickled and plan.results.writes:  # The pickled model has to find its effects again.
                continue
            if plan not in records and not (symbolic and any(symbolic is each.symbolic for each in records)):
                with _left_out_if(bool(self._pickled)):
                    records[plan] = LadderRecord(
                        signature=encode_signature(plan.example.signature),
                        layout=encode_layout(plan.example, plan.results),
                        report={"inputs": plan.example.describe()},
                        sizes=encode_sizes(symbolic) if symbolic else None,
                        foreign=plan not in own,
                        **{name: getattr(plan, name) for name in ("mode", "buckets", "why", "any_size")},
                        **self._graph(symbolic and symbolic.graph),
                    )
        return records

    def _records(self, compiled: Sequence[Variant], plans: list[SizePlan]) -> dict[Any, VariantRecord]:
        """The variants' records, by bucket or signature, as `Artifact.variants` lists them."""
        config = self._selection.config
        records: dict[Any, VariantRecord] = {}
        for variant in (each for each in compiled if not (self._pickled and each.results.writes)):
            with _left_out_if(self._with_model and bool(self._pickled)):
                record = self._record(variant)
                if config.target and config.verify and not self._with_model:
                    record = self._with_check(record, variant, f".check.{len(records)}")
                bucket = (
                    encode_bucket(variant.bucket, plans) if variant.bucket and variant.key is variant.bucket else None
                )
                records[variant.bucket if bucket else key_of(record.signature)] = record.model_copy(
                    update={"rung": bucket}
                )
        return records

    def _record(self, variant: Variant) -> VariantRecord:
        plugin, pickled = self._selection.plugin, self._pickled
        if self._source.updates_weights and not pickled:
            raise ArtifactError("a training step cannot be saved on this backend", help="save the model's state_dict")
        native = plugin.save(variant.executable)
        needs_graph = not pickled or (bool(native) and not plugin.backend.needs_model)
        if needs_graph and variant.report.reason == HIDDEN_STATE:
            raise ArtifactError(
                "an artifact holds the model's graph, which cannot follow state that hal does not see,"
                " as in an iterator",
                help="pass what changes as a tensor",
            )
        try:
            graph = variant.make_request(self._source).graph() if needs_graph else None
        except HalError as error:
            error.notes.append("an artifact holds the model's graph")
            error.help = "pickle the compiled model instead, or change the model so that it exports"
            raise
        return VariantRecord(
            signature=encode_signature(variant.call.signature),
            layout=encode_layout(variant.call, variant.results),
            report={name: getattr(variant.report, name) for name in _REPORTED},
            native={name: add_file(self._files, name, content) for name, content in native.items()},
            **self._graph(graph),
        )

    def _with_check(self, record: VariantRecord, variant: Variant, name: str) -> VariantRecord:
        check = make_check(selection_for(self._selection, variant.call), self._source, variant)
        if check is not None:
            return record.model_copy(update={"check": check.record(name, self._tensors)})
        help = "compare its results with eager's on the target"
        self._variants.notify([HalWarning(NO_INPUT, code="unverified", help=help)])
        return record.model_copy(update={"report": {**record.report, "reason": NO_INPUT}})

    def _graph(self, graph: Any) -> dict[str, Any]:
        """Store a graph, and give the fields by which a record names it."""
        if graph is None:
            return {}
        stored, prefix = graph.stored, f".{graph.stored.fingerprint[:16]}"
        constants = [self._tensors.add(f"{prefix}.{i}", tensor) for i, tensor in enumerate(stored.constants)]
        return {"graph": add_file(self._files, "program.graph", stored.text), "constants": constants}


def unsaveable(report: Report) -> ArtifactError:
    """The error for a model that runs in parts."""
    return ArtifactError(
        f"an artifact holds no Python code, and this model runs in parts: {next(iter(report.fallback_reasons), '')}",
        help="pickle the compiled model instead, or change the model so that it compiles whole",
    )


def refuse_own_generation(model: nn.Module) -> None:
    """Raise if the model changes transformers' generation loop, since an artifact would give other tokens."""
    if own := own_generation_code(unwrapped(model)) + prompt_learning_code(model):
        raise ArtifactError(
            f"an artifact holds no Python code, so it cannot generate with the model's own {', '.join(own)}",
            help="move those settings into generation_config; or pickle the compiled model instead;"
            " or save a model that was compiled for forward alone",
        )


def pickled_source(model: nn.Module) -> bytes:
    """The pickle of a model that runs in parts. Unpickling compiles it again."""
    try:
        return bytes(cloudpickle.dumps(model))
    except Exception as error:
        raise ArtifactError(
            f"a model that runs in parts needs its Python code, and this one does not pickle: {summarize(error)}",
            help="remove from the model what cannot be pickled, or compile it in each process",
        ) from error


def _every_variant(variants: Variants, buckets: bool) -> list[Variant]:
    """Every variant compiled so far, for the model as it is now; and perhaps each bucket, even past `max_variants`."""
    variants.update()
    found = [variants.provide(variant.call) for variant in variants.table.variants.values()]
    for old in variants.table.outdated:
        with suppress(InputError):  # The model may no longer take it.
            found.append(variants.provide_example(old))
    for call in [variant.call for variant in found if variant.call.spec.context.ordinary_encoders]:
        under_no_grad = call.spec.context._replace(ordinary_encoders=())  # As an artifact is usually called.
        found += [variants.provide(call.with_fields(context=under_no_grad))] if variants.table.source.live else []
    if buckets:
        dynamic = [
            each for each in variants.table.plans if selection_for(variants.selection, each.example).config.dynamic
        ]
        for gap in (gap for plan in dynamic for gap in plan.gaps):
            with suppress(InputError, CompileError):  # The report says which sizes are left out.
                found += [variants.provide_example(gap)] if variants.table.plan(gap) is None else []
        found += variants.provide_buckets()
    return list({variant.key: variant for variant in found}.values())


def _generation(variants: Variants, earlier: Artifact | None, has_code: bool) -> GenerationRecord | None:
    """The record of a model that has generated, with its generation settings as they are now."""
    model = variants.table.source.model
    if earlier is not None:
        record = earlier.manifest.model.generation
        return (
            record.model_copy(update={"settings": generation_settings(model)})
            if record and not earlier.plain
            else record
        )
    if not any(variant.call.spec.entry in (STEP, DECODE) for variant in variants.table.variants.values()):
        return None
    if not has_code:
        refuse_own_generation(model)
    return GenerationRecord(architecture=library_class(unwrapped(model)), settings=generation_settings(model))


def _pickled(selection: Selection, source: Source) -> bytes | None:
    if isinstance(source.model, SavedModel):
        return None
    try:
        return pickle_model(source.model, source.training.optimizer if isinstance(source, BackendSource) else None)
    except Exception as error:
        backend = selection.plugin.backend
        if backend.needs_model or source.updates_weights:
            raise ArtifactError(
                f"the {backend.name} backend saves the model itself, which does not pickle: {summarize(error)}",
                help="remove from the model what cannot be pickled, such as locks and open files",
            ) from error
        log.info("the model does not pickle, so its copy takes only the compiled signatures: %s", summarize(error))
        return None


@contextmanager
def _left_out_if(can_compile_again: bool) -> Iterator[None]:
    try:
        yield
    except ArtifactError as error:
        if not can_compile_again:
            raise
        log.info("a program is left out of the pickle, and will be compiled again: %s", error.message)


def _config(selection: Selection) -> dict[str, Any]:
    """The config to load with. It leaves out a device that can only compile."""
    config, device = selection.config.model_dump(exclude=_NOT_SAVED, exclude_defaults=True), selection.device
    real = device is not None and device.status != "compile-only"
    config.update(backend=selection.plugin.backend.name, device=device.name if device and real else None)
    if selection.config.target is not None:
        config["device"] = choose_target(selection.plugin, selection.config.target).device
    assert selection.options is not None
    try:
        return {**config, "options": selection.options.model_dump(mode="json", exclude_unset=True)}
    except ValueError as error:
        message = f"an artifact holds its options as JSON, and these have no such form: {summarize(error)}"
        raise ArtifactError(message, help="give that option as plain data, or leave it out") from error
