"""Text that the model writes itself, from openings of many kinds. One corpus alone leaves experts fitted to it."""

from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moeconv import schema
from moeconv.models.model import Model
from moeconv.models.runner.experts import StreamedExperts
from moeconv.models.runner.generation import generate
from moeconv.models.runner.runner import Runner
from moeconv.progress import Progress

STEPS = 64  # each is a pass over the weights, so there are many short passages and not a few long ones


def generate_samples(
    model: Model, tokenizer: Any, device: torch.device, rows: int, length: int, progress: Progress
) -> Tensor:
    """`[rows, length]` token ids, the same on every run."""
    openings = schema.read_toml(Path(__file__).with_name("openings.toml"))["openings"]
    steps = min(STEPS, length)
    prompts = [
        tokenizer(text.rstrip(" ")).input_ids[:6] for text in islice(cycle(openings), -(-rows * length // steps))
    ]
    generator, special = torch.Generator().manual_seed(0), list(tokenizer.all_special_ids)
    progress.start(steps * model.checkpoint.nbytes)

    def sample(logits: Tensor) -> Tensor:
        logits[:, special] = logits[:, len(tokenizer) :] = -torch.inf
        progress.advance(model.checkpoint.nbytes)
        cumulative = logits.softmax(-1).nan_to_num_(0.0).cumsum_(-1)
        draws = torch.rand(len(logits), 1, generator=generator).to(logits.device) * cumulative[:, -1:]
        return torch.searchsorted(cumulative, draws)[:, 0]

    continuations = generate(Runner(model, device, StreamedExperts(model, device)), prompts, steps, sample)
    ids = [token for prompt, more in zip(prompts, continuations, strict=True) for token in (*prompt, *more)[:steps]]
    return torch.tensor(ids[: rows * length]).view(rows, length)
