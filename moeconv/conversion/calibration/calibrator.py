"""Takes text through the model a layer at a time, and hands the executor what it measures and the experts it fits.

When experts are fitted, the batch holds the text twice. The first half goes through the unquantized model, and the
second half through the layers as they have been quantized so far.
"""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from moeconv.conversion.calibration.fitting import LayerFit
from moeconv.conversion.calibration.generated_samples import generate_samples
from moeconv.conversion.calibration.observers import HEADROOM, OBSERVERS, Observer
from moeconv.conversion.calibration.roundings import CalibratedRounding
from moeconv.conversion.calibration.samples import Calibration
from moeconv.conversion.execution.executor import Executor, Results
from moeconv.conversion.execution.layer_feed import LayerFeed
from moeconv.conversion.execution.layer_journal import LayerRecord, SavedOutput
from moeconv.conversion.planning.work import ExpertsWork
from moeconv.errors import Malformed
from moeconv.models.families.structure import Layer, MlpSpec
from moeconv.models.kv_cache import CachedAttention
from moeconv.models.rescaling import Rescaling, encode_steps
from moeconv.models.runner.experts import StreamedExperts
from moeconv.models.runner.rehearsal import Rehearsal
from moeconv.models.runner.routed import Routed
from moeconv.models.runner.runner import LayerOutput, Runner, hidden_states_of
from moeconv.report import Coverage
from moeconv.storage.header import FLOAT_DTYPES
from moeconv.storage.output import json_bytes
from moeconv.storage.side_files import RESCALING
from moeconv.verification.checks.weights import require_finite

# A fit keeps the Hessians of one group of experts at a time. The size is fixed, so that --max-memory changes no byte.
_GROUP_BYTES = {"cpu": 32 * 2**20, "cuda": 256 * 2**20}


