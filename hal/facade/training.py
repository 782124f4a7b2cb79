"""Training: the optimizer, the loss, and verifying a step on a copy."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from typing import Any, Callable, Sequence

import torch
from torch import Tensor, nn

from hal.contract.records import Batching, Training
from hal.errors import ConfigError, IncompatibleConfigError, VerificationError
from hal.model.flat import FlatModule
from hal.model.shadow import shadow, slots
from hal.verify.tolerance import TOLERANCES

DEFAULT_LEARNING_RATE = 0.01
# Adam turns a gradient that is all rounding into a full-sized step, so updates are held less tightly than results.
_UPDATE_TOLERANCE = 10


def training_of(model: nn.Module, optimizer: Any) -> Training:
    """The model's tensors by name, with its optimizer: plain SGD if there is none."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise IncompatibleConfigError("the model has no parameter to train", help="unfreeze some, or remove training")
    if optimizer is None:
        optimizer = torch.optim.SGD(parameters, lr=DEFAULT_LEARNING_RATE)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(
            f"optimizer is a {type(optimizer).__name__}, not an instance of a torch optimizer",
            code="invalid-value",
            help="pass, say, torch.optim.AdamW(model.parameters())",
        )
    own = set(map(id, model.parameters()))
    if any(id(parameter) not in own for group in optimizer.param_groups for parameter in group["params"]):
        raise IncompatibleConfigError(
            "the optimizer holds parameters that are not this model's", help="build it from model.parameters()"
        )
    hooked = [getattr(p, name, None) for p in parameters for name in ("_backward_hooks", "_post_accumulate_grad_hooks")]
    if any([*hooked, optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]):
        raise IncompatibleConfigError(
            "a parameter has a gradient hook, or the optimizer a step hook, and a compiled step cannot call them",
            help="remove the hooks; act on the weights between calls instead",
        )
    return Training(optimizer, {name: slot.tensor for name, slot in slots(model).items()})


def find_loss(names: Sequence[str], results: Sequence[Tensor]) -> int:
    """The result that is named "loss", or else the only floating-point scalar."""
    scalars = [index for index, result in enumerate(results) if result.dim() == 0 and result.is_floating_point()]
    named = [index for index in scalars if re.search(r"(\.loss|\['loss'\])$", names[index])]
    if len(named or scalars) != 1:
        raise IncompatibleConfigError(
            f"training needs forward to return one loss, but it returns {len(scalars)} floating-point scalars",
            code="loss",
            help='compute the loss inside forward (pass labels), and return it as the only scalar or as "loss"',
        )
    return (named or scalars)[0]


def copied(model: nn.Module, training: Training) -> tuple[nn.Module, Training]:
    """A model and an optimizer that share nothing with the caller's."""
    twin = shadow(model, Tensor.clone)
    tensors = {name: slot.tensor for name, slot in slots(twin).items()}
    twins = {id(training.tensors[name]): tensor for name, tensor in tensors.items()}
    original = training.optimizer
    optimizer: Any = object.__new__(type(original))
    # A scheduler wraps step() on the instance, and that wrapper steps the original.
    vars(optimizer).update({key: copy.copy(value) for key, value in vars(original).items() if not callable(value)})
    optimizer.param_groups = [{**g, "params": [twins[id(p)] for p in g["params"]]} for g in original.param_groups]
    optimizer.state = defaultdict(
        dict, {twins[id(p)]: copy.deepcopy(s) for p, s in original.state.items() if id(p) in twins}
    )
    return twin, Training(optimizer, tensors, training.loss)


def eager_steps(
    module: FlatModule, training: Training, batches: Sequence[Sequence[Tensor]], batching: Batching | None
) -> list[Tensor]:
    """Train in eager PyTorch as one call does, and return that call's results."""
    size = len(batches) // (batching.updates if batching else 1)
    results = []
    for start in range(0, len(batches), size):
        training.optimizer.zero_grad(set_to_none=True)
        for batch in batches[start : start + size]:
            with torch.enable_grad():
                outputs = module.compute(batch)
                if not outputs[training.loss].requires_grad:
                    raise IncompatibleConfigError(
                        "the loss does not depend on any trained parameter", code="loss", help="do not detach it"
                    )
                (outputs[training.loss] / size).backward()
            results.append([output.detach() for output in outputs])
        training.optimizer.step()
    join: Callable[[Sequence[Tensor]], Tensor] = batching.join if batching else lambda parts: parts[0]
    return [join(parts) for parts in zip(*results)]


def verify_update(before: Training, actual: Training, expected: Training, working: torch.dtype) -> None:
    """Raise unless the step moved the parameters as eager's did."""
    names = [name for name, tensor in before.tensors.items() if isinstance(tensor, nn.Parameter)]

    def distances(first: Training, second: Training) -> Tensor:
        return torch.stack([(first.tensors[n].float() - second.tensors[n].float()).norm().cpu() for n in names])

    errors, step = distances(actual, expected), float(distances(expected, before).norm())
    rounding = torch.finfo(working).eps * float(torch.stack([before.tensors[n].float().norm() for n in names]).norm())
    if not errors.norm() <= _UPDATE_TOLERANCE * TOLERANCES[working] * step + rounding:
        raise VerificationError(
            f"a training step differs from eager PyTorch's by {float(errors.norm()):.3g}, in a step of size {step:.3g}",
            notes=[f"most of all in {names[int(errors.nan_to_num(torch.inf).argmax())]}"],
            help="use a wider precision or loss scaling; or, if this is expected, set verify=False",
        )
