"""For tests of what forward does to Python values. `make` gives a model, and a function that reads those values."""

import torch

from support.models import mlp

XS = [torch.randn(rows, 4, generator=torch.Generator().manual_seed(rows + n)) for n, rows in enumerate((3, 3, 5, 3))]


def with_hook(hook, seen):
    model = mlp()
    for layer in model[::2]:
        layer.register_forward_hook(hook)
    return model, seen


def history(make, wrap):
    """What the caller sees after wrapping the model, and after each call."""
    torch.manual_seed(0)
    model, seen = make()
    with torch.no_grad():
        run = wrap(model)
        return [snapshot(seen()), *((run(x), snapshot(seen())) for x in XS)]


def snapshot(value):
    if isinstance(value, torch.Tensor):
        assert type(value) is torch.Tensor
        return value.detach().clone()
    if isinstance(value, dict):
        return {key: snapshot(item) for key, item in value.items()}
    return [*map(snapshot, value)] if isinstance(value, (list, tuple)) else value
