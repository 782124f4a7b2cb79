"""The primitives that torch-mlir cannot express, as functions in its output dialect, which it inlines.

Each definition is the body of a function whose arguments are `%arg0`, `%arg1`... and whose results are `%result`.
"""

from __future__ import annotations

import json
from typing import Any, Mapping, NamedTuple, Sequence

from hal_mhlo.fusing.cudnn import Form
from hal_mhlo.kernels.specs import HANDLER
from hal_mhlo.mlir import cudnn

TF32 = "[#stablehlo<precision HIGH>, #stablehlo<precision HIGH>]"
"""The precision of a float32 product that may round its operands as NVIDIA's tensor cores do."""


class Site(NamedTuple):
    """The MLIR types of a call's operands and results."""

    operands: Sequence[Any]
    results: Sequence[Any]

    @property
    def type(self) -> str:
        return f"({listed(self.operands)}) -> ({listed(self.results)})"


def listed(items: Any) -> str:
    """The items, separated by commas."""
    return ", ".join(map(str, items))


def _names(prefix: str, count: int) -> list[str]:
    return [f"%{prefix}{index}" for index in range(count)]


def _at(site: Site, dim: int, start: str, zero: str) -> str:
    return listed(start if other == dim else zero for other in range(site.operands[0].rank))


def _declared(names: Sequence[str], types: Sequence[Any]) -> str:
    return listed(f"{name}: {kind}" for name, kind in zip(names, types))


def _call(name: str, body: str, operands: Sequence[str], site: Site) -> str:
    return f"%{name}:{len(site.results)} = func.call @{body}({listed(operands)}) : {site.type}"


def _all(name: str, types: Sequence[Any]) -> str:
    return f"{listed(_names(name + '#', len(types)))} : {listed(types)}"


def _loop_calls(site: Site, condition: str, step: str) -> tuple[list[str], str, str]:
    """The state's names, and calls of the two bodies."""
    state = _names("state", len(site.results))
    operands = state + _names("arg", len(site.operands))[len(state) :]
    return (
        state,
        _call("go", condition, operands, site._replace(results=["tensor<i1>"])),
        _call("next", step, operands, site),
    )


def _branch_calls(site: Site, *bodies: str) -> list[str]:
    """The predicate is the first operand, which the branches do not take."""
    operands = _names("arg", len(site.operands))[1:]
    return [_call("chosen", body, operands, site._replace(operands=site.operands[1:])) for body in bodies]


def _custom_call(target: str, site: Site, attributes: str, orders: Mapping[int, Sequence[int]] = {}) -> str:
    """`orders` has the layout of each result that is not row-major, from its minor dimension to its major one."""

    def layouts(types: Sequence[Any], own: Mapping[int, Sequence[int]]) -> str:
        every = (own.get(index) or range(each.rank)[::-1] for index, each in enumerate(types))
        return listed(f"dense<{[*order] or ''}> : tensor<{len(order)}xindex>" for order in every)

    operands = listed(_names("arg", len(site.operands)))
    return f"""%result:{len(site.results)} = stablehlo.custom_call @{target}({operands}) {{
        {attributes},
        operand_layouts = [{layouts(site.operands, {})}], result_layouts = [{layouts(site.results, orders)}]
    }} : {site.type}"""


def _cudnn_call(site: Site, call: cudnn.Call) -> str:
    attributes = f"api_version = 2 : i32, backend_config = {json.dumps(call.config)}"
    return _custom_call(call.target, site._replace(results=call.results), attributes, call.orders)


