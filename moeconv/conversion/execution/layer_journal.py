"""What the journal holds of a calibration, so that it can resume after its last finished layer."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from moeconv.conversion.outcome import GroupOutcome, Outcome
from moeconv.storage.journal import Entry, Journal
from moeconv.storage.spans import Span, Written
from moeconv.storage.tensors import CPU
from moeconv.storage.transfer import read_bytes, write_bytes

# These keys are in the journals of released versions, so they must stay.
_GENERATED_SAMPLES_KEY = "own text"
_LAYER_KEY = "layer {}"
_HIDDEN_STATES_KEY = "stream {}"


@dataclass
class LayerRecord:
    """What calibration found in one layer. Every dict is by module."""

    input_amax: dict[str, float] = field(default_factory=dict)
    tokens_per_expert: dict[str, list[int]] = field(default_factory=dict)
    outcomes: dict[str, list[GroupOutcome]] = field(default_factory=dict)  # of the fitted experts
    rescaling: dict[str, str] = field(default_factory=dict)  # as `encode_steps` gives it
    written: list[Written] = field(default_factory=list)  # the fitted experts' bytes

    def to_entry(self) -> Entry:
        """Return the form that journals store. Its keys must stay, whatever the fields are called."""
        groups = {
            module: [[group.expert_count, group.outcome.to_journal()] for group in outcomes]
            for module, outcomes in self.outcomes.items()
        }
        stored = {
            "amax": self.input_amax,
            "coverage": self.tokens_per_expert,
            "groups": groups,
            "steps": self.rescaling,
        }
        return Entry(self.written, stored)

    @classmethod
    def from_entry(cls, entry: Entry) -> Self:
        stored: dict[str, Any] = entry.result
        outcomes = {
            module: [GroupOutcome(count, Outcome.from_journal(outcome)) for count, outcome in groups]
            for module, groups in stored["groups"].items()
        }
        return cls(
            input_amax=stored["amax"],
            tokens_per_expert=stored["coverage"],
            outcomes=outcomes,
            rescaling=stored["steps"],
            written=entry.written,
        )


@dataclass(frozen=True)
class SavedOutput:
    """A layer's output, in the form that the journal keeps."""

    hidden_states: Tensor  # of any shape
    # If the layer returns a tuple, the rest of it, such as the tokens that its attention chose for later layers too.
    handed_on: list[Tensor | None] | None = None

    @classmethod
    def of(cls, output: Tensor | tuple[Any, ...]) -> Self:
        if isinstance(output, Tensor):
            return cls(output)
        return cls(output[0], [item if isinstance(item, Tensor) else None for item in output[1:]])

    def like(self, layer_input: Tensor) -> Tensor | tuple[Any, ...]:
        """Return it as the layer did, given any hidden states of the same shape and device."""
        hidden_states = self.hidden_states.to(layer_input.device).view_as(layer_input)
        if self.handed_on is None:
            return hidden_states
        return hidden_states, *(None if item is None else item.to(layer_input.device) for item in self.handed_on)


@dataclass(frozen=True)
class LayerJournal:
    journal: Journal
    earlier: dict[str, Entry]
    staging_folder: Path

    def saved_samples(self) -> Tensor | None:
        """Return the token ids `[samples, length]` that an earlier run generated, if one did."""
        entry = self.earlier.get(_GENERATED_SAMPLES_KEY)
        return None if entry is None else torch.tensor(entry.result)

    def save_samples(self, token_ids: Tensor) -> None:
        self.journal.record(_GENERATED_SAMPLES_KEY, Entry([], token_ids.tolist()))

    def saved_layers(self) -> tuple[list[LayerRecord], SavedOutput | None]:
        """Return the records of the layers that need not run again, and the last one's output.

        A layer counts if its output was saved, and if it and all layers before it are intact.
        """
        records: list[LayerRecord] = []
        while entry := self._intact_entry(_LAYER_KEY.format(len(records))):
            records.append(LayerRecord.from_entry(entry))
        while records:
            entry = self._intact_entry(_HIDDEN_STATES_KEY.format(len(records) - 1))
            if entry:
                return records, self._read_output(entry)
            records.pop()
        return [], None

    def save_layer(self, index: int, record: LayerRecord, output: SavedOutput) -> None:
        name = f".stream-{index % 2}"  # two files take turns, so that a kill leaves one of them whole
        (self.staging_folder / name).touch()
        written: list[Written] = []
        offset = 0
        for tensor in (output.hidden_states, *(output.handed_on or ())):
            if tensor is not None:
                data = tensor.contiguous().view(-1).view(torch.uint8)
                written += write_bytes(self.staging_folder, [Span(name, offset, len(data))], data)
                offset += len(data)
        layout = None
        if output.handed_on is not None:
            layout = [None if item is None else [str(item.dtype), list(item.shape)] for item in output.handed_on]
        self.journal.record(_LAYER_KEY.format(index), record.to_entry())
        self.journal.record(_HIDDEN_STATES_KEY.format(index), Entry(written, layout))
        self.journal.flush()

    def _read_output(self, entry: Entry) -> SavedOutput:
        """The hidden states come first, in float32. The entry's result gives the dtype and shape of what follows."""
        data = read_bytes(self.staging_folder, [written.span for written in entry.written], CPU)
        if entry.result is None:
            return SavedOutput(data.view(torch.float32))
        handed_on: list[Tensor | None] = []
        for item in reversed(entry.result):
            if item is None:
                handed_on.insert(0, None)
                continue
            dtype, shape = getattr(torch, item[0].removeprefix("torch.")), item[1]
            start = len(data) - math.prod(shape) * dtype.itemsize
            handed_on.insert(0, data[start:].clone().view(dtype).view(shape))
            data = data[:start]
        return SavedOutput(data.view(torch.float32), handed_on)

    def _intact_entry(self, key: str) -> Entry | None:
        entry = self.earlier.get(key)
        if entry is not None and entry.is_intact(self.staging_folder):
            return entry
        return None
