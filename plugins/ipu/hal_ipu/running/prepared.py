"""The request's model, rebuilt as the plan says. The emulator and PopTorch both run this."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from hal.plugin import Request
from hal_ipu.config.settings import settings_for
from hal_ipu.planning.serialization import Cut
from hal_ipu.planning.validation import plan_of
from hal_ipu.running.arithmetic import out_of_range
from hal_ipu.running.batches import batching_of
from hal_ipu.running.rehearsal import rehearse

Product = Callable[[Tensor, Tensor, str, int], Tensor]
"""A matrix product, given a serialization mode and factor."""


class Piece(NamedTuple):
    """A tensor of the rebuilt model: all, or some rows, of the original's tensor `name`."""

    tensor: Tensor
    name: str
    rows: Any


class Prepared:
    """Changes the request's own model in place."""

    def __init__(self, request: Request, product: Product) -> None:
        settings = settings_for(request.options, request.config.training)
        rehearsal = rehearse(request, settings)
        self.plan = plan_of(request, rehearsal.calls)
        self.batching = batching_of(settings)
        self.model = request.model
        self.module = request.module
        self._dtypes = rehearsal.dtypes
        self._input_names = request.input_names
        self._pieces = {id(tensor): [Piece(tensor, name, ...)] for name, tensor in _tensors(self.model).items()}
        done: dict[int, nn.ModuleList] = {}
        modules = {id(self.model.get_submodule(cut.name)): cut for cut in self.plan.cuts}
        for cut in modules.values():
            module: Any = self.model.get_submodule(cut.name)
            if cut.mode == "rows":
                self._cut_rows(module, cut, done)
            else:
                _derive(module, _SerializedLinear, serialization=(product, cut.mode, cut.factor))

    def pieces(self) -> Iterator[Piece]:
        """Every weight and buffer."""
        return (piece for pieces in self._pieces.values() for piece in pieces)

    def point_at(self, model: nn.Module) -> None:
        """Use the memory of a newer copy of the model."""
        tensors = _tensors(model)
        for tensor, name, rows in self.pieces():
            tensor.data = tensors[name].data[rows]

    def copy_from(self, tensors: Mapping[str, Tensor]) -> None:
        """Take private copies of the caller's tensors, in this model's precision."""
        for tensor, name, rows in self.pieces():
            tensor.data = tensors[name].data[rows].to("cpu", tensor.dtype, copy=True)

    def check(self, inputs: Sequence[Tensor]) -> None:
        """Raise for inputs that narrowing would change."""
        for name, tensor in zip(self._input_names, inputs):
            for error in out_of_range(f"the input {name}", tensor):
                raise error

    def widened(self, results: Sequence[Tensor]) -> list[Tensor]:
        """Results in the model's own dtypes, in memory of their own."""
        return [result.detach().to(dtype, copy=True) for result, dtype in zip(results, self._dtypes)]

    def _cut_rows(self, module: Any, cut: Cut, done: dict[int, nn.ModuleList]) -> None:
        """Modules that share a table share its parts."""
        key = id(module.weight)  # All tables existed at once, so no two have had the same id.
        size = -(-len(module.weight) // cut.factor)
        spans = [slice(start, start + size) for start in range(0, len(module.weight), size)]
        if key not in done:
            (whole,) = self._pieces[key]
            parts = [_Rows(module, span) for span in spans]
            done[key] = nn.ModuleList(parts)
            self._pieces[key] = [Piece(part.weight, whole.name, span) for part, span in zip(parts, spans)]
        del module._parameters["weight"]
        _derive(module, _SplitEmbedding if isinstance(module, nn.Embedding) else _SplitLinear)
        module.parts = done[key]


class _Rows(nn.Module):
    """Some rows of an embedding or of a projection."""

    def __init__(self, whole: Any, span: slice) -> None:
        super().__init__()
        self.weight = nn.Parameter(whole.weight.data[span], whole.weight.requires_grad)
        self._start = span.start
        padding = getattr(whole, "padding_idx", None)
        self._padding = padding - span.start if padding in range(span.start, span.stop) else None

    def forward(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return x @ self.weight.t()
        local: Tensor = x - self._start
        mine = (local >= 0) & (local < len(self.weight))
        rows = nn.functional.embedding(local * mine, self.weight, self._padding)
        return rows * mine.unsqueeze(-1).to(rows.dtype)


class _Split(nn.Module):
    parts: nn.ModuleList

    @property
    def weight(self) -> Tensor:
        """For code that reads the table directly."""
        return torch.cat([part.get_parameter("weight") for part in self.parts])


class _SplitEmbedding(_Split, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        found: list[Tensor] = [part(input) for part in self.parts]
        return sum(found[1:], found[0])


class _SplitLinear(_Split, nn.Linear):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        result = torch.cat([part(input) for part in self.parts], -1)
        return result if self.bias is None else result + self.bias


class _SerializedLinear(nn.Linear):
    serialization: tuple[Product, str, int]

    def forward(self, input: Tensor) -> Tensor:
        product, mode, factor = self.serialization
        result = product(input, self.weight.t(), mode, factor)
        return result if self.bias is None else result + self.bias


def _derive(module: nn.Module, replacement: type[nn.Module], **attributes: Any) -> None:
    """Slip `replacement` in under the module's own class, so that a subclass, such as a scaled table, still applies."""
    own = type(module)
    module.__class__ = replacement if issubclass(replacement, own) else type(own.__name__, (own, replacement), {})
    vars(module).update(attributes)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}
