"""The primitives that torch-mlir cannot express, as functions in its output dialect, which it inlines.

Each definition is the body of a function whose arguments are `%arg0`, `%arg1`... and whose results are `%result`.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from hal_mhlo.kernels.specs import HANDLER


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


class _Stablehlo:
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
    def kernel(site: Site) -> str:
        def row_major(types: Sequence[Any]) -> str:
            return listed(f"dense<{[*range(t.rank)][::-1] or ''}> : tensor<{t.rank}xindex>" for t in types)

        return f"""%result = stablehlo.custom_call @{HANDLER}({listed(_names("arg", len(site.operands)))}) {{
            api_version = 4 : i32, backend_config = {{}},
            operand_layouts = [{row_major(site.operands)}], result_layouts = [{row_major(site.results)}]
        }} : {site.type}"""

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


def define(name: str, lowering: str, primitive: str, site: Site, settings: Sequence[Any]) -> str:
    """A function that applies the primitive. `settings` are its arguments that are not tensors."""
    definition = getattr(_Stablehlo if lowering == "stablehlo" else _Linalg, primitive)
    arguments = _declared(_names("arg", len(site.operands)), site.operands)
    return f"""func.func private @{name}({arguments}) -> ({listed(site.results)}) {{
        {definition(site, *settings)}
        return {_all("result", site.results)}
    }}"""
