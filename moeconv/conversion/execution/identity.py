"""Everything that decides a job's bytes and checks. Unfinished work is resumed only under an equal identity."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from moeconv.models.families.family import STANDARD, Family
from moeconv.models.families.registry import is_built_in
from moeconv.storage.checkpoint import CONFIG, Checkpoint
from moeconv.storage.output import digest
from moeconv.version import __version__

if TYPE_CHECKING:
    from moeconv.conversion.execution.job import Job

_V1_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|pkl|gguf|h5|msgpack|onnx|npz)(\.index\.json)?$", re.I)
_V1_NOT_COPIED = {
    CONFIG,
    "hf_quant_config.json",
    "quantization_config.json",
    "quantize_config.json",
    "recipe.yaml",
    "params.json",
    "moeconv-report.json",
    "moeconv-report.html",
    "moeconv-eval.json",
    "moeconv-unpack.json",
    "moeconv-recipe.toml",
}


@dataclass(frozen=True)
class Identity:
    checkpoint: Checkpoint
    digests: dict[str, str]  # under the names by which a change is reported
    # The digest of the recipe in a release that had no table for this family, if that wrote the same bytes.
    recipe_without_table: str | None = None

    @classmethod
    def of(cls, job: Job) -> Identity:
        """Journals of released versions hold these digests, so what goes into each of them must stay as it is."""
        plan = job.plan
        checkpoint = plan.model.checkpoint
        recipe = rounding = backend = calibration = None
        if job.quantization:
            recipe = job.quantization.recipe.settings()
            if not plan.power_of_two:  # saying no and leaving the option out give the same bytes here
                recipe.pop("power_of_two_scales", None)
            rounding = job.quantization.rounding
            backend = job.quantization.quantizer.backend_name
            if job.quantization.calibration:
                calibration = job.quantization.calibration.identity()
        validation = job.kernel_check.identity if job.kernel_check else None
        headers = [shard.header for shard in plan.shards.shards]

        def recipe_digest(family: Family) -> str:
            return digest(recipe, rounding, family.resume_key(), *plan.configs.values(), *headers)

        digests = {
            "version": __version__,
            "source": digest(checkpoint.files.stamps.identity(checkpoint.shards), checkpoint.config),
            "recipe": recipe_digest(plan.model.family),
            "calibration": digest(calibration),
            "device or validation": digest(job.resources.device_type, backend, validation),
        }
        # A table changes no name without changing the headers. It changes values only through the function and the
        # norms, from which input scales and calibration follow.
        depends_on_table = calibration is not None or any(work.stores_input_scales for work in plan.works)
        if depends_on_table or not is_built_in(plan.model.family):
            return cls(checkpoint, digests)
        return cls(checkpoint, digests, recipe_without_table=recipe_digest(STANDARD))

    def fingerprint(self, side_files: list[str]) -> str:
        """Digest all that a finished output depends on, which includes the files that are only copied."""
        return digest(self.digests, side_files, self.checkpoint.files.stamps.identity(side_files))

    def changes_since(self, earlier: dict[str, Any]) -> list[str]:
        """Name what differs from the digests that an earlier run's journal holds."""
        changes = [name for name, value in self.digests.items() if earlier.get(name) != value]
        if "source" in changes and earlier.get("source") == _version_1_source(self.checkpoint):
            changes.remove("source")
        if "recipe" in changes and self.recipe_without_table and earlier.get("recipe") == self.recipe_without_table:
            changes.remove("recipe")
        return changes


def _version_1_source(checkpoint: Checkpoint) -> str:
    """A journal of version 1 knew its source by the size and time of the shards and of nearly every other file."""
    files = checkpoint.files
    if files.revision:
        return digest(files.revision, checkpoint.config)
    other_models = {name.partition("/")[0] for name in files.sizes if "/" in name and _V1_WEIGHTS.search(name)}

    def was_counted(name: str) -> bool:
        if name in checkpoint.shards:
            return True
        return not (name in _V1_NOT_COPIED or _V1_WEIGHTS.search(name) or name.partition("/")[0] in other_models)

    stamps = [(name, size, files.modified(name)) for name, size in files.sizes.items() if was_counted(name)]
    return digest(stamps, checkpoint.config)
