"""A whole training step as one graph: the forward, the backward of the loss, and the optimizer's update."""

from __future__ import annotations

from typing import Any, Collection, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, fx

from hal.graph.editing import add_argument, ancestors, apply, filled, inline, traced
from hal.graph.graph import Graph
from hal.graph.nodes import (
    example_of,
)
from hal.jobs.train.graphs.joint import Joint, as_graph, assertions
from hal.jobs.train.graphs.pruning import pruned
from hal.jobs.train.optimizers import SETTINGS, Rule, settings_dtype

Carried = tuple[int, str | None]
"""A primal's place, with the name of one of its moments; or with None, for the primal itself."""


class Step(NamedTuple):
    """The graph takes the `read` primals, the draws, the table of settings, and last what it carries.

    It gives the results, and then the next values of what it carries. A primal that is trained may be read too:
    then its carried argument is unused, and only lends its memory to the new value.
    """

    graph: Graph
    read: Sequence[int]
    trained: Mapping[int, Rule]
    """By a primal's place, in the order of the table's rows."""
    carried: Sequence[Carried]


def step_of(
    joint: Joint, loss: int, rules: Mapping[int, Rule], resident: Collection[int], names: Sequence[str]
) -> Step | None:
    """None if the loss reaches no primal that has a rule. The `resident` ones are taken from what is carried."""
    joint = pruned(joint, [loss])
    trained = {place: rules[place] for place in joint.in_order_of_gradients() if place in rules}
    if not trained:
        return None
    graph, checks = joint.module.graph, assertions(joint)
    weights = [example_of(joint.primals[place]) for place in trained]
    carried: dict[Carried, fx.Node] = {}
    updates: list[fx.Node] = []
    formulas: dict[Any, fx.Graph] = {}
    with graph.inserting_before(graph.output_node()):
        table = add_argument(
            graph, "settings", weights[0].new_empty(len(trained), SETTINGS, dtype=settings_dtype(weights))
        )
        for index, (place, rule) in enumerate(trained.items()):
            weight = joint.primals[place]
            moments: dict[Carried, fx.Node] = {
                (place, name): add_argument(graph, name, example_of(weight)) for name in rule.moments
            }
            row = graph.call_function(torch.ops.aten.select.int, (table, 0, index))
            row.meta["val"] = example_of(table)[index]
            operands = [weight, joint.gradients[place], row, *moments.values()]
            updates += inline(graph, _formula(rule, operands, formulas), operands)
            carried[place, None] = weight if place in resident else add_argument(graph, "spare", example_of(weight))
            carried.update(moments)
        needed = ancestors([*joint.results, *updates, *checks])
        used = [place for place, node in enumerate(joint.primals) if node in needed]
        for place in (place for place in used if place in resident and place not in trained):
            carried[place, None] = joint.primals[place]
            updates.append(apply(graph, torch.clone, joint.primals[place]))
    with graph.inserting_before(seed := joint.grad_outputs[loss]):
        seed.replace_all_uses_with(filled(graph, example_of(seed), 1))
    read = [place for place in used if place not in resident]
    inputs = [*(joint.primals[place] for place in read), *joint.draws, table, *carried.values()]
    labels = [*(names[place] for place in read), *["noise"] * len(joint.draws), "settings"]
    labels += [label(names, each) for each in carried]
    return Step(as_graph(joint, inputs, labels, [*joint.results, *updates], checks), read, trained, list(carried))


def label(names: Sequence[str], carried: Carried) -> str:
    """The name of a carried tensor, for people."""
    place, moment = carried
    return f"{moment} of {names[place]}" if moment else names[place]


def _formula(rule: Rule, operands: Sequence[fx.Node], known: dict[Any, fx.Graph]) -> fx.Graph:
    """The traced update of one parameter. Like parameters share one trace, through `known`."""
    examples: list[Tensor] = list(map(example_of, operands))
    key = rule, *((each.shape, each.stride(), each.dtype, each.device) for each in examples)
    if key not in known:
        known[key] = traced(rule.updated, *map(torch.clone, examples))
    return known[key]
