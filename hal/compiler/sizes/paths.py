"""Recording the code path of an eager run, to tell whether the model takes the same path at another size."""

from __future__ import annotations

import gc
import sys
from types import CodeType, FrameType
from typing import Any, Sequence

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hal._torch.eager import tree_flatten
from hal.frontend.frames import is_model_code


class CodePath(TorchFunctionMode):
    """Records what runs inside its `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []
        """Each call of torch that gives a tensor: the function's name, then its numbers, strings and parameters."""
        self.instructions: set[tuple[CodeType, int]] = set()
        """The bytecode instructions of the model's own Python that ran."""

    def __enter__(self) -> Any:
        self._tracer, self._collects = sys.gettrace(), gc.isenabled()
        gc.disable()  # The collector's callbacks and finalizers would pass for the model's own code.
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
            self.calls.append((getattr(function, "__name__", ""), *settings, *weights))
        return result

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "call":
            if not is_model_code(frame):
                return None
            frame.f_trace = self._trace  # From Python 3.13, a frame with no tracer yet ignores the next line.
            frame.f_trace_opcodes = True
        self.instructions.add((frame.f_code, frame.f_lasti))
        return self._trace

    def follows(self, usual: Sequence[CodePath]) -> bool:
        """Whether this path equals the `usual` paths, of two runs at ordinary sizes.

        An argument may differ if it differs between those two runs as well. This run may skip code, as
        `length > 1 and flag` does, but may run none of its own: such code could branch on what the tracer never saw.
        """
        first, second = (path.calls for path in usual)
        second = second if list(map(len, second)) == list(map(len, first)) else first
        parts = (part for three in zip(self.calls, first, second) for part in zip(*three))
        return (
            self.instructions <= usual[0].instructions | usual[1].instructions
            and list(map(len, self.calls)) == list(map(len, first))
            and all(here == one or one != other for here, one, other in parts)
        )