class _Stablehlo:
    @staticmethod
    def dot(site: Site, is_transposed: bool, dtype: Any) -> str:
        last = site.operands[0].rank - 1
        stack = "batching_dims = [0] x [0], " * (last == 2)
        precision = ", precision = [HIGH, HIGH]" * (site.operands[0].element_type.width == 32)
        return f"""%result = stablehlo.dot_general %arg0, %arg1,
            {stack}contracting_dims = [{last}] x [{last - (not is_transposed)}]{precision} : {site.type}"""

    @staticmethod
    def convolution(site: Site, *settings: Any) -> str:
        """XLA finds cuDNN's transposed convolution only where the kernel is flipped in the program itself."""
        stride, padding, spread, dilation, groups, is_flipped, is_tf32 = settings
        taps, precision = listed(range(len(stride))), f", precision_config = {TF32}" * is_tf32
        flip = f"%kernel = stablehlo.reverse %arg1, dims = {[*range(1, len(stride) + 1)]} : {site.operands[1]}"
        return f"""{flip * is_flipped}
        %result = stablehlo.convolution(%arg0, {"%kernel" if is_flipped else "%arg1"})
            dim_numbers = [b, f, {taps}]x[o, {taps}, i]->[b, f, {taps}],
            window = {{stride = {stride}, pad = {[*map(list, padding)]},
                lhs_dilate = {spread}, rhs_dilate = {dilation}}}
            {{batch_group_count = 1 : i64, feature_group_count = {groups} : i64{precision}}} : {site.type}"""

    @staticmethod
    def cudnn_attention(site: Site, *form: Any) -> str:
        return _cudnn_call(site, cudnn.forward(site.operands, Form(*form)))

    @staticmethod
    def cudnn_attention_backward(site: Site, *form: Any) -> str:
        return _cudnn_call(site, cudnn.backward(site.operands, Form(*form)))

    @staticmethod
    def dynamic_slice(site: Site, dim: int, count: int) -> str:
        types = [site.operands[0], *["tensor<i64>"] * site.operands[0].rank]
        return f"""%zero = stablehlo.constant dense<0> : tensor<i64>
        %result = stablehlo.dynamic_slice %arg0, {_at(site, dim, "%arg1", "%zero")}, sizes = {site.results[0].shape}
            : {site._replace(operands=types).type}"""

    @staticmethod
    def update_slice(site: Site, dim: int) -> str:
        types = [site.operands[0], site.operands[2], *["tensor<i64>"] * site.operands[0].rank]
        return f"""%zero = stablehlo.constant dense<0> : tensor<i64>
        %result = stablehlo.dynamic_update_slice %arg0, %arg2, {_at(site, dim, "%arg1", "%zero")}
            : {site._replace(operands=types).type}"""

    @staticmethod
    def bitcast(site: Site, dtype: Any) -> str:
        return f"%result = stablehlo.bitcast_convert %arg0 : {site.type}"

    @staticmethod
    def barrier(site: Site) -> str:
        return f"%result = stablehlo.optimization_barrier %arg0 : {site.operands[0]}"

    @staticmethod
    def sine_barrier(site: Site) -> str:
        """XLA never repeats a remainder, and this one changes no value."""
        return f"""%two = stablehlo.constant dense<2.0> : {site.operands[0]}
        %result = stablehlo.remainder %arg0, %two : {site.operands[0]}"""

    @staticmethod
    def kernel(site: Site) -> str:
        return _custom_call(HANDLER, site, "api_version = 4 : i32, backend_config = {}")

    @staticmethod
    def kernel_in_place(site: Site) -> str:
        alias = (
            "#stablehlo.output_operand_alias<output_tuple_indices = [], operand_index = 1, operand_tuple_indices = []>"
        )
        return _custom_call(
            HANDLER, site, f"api_version = 4 : i32, backend_config = {{}}, output_operand_aliases = [{alias}]"
        )

    @staticmethod
    def sort(site: Site) -> str:
        return f"""%result = "stablehlo.sort"(%arg0) <{{dimension = 1 : i64, is_stable = false}}> ({{
        ^bb0(%a: tensor<i64>, %b: tensor<i64>):
            %less = stablehlo.compare LT, %a, %b, SIGNED : (tensor<i64>, tensor<i64>) -> tensor<i1>
            stablehlo.return %less : tensor<i1>
        }}) : {site.type}"""

    @staticmethod
    def top_k(site: Site, count: int) -> str:
        rows, (indices,) = site.operands[0], site.results
        values = f"tensor<{rows.shape[0]}x{count}xf32>"
        return f"%values, %result = chlo.top_k(%arg0, k = {count}) : {rows} -> ({values}, {indices})"

    @staticmethod
    def loop(site: Site, condition: str, step: str) -> str:
        state, test, advance = _loop_calls(site, condition, step)
        start = listed(f"{name} = %arg{index}" for index, name in enumerate(state))
        return f"""%result:{len(state)} = stablehlo.while({start}) : {listed(site.results)}
        cond {{ {test} stablehlo.return %go : tensor<i1> }}
        do {{ {advance} stablehlo.return {_all("next", site.results)} }}"""

    @staticmethod
    def branch(site: Site, *bodies: str) -> str:
        regions = (
            f"{{ {call} stablehlo.return {_all('chosen', site.results)} }}" for call in _branch_calls(site, *bodies)
        )
        return f"""%result:{len(site.results)} = "stablehlo.if"(%arg0) ({listed(regions)})
            : {site._replace(operands=site.operands[:1]).type}"""


