"""What a training step works on: the optimizer, the model's tensors and the loss."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor, nn

from hal.config.abilities import DEFAULT_LEARNING_RATE
from hal.errors import ConfigError, IncompatibleConfigError, suggest, summarize
from hal.frontend.eager import EagerRun
from hal.frontend.saved import SavedModel


def refuse_artifact(model: nn.Module) -> None:
    """Raise if the model was loaded from an artifact, and so has no Python code to train."""
    if isinstance(model, SavedModel):
        message = "an artifact holds a graph for inference, which cannot be trained"
        raise ConfigError(message, code="not-supported", help="compile the original model instead")


def optimizer_for(model: nn.Module, optimizer: Any) -> torch.optim.Optimizer:
    """The config's optimizer, if it fits the model; or a new one of the kind that it names; or else plain SGD."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise IncompatibleConfigError("the model has no parameter to train", help="unfreeze some, or remove training")
    if optimizer is None or isinstance(optimizer, (str, Mapping)):
        optimizer = _named_optimizer("sgd" if optimizer is None else optimizer, parameters)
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
    return optimizer


def _named_optimizer(described: str | Mapping[str, Any], parameters: list[nn.Parameter]) -> Any:
    settings = {"name": described} if isinstance(described, str) else {str(k).lower(): v for k, v in described.items()}
    classes = (each for each in vars(torch.optim).values() if isinstance(each, type))
    kinds = {kind.__name__.lower(): kind for kind in classes if torch.optim.Optimizer in kind.__mro__[1:]}
    if "name" not in settings:
        raise ConfigError("the optimizer's table has no name", code="invalid-value", help='add one, such as "adamw"')
    name = str(settings.pop("name")).strip().lower()
    if name not in kinds:
        raise ConfigError(
            f"torch.optim has no optimizer {name!r:.100}", code="invalid-value", help=suggest(name, kinds)
        )
    try:
        return kinds[name](parameters, **{**({"lr": DEFAULT_LEARNING_RATE} if name == "sgd" else {}), **settings})
    except (TypeError, ValueError) as error:
        message = f"{kinds[name].__name__} refuses its settings: {summarize(error)}"
        raise ConfigError(message, code="invalid-value", help="give those that it has in torch.optim") from error


def with_loss(run: EagerRun) -> EagerRun:
    """The run, with the position of the one result that can be the loss."""
    found = losses(run.spec.names, run.results)
    if len(found) != 1:
        raise IncompatibleConfigError(
            f"training needs forward to return one loss, but it returns {len(found)} floating-point scalars",
            code="loss",
            help='compute the loss inside forward (pass labels), and return it as the only scalar or as "loss"',
        )
    return replace(run, spec=run.spec._replace(loss=found[0]))


def losses(names: Sequence[str], results: Sequence[Tensor]) -> list[int]:
    """The results that are named "loss", or else all floating-point scalars. The model's state is no result."""
    returned = [index for index, name in enumerate(names) if name.startswith("output")]
    scalars = [index for index in returned if results[index].dim() == 0 and results[index].is_floating_point()]
    return [index for index in scalars if re.search(r"(\.loss|\['loss'\])$", names[index])] or scalars


def detached_loss_error() -> IncompatibleConfigError:
    """The error for a step that would change nothing."""
    message = "the loss does not depend on any trained parameter"
    return IncompatibleConfigError(message, code="loss", help="do not detach it")
