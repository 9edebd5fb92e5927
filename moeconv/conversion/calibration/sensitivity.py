"""Measures what quantizing each layer costs, and keeps the dearest ones wider within a budget of bits."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from moeconv.conversion.planning.plan import Plan
from moeconv.conversion.planning.quantization import plan_quantization
from moeconv.conversion.planning.work import ExpertsWork, writes
from moeconv.conversion.recipe import UNQUANTIZED, Override, Recipe
from moeconv.errors import MoeconvError
from moeconv.models.experts import ExpertWeights
from moeconv.models.families.structure import MlpSpec
from moeconv.models.model import Model
from moeconv.models.runner.divergence import compare_predictions
from moeconv.models.runner.experts import StreamedExperts
from moeconv.models.runner.runner import Routed, Runner
from moeconv.numerics.formats import Format
from moeconv.numerics.quantizer import Quantizer
from moeconv.numerics.tensor import dequantize
from moeconv.progress import Progress

_TOKENS, _LENGTH = 2048, 256
_WIDER = ("fp8", "mxfp8", UNQUANTIZED)  # the first that the same engines load beside the main format


def within_bits(
    model: Model,
    recipe: Recipe,
    bits: float,
    rows: Tensor,
    quantizer: Quantizer,
    device: torch.device,
    progress: Progress,
) -> tuple[Recipe, dict[str, float]]:
    """The recipe with overrides added, and each layer's KL. `bits` is per routed weight, scales included."""
    base = plan_quantization(model, recipe)
    formats = {
        work.source.spec.module: fmt for work in _routed(base) if (fmt := work.target.format) and not work.layer.is_mtp
    }
    if not (least := _bits(base)) - 0.01 <= bits <= 16:
        raise MoeconvError(
            f"--target-bits {bits:g} is out of reach: {base.format} takes {least:.2f}. Give from that to 16."
        )

    def widened(modules: list[str], name: str) -> Recipe:
        return replace(
            recipe, dialect=base.dialect, overrides=(*recipe.overrides, *(Override(module, name) for module in modules))
        )

    for wider in _WIDER:
        with suppress(MoeconvError):
            trial = plan_quantization(model, widened(list(formats)[:1], wider))
            engines = {recipe.engine} if recipe.engine else set(base.serve_flags)
            if (
                engines <= set(trial.serve_flags)
                and trial.serve_flags.get("sglang") in (None, base.serve_flags.get("sglang"))
                and _bits(trial) > least + 1e-3
            ):
                break
    else:
        raise MoeconvError(f"No wider format loads beside {base.format} for this model. Leave out --target-bits.")
    progress.notice(f"Measuring which layers to keep in {wider}.")
    costs = _sensitivities(
        model, formats, rows[:, :_LENGTH][: max(_TOKENS // min(rows.shape[1], _LENGTH), 1)], quantizer, device, progress
    )
    affordable = int((bits - least) / (_bits(trial) - least) + 1e-3)
    return widened(
        sorted(costs, key=lambda module: -costs[module])[: max(min(affordable, len(costs) - 1), 0)], wider
    ), costs


def _routed(plan: Plan) -> list[ExpertsWork]:
    return [work for work in plan.works if isinstance(work, ExpertsWork) and work.source.spec.role == "routed"]


def _bits(plan: Plan) -> float:
    written = {work.source.spec.module: writes(work) for work in _routed(plan)}
    layers = [mlp for layer, mlp in plan.model.routed if not layer.is_mtp]
    size = sum(
        tensor.nbytes for mlp in layers for tensor in written.get(mlp.module) or plan.model.stored(mlp).tensors()
    )
    return 16 * size / sum(mlp.count * mlp.expert_bytes for mlp in layers)


def _sensitivities(
    model: Model,
    formats: dict[str, Format],
    rows: Tensor,
    quantizer: Quantizer,
    device: torch.device,
    progress: Progress,
) -> dict[str, float]:
    """One pass over the weights. Stream 0 is the original, and stream n has only the n-th of these layers quantized."""

    class Rounded(StreamedExperts):
        def each(self, mlp: MlpSpec) -> Iterator[ExpertWeights[Tensor]]:
            for expert in super().each(mlp):
                yield expert.with_projections(
                    quantizer.quantize(expert.projections, expert.projections, formats[mlp.module])
                ).map(dequantize)

    plain, rounded, modules = StreamedExperts(model, device), Rounded(model, device), list(formats)
    step = model.checkpoint.nbytes // len(modules)
    progress.start(step * len(modules))

    def experts(routed: Routed) -> Tensor:
        assert routed.layer.routed is not None
        if (module := routed.layer.routed.module) not in formats:
            return plain(routed)
        size, parted = len(routed.tokens) // (len(modules) + 1), modules.index(module) + 1
        outputs = plain(routed.part(slice(parted * size)))  # later streams still equal the original
        progress.advance(step)
        return torch.cat([outputs, rounded(routed.part(slice(size))), *[outputs[:size]] * (len(modules) - parted)])

    runner = Runner(model, device, experts)
    original, *streams = runner.hidden_states(rows.repeat(len(modules) + 1, 1)).last_hidden_state.chunk(
        len(modules) + 1
    )
    return {
        module: float(compare_predictions(runner, original, runner, stream, rows).kl.mean())
        for module, stream in zip(modules, streams, strict=True)
    }
