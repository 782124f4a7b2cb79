"""What graph compilers share. It needs a torch that has `torch.export`, so it is imported on demand."""

from hal.graph.capturing import capture
from hal.graph.graph import Graph, Weight
from hal.graph.operators import describe, unsupported

__all__ = ["Graph", "Weight", "capture", "describe", "unsupported"]
