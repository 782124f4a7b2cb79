"""A whole training step as one graph: the forward, the backward of the loss, and the optimizer's update."""

from __future__ import annotations

import functools
from typing import Any, Collection, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, fx

from hal.graph.gradients.editing import add_argument, ancestors, apply, example_of, inline, traced
from hal.graph.gradients.joint import Joint
from hal.graph.gradients.programs import as_graph, assertions
from hal.graph.gradients.pruning import pruned
from hal.graph.graph import Graph
from hal.model.optimizers import SETTINGS, Rule, settings_dtype, updated


class Step(NamedTuple):
    """It takes the `read` primals, the draws, the table of settings, and last what it carries.

    It gives the results, and then the next values of what it carries.
    """

    graph: Graph
    read: Sequence[int]
    trained: Mapping[int, Rule]
    """By a primal's place, in the order of the table's rows."""
    carried: Sequence[tuple[int, str | None]]
    """A primal's place, with the name of one of its moments; or with None, for the primal itself."""


def step_of(
    joint: Joint, loss: int, rules: Mapping[int, Rule], resident: Collection[int], names: Sequence[str]
) -> Step | None:
    """None if the loss reaches no primal that has a rule. Those that are `resident` are carried though they stay."""
    joint = pruned(joint, [loss])
    trained = {place: rule for place, rule in rules.items() if place in joint.gradients}
    if not trained:
        return None
    graph, weights = joint.module.graph, [example_of(joint.primals[place]) for place in trained]
    with graph.inserting_before(seed := joint.cotangents[loss]):
        one = graph.call_function(
            torch.ops.aten.full.default, ([], 1), {"dtype": example_of(seed).dtype, "device": example_of(seed).device}
        )
    one.meta["val"] = example_of(seed)
    seed.replace_all_uses_with(one)
    arguments: dict[tuple[int, str | None], fx.Node] = {}
    results: list[fx.Node] = []
    with graph.inserting_before(graph.output_node()):
        table = add_argument(
            graph, "settings", weights[0].new_empty(len(trained), SETTINGS, dtype=settings_dtype(weights))
        )
        formulas: dict[Any, fx.Graph] = {}
        for index, (place, rule) in enumerate(trained.items()):
            weight, gradient = joint.primals[place], joint.gradients[place]
            moments = {(place, name): add_argument(graph, name, example_of(weight)) for name in rule.moments}
            row = graph.call_function(torch.ops.aten.select.int, (table, 0, index))
            row.meta["val"] = example_of(table)[index]
            operands = [weight, one if gradient is seed else gradient, row, *moments.values()]
            results += inline(graph, _formula(rule, operands, formulas), operands)
            arguments.update({(place, None): weight, **moments})
        checks = assertions(joint)
        needed = ancestors([*joint.results, *results, *checks])
        others = [place for place, node in enumerate(joint.primals) if node in needed and place not in trained]
        for place in (place for place in others if place in resident and example_of(joint.primals[place]).numel()):
            arguments[place, None] = joint.primals[place]
            results.append(apply(graph, torch.clone, joint.primals[place]))
    read = [place for place in others if (place, None) not in arguments]
    labels = [*(names[place] for place in read), *["noise"] * len(joint.draws), "settings"]
    labels += [label(names, key) for key in arguments]
    inputs = [*(joint.primals[place] for place in read), *joint.draws, table, *arguments.values()]
    return Step(as_graph(joint, inputs, labels, [*joint.results, *results], checks), read, trained, list(arguments))


def label(names: Sequence[str], carried: tuple[int, str | None]) -> str:
    """For people."""
    place, moment = carried
    return f"{moment} of {names[place]}" if moment else names[place]


def _formula(rule: Rule, operands: Sequence[fx.Node], known: dict[Any, fx.Graph]) -> fx.Graph:
    """Like parameters share one trace."""
    examples: list[Tensor] = list(map(example_of, operands))
    key = rule, *((each.shape, each.stride(), each.dtype, each.device) for each in examples)
    if key not in known:
        known[key] = traced(functools.partial(updated, rule), *map(torch.clone, examples))
    return known[key]
