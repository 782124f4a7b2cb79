"""Lowering a function to mhlo's primitives, and running those in PyTorch."""

import operator
from typing import NamedTuple

import torch

from hal.conformance.case import expect
from hal_mhlo import rules  # noqa: F401
from hal_mhlo.expansions.table import expansions_for
from hal_mhlo.frontend.optimizing import optimize
from hal_mhlo.lowering import control
from hal_mhlo.lowering.dispatch import Dispatcher
from hal_mhlo.lowering.primitives import kernel
from hal_mhlo.lowering.tracing import Target, Tracer
from hal_mhlo.mlir.outlining import outline
from hal_mhlo.options import ROUTES
from hal_mhlo.passes.rewriting import live_nodes, shape_of
from support.kernels import run_kernel


class Lowered(NamedTuple):
    results: list
    nodes: list

    def shapes(self, name):
        """Of the results of one operator, apart from work on the weights alone."""
        return [shape_of(n) for n in self.nodes if f".{name}." in str(n.target) and not n.meta.get("fixed")]

    @property
    def specs(self):
        return [node.args[0].meta["spec"] for node in self.nodes if node.target is kernel]

    @property
    def kernels(self):
        return [type(spec).__name__ for spec in self.specs]


def lowered(function, *inputs, route="stablehlo-xla", weights=0, bfloat16=False, **machine):
    """The last `weights` inputs count as weights."""
    target = Target(*ROUTES[route], on_cpu=True, bfloat16=bfloat16, winograd=True, **machine)
    tracer = Tracer(Dispatcher(), target, expansions_for(target))
    arguments = [tracer.argument("x", tensor.shape, tensor.dtype) for tensor in inputs]
    for argument in arguments[len(arguments) - weights :]:
        argument.node.meta["fixed"] = True
    with tracer.active():
        results = optimize([tracer.lift(result) for result in function(*arguments)], target)
    nodes = live_nodes(results)
    tracer.graph.output([result.node for result in results])
    values = {**tracer.constants, **{argument.node: tensor for argument, tensor in zip(arguments, inputs)}}
    main, controls = outline(tracer.graph)

    def run(function, arguments):
        known = dict(zip(function.arguments, arguments))
        for node in function.nodes:
            if node in controls:
                kind, operands, captured, bodies = controls[node]
                state, outer = ([known[each] for each in nodes] for nodes in (operands, captured))
                if kind == "branch":
                    state = run(bodies[0 if state[0] else 1], state[1:] + outer)
                while kind == "loop" and run(bodies[0], state + outer)[0]:
                    state = run(bodies[1], state + outer)
                known[node] = state
            elif node.target is kernel:
                operands, result = [known[each] for each in node.args[1:]], node.meta["tensor_meta"]
                known[node] = run_kernel(node.args[0].meta["spec"], target.kernels, operands, result)
            else:
                apply = operator.getitem if node.target is control.result else node.target
                known[node] = apply(*torch.fx.node.map_arg(node.args, known.get), **node.kwargs)
        return [known[node] for node in function.results]

    return Lowered(run(main, map(values.get, main.arguments)), nodes)


def agrees(function, *inputs, **options):
    expect(lowered(function, *inputs, **options).results, list(function(*inputs)))


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
