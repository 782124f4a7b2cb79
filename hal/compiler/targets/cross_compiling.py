"""Code for a target cannot run here. For hal's own ends, the graph that it was made from runs in its place."""

from __future__ import annotations

from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from hal.contract.executable import Executable
from hal.contract.request import Request
from hal.errors import UnavailableError, eager_errors
from hal.frontend.replay import Replay

_IN_PYTORCH = ContextVar("in_pytorch", default=False)


@contextmanager
def graphs_in_pytorch() -> Iterator[None]:
    """Lets a target's programs run as graphs: to verify the capture, and to learn which further programs are needed."""
    token = _IN_PYTORCH.set(True)
    try:
        yield
    finally:
        _IN_PYTORCH.reset(token)


class CrossCompiled(Executable):
    """The backend's `code`, which is only saved."""

    def __init__(self, code: Executable, request: Request) -> None:
        self._code, self._request = code, request

    def run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if not _IN_PYTORCH.get():
            message = f"the model is compiled for the target {self._request.config.target!r}, and does not run here"
            raise UnavailableError(message, code="compile-only", help="save it, and load it on such a machine")
        with torch.no_grad(), eager_errors():
            return self._replay.run(self._request.model, inputs)

    def ir(self, request: Request, stage: str) -> str | None:
        return self._code.ir(request, stage)

    def refresh(self, request: Request) -> bool:
        self._request = request
        return self._code.refresh(request)

    def save(self) -> Mapping[str, bytes]:
        return self._code.save()

    def close(self) -> None:
        self._code.close()

    @cached_property
    def _replay(self) -> Replay:
        return Replay(self._request.model, self._request.graph(), None)
