"""Telling PopTorch where each part of the model lies."""

from __future__ import annotations

import collections
import functools
import itertools
from typing import Any, Callable

from torch import Tensor, nn

from hal_ipu.planning.plan import Plan
from hal_ipu.rehearsing.tracking import wrap_forward


def annotate(poptorch: Any, plan: Plan, model: nn.Module) -> None:
    """Begin a block wherever the run enters a unit, unless the model has blocks of its own."""
    assert plan.rehearsal is not None
    visits = [] if plan.own_blocks else plan.visits()
    counts, numbers = collections.Counter(visit.unit for visit in visits), itertools.count()

    def begin(name: str, ipu: int, forward: Callable[[], Any]) -> Any:
        poptorch.Block.start(f"{name}#{next(numbers)}", ipu)
        return forward()

    for name, unit in {visit.module: visit.unit for visit in visits}.items():
        module = model.get_submodule(name)
        # BeginBlock is a hook, which a direct call skips; and its one name would send a later visit back in time.
        if name in plan.rehearsal.direct or counts[unit] > 1:
            wrap_forward(module, functools.partial(begin, unit.name, unit.ipu))
        else:
            _begin_at(poptorch, module, unit.name, unit.ipu)
    for cut in plan.cuts:
        for index, ipu in enumerate(cut.ipus or ()):
            _begin_at(poptorch, model.get_submodule(f"{cut.name}.parts.{index}"), f"{cut.name}.{index}", ipu)
    if plan.recomputes and plan.settings.options.recompute_checkpoint_every_layer:
        for layer in (layer for stack in plan.stacks for layer in stack.layers[:-1]):
            model.get_submodule(layer).register_forward_hook(lambda _, inputs, output: _checkpoint(poptorch, output))


def _begin_at(poptorch: Any, module: nn.Module, name: str, ipu: int) -> None:
    """Before the module's other hooks, such as the one in which `weight_norm` computes the weight."""
    poptorch.BeginBlock(module, name, ipu_id=ipu)
    hooks: Any = module._forward_pre_hooks
    hooks.move_to_end(next(reversed(hooks)), last=False)


def _checkpoint(poptorch: Any, output: Any) -> Any:
    if type(output) in (tuple, list):  # PopTorch refuses the None that layers often return beside tensors.
        return type(output)(_checkpoint(poptorch, item) for item in output)
    return poptorch.recomputationCheckpoint(output) if isinstance(output, Tensor) else output
