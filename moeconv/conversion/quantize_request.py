"""Turns the options of `quantize` into a job: plans the output, loads the text, and settles what was left open."""

from __future__ import annotations

from dataclasses import dataclass, replace

from moeconv.conversion.execution.job import Job, Quantization
from moeconv.conversion.execution.output_checks import StandardChecks
from moeconv.conversion.execution.ranks import Ranks
from moeconv.conversion.options import CalibrationOptions, KernelOptions, OutputOptions, PushOptions, Resources
from moeconv.conversion.planning.kv_cache import with_kv_cache
from moeconv.conversion.planning.plan import Plan
from moeconv.conversion.planning.quantization import plan_quantization
from moeconv.conversion.planning.work import target_mlps
from moeconv.conversion.recipe import Recipe
from moeconv.errors import MoeconvError
from moeconv.models.dialects.kv_cache import FP8
from moeconv.models.model import Model
from moeconv.numerics.backends import BACKENDS
from moeconv.numerics.formats import Format, all_formats, target_formats
from moeconv.numerics.quantizer import Quantizer
from moeconv.numerics.rounding import CALIBRATED_ROUNDINGS, roundings_of
from moeconv.progress import Progress
from moeconv.storage.output import Output
from moeconv.storage.side_files import CHOSEN_RECIPE

_DEFAULT_CALIBRATED_ROUNDING = "gptq"


