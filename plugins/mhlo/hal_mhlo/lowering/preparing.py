"""Work that depends on the weights alone, moved out of the program and done once for each set of weights.

A recipe is JSON: `{"weight": position}`, `{"constant": position}`, `{"dtype": name}`, `{"op": name, "args": [...]}`,
or a plain argument. `{"steps": [...]}` is the last of some recipes, in which `{"step": position}` is an earlier one.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, Callable, Mapping

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map

from hal_mhlo.lowering.tracing import PREPARABLE, Value, aten, dtype_name, is_fixed_node

Recipe = Any

_OPERATORS = {str(op): op for op in PREPARABLE}


def is_fixed(x: Tensor) -> bool:
    """Whether `x` can be computed before any call."""
    return not isinstance(x, Value) or is_fixed_node(x.node)


def prepared(x: Tensor) -> Tensor:
    """Ask that `x` be computed ahead of the calls, if it can be."""
    if isinstance(x, Value) and is_fixed_node(x.node):
        x.node.meta["prepared"] = True
    return x


def hoist(graph: fx.Graph, sources: Mapping[fx.Node, Recipe], constants: list[Tensor]) -> dict[fx.Node, Recipe]:
    """Replace each prepared node by a new argument, and return their recipes. Literals are added to `constants`."""
    known, order = dict(sources), {node: index for index, node in enumerate(graph.nodes)}

    def recipe(last: fx.Node) -> Recipe:
        needed, pending = set(), [last]
        while pending:
            node = pending.pop()
            if node.target is aten.lift_fresh_copy.default and node not in known:
                known[node] = {"constant": len(constants)}
                constants.append(node.args[0])  # type: ignore[arg-type]
            if node not in known and node not in needed:
                needed.add(node)
                pending += node.all_input_nodes
        steps = {node: {"step": index} for index, node in enumerate(sorted(needed, key=order.__getitem__))}

        def encode(argument: Any) -> Recipe:
            if isinstance(argument, torch.dtype):
                return {"dtype": dtype_name(argument)}
            return (steps.get(argument) or known[argument]) if isinstance(argument, fx.Node) else argument

        calls = [{"op": str(node.target), "args": tree_map(encode, list(node.args))} for node in steps]
        return {"steps": calls} if calls else known[last]

    recipes = {node: recipe(node) for node in graph.nodes if node.meta.get("prepared") and node not in sources}
    arguments = {}
    for node, steps in recipes.items():
        argument = graph.placeholder("prepared")
        argument.meta["tensor_meta"] = node.meta["tensor_meta"]
        node.replace_all_uses_with(argument)
        arguments[argument] = steps
    return arguments


def follow(recipe: Recipe, source: Callable[[str, int], Any], apply: Callable[[Any, list[Any]], Any]) -> Any:
    """Fold a recipe, with `source` for its weights and constants and `apply` for its operators."""
    made: dict[int, Any] = {}
    steps = recipe.get("steps", [recipe])
    uses = Counter(leaf["step"] for leaf in tree_leaves(steps, _is_step) if _is_step(leaf))

    def fold(part: Recipe) -> Any:
        if isinstance(part, list):
            return [fold(item) for item in part]
        if not isinstance(part, dict):
            return part
        if "op" in part:
            return apply(_OPERATORS[part["op"]], fold(part["args"]))
        ((kind, name),) = part.items()
        if kind == "step":
            uses[name] -= 1
            return made[name] if uses[name] else made.pop(name)
        return vars(torch)[name] if kind == "dtype" else source(kind, name)

    for index, step in enumerate(steps):
        made[index] = fold(step)
    return made[len(steps) - 1]


def _is_step(part: Recipe) -> bool:
    return isinstance(part, dict) and "step" in part
