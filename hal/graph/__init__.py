"""What graph compilers share. It needs a torch that has `torch.export`, so it is imported on demand."""

from hal.graph.draws import draws_like, draws_numbers
from hal.graph.graph import Graph, Weight
from hal.graph.operators import describe, unsupported
from hal.graph.pieces.partitioning import Piece, partition

__all__ = ["Graph", "Piece", "Weight", "describe", "draws_like", "draws_numbers", "partition", "unsupported"]
