"""Explains a matrix that an outlier has flushed to zero through a scale which they share."""

from collections.abc import Mapping

from torch import Tensor

from moeconv.numerics.formats import target_formats
from moeconv.numerics.tensor import Matrices, QuantizedTensor
from moeconv.verification.checks.runs import Runs

_LEAST_OUTLIER = 1000.0  # times the median weight. Without one, a wrong scale is the cause.


def sharing_a_scale(stacks: Mapping[str, Matrices], name: str, index: int) -> list[str]:
    """The keys of the stacks whose matrix `index` has the same global scale as that of `name`, which comes first."""
    scales = {
        key: float(stack.global_scale[index])
        for key, stack in stacks.items()
        if isinstance(stack, QuantizedTensor) and stack.global_scale is not None
    }
    return [name, *(key for key, scale in scales.items() if key != name and scale == scales.get(name))]


def explain_flush(matrix: QuantizedTensor, source: Tensor, sharing: Mapping[str, Tensor]) -> str | None:
    """The outlier and the remedy, or None if the matrix is not flushed.

    `matrix` and `source` are `[1, out, in]`. `sharing` holds, by name, each source matrix `[out, in]` under the same
    scale, this one included.
    """
    runs = Runs.of(matrix, source)
    if matrix.coding.scale_type == "e8m0" or not runs.flushed():
        return None
    owner = max(sharing, key=lambda name: float(sharing[name].abs().max()))
    if sharing[owner].abs().max() < _LEAST_OUTLIER * source.abs().median():
        return None
    row, column = divmod(int(sharing[owner].abs().argmax()), sharing[owner].shape[1])
    local = " or ".join(name for name, fmt in target_formats().items() if fmt.coding.scale_type == "e8m0")
    return (
        f"{owner} holds an outlier of {float(sharing[owner][row, column]):.3g} at [{row}, {column}], and under the "
        f"scale that it sets, {float(runs.lost_share()):.0%} of this matrix rounds to zero or nearly. Correct that "
        f"weight if it is damage. Otherwise choose {local}, whose scales are local, or keep this module in bf16 "
        "with a recipe's [[overrides]]."
    )
