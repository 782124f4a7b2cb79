"""A wrapper subclass of Tensor, as quantization libraries make them."""

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class Scaled(torch.Tensor):
    """Stands for `levels * scale + offset`. Its levels may be `Scaled` too."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, levels, scale, offset=0.0):
        return torch.Tensor._make_wrapper_subclass(cls, levels.shape, dtype=scale.dtype, device=levels.device)

    def __init__(self, levels, scale, offset=0.0):
        self.levels, self.scale, self.offset = levels, scale, offset

    def __repr__(self):
        return f"Scaled({list(self.shape)})"

    def __tensor_flatten__(self):
        return ["levels", "scale"], self.offset

    @staticmethod
    def __tensor_unflatten__(inner, offset, size, stride):
        return Scaled(inner["levels"], inner["scale"], offset)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        x = args[0]
        if op in (aten.detach.default, aten.clone.default):
            return Scaled(op(x.levels), op(x.scale), x.offset)
        if op is aten.copy_.default:
            x.levels.copy_(args[1].levels)
            x.scale.copy_(args[1].scale)
            return x
        args, kwargs = tree_map_only(Scaled, lambda w: w.levels * w.scale + w.offset, (args, kwargs or {}))
        return op(*args, **kwargs)


def scaled(nested=False):
    levels = scaled() if nested else torch.randint(-9, 9, (4, 4), dtype=torch.int8)
    return Scaled(levels, torch.rand(4, 1))


class Wrapped(nn.Module):
    """Has a wrapper as a tied parameter, a nested one as a buffer, and one as a plain attribute."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.first.weight = self.second.weight = nn.Parameter(scaled(), requires_grad=False)
        self.register_buffer("nested", scaled(nested=True))
        self.loose = scaled()
        self.eval()

    def forward(self, x):
        return self.second(self.first(x).tanh()) @ self.nested @ self.loose
