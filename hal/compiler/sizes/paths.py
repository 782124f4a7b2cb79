"""The path that a model takes in eager, to tell whether it takes the same one at another size."""

from __future__ import annotations

import gc
import sys
from types import CodeType, FrameType
from typing import Any, Sequence

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hal._torch.eager import tree_flatten
from hal.frontend.frames import is_model_code


class Path(TorchFunctionMode):
    """Records what runs inside its `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[tuple[Any, ...]] = []
        """Each function that makes a tensor: its name, and then the numbers, texts and parameters that it takes."""
        self.instructions: set[tuple[CodeType, int]] = set()
        """Those of the model's own Python that ran."""

    def __enter__(self) -> Any:
        self._tracer, self._collects = sys.gettrace(), gc.isenabled()
        gc.disable()  # The callbacks and finalizers that it runs would pass for the model's own code.
        sys._getframe().f_trace_opcodes = True  # Python 3.12 reports none unless some frame has asked before.
        sys.settrace(self._trace)
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *exception: Any) -> None:
        sys.settrace(self._tracer)
        if self._collects:
            gc.enable()
        super().__exit__(*exception)  # type: ignore[no-untyped-call]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if any(isinstance(leaf, Tensor) for leaf in tree_flatten(result)[0]):
            # Libraries switch is_causal off for a single token, where it makes no difference.
            leaves = [] if function is nn.functional.scaled_dot_product_attention else tree_flatten((args, kwargs))[0]
            settings = [repr(leaf) for leaf in leaves if isinstance(leaf, (int, float, str, slice))]
            weights = [id(leaf) for leaf in leaves if isinstance(leaf, nn.Parameter)]
            self.steps.append((getattr(function, "__name__", ""), *settings, *weights))
        return result

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "call":
            if not is_model_code(frame):
                return None
            frame.f_trace_opcodes = True
        self.instructions.add((frame.f_code, frame.f_lasti))
        return self._trace

    def follows(self, usual: Sequence[Path]) -> bool:
        """Whether it is the path of two runs at ordinary sizes, but for arguments that change with the sizes anyway.

        It may skip code, as `length > 1 and flag` does. Code that only it runs could ask what the tracer never saw.
        """
        first, second = (path.steps for path in usual)
        second = second if list(map(len, second)) == list(map(len, first)) else first
        parts = (part for three in zip(self.steps, first, second) for part in zip(*three))
        return (
            self.instructions <= usual[0].instructions | usual[1].instructions
            and list(map(len, self.steps)) == list(map(len, first))
            and all(own == one or one != other for own, one, other in parts)
        )
