"""The records into which the commands sort their keywords.

A record refuses values that contradict each other when it is made. Its `notices` name the options that are allowed but
change nothing in this run.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from moeconv import schema
from moeconv.errors import MoeconvError
from moeconv.kernels.choice import KernelChoice, packing_choice
from moeconv.numerics.devices import choose_device, device_type_for_planning
from moeconv.paths import typed_path
from moeconv.verification.checks.kernel_check import VALIDATIONS, KernelCheck

if TYPE_CHECKING:
    import torch

    from moeconv.models.model import Model
    from moeconv.progress import Progress

Validation = Literal["auto", "kernel", "weights"]


@dataclass(frozen=True)
class OutputOptions:
    """Where the output goes, and what it holds beside the weights."""

    folder: str | Path | None = None
    overwrite: bool = False
    max_shard_size: int | str | None = None
    include: str | Sequence[str] = ()
    dry_run: bool = False

    def folder_for(self, model: Model, suffix: str) -> Path:
        """Return the folder that the user named, or else one here that is named after the model."""
        if self.folder:
            return typed_path(self.folder)
        return Path(f"{model.checkpoint.files.name}-{suffix}")

    def recorded_flags(self) -> dict[str, object]:
        """Return the options with which a recorded command ends."""
        return {"include": self.include, "max_shard_size": self.max_shard_size, "output": self.folder}


@dataclass(frozen=True)
class Resources:
    """What a job may use of the machine."""

    device: torch.device | Literal["cpu"] = "cpu"  # a string, so that a dry run on a CPU needs no torch
    max_memory: int | str | None = None
    keep_source: bool = True

    @property
    def device_type(self) -> str:
        return str(self.device).partition(":")[0]

    def notices(self, model: Model) -> list[str]:
        if not self.keep_source and typed_path(model.checkpoint.files.label).is_dir():
            return ["--no-keep-source has no effect on a folder, because moeconv never changes a source."]
        return []


def job_device(
    name: str | None, backend: str | None = None, local_rank: int | None = None
) -> torch.device | Literal["cpu"]:
    """Choose a job's device. This imports torch only if the device may be a GPU."""
    if device_type_for_planning(name, backend) == "cpu":
        return "cpu"
    return choose_device(name, backend, local_rank)


@dataclass(frozen=True)
class KernelOptions:
    """The kernel that checks the experts, and whether they are written in its layout."""

    validate: str | None = None
    kernel: str | None = None
    arch: str | None = None
    packed: bool = False

    def __post_init__(self) -> None:
        self.validation()

    def validation(self) -> str:
        return schema.choose(self.validate or "auto", VALIDATIONS, "The validation")

    def choice(self, resources: Resources) -> KernelChoice:
        if self.packed:
            return packing_choice(self.kernel, self.arch, resources.device)
        return KernelChoice.parse(self.kernel, self.arch)

    def kernel_check(self, resources: Resources, progress: Progress) -> KernelCheck:
        return KernelCheck(self.validation(), resources.device, self.choice(resources), progress)

    def notices(self) -> list[str]:
        if self.packed or self.validation() != "weights":
            return []
        flags = _flags_that_are_set(kernel=self.kernel, arch=self.arch)
        return [f"{flag} has no effect with --validate weights, unless the output is --packed." for flag in flags]


@dataclass(frozen=True)
class CalibrationOptions:
    """The text, how much of it to use, and what to measure with it."""

    text: str | Path | None = None
    samples: int | None = None
    sequence_length: int | None = None
    generated_samples: int | None = None
    target_bits: float | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        needing_text = {
            "--samples": self.samples,
            "--sequence-length": self.sequence_length,
            "--generated-samples": self.generated_samples,
            "--target-bits": self.target_bits,
        }
        for flag, value in needing_text.items():
            if value is not None:
                self.require_text(flag)
        if self.generated_samples is not None and self.generated_samples < 0:
            raise MoeconvError("--generated-samples is negative. Give 0 or more.")

    @property
    def has_text(self) -> bool:
        return self.text is not None

    def require_text(self, subject: str) -> None:
        if not self.has_text:
            raise MoeconvError(f"{subject} needs text. Pass --calibration FILE.")

    def notices(self, dry_run: bool) -> list[str]:
        if self.target_bits is not None and dry_run:
            return [
                "--target-bits has no effect in a dry run, which measures no layer. The sizes are those without it."
            ]
        if self.trust_remote_code and not self.has_text:
            return ["--trust-remote-code has no effect without --calibration, which alone loads the tokenizer."]
        return []


@dataclass(frozen=True)
class PushOptions:
    """The repository to which the output is uploaded. Without one, the methods that act do nothing.

    They import the publishing package themselves, because it imports torch and the Hub's client.
    """

    repo_id: str | None = None
    private: bool = False
    base_model: str | None = None
    force: bool = False

    def notices(self) -> list[str]:
        if self.repo_id:
            return []
        flags = _flags_that_are_set(private=self.private, base_model=self.base_model, force=self.force)
        return [f"{flag} has no effect without --push." for flag in flags]

    def check_before_converting(self, source: Model) -> None:
        if self.repo_id:
            from moeconv.publishing.api import check_before_converting

            check_before_converting(
                self.repo_id, source, private=self.private, base_model=self.base_model, force=self.force
            )

    def create_repository(self) -> None:
        """Only creating the repository shows that the token may, so this comes before the long work."""
        if self.repo_id:
            from moeconv.publishing.upload import Destination

            Destination(self.repo_id, self.private).prepare()

    def upload(
        self, folder: Path, *, family: str | Path | None, device: str, include: str | Sequence[str], progress: Progress
    ) -> str | None:
        """Verify and upload the output, and return the commit's URL."""
        if not self.repo_id:
            return None
        from moeconv.publishing.api import push

        publication = push(
            folder,
            self.repo_id,
            private=self.private,
            base_model=self.base_model,
            force=self.force,
            family=family,
            device=device,
            include=include,
            progress=progress,
        )
        return publication.commit


def _flags_that_are_set(**options: object) -> list[str]:
    return [f"--{name.replace('_', '-')}" for name, value in options.items() if value]
