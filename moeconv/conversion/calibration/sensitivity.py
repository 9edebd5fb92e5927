"""Measures what quantizing each layer costs, and keeps the most sensitive ones wider within a budget of bits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeconv.conversion.planning.plan import Plan
from moeconv.conversion.planning.quantization import plan_quantization
from moeconv.conversion.planning.work import target_mlps
from moeconv.conversion.recipe import UNQUANTIZED, Override, Recipe
from moeconv.errors import MoeconvError
from moeconv.models.experts import ExpertWeights
from moeconv.models.families.structure import MlpSpec
from moeconv.models.model import Model
from moeconv.models.runner.divergence import compare_predictions
from moeconv.models.runner.experts import StreamedExperts
from moeconv.models.runner.routed import Routed
from moeconv.models.runner.runner import Runner
from moeconv.numerics.formats import Format
from moeconv.numerics.quantizer import Quantizer
from moeconv.numerics.tensor import dequantize
from moeconv.progress import Progress

# The batch holds the text once for each layer, so only this much of it is used.
_MOST_TOKENS = 2048
_MOST_SEQUENCE_LENGTH = 256
_WIDER_FORMATS = ("fp8", "mxfp8", UNQUANTIZED)  # in the order of preference
_BF16_BITS = 16


@dataclass(frozen=True)
class SensitivityMeter:
    """Measures how far the model's predictions move when one layer's routed experts alone are quantized."""

    model: Model
    token_ids: Tensor  # [samples, length]
    quantizer: Quantizer
    device: torch.device
    progress: Progress

    def measure(self, formats: dict[str, Format]) -> dict[str, float]:
        """Return the KL divergence for each module in `formats`, in one pass over the weights.

        The batch holds copies of the text. The first goes through the unquantized model, and copy n goes through a
        model in which only the n-th of these modules is quantized.
        """
        model = self.model
        model.checkpoint.files.fetch(model.checkpoint.shards)
        token_ids = self.token_ids[:, :_MOST_SEQUENCE_LENGTH]
        token_ids = token_ids[: max(_MOST_TOKENS // token_ids.shape[1], 1)]
        modules = list(formats)
        copies = len(modules) + 1
        layer_bytes = model.checkpoint.nbytes // len(modules)
        self.progress.start(layer_bytes * len(modules))
        quantizer = self.quantizer

        class RoundedExperts(StreamedExperts):
            def experts_of(self, spec: MlpSpec) -> Iterator[ExpertWeights[Tensor]]:
                for expert in super().experts_of(spec):
                    quantized = quantizer.quantize(expert.projections, expert.projections, formats[spec.module])
                    yield expert.with_projections(quantized).map(dequantize)

        unquantized = StreamedExperts(model, self.device)
        rounded = RoundedExperts(model, self.device)

        measured: set[str] = set()

        def run_experts(routed: Routed) -> Tensor:
            mlp = routed.layer.routed
            if mlp is None or mlp.module not in formats:
                return unquantized(routed)
            copy_rows = len(routed.tokens) // copies
            own_copy = modules.index(mlp.module) + 1
            if mlp.module in measured:  # the model runs this layer again, and by now later copies differ too
                outputs = unquantized(routed)
                own_rows = slice(own_copy * copy_rows, (own_copy + 1) * copy_rows)
                outputs[own_rows] = rounded(routed.part(own_rows))
                return outputs
            measured.add(mlp.module)
            # This module's copy and the later ones still equal the first, so they are not computed again.
            earlier_outputs = unquantized(routed.part(slice(own_copy * copy_rows)))
            own_output = rounded(routed.part(slice(copy_rows)))
            later_outputs = [earlier_outputs[:copy_rows]] * (len(modules) - own_copy)
            self.progress.advance(layer_bytes)
            return torch.cat([earlier_outputs, own_output, *later_outputs])

        runner = Runner(model, self.device, run_experts)
        original, *changed = runner.hidden_states(token_ids.repeat(copies, 1)).last_hidden_state.chunk(copies)
        return {
            module: float(compare_predictions(runner, original, runner, hidden_states, token_ids).kl.mean())
            for module, hidden_states in zip(modules, changed, strict=True)
        }


def widen_within_bits(recipe: Recipe, target_bits: float, meter: SensitivityMeter) -> tuple[Recipe, dict[str, float]]:
    """Return the recipe with overrides for the most sensitive layers, and each layer's KL divergence by module.

    `target_bits` is the mean for a routed expert's weight, with its scales.
    """
    base = plan_quantization(meter.model, recipe)
    base_bits = _bits_per_weight(base)
    if not base_bits - 0.01 <= target_bits <= _BF16_BITS:
        raise MoeconvError(
            f"--target-bits {target_bits:g} is out of reach: {base.format} takes {base_bits:.2f}. "
            f"Choose a number between {base_bits:.2f} and {_BF16_BITS}."
        )
    formats = _routed_formats(base)
    wider_format, bits_per_layer = _choose_wider_format(base, recipe, list(formats)[:1])
    meter.progress.notice(f"Measuring which layers to keep in {wider_format}.")
    divergences = meter.measure(formats)

    affordable = int((target_bits - base_bits) / bits_per_layer + 1e-3)
    count = max(min(affordable, len(divergences) - 1), 0)  # one layer at least keeps the main format
    most_sensitive = sorted(divergences, key=lambda module: -divergences[module])[:count]
    return _widened(recipe, base, most_sensitive, wider_format), divergences


def _choose_wider_format(base: Plan, recipe: Recipe, trial_modules: list[str]) -> tuple[str, float]:
    """Return the first wider format that is served as `base` is, and the bits that one layer in it adds to the mean."""
    base_bits = _bits_per_weight(base)
    for name in _WIDER_FORMATS:
        try:
            trial = plan_quantization(base.model, _widened(recipe, base, trial_modules, name))
        except MoeconvError:
            continue
        added_bits = _bits_per_weight(trial) - base_bits
        if added_bits > 1e-3 and _is_served_alike(trial, base, recipe.engine):
            return name, added_bits
    raise MoeconvError(f"No wider format loads beside {base.format} for this model. Leave out --target-bits.")


def _is_served_alike(trial: Plan, base: Plan, named_engine: str | None) -> bool:
    """Whether the target engines still load the output, and no engine needs other flags for it."""
    target_engines = {named_engine} if named_engine else set(base.serve_flags)
    if not target_engines <= trial.serve_flags.keys():
        return False
    common_engines = trial.serve_flags.keys() & base.serve_flags.keys()
    return all(trial.serve_flags[engine] == base.serve_flags[engine] for engine in common_engines)


def _widened(recipe: Recipe, base: Plan, modules: list[str], format_name: str) -> Recipe:
    overrides = [Override(module, format_name) for module in modules]
    return replace(recipe, dialect=base.dialect, overrides=(*recipe.overrides, *overrides))


def _main_routed_experts(model: Model) -> list[MlpSpec]:
    """Text is not run through MTP layers, so their experts are left out."""
    return [mlp for layer, mlp in model.routed if not layer.is_mtp]


def _routed_formats(plan: Plan) -> dict[str, Format]:
    targets = target_mlps(plan.works)
    formats = {}
    for mlp in _main_routed_experts(plan.model):
        target = targets.get(mlp.module)
        if target and target.format:
            formats[mlp.module] = target.format
    return formats


def _bits_per_weight(plan: Plan) -> float:
    targets = target_mlps(plan.works)
    stored_bytes = 0
    bf16_bytes = 0
    for mlp in _main_routed_experts(plan.model):
        stored = targets.get(mlp.module) or plan.model.stored(mlp)
        stored_bytes += sum(tensor.nbytes for tensor in stored.tensors())
        bf16_bytes += mlp.count * mlp.expert_bytes
    return _BF16_BITS * stored_bytes / bf16_bytes
