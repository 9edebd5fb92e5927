"""Turns the user's text into the samples that calibration runs through the model."""

import hashlib
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from moeconv.conversion.calibration.roundings import ROUNDING_METHODS, CalibratedRounding
from moeconv.conversion.options import CalibrationOptions
from moeconv.conversion.planning.plan import Plan
from moeconv.conversion.planning.work import ExpertsWork
from moeconv.errors import MoeconvError
from moeconv.models.model import Model
from moeconv.models.runner.runner import DIFFUSION_NOTICE, runnable_kind
from moeconv.models.runner.texts import load_tokenizer, require_known_tokens, token_rows
from moeconv.paths import typed_path
from moeconv.progress import Progress

DEFAULT_SAMPLES = 32
DEFAULT_SEQUENCE_LENGTH = 512
_LARGEST_MODEL_TO_GENERATE = 100e9  # bytes; generating reads the whole model 64 times


@dataclass(frozen=True)
class Calibration:
    """The tokenized text, and what is to be done with it."""

    text_name: str
    text_digest: str | None  # None for a data set
    tokenizer: Any
    token_ids: Tensor  # [samples, length]
    rounding: str
    generated_samples: int

    @property
    def method(self) -> CalibratedRounding | None:
        """The rounding that fits the experts, or None if the text only measures input scales."""
        return ROUNDING_METHODS.get(self.rounding)

    def fitted_works(self, plan: Plan) -> dict[str, ExpertsWork]:
        """Return, by module, the experts that calibration will quantize itself."""
        if self.method is None:
            return {}
        fittable = [experts for work in plan.works for experts in work.fittable_experts()]
        # No text reaches a second set of experts, which takes the tokens of images.
        return {experts.module: experts for experts in fittable if experts.spec.stored_under is None}

    def is_used_by(self, plan: Plan) -> bool:
        stores_scales = plan.measures_kv_cache or any(work.stores_input_scales for work in plan.works)
        return stores_scales or bool(self.fitted_works(plan))

    def identity(self) -> tuple[object, ...]:
        """Return what decides the output's bytes. Journals hold a digest of this, so its form must stay."""
        return self.token_ids.tolist(), self.rounding, self.generated_samples


def load_calibration(model: Model, options: CalibrationOptions, rounding: str, progress: Progress) -> Calibration:
    """Read and tokenize the text, and decide how many samples the model generates beside it."""
    text = str(options.text)
    samples = DEFAULT_SAMPLES if options.samples is None else options.samples
    length = DEFAULT_SEQUENCE_LENGTH if options.sequence_length is None else options.sequence_length
    length = min(length, model.config.count("max_position_embeddings") or length)

    kind = runnable_kind(model)
    if kind == "diffusion":
        progress.notice(DIFFUSION_NOTICE)
    if options.generated_samples and kind != "causal":
        raise MoeconvError("This model does not write text token by token. Leave out --generated-samples.")

    tokenizer = load_tokenizer(model, options.trust_remote_code)
    token_ids = token_rows(text, tokenizer, samples, length)
    require_known_tokens(token_ids, model)
    if len(token_ids) < samples:
        progress.notice(f"{text} gives only {len(token_ids)} samples of {token_ids.shape[1]} tokens, not {samples}.")

    generated_samples = options.generated_samples
    if generated_samples is None:
        generated_samples = _default_generated_samples(model, token_ids, rounding) if kind == "causal" else 0
    text_name = text
    text_digest = None
    path = typed_path(text)
    if path.is_file():
        text_name = path.name
        with path.open("rb") as file:
            text_digest = hashlib.file_digest(file, "sha256").hexdigest()
    return Calibration(
        text_name=text_name,
        text_digest=text_digest,
        tokenizer=tokenizer,
        token_ids=token_ids,
        rounding=rounding,
        generated_samples=generated_samples,
    )


def _default_generated_samples(model: Model, token_ids: Tensor, rounding: str) -> int:
    """Generate as many tokens as the text has, but no more than a text of the default size has."""
    if rounding not in ROUNDING_METHODS or model.checkpoint.nbytes > _LARGEST_MODEL_TO_GENERATE:
        return 0
    samples, length = token_ids.shape
    return min(samples, max(DEFAULT_SAMPLES * DEFAULT_SEQUENCE_LENGTH // length, 1))