class Calibrator:
    def __init__(self, calibration: Calibration, executor: Executor) -> None:
        self._calibration = calibration
        self._model = executor.worker.plan.model
        self._device = executor.worker.device
        self._progress = executor.progress
        self._fitted_works = calibration.fitted_works(executor.worker.plan)
        self._measures_kv_cache = executor.worker.plan.measures_kv_cache
        self._feed = LayerFeed(executor, self._fitted_works)
        self._layers = {layer.index: layer for layer in self._model.layers if not layer.is_mtp}
        self._unquantized_experts = StreamedExperts(self._model, self._device, self._see_experts_input)
        self._rehearsal = Rehearsal(self._model, self._device)
        # A model may run a layer several times. Each visit is measured, and the last one fits and finishes the layer.
        self._visits_left = Counter(self._rehearsal.visits)
        self._open_records: dict[int, LayerRecord] = {}
        self._resumed_output: SavedOutput | None = None
        # Both belong to the layer that is running.
        self._record = LayerRecord()
        self._observers: list[Observer] = []

    def run(self) -> Results:
        """Run the text through the model. When this returns, the executor has written the whole plan."""
        token_ids = self._calibration.token_ids
        if self._calibration.generated_samples:
            token_ids = torch.cat([token_ids, self._feed.generated_samples(self._generate_samples)])
        if self._fitted_works:
            token_ids = torch.cat([token_ids, token_ids])
        self._resumed_output = self._feed.resume(self._rehearsal.can_resume_after)

        cache_input = self._see_cache_input if self._measures_kv_cache else None
        runner = Runner(self._model, self._device, self._run_experts, self._see_linear_input, cache_input=cache_input)
        runner.wrap_layer = self._run_layer
        with self._feed.running([self._layers[index] for index in self._rehearsal.visits]):
            runner.hidden_states(token_ids)
        return self._feed.results()

    def coverage(self) -> Coverage:
        calibration = self._calibration
        return Coverage(
            text=calibration.text_name,
            tokens=calibration.token_ids.numel(),
            generated_tokens=calibration.generated_samples * calibration.token_ids.shape[1],
            headroom=HEADROOM,
            expert_tokens={
                module: counts for record in self._feed.records for module, counts in record.tokens_per_expert.items()
            },
            text_digest=calibration.text_digest,
        )

    def documents(self) -> dict[str, bytes]:
        """Return the files that calibration adds to the output, by name."""
        steps = {module: text for record in self._feed.records for module, text in record.rescaling.items()}
        if not steps:
            return {}
        source_rescaling = Rescaling(self._model.checkpoint.files)
        routed = [mlp for _, mlp in self._model.routed]
        return {RESCALING: json_bytes(source_rescaling.followed_by(steps, routed))}

    def _generate_samples(self) -> Tensor:
        calibration = self._calibration
        self._progress.notice(
            f"The model first writes {calibration.generated_samples} samples of its own. "
            "Pass --generated-samples 0 to skip that."
        )
        return generate_samples(
            self._model,
            calibration.tokenizer,
            self._device,
            samples=calibration.generated_samples,
            length=calibration.token_ids.shape[1],
            progress=self._progress,
        )

    def _run_layer(self, index: int, hidden_states: Tensor, forward: Callable[[], LayerOutput]) -> LayerOutput:
        if self._resumed_output is not None and index < len(self._feed.records):
            return self._resumed_output.like(hidden_states)  # only that of the last finished layer is used
        self._resumed_output = None
        layer = self._layers[index]
        self._visits_left[index] -= 1
        self._record = self._open_records.setdefault(index, LayerRecord())
        self._observers = [observer_class(self._record) for observer_class in OBSERVERS]
        with self._feed.reading(layer):
            output = forward()
            if not hidden_states_of(output).isfinite().all():
                self._raise_for_overflow(layer)
        self._observers = []
        if not self._visits_left[index]:
            self._feed.finish_layer(layer, self._open_records.pop(index), SavedOutput.of(output))
        return output

    def _raise_for_overflow(self, layer: Layer) -> None:
        """Name the weight that is not finite, if there is one, and otherwise the layer."""
        all_layers = tuple(f"{other.name}." for other in self._model.layers)
        for name, weight in self._model.weights.items():
            if "values" in weight.parts and weight.parts["values"].dtype not in FLOAT_DTYPES:
                continue
            is_embedding = "embed" in name and not name.startswith(all_layers)
            if name.startswith(f"{layer.name}.") or (layer.index == 0 and is_embedding):
                require_finite(self._model.require(name, ""), name)
        raise Malformed(
            "not-finite", layer.name, f"{layer.name} gives NaN or infinite activations. Check that the source runs."
        )

    def _see_linear_input(self, weight_name: str, values: Tensor) -> Tensor:
        for observer in self._observers:
            observer.see_linear_input(weight_name.removesuffix(".weight"), values)
        return values

    def _see_cache_input(self, attention: CachedAttention, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        for observer in self._observers:
            observer.see_cache_input(attention, keys, values)
        return keys, values

    def _see_experts_input(self, mlp: MlpSpec, is_down: bool, values: Tensor) -> Tensor:
        for observer in self._observers:
            observer.see_experts_input(mlp, "down" if is_down else "up", values)
        return values

    def _run_experts(self, routed: Routed) -> Tensor:
        mlp = routed.layer.routed
        assert mlp is not None
        # Where the batch holds the text twice, the half that goes through the quantized model counts.
        first_counted = len(routed.ids) // 2 if self._fitted_works else 0
        for observer in self._observers:
            observer.see_routing(mlp, routed.chosen[first_counted:])

        work = self._fitted_works.get(mlp.module)
        method = self._calibration.method
        is_last_visit = not self._visits_left[routed.layer.index]
        # Inputs that are not finite cannot be fitted. They spoil the layer's output, which is then explained.
        if work is None or method is None or not is_last_visit or not routed.tokens.isfinite().all():
            return self._unquantized_experts(routed)
        return self._fit_experts(work, method, routed)

    def _fit_experts(self, work: ExpertsWork, method: CalibratedRounding, routed: Routed) -> Tensor:
        assert work.format is not None
        half = len(routed.tokens) // 2
        fit = LayerFit(
            original=routed.part(slice(half)),
            quantized=routed.part(slice(half, None)),
            mlp=work.spec,
            fmt=work.format,
            method=method,
            may_rescale=self._rehearsal.visits.count(routed.layer.index) == 1,
        )
        expert_ranges = work.spec.groups(_GROUP_BYTES[self._device.type])
        source_groups = [self._feed.load_group(work, expert_range) for expert_range in expert_ranges]
        groups = fit.fit(source_groups, self._rehearsal.residual_gains.get(routed.layer.index))

        self._see_experts_input(work.spec, is_down=False, values=routed.tokens)
        self._see_experts_input(work.spec, is_down=True, values=torch.tensor(fit.down_input_amax))
        self._feed.write_fitted(work, groups, self._record)
        steps = [group.source.rescaling_steps for group in groups if group.source.rescaling_steps is not None]
        if steps:
            self._record.rescaling[work.module] = encode_steps(torch.cat(steps))
        return torch.cat([fit.original_output, fit.quantized_output])
