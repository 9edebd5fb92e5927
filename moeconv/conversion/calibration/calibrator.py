"""Takes text through the model a layer at a time. It measures every input, and writes the experts that it fits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moeconv.conversion.calibration.fitting import Group, LayerFit
from moeconv.conversion.calibration.generated_samples import generate_samples
from moeconv.conversion.execution.outcome import MEASURED, Outcome, errors_of
from moeconv.conversion.execution.worker import Worker, describing
from moeconv.conversion.planning.work import ExpertsWork
from moeconv.errors import Malformed
from moeconv.models.families.structure import Layer, MlpSpec
from moeconv.models.rescaling import Rescaling, encode_steps
from moeconv.models.runner.experts import StreamedExperts
from moeconv.models.runner.runner import Routed, Runner
from moeconv.numerics.rounding import CALIBRATED_ROUNDINGS
from moeconv.numerics.tensor import dequantize
from moeconv.progress import Progress
from moeconv.report import Coverage, Report
from moeconv.storage.journal import Entry, Journal
from moeconv.storage.output import json_bytes
from moeconv.storage.side_files import RESCALING
from moeconv.storage.tensors import CPU
from moeconv.storage.transfer import Span, Written, read_bytes, write_bytes
from moeconv.verification.checks.weights import check_fitted_weights, require_finite

HEADROOM = 2.0  # over the largest input that was seen
_GROUP_BYTES = {"cpu": 32 * 2**20, "cuda": 256 * 2**20}  # second moments are kept for one group at a time
_OWN_TEXT = "own text"


@dataclass(frozen=True)
class Calibration:
    text: str
    tokenizer: Any
    rows: Tensor
    rounding: str
    generated_samples: int = 0
    text_digest: str | None = None

    def identity(self) -> tuple[object, ...]:
        return self.rows.tolist(), self.rounding, self.generated_samples


class Calibrator:
    def __init__(
        self, calibration: Calibration, worker: Worker, journal: Journal, earlier: dict[str, Entry], progress: Progress
    ) -> None:
        self._calibration, self._worker, self._journal, self._earlier, self._progress = (
            calibration,
            worker,
            journal,
            earlier,
            progress,
        )
        self._model = worker.plan.model
        works = (
            work for work in worker.plan.works if isinstance(work, ExpertsWork) and work.source.spec.role == "routed"
        )
        fits = calibration.rounding in CALIBRATED_ROUNDINGS
        self._works = {
            work.source.spec.module: work
            for work in works
            if fits and work.target.format and work.target.format.search and not work.layer.is_mtp
        }
        self._plain = StreamedExperts(self._model, worker.device, self._watch_experts)
        # By layer: what the journal holds of it. Keys are amax, coverage, groups and steps, each by module.
        self._layers: list[dict[str, Any]] = []
        self._written: list[Written] = []
        self._restored: Tensor | None = None
        self._resumed = 0

    def run(self) -> dict[str, list[tuple[int, Outcome]]]:
        """Returns the groups that are written, by module. The measured inputs go into the tasks."""
        self._model.checkpoint.files.fetch(self._model.checkpoint.shards)
        if self._worker.zeros:
            self._worker.zeros.check(self._model.checkpoint.shards)
        rows = torch.cat([self._calibration.rows, *([self._own_text()] if self._calibration.generated_samples else [])])
        self._resume()
        runner = Runner(self._model, self._worker.device, self._experts, self._watch)
        runner.wrap_layer = self._layer
        self._progress.start((len(runner.module.layers) - self._resumed) * self._layer_bytes)
        runner.hidden_states(torch.cat([rows, rows]) if self._works else rows)
        self._worker.input_amax.update(self._all("amax"))
        return {
            module: [(count, Outcome(**outcome)) for count, outcome in groups]
            for module, groups in self._all("groups").items()
        }

    def amend(self, report: Report) -> Report:
        given, tokens = self._calibration, self._all("coverage")
        coverage = Coverage(
            given.text,
            given.rows.numel(),
            given.generated_samples * given.rows.shape[1],
            HEADROOM,
            tokens,
            given.text_digest,
        )
        return replace(report, calibration=coverage, files=sorted({*report.files, *self.documents()}))

    def documents(self) -> dict[str, bytes]:
        if not (steps := self._all("steps")):
            return {}
        earlier = Rescaling(self._model.checkpoint.files)
        return {RESCALING: json_bytes(earlier.followed_by(steps, [mlp for _, mlp in self._model.routed]))}

    def _all(self, key: str) -> dict[str, Any]:
        return {module: value for layer in self._layers for module, value in layer[key].items()}

    @property
    def _layer_bytes(self) -> int:
        return self._model.checkpoint.nbytes // len(self._model.layers)

    def _own_text(self) -> Tensor:
        if _OWN_TEXT in self._earlier:
            return torch.tensor(self._earlier[_OWN_TEXT].result)
        given = self._calibration
        self._progress.notice(
            f"The model first writes {given.generated_samples} samples of its own. --generated-samples 0 goes without."
        )
        rows = generate_samples(
            self._model,
            given.tokenizer,
            self._worker.device,
            given.generated_samples,
            given.rows.shape[1],
            self._progress,
        )
        self._journal.record(_OWN_TEXT, Entry([], rows.tolist()))
        return rows

    def _resume(self) -> None:
        """From the last layer whose output was saved, if it and all before it are intact."""
        stage, intact = self._worker.stage, list[dict[str, Any]]()
        while (entry := self._earlier.get(f"layer {len(intact)}")) and entry.is_intact(stage):
            intact.append(entry.result)
        for count in range(len(intact), 0, -1):
            if (saved := self._earlier.get(f"stream {count - 1}")) and saved.is_intact(stage):
                data = read_bytes(stage, [each.span for each in saved.written], CPU)
                self._layers, self._resumed, self._restored = intact[:count], count, data.view(torch.float32)
                return self._progress.notice(f"Resuming the calibration after layer {count - 1}.")

    def _layer(self, index: int, hidden: Tensor, forward: Callable[[], Tensor]) -> Tensor:
        if index < self._resumed:
            return (
                self._restored.to(hidden.device).view_as(hidden)
                if self._restored is not None and index == self._resumed - 1
                else hidden
            )
        self._restored, self._written = None, []
        self._layers.append({"amax": {}, "coverage": {}, "groups": {}, "steps": {}})
        output = forward()
        self._model.checkpoint.files.stamps.require_unchanged(self._model.checkpoint.shards)
        if not output.isfinite().all():
            self._explain_overflow(index)
        stage, name = self._worker.stage, f".stream-{index % 2}"  # two files, so that a kill leaves one whole
        (stage / name).touch()
        saved = write_bytes(stage, [Span(name, 0, output.nbytes)], output.contiguous().view(-1).view(torch.uint8))
        self._journal.record(f"layer {index}", Entry(self._written, self._layers[-1]))
        self._journal.record(f"stream {index}", Entry(saved, None))
        self._journal.flush()
        self._progress.advance(self._layer_bytes)
        return output

    def _explain_overflow(self, index: int) -> None:
        layer = next(each for each in self._model.layers if each.index == index and not each.is_mtp)
        for name in self._model.weights:
            if name.startswith(f"{layer.name}.") or (not index and "embed" in name):
                require_finite(self._model.require(name, ""), name)
        raise Malformed(
            "not-finite", layer.name, f"{layer.name} gives NaN or infinite activations. Check that the source runs."
        )

    def _watch(self, name: str, values: Tensor) -> Tensor:
        amax, module = self._layers[-1]["amax"], name.removesuffix(".weight")
        if values.numel():
            amax[module] = max(amax.get(module, 0.0), HEADROOM * float(values.abs().max()))
        return values

    def _watch_experts(self, mlp: MlpSpec, down: bool, values: Tensor) -> Tensor:
        return self._watch(mlp.modules("down" if down else "up", range(1))[0], values)

    def _experts(self, routed: Routed) -> Tensor:
        mlp, half = routed.layer.routed, len(routed.tokens) // 2
        assert mlp is not None
        original, quantized = routed.part(slice(half)), routed.part(slice(half, None))
        counted = quantized if self._works else routed
        self._layers[-1]["coverage"][mlp.module] = torch.bincount(counted.ids.flatten(), minlength=mlp.count).tolist()
        if (work := self._works.get(mlp.module)) is None or not routed.tokens.isfinite().all():
            return self._plain(routed)

        assert work.target.format is not None
        fit = LayerFit(
            original, quantized, mlp.count, work.target.format, feedback=self._calibration.rounding == "gptq"
        )
        groups = [
            Group(chosen, work.source.load(self._model.folder, chosen, self._worker.device))
            for chosen in mlp.groups(_GROUP_BYTES[self._worker.device.type])
        ]
        for group in groups:
            self._worker.require_decodable(group.source.projections, describing(work, group.chosen))
            for projection, stack in group.source.projections.items():
                for at, matrix in enumerate(dequantize(stack)):
                    require_finite(matrix, describing(work, group.chosen)(projection, at))
        fitted = fit.fit(groups, self._stream_gain(routed.layer))
        self._watch_experts(mlp, False, routed.tokens)
        self._watch_experts(mlp, True, torch.tensor(fit.hidden_amax))
        self._layers[-1]["groups"][mlp.module] = [
            (len(group.chosen), vars(self._write(work, group))) for group in fitted
        ]
        if steps := [group.steps for group in fitted if group.steps is not None]:
            self._layers[-1]["steps"][mlp.module] = encode_steps(torch.cat(steps))
        return torch.cat([fit.original_output, fit.output])

    def _stream_gain(self, layer: Layer) -> float | None:
        """None where a token's output is projected, or is in several rows, before it joins the stream."""
        family, config = self._model.family, self._model.config
        latent = any(f"{layer.name}.{family.block}.{name}.weight" in self._model.weights for name in family.latent)
        return (
            None
            if latent or (family.routing.weighs_input and config.top_k > 1)
            else config.number("residual_multiplier", 1.0)
        )

    def _write(self, work: ExpertsWork, group: Group) -> Outcome:
        worker, original = self._worker, group.original().projections
        assert worker.quantizer is not None and group.fitted is not None
        experts = replace(group.fitted, input_scale=None, down_input_scale=None)
        deviations = check_fitted_weights(
            original, experts.projections, worker.quantizer.backend, describing(work, group.chosen)
        )
        outcome = Outcome(errors_of(deviations, original, experts.projections))
        if work.target.has_input_scales:
            amax = [self._layers[-1]["amax"][work.source.spec.modules(name, range(1))[0]] for name in ("up", "down")]
            outcome = replace(outcome, input_amax=amax, input_origin=MEASURED)
        checked, pieces = worker.finish(work, group.chosen, experts, outcome)
        self._written += worker.write(pieces)
        return checked or outcome
