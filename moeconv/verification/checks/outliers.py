"""Explains a matrix that has been flushed to zero, because it shares a scale with an outlier."""

from collections.abc import Mapping

from torch import Tensor

from moeconv.numerics.formats import target_formats
from moeconv.numerics.tensor import Matrices, QuantizedTensor
from moeconv.verification.checks.runs import Runs, has_local_scales, holds_integers

# An outlier is at least this many times the median weight. Without one, the cause is a wrong scale.
_LEAST_OUTLIER_RATIO = 1000.0
_WIDEST_ADVISED_BLOCK = 32  # An outlier still flushes its own block.


def sharing_a_scale(stacks: Mapping[str, Matrices], key: str, index: int) -> list[str]:
    """`key`, and then the keys of the other stacks whose matrix at `index` has the same global scale."""
    scales = {
        other: float(stack.global_scale[index])
        for other, stack in stacks.items()
        if isinstance(stack, QuantizedTensor) and stack.global_scale is not None
    }
    return [key, *(other for other, scale in scales.items() if other != key and scale == scales.get(key))]


def explain_flush(matrix: QuantizedTensor, source: Tensor, sharing: Mapping[str, Tensor]) -> str | None:
    """Names the outlier and the remedy, or returns None if no outlier has flushed the matrix.

    `matrix` and `source` are `[1, out, in]`. `sharing` holds, by name, each source matrix `[out, in]` under the same
    scale, this one included.
    """
    if has_local_scales(matrix.coding):
        return None
    runs = Runs.of(matrix, source)
    if not runs.flushed():
        return None
    holder_name = max(sharing, key=lambda name: float(sharing[name].abs().max()))
    holder = sharing[holder_name]
    # Integers are flushed by less, and a wrong scale is no part of what `Runs` counts as their flush.
    if not holds_integers(matrix) and holder.abs().max() < _LEAST_OUTLIER_RATIO * source.abs().median():
        return None

    row, column = divmod(int(holder.abs().argmax()), holder.shape[1])
    local_formats = " or ".join(
        name
        for name, fmt in target_formats().items()
        if has_local_scales(fmt.coding) and fmt.coding.block[1] <= _WIDEST_ADVISED_BLOCK
    )
    return (
        f"{holder_name} holds an outlier of {float(holder[row, column]):.3g} at [{row}, {column}], and under the "
        f"scale that it sets, {float(runs.lost_share()):.0%} of this matrix rounds to zero or nearly. Correct that "
        f"weight if it is damage. Otherwise choose {local_formats}, whose scales are local, or keep this module in "
        "bf16 with a recipe's [[overrides]]."
    )
