"""Compares decoded weights with a source, and names the mistake behind a mismatch."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from moeconv.numerics.tensor import Matrices, QuantizedTensor, dequantize, some_matrices
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checkpoint.values import NamedMatrices
from moeconv.verification.checks import mistakes
from moeconv.verification.checks.agreement import disagreeing
from moeconv.verification.checks.outliers import explain_flush, sharing_a_scale


def check_agreement(
    stacks: Mapping[str, NamedMatrices],
    sources: Mapping[str, Tensor],
    findings: Findings,
    siblings: Callable[[str], Iterator[Tensor]],
) -> None:
    """`siblings` gives a projection's source matrices of the whole layer, one by one."""
    for name, stack in stacks.items():
        wrong = disagreeing(stack.matrices, sources[name]).nonzero().flatten().tolist()
        if not wrong:
            continue
        first, one = wrong[0], slice(wrong[0], wrong[0] + 1)
        matrix, flush = some_matrices(stack.matrices, one), None
        if isinstance(matrix, QuantizedTensor):
            keys = sharing_a_scale({key: other.matrices for key, other in stacks.items()}, name, first)
            sharing = {stacks[key].names[first]: sources[key][first] for key in keys}
            flush = explain_flush(matrix, sources[name][one], sharing)
        if flush:
            code, detail = "weights-differ", f"The source's {flush}"
        else:
            code, detail = _diagnose(name, matrix, {key: source[one] for key, source in sources.items()}, siblings)
        findings.add(code, (stack.names[index] for index in wrong), detail)


def _diagnose(
    name: str, matrix: Matrices, sources: Mapping[str, Tensor], siblings: Callable[[str], Iterator[Tensor]]
) -> tuple[str, str]:
    source, decoded = sources[name].float(), dequantize(matrix).float()

    def agrees(candidate: Matrices | None, wanted: Tensor = source) -> bool:
        return candidate is not None and candidate.shape == wanted.shape and not disagreeing(candidate, wanted)

    if name in ("gate", "up") and "gate" in sources:
        if agrees(matrix, sources["up" if name == "gate" else "gate"]):
            return "halves-exchanged", f"It holds its partner's weights: {mistakes.HALVES}."
        halves = sources["gate"], sources["up"]
        misread = (
            *torch.stack(halves, 2).flatten(1, 2).chunk(2, 1),
            *torch.cat(halves, 1).unflatten(1, (-1, 2)).unbind(2),
        )
        if any(agrees(matrix, each) for each in misread):
            return "weights-differ", "Gate and up were split wrongly: as halves where they alternate, or the reverse."
    if isinstance(matrix, QuantizedTensor):
        undone: dict[tuple[str, str], Callable[[QuantizedTensor], QuantizedTensor | None]] = {
            ("nibbles-exchanged", mistakes.NIBBLES): mistakes.exchange_nibbles,
            ("global-scale-inverted", mistakes.RECIPROCAL): mistakes.invert_global_scale,
            ("scales-swizzled", mistakes.SWIZZLED): partial(mistakes.swizzle_scales, undo=True),
        }
        for (code, mistake), undo in undone.items():
            if agrees(undo(matrix)):
                return code, f"It agrees with the source once this is undone: {mistake}."
    if agrees(matrix, source.mT) or agrees(matrix, source.mT.reshape(source.shape)):
        return "weights-differ", "It is the source's transpose."
    factor = float((decoded.double() * source).sum() / source.double().square().sum())
    if abs(factor - 1) > 0.02 and agrees(matrix, source * factor):
        return "weights-differ", f"It is {factor:.4g} times the source: a scale is wrong."
    nearest = (decoded[0, :256].nan_to_num() @ torch.nn.functional.normalize(source[0], dim=1).T).argmax(1)
    if (nearest != torch.arange(len(nearest), device=nearest.device)).any() and _alike(
        decoded[0, :256], source[0, nearest]
    ):
        return "weights-differ", "Its rows are the source's in another order, as in a kernel's layout."
    for index, sibling in enumerate(siblings(name)):
        if _alike(decoded, sibling.float()) and not _alike(decoded, source):
            return "weights-differ", f"It holds the weights of the source's expert {index}."
    error = float((decoded - source).double().norm() / source.double().norm())
    row, column = divmod(int((decoded - source).abs().nan_to_num(torch.inf).argmax()), source.shape[2])
    return (
        "weights-differ",
        f"Its relative error is {error:.3g}, and the worst weight is at row {row}, column {column}.",
    )


def _alike(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).norm() < 0.45 * second.norm())