class _Linalg:
    """IREE, which alone takes this dialect, gets its sorts as loops."""

    _START = """%number = tensor.extract %arg1[] : tensor<i64>
        %start = arith.index_cast %number : i64 to index"""

    @staticmethod
    def dynamic_slice(site: Site, dim: int, count: int) -> str:
        whole, part = site.operands[0], site.results[0]
        return f"""{_Linalg._START}
        %result = tensor.extract_slice %arg0[{_at(site, dim, "%start", "0")}] {part.shape} {[1] * part.rank}
            : {whole} to {part}"""

    @staticmethod
    def update_slice(site: Site, dim: int) -> str:
        whole, _, part = site.operands
        return f"""{_Linalg._START}
        %result = tensor.insert_slice %arg2 into %arg0[{_at(site, dim, "%start", "0")}] {part.shape} {[1] * part.rank}
            : {part} into {whole}"""

    @staticmethod
    def bitcast(site: Site, dtype: Any) -> str:
        return f"%result = tensor.bitcast %arg0 : {site.operands[0]} to {site.results[0]}"

    @staticmethod
    def loop(site: Site, condition: str, step: str) -> str:
        state, test, advance = _loop_calls(site, condition, step)
        start = listed(f"{name} = %arg{index}" for index, name in enumerate(state))
        return f"""%result:{len(state)} = scf.while ({start}) : {site._replace(operands=site.results).type} {{
            {test}
            %holds = tensor.extract %go[] : tensor<i1>
            scf.condition(%holds) {listed(state)} : {listed(site.results)}
        }} do {{
        ^bb0({_declared(state, site.results)}):
            {advance} scf.yield {_all("next", site.results)}
        }}"""

    @staticmethod
    def branch(site: Site, *bodies: str) -> str:
        first, second = (
            f"{{ {call} scf.yield {_all('chosen', site.results)} }}" for call in _branch_calls(site, *bodies)
        )
        return f"""%holds = tensor.extract %arg0[] : tensor<i1>
        %result:{len(site.results)} = scf.if %holds -> ({listed(site.results)}) {first} else {second}"""


def define(
    name: str, lowering: str, primitive: str, site: Site, settings: Sequence[Any], positions: Sequence[int]
) -> str:
    """A function that applies the primitive, and returns its results at these positions.

    `settings` are the primitive's arguments that are not tensors.
    """
    definition = getattr(_Stablehlo if lowering == "stablehlo" else _Linalg, primitive)
    arguments = _declared(_names("arg", len(site.operands)), site.operands)
    return f"""func.func private @{name}({arguments}) -> ({listed(site.results)}) {{
        {definition(site, *settings)}
        return {listed(f"%result#{position}" for position in positions)} : {listed(site.results)}
    }}"""
