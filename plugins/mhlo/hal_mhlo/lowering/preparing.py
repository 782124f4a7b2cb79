"""Work that depends on the weights alone, moved out of the program and done once for each set of weights.

A recipe is JSON: `{"weight": position}`, `{"constant": position}`, `{"dtype": name}`, `{"op": name, "args": [...]}`,
or a plain argument.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping

import torch
from torch import Tensor, fx

from hal_mhlo.lowering.tracing import Value, aten

Recipe = Any

_NAMES = "permute reshape broadcast_to cat mm bmm rsqrt neg flip"
_OPERATORS = {
    str(op): op
    for op in (
        *(getattr(aten, name).default for name in _NAMES.split()),
        *(getattr(aten, name).Tensor for name in ("slice", "add", "sub", "mul", "div")),
        torch.ops.prims.convert_element_type.default,
    )
}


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
    literals: dict[fx.Node, Recipe] = {}

    def recipe(argument: Any) -> Recipe:
        if isinstance(argument, (list, tuple)):
            return [recipe(item) for item in argument]
        if isinstance(argument, torch.dtype):
            return {"dtype": str(argument).removeprefix("torch.")}
        if not isinstance(argument, fx.Node):
            return argument
        if argument.target is aten.lift_fresh_copy.default and argument not in literals:
            literals[argument] = {"constant": len(constants)}
            constants.append(argument.args[0])  # type: ignore[arg-type]
        known = sources.get(argument) or literals.get(argument)
        return known or {"op": str(argument.target), "args": recipe(argument.args)}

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
    if isinstance(recipe, list):
        return [follow(item, source, apply) for item in recipe]
    if not isinstance(recipe, dict):
        return recipe
    if "op" in recipe:
        return apply(_OPERATORS[recipe["op"]], follow(recipe["args"], source, apply))
    ((kind, name),) = recipe.items()
    return vars(torch)[name] if kind == "dtype" else source(kind, name)


def is_fixed_node(node: fx.Node) -> bool:
    """Whether a node depends on weights and constants alone, through operators that a recipe can hold."""
    if "fixed" not in node.meta:
        known = str(node.target) in _OPERATORS and not node.kwargs
        literal = node.target is aten.lift_fresh_copy.default
        node.meta["fixed"] = literal or (known and all(map(is_fixed_node, node.all_input_nodes)))
    return bool(node.meta["fixed"])
