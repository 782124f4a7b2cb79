"""The blocks that a model has of its own, from `poptorch.BeginBlock` or `poptorch.Block`."""

from __future__ import annotations

import sys
from contextlib import contextmanager
from typing import Iterator, NamedTuple

from torch import nn


class Block(NamedTuple):
    """A part of a model's run that lies on one IPU."""

    name: str
    ipu: int


class Annotations:
    """Replaces PopTorch's stage manager, in order to be told of each block that begins."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._stages: dict[str, int] = {}
        self._next_name = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        """A model can have blocks only if PopTorch is imported."""
        block = getattr(sys.modules.get("poptorch"), "Block", None)
        if block is None:
            yield
            return
        earlier, block._stages_manager = getattr(block, "_stages_manager", None), self
        try:
            yield
        finally:
            block._stages_manager = earlier

    def beginStage(self, user_id: str | None, ipu_id: int | None) -> None:
        """A block that names no IPU lies on the one with its stage's number, which counts from 1."""
        name = user_id or self.nextAutoId()
        stage = self._stages.setdefault(name, len(self._stages) + 1)
        self.blocks.append(Block(name, stage if ipu_id is None else ipu_id))

    def nextAutoId(self) -> str:
        """A name for a block that has none."""
        self._next_name += 1
        return str(self._next_name - 1)

    def resetAutoId(self) -> None:
        """For `Block.useAutoId`."""
        self._next_name = 0


def blocks_of_modules(model: nn.Module) -> dict[str, Block]:
    """The blocks from `BeginBlock`, by module. These can be found without running the model."""
    annotations, names = Annotations(), []
    for name, module in model.named_modules():
        for hook in module._forward_pre_hooks.values():
            if type(hook).__module__.startswith("poptorch"):
                annotations.beginStage(getattr(hook, "_user_id", None), getattr(hook, "_ipu_id", None))
                names.append(name)
    return dict(zip(names, annotations.blocks))
