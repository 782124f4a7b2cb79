"""What XLA needs said in StableHLO that torch-mlir cannot say."""

from __future__ import annotations

import re


def absorb_widening(stablehlo: str) -> str:
    """A float32 product of two widened bfloat16 operands takes them as they were: the same values, by faster code."""
    widened = dict(re.findall(r"(%\w+) = stablehlo\.convert (%\w+) : \(tensor<\w*bf16>\) -> tensor<\w*f32>", stablehlo))
    found = re.findall(r"(%\w+) = stablehlo\.transpose (%\w+), dims = \[1, 0\] : \((.*?)\)", stablehlo)
    transposed = {name: source for name, *source in found}

    def absorb(product: re.Match[str]) -> str:
        left, right, settings, *types = product.groups()
        if left not in widened or right not in widened:
            return product[0]
        left, right = widened[left], widened[right]
        left_type, right_type = (text.replace("xf32>", "xbf16>") for text in types)
        if right in transposed:  # XLA would widen both operands again.
            (right, right_type), settings = transposed[right], settings.replace("[1] x [0]", "[1] x [1]")
        return f"stablehlo.dot_general {left}, {right}{settings} : ({left_type}, {right_type})"

    return re.sub(r"stablehlo\.dot_general (%\w+), (%\w+)(.*?) : \((.*?), (.*?)\)", absorb, stablehlo)


def in_full_precision(stablehlo: str) -> str:
    """Accelerators otherwise round the operands of float32 products to fewer bits."""
    highest = "#stablehlo<precision HIGHEST>"
    text = re.sub(r"(= stablehlo\.dot(?:_general)? .*?) : \(", r"\1, precision = [HIGHEST, HIGHEST] : (", stablehlo)
    return re.sub(r"(feature_group_count = \d+ : i64)", rf"\1, precision_config = [{highest}, {highest}]", text)
