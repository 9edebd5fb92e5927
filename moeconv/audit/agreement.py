"""Whether decoded weights agree with a source, however they were rounded; and if not, which mistake was made."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeconv.audit.findings import Findings
from moeconv.audit.values import Stack, piece_size
from moeconv.gate import mistakes
from moeconv.numerics.deviation import run_length
from moeconv.numerics.tensor import Matrices, QuantizedTensor, dense

# By a code's bits: the most relative error of a whole matrix, and how far its overall scale may drift.
# Error feedback, as in GPTQ, moves weights two or three times as far as plain rounding does.
_MATRIX_LIMITS = {4: (0.45, 0.1), 8: (0.2, 0.04), 16: (0.01, 0.01)}
_LEAST_BLOCK_BOUND = 0.2  # leaves room for methods that clip
_NOISE_MULTIPLE = 16.0  # of a block's expected squared error


def disagreeing(matrices: Matrices, source: Tensor) -> Tensor:
    """Per matrix: whether it, or any one block of it, is further from the source than rounding explains."""
    step, verdicts = piece_size(matrices), []
    for start in range(0, len(source), step):
        verdicts.append(_disagreeing(_part(matrices, slice(start, start + step)), source[start : start + step].float()))
    return torch.cat(verdicts).cpu()


def _disagreeing(matrices: Matrices, source: Tensor) -> Tensor:
    fmt = matrices.format if isinstance(matrices, QuantizedTensor) else None
    most_error, most_drift = _MATRIX_LIMITS[fmt.coding.element.bits if fmt else 16]
    bound, run = (max(fmt.error_bound, _LEAST_BLOCK_BOUND), run_length(fmt.coding)) if fmt else (most_error, 32)
    miss = dense(matrices).float() - source
    error, energy, drift = (_sums(each, 1, run) for each in (miss.square(), source.square(), miss * source))
    peaks = source.abs().amax(2, keepdim=True)

    # Rounding noise varies by row with the weights' size, and by column with error feedback.
    by_row = torch.minimum(error.median(2, keepdim=True).values, energy.mean(2, keepdim=True) * 0.09)
    by_column = (error / by_row).nanmedian(1, keepdim=True).values.nan_to_num(1.0).clamp(1, 4)
    allowed = torch.maximum(bound**2 * energy, _NOISE_MULTIPLE * by_row * by_column)
    # An outlier's own error may be fed into its row, and weights far below a matrix's largest may vanish.
    allowed = allowed.clamp(min=(bound / 2 * peaks).square()).clamp(
        min=(1e-3 * peaks.amax(1, keepdim=True)).square() + 1e-22
    )
    wrong = ~(error <= allowed).flatten(1).all(1)

    height, width = (
        fmt.coding.block if fmt and fmt.coding.scale_type == "f32" and fmt.coding.block[1] else source.shape[1:]
    )
    error, energy, drift = (_sums(each, height, -(-width // run)) for each in (error, energy, drift))
    too_far = (error > most_error**2 * energy + 1e-18) | (drift.abs() > most_drift * energy + 1e-18)
    return wrong | too_far.flatten(1).any(1)


def _sums(values: Tensor, height: int, width: int) -> Tensor:
    if values.shape[1] % height or values.shape[2] % width:
        values = pad(values, (0, -values.shape[2] % width, 0, -values.shape[1] % height))
    return values.unflatten(2, (-1, width)).sum(3).unflatten(1, (-1, height)).sum(2)


def _part(matrices: Matrices, chosen: slice) -> Matrices:
    return matrices.map(lambda part: part[chosen]) if isinstance(matrices, QuantizedTensor) else matrices[chosen]


def check_agreement(
    stacks: Mapping[str, Stack],
    sources: Mapping[str, Tensor],
    findings: Findings,
    siblings: Callable[[str], Iterator[Tensor]],
) -> None:
    """`siblings` gives a projection's source matrices of the whole layer, one by one."""
    for name, stack in stacks.items():
        wrong = disagreeing(stack.matrices, sources[name]).nonzero().flatten().tolist()
        if wrong:
            one = slice(wrong[0], wrong[0] + 1)
            code, detail = _diagnose(
                name, _part(stack.matrices, one), {key: each[one] for key, each in sources.items()}, siblings
            )
            findings.add(code, (stack.names[index] for index in wrong), detail)


def _diagnose(
    name: str, matrix: Matrices, sources: Mapping[str, Tensor], siblings: Callable[[str], Iterator[Tensor]]
) -> tuple[str, str]:
    source, decoded = sources[name].float(), dense(matrix).float()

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
    error = float((decoded - source).norm() / source.norm())
    row, column = divmod(int((decoded - source).abs().nan_to_num(torch.inf).argmax()), source.shape[2])
    return (
        "weights-differ",
        f"Its relative error is {error:.3g}, and the worst weight is at row {row}, column {column}.",
    )


def _alike(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).norm() < 0.45 * second.norm())