@dataclass(frozen=True)
class QuantizeRequest:
    """All that the user asked of `quantize`. Making one refuses options that do not go together."""

    command: str
    recipe: Recipe
    quantizer: Quantizer
    output: OutputOptions
    resources: Resources
    calibration: CalibrationOptions
    kernel: KernelOptions
    push: PushOptions
    progress: Progress
    is_shared: bool = False  # between ranks
    declined_power_of_two: bool = False  # by the flag, not by a recipe

    def __post_init__(self) -> None:
        if self.recipe.rounding in CALIBRATED_ROUNDINGS:
            self.calibration.require_text(f"The rounding {self.recipe.rounding}")
        if self.is_shared and self.calibration.has_text:
            raise MoeconvError("Calibration takes the layers in turn, so ranks cannot share it. Run it in one process.")
        if self.push.repo_id and self.kernel.packed:
            raise MoeconvError("No engine loads packed output, so it is not pushed. Leave out --push or --packed.")
        self.kernel.choice(self.resources)

    @property
    def folder_suffix(self) -> str:
        """What follows the model's name in the name of the default output folder."""
        return f"{self.recipe.label}-packed" if self.kernel.packed else self.recipe.label

    def make_job(self, source: Model, ranks: Ranks) -> Job:
        plan, quantization = self._plan(source)
        self._require_named_kernel_fits(plan)
        folder = self.output.folder_for(source, self.folder_suffix)
        Output(folder, source.checkpoint.files).check(replacing=True)  # before the slow measurements below
        notices = self._notices(plan)

        if self.calibration.has_text:
            plan, quantization = self._with_text(plan, quantization)
            if quantization.calibration is None and self.calibration.target_bits is None:
                notices.append(
                    f"--calibration has no effect: {plan.format} with {quantization.rounding} rounding takes nothing "
                    "from text. The text is not run through the model."
                )
        else:
            plan = self._with_kv_cache(plan)
        if self.kernel.packed:
            from moeconv.conversion.planning.packing import packed_plan  # the kernels' layouts import torch

            plan = packed_plan(plan, self.kernel.choice(self.resources), self.output.max_shard_size)
        if quantization.sensitivity is not None:
            plan = replace(plan, configs=plan.configs | {CHOSEN_RECIPE: quantization.recipe.as_toml().encode()})
        return Job(
            plan=replace(plan, warnings=[*plan.warnings, *notices]),
            command=self.command,
            folder=folder,
            output=self.output,
            resources=self.resources,
            checks=StandardChecks(source, self.recipe.engine),
            progress=self.progress,
            kernel_check=self.kernel.kernel_check(self.resources, self.progress),
            quantization=quantization,
            push=self.push,
            ranks=ranks,
        )

    def _plan(self, source: Model) -> tuple[Plan, Quantization]:
        recipe = self.recipe
        quantizer = self.quantizer
        if recipe.power_of_two_scales is None and not BACKENDS[quantizer.backend_name].has_power_of_two_scales:
            recipe = replace(recipe, power_of_two_scales=False)
        plan = plan_quantization(source, recipe, self.output.max_shard_size)
        _require_applicable(recipe, plan)
        if plan.power_of_two:
            recipe = replace(recipe, power_of_two_scales=True)
            quantizer = replace(quantizer, power_of_two=True)
        return plan, Quantization(recipe, quantizer, self._rounding_name(quantizer, _main_format(plan)))

    def _rounding_name(self, quantizer: Quantizer, fmt: Format) -> str:
        without_text = quantizer.rounding(fmt).name
        if not self.calibration.has_text:
            return without_text
        if self.recipe.rounding:
            return self.recipe.rounding
        return _DEFAULT_CALIBRATED_ROUNDING if fmt.fits_to_text and quantizer.can_search else without_text

    def _with_text(self, plan: Plan, quantization: Quantization) -> tuple[Plan, Quantization]:
        """Load the text and apply --target-bits. The result has no calibration if its plan has no use for one."""
        import torch

        from moeconv.conversion.calibration.samples import load_calibration
        from moeconv.conversion.calibration.sensitivity import SensitivityMeter, widen_within_bits

        calibration = load_calibration(plan.model, self.calibration, quantization.rounding, self.progress)
        if self.calibration.target_bits is not None and not self.output.dry_run:
            meter = SensitivityMeter(
                model=plan.model,
                token_ids=calibration.token_ids,
                quantizer=quantization.quantizer,
                device=torch.device(self.resources.device),
                progress=self.progress,
            )
            recipe, sensitivity = widen_within_bits(quantization.recipe, self.calibration.target_bits, meter)
            quantization = replace(quantization, recipe=recipe, sensitivity=sensitivity)
            plan = plan_quantization(plan.model, recipe, self.output.max_shard_size)
        plan = self._with_kv_cache(plan)
        if calibration.is_used_by(plan):
            quantization = replace(quantization, calibration=calibration)
        return plan, quantization

    def _with_kv_cache(self, plan: Plan) -> Plan:
        measure = self.recipe.kv_cache == FP8 and self.calibration.has_text
        if measure:
            from moeconv.models.runner.rehearsal import shows_kv_cache

            measure = shows_kv_cache(plan.model)
            if not measure:
                warning = "moeconv cannot measure this model's KV cache, so no scales are made for it."
                plan = replace(plan, warnings=[*plan.warnings, warning])
        return with_kv_cache(plan, self.recipe.kv_cache, self.recipe.engine, self.output.max_shard_size, measure)

    def _require_named_kernel_fits(self, plan: Plan) -> None:
        """A kernel that was asked for by name must not be silently replaced by none."""
        if self.kernel.kernel:
            choice = self.kernel.choice(self.resources)
            for _, routed in plan.model.routed:
                choice.fitting(_main_format(plan), routed.activation, plan.model.stored(routed).has_biases)

    def _notices(self, plan: Plan) -> list[str]:
        """Name each option that is allowed, but changes nothing in this run."""
        notices = [
            *self.calibration.notices(self.output.dry_run),
            *self.push.notices(),
            *self.resources.notices(plan.model),
            *self.kernel.notices(),
        ]
        if self.declined_power_of_two and not _main_format(plan).coding.has_float_tiles:
            notices.append(
                f"--no-power-of-two-scales has no effect on {plan.format}, which has no float32 block scales."
            )
        return notices


def _main_format(plan: Plan) -> Format:
    return all_formats()[plan.format]


def _require_applicable(recipe: Recipe, plan: Plan) -> None:
    """Refuse a way of rounding that applies to none of the plan's formats."""
    formats = [mlp.format for mlp in target_mlps(plan.works).values() if mlp.format]
    formats.append(_main_format(plan))
    if recipe.power_of_two_scales and not any(fmt.coding.has_float_tiles for fmt in formats):
        suitable = ", ".join(name for name, fmt in target_formats().items() if fmt.coding.has_float_tiles)
        raise MoeconvError(f"Power-of-two scales are an option of {suitable}, not of {plan.format}. Leave it out.")
    if recipe.rounding and not any(recipe.rounding in roundings_of(fmt) for fmt in formats):
        suitable = " or ".join(roundings_of(_main_format(plan)))
        raise MoeconvError(
            f"{plan.format} is rounded by {suitable} only, not by {recipe.rounding}. Leave out the rounding."
        )
