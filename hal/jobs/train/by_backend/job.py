"""The job for a backend's own step, which is verified on copies of the model and its optimizer."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

import torch
from torch import Tensor, nn

from hal.compiler.job import Job
from hal.compiler.reference import Reference
from hal.compiler.specialization import Specialization
from hal.contract.executable import Executable
from hal.contract.records import Batching, Training
from hal.errors import VerificationError
from hal.frontend.flat import FlatModule
from hal.frontend.isolation import PrivateRng
from hal.frontend.shadow import shadow, slots
from hal.jobs.train.by_backend.source import BackendSource
from hal.jobs.train.setup import detached_loss_error
from hal.runtime.variant import Variant
from hal.toolchain.precision import eager_backward
from hal.verify.tolerance import TOLERANCES
from hal.verify.trials import Verdict

_UPDATE_TOLERANCE = 10
"""Adam magnifies the rounding in a small gradient, so updates are held less tightly than results."""
_LEAST_EPS = 1e-5
"""With less, Adam makes a full step of a gradient that is all rounding, as that of the bias of attention's keys is."""
_RATE = 1e-3
"""The learning rate for an optimizer whose own rate is 0."""


def backend_step_job(reference: Reference) -> Job:
    """A step changes the model, so a copy is compiled and verified first, and the program itself has no trials."""
    return Job(lambda reference, variant: (), verify_copy=_verify_copy)


def _verify_copy(reference: Reference, route: str | None) -> Verdict:
    """Train a copy for one call beside eager. Of a random model, only shapes and dtypes are compared."""
    batching, random = reference.micro_batches.batching, reference.run.random
    if batching and batching.processes > 1:
        return Verdict(reason="a step takes the gradients of other processes too, so it cannot be compared")
    selection, source, call = reference.selection, reference.source, reference.call
    assert isinstance(source, BackendSource)
    training = replace(source.training, loss=reference.results.loss)
    model, expected = _copied(source.reference, training)
    batches = reference.micro_batches.split(call.tensors, call)
    results = [reference.run.results] * len(batches)
    if not random:
        with PrivateRng():
            results = _eager_steps(source.flat(model, call, reference.results, None), expected, batches, batching)
    verifier = reference.verifier(reference.micro_batches.join(results))

    model, actual = _copied(source.reference, training)
    specialization = Specialization(selection, call, reference.results, fields={"route": route})
    request = specialization.request(BackendSource(model, actual.optimizer))
    variant = specialization.variant(selection.plugin.compile(request), request)
    variant.uses_rng = reference.run.uses_rng
    try:
        actual_results = verifier.results_of(variant.run_example)
        if random:
            return Verdict(reason="the model is random in training, as with dropout, so steps cannot be compared")
        verdict = replace(verifier.verify_results(actual_results), second_input="not used in training")
        with torch.no_grad():
            for name, value in variant.owner().ask("read_weights").items() if keeps_state(variant) else ():
                actual.tensors[name].copy_(value)
    finally:
        variant.retire()
    _verify_update(training, actual, expected, verifier.coarsest)
    return verdict


def keeps_state(variant: Variant) -> bool:
    """Whether its steps leave the weights and the optimizer's state on the device, until they are asked for."""
    return type(variant.executable).release_optimizer is not Executable.release_optimizer


def _copied(model: nn.Module, training: Training) -> tuple[nn.Module, Training]:
    """A model and an optimizer that share nothing with the caller's, with settings that make an update visible."""
    twin = shadow(model, lambda _, tensor: tensor.clone())
    copy = training.over({name: slot.tensor for name, slot in slots(twin).items()})
    for group in copy.optimizer.param_groups:
        if "lr" in group:  # A warm-up begins with a step of nothing.
            group["lr"] = max(group["lr"], group.get("initial_lr", 0)) or _RATE
        if isinstance(group.get("eps"), float):
            group["eps"] = max(group["eps"], _LEAST_EPS)
    return twin, copy


def _eager_steps(
    module: FlatModule, training: Training, batches: Sequence[Sequence[Tensor]], batching: Batching | None
) -> list[list[Tensor]]:
    """Train in eager PyTorch as one call does, and return each micro-batch's results."""
    size = len(batches) // (batching.updates if batching else 1)
    results = []
    for start in range(0, len(batches), size):
        training.optimizer.zero_grad(set_to_none=True)
        for batch in batches[start : start + size]:
            with torch.enable_grad():
                outputs = module.compute(batch)
                if not outputs[training.loss].requires_grad:
                    raise detached_loss_error()
                eager_backward(outputs[training.loss] / size)
            results.append([output.detach() for output in outputs])
        if batching and batching.update:
            batching.update(training)
        else:
            training.optimizer.step()
    return results


def _verify_update(before: Training, actual: Training, expected: Training, working: torch.dtype) -> None:
    """Raise unless the step moved the parameters as eager's did."""
    names = [name for name, tensor in before.tensors.items() if isinstance(tensor, nn.Parameter)]

    def distances(first: Training, second: Training) -> Tensor:
        return torch.stack([(first.tensors[n].float() - second.tensors[n].float()).norm().cpu() for n in names])

    errors, step = distances(actual, expected), float(distances(expected, before).norm())
    rounding = torch.finfo(working).eps * float(torch.stack([before.tensors[n].float().norm() for n in names]).norm())
    if not errors.norm() <= _UPDATE_TOLERANCE * TOLERANCES[working] * step + rounding:
        is_coarse = TOLERANCES[working] > TOLERANCES[torch.float32]
        remedy = "use a wider precision or loss scaling" if is_coarse else "see the warnings of hal check"
        raise VerificationError(
            f"a training step differs from eager PyTorch's by {float(errors.norm()):.3g}, in a step of size {step:.3g}",
            notes=[f"most of all in {names[int(errors.nan_to_num(torch.inf).argmax())]}"],
            help=f"{remedy}; or, if this is expected, set verify=False",
        )
