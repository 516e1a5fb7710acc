"""Matrix products on tensor cores, at the precision that torch's convolutions would use."""

import triton
import triton.language as tl

HALF = tl.constexpr(0)
"""float16 or bfloat16 operands, as they are."""
TF32 = tl.constexpr(1)
"""float32 operands rounded to 11 significant bits."""
FLOAT32 = tl.constexpr(2)
"""float32 operands, each split into two TF32 parts. Three of the four cross products matter."""


@triton.jit
def nudge(value: tl.tensor) -> tl.tensor:
    """Add half a TF32 unit, so that the tensor cores, which truncate, round. NaN and infinity stay as they are."""
    power_of_two = (value.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True)
    return value + power_of_two * 0.00048828125


@triton.jit
def truncate(value: tl.tensor) -> tl.tensor:
    return (value.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def round_to_tf32(value: tl.tensor) -> tl.tensor:
    return truncate(nudge(value))


@triton.jit
def add_split_product(total: tl.tensor, left: tl.tensor, right_high: tl.tensor, right_low: tl.tensor) -> tl.tensor:
    """`total + left @ (right_high + right_low)` at float32 accuracy."""
    left_high = truncate(left)
    part = tl.dot(left - left_high, right_high, input_precision="tf32")
    part = tl.dot(left_high, right_low, part, input_precision="tf32")
    # Tensor cores also truncate as they accumulate, which would bias a long sum. So that one is kept outside them.
    return total + tl.dot(left_high, right_high, part, input_precision="tf32")


@triton.jit
def add_shifted_products(totals: tl.tuple, left: tl.tensor, rights: tl.tuple, SHIFT: tl.constexpr) -> tl.tuple:
    """`totals[i] + left @ rights[SHIFT - i]` for each `i`, or `totals[i]` where there is no such right operand."""
    sums: tl.tuple = ()
    for index in tl.static_range(len(totals)):
        if index <= SHIFT and SHIFT - index < len(rights):
            sums += (tl.dot(left, rights[SHIFT - index], totals[index], input_precision="tf32"),)
        else:
            sums += (totals[index],)
    return sums
