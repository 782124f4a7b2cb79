"""Lowering a function to mhlo's primitives, and running those in PyTorch."""

from typing import NamedTuple

import torch

from hal_mhlo import rules  # noqa: F401
from hal_mhlo.lowering.dispatch import Dispatcher
from hal_mhlo.lowering.tracing import Target, Tracer
from hal_mhlo.options import ROUTES
from hal_mhlo.passes import optimize
from hal_mhlo.passes.rewriting import live_nodes, shape_of


class Lowered(NamedTuple):
    results: list
    nodes: list

    def shapes(self, name):
        """Of the results of one operator, apart from work on the weights alone."""
        return [shape_of(n) for n in self.nodes if f".{name}." in str(n.target) and not n.meta.get("fixed")]


def lowered(function, *inputs, route="stablehlo-xla", weights=0):
    """The last `weights` inputs count as weights."""
    target = Target(*ROUTES[route], on_cpu=True, bfloat16=False, winograd=True)
    tracer = Tracer(Dispatcher(), target)
    arguments = [tracer.argument("x", tensor.shape, tensor.dtype) for tensor in inputs]
    for argument in arguments[len(arguments) - weights :]:
        argument.node.meta["fixed"] = True
    results = optimize([tracer.lift(result) for result in function(*arguments)], target)
    nodes = live_nodes(results)
    tracer.graph.output([result.node for result in results])
    values = {**tracer.constants, **{argument.node: tensor for argument, tensor in zip(arguments, inputs)}}
    interpreter = torch.fx.Interpreter(torch.nn.Module(), graph=tracer.graph)
    return Lowered(list(interpreter.run(initial_env=values, enable_io_processing=False)), nodes)
