"""A whole training step as one graph: the forward, the backward of the loss, and the optimizer's update."""

from __future__ import annotations

from typing import Any, Collection, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, fx

from hal.graph.editing import add_argument, add_call, ancestors, filled, inline, traced
from hal.graph.graph import Graph
from hal.graph.nodes import example_of
from hal.jobs.train.graphs.joint import Joint, as_graph, assertions
from hal.jobs.train.graphs.pruning import pruned
from hal.jobs.train.optimizers import SETTINGS, Rule, settings_dtype

Donated = tuple[int, str | None]
"""A trained primal's place, with the name of one of its moments; or with None, for the primal itself."""


class Step(NamedTuple):
    """The graph takes the `read` primals, the draws, the hyperparameters, the `donated` and the `frozen` buffers.

    It gives the model's results, and then the donated buffers' new values. A trained primal may be among the `read`
    ones too: its donated buffer is then only memory for the new value.
    """

    graph: Graph
    read: Sequence[int]
    trained: Mapping[int, Rule]
    """By a primal's place, in the order of the rows of hyperparameters."""
    donated: Sequence[Donated]
    frozen: Sequence[int]
    """The primals that stay on the device, and that the step only reads."""


def step_of(
    joint: Joint, loss: int, rules: Mapping[int, Rule], in_buffers: Collection[int], names: Sequence[str]
) -> Step | None:
    """None if the loss reaches no primal that has a rule. The primals `in_buffers` stay on the device."""
    joint = pruned(joint, [loss])
    trained = {place: rules[place] for place in joint.in_order_of_gradients() if place in rules}
    if not trained:
        return None
    graph, checks = joint.module.graph, assertions(joint)
    weights = [example_of(joint.primals[place]) for place in trained]
    settings = weights[0].new_empty(len(trained), SETTINGS, dtype=settings_dtype(weights))
    donated: dict[Donated, fx.Node] = {}
    updates: list[fx.Node] = []
    formulas: dict[Any, fx.Graph] = {}
    with graph.inserting_before(graph.output_node()):
        table = add_argument(graph, "settings", settings)
        for index, (place, rule) in enumerate(trained.items()):
            weight = joint.primals[place]
            moments: dict[Donated, fx.Node] = {
                (place, name): add_argument(graph, name, example_of(weight)) for name in rule.moments
            }
            row = add_call(graph, torch.ops.aten.select.int, table, 0, index)
            operands = [weight, joint.gradients[place], row, *moments.values()]
            updates += inline(graph, _formula(rule, operands, formulas), operands)
            donated[place, None] = weight if place in in_buffers else add_argument(graph, "spare", example_of(weight))
            donated.update(moments)
        needed = ancestors([*joint.results, *updates, *checks])
        used = [place for place, node in enumerate(joint.primals) if node in needed]
    with graph.inserting_before(seed := joint.grad_outputs[loss]):
        seed.replace_all_uses_with(filled(graph, example_of(seed), 1))
    read = [place for place in used if place not in in_buffers]
    frozen = [place for place in used if place in in_buffers and place not in trained]
    inputs = [*(joint.primals[place] for place in read), *joint.draws, table, *donated.values()]
    inputs += [joint.primals[place] for place in frozen]
    labels = [*(names[place] for place in read), *["noise"] * len(joint.draws), "settings"]
    labels += [label(names, each) for each in donated] + [names[place] for place in frozen]
    step = as_graph(joint, inputs, labels, [*joint.results, *updates], checks)
    return Step(step, read, trained, list(donated), frozen)


def label(names: Sequence[str], donated: Donated) -> str:
    """The name of a donated tensor, for people."""
    place, moment = donated
    return f"{moment} of {names[place]}" if moment else names[place]


def _formula(rule: Rule, operands: Sequence[fx.Node], known: dict[Any, fx.Graph]) -> fx.Graph:
    """The traced update of one parameter. Like parameters share one trace, through `known`."""
    examples: list[Tensor] = list(map(example_of, operands))
    key = rule, *((each.shape, each.stride(), each.dtype, each.device) for each in examples)
    if key not in known:
        known[key] = traced(rule.updated, *map(torch.clone, examples))
    return known[key]
