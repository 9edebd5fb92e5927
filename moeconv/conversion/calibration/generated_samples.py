"""Samples that the model writes itself, from openings of many kinds. One corpus alone would overfit the experts."""

import math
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

# Each token is a pass over the weights, so a sample is made of many short passages and not of one long one.
_PASSAGE_TOKENS = 64
_OPENING_TOKENS = 6


def generate_samples(
    model: Model, tokenizer: Any, device: torch.device, *, samples: int, length: int, progress: Progress
) -> Tensor:
    """Return token ids `[samples, length]`, which are the same on every run."""
    openings = schema.read_toml(Path(__file__).with_name("openings.toml"))["openings"]
    passage_tokens = min(_PASSAGE_TOKENS, length)
    passage_count = math.ceil(samples * length / passage_tokens)
    prompts = [
        tokenizer(opening.rstrip(" ")).input_ids[:_OPENING_TOKENS] for opening in islice(cycle(openings), passage_count)
    ]
    generator = torch.Generator().manual_seed(0)
    special_ids = list(tokenizer.all_special_ids)
    progress.start(passage_tokens * model.checkpoint.nbytes)

    def draw_tokens(logits: Tensor) -> Tensor:
        logits[:, special_ids] = -torch.inf
        logits[:, len(tokenizer) :] = -torch.inf  # the padding of the vocabulary
        progress.advance(model.checkpoint.nbytes)
        cumulative = logits.softmax(-1).nan_to_num_(0.0).cumsum_(-1)
        draws = torch.rand(len(logits), 1, generator=generator).to(logits.device) * cumulative[:, -1:]
        return torch.searchsorted(cumulative, draws)[:, 0]

    runner = Runner(model, device, StreamedExperts(model, device))
    continuations = generate(runner, prompts, passage_tokens, draw_tokens)
    token_ids = []
    for prompt, continuation in zip(prompts, continuations, strict=True):
        token_ids += [*prompt, *continuation][:passage_tokens]
    return torch.tensor(token_ids[: samples * length]).view(samples, length)
