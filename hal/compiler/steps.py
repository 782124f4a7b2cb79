"""The steps that a model takes in eager, to tell whether it takes the same path at another size."""

from __future__ import annotations

from typing import Any, Sequence, Tuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hal.torch_internals import tree_flatten

Step = Tuple[Any, ...]
"""A function's name, and then the numbers and texts among its arguments."""


class Steps(TorchFunctionMode):
    """Notes each function that makes a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.taken: list[Step] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if any(isinstance(leaf, Tensor) for leaf in tree_flatten(result)[0]):
            # Libraries switch is_causal off for a single token, where it makes no difference.
            leaves = [] if function is nn.functional.scaled_dot_product_attention else tree_flatten((args, kwargs))[0]
            settings = [repr(leaf) for leaf in leaves if isinstance(leaf, (int, float, str, slice))]
            self.taken.append((getattr(function, "__name__", ""), *settings))
        return result


def same_path(steps: Sequence[Step], usual: Sequence[Step], at_other_sizes: Sequence[Step]) -> bool:
    """Whether `steps` are the `usual` ones, but for arguments that change with the sizes anyway."""
    if list(map(len, at_other_sizes)) != list(map(len, usual)):
        at_other_sizes = usual
    if list(map(len, steps)) != list(map(len, usual)):
        return False
    parts = (part for three in zip(steps, usual, at_other_sizes) for part in zip(*three))
    return all(own == first or first != second for own, first, second in parts)
