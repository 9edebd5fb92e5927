"""Continues a batch of prompts. Each new token is one pass over the weights, so batches should be large."""

from collections.abc import Callable
from inspect import signature

import torch
from torch import Tensor

from moeconv.models.runner.runner import Runner


def generate(
    runner: Runner,
    prompts: list[list[int]],
    steps: int,
    choose: Callable[[Tensor], Tensor],
    is_done: Callable[[list[list[int]]], bool] = lambda _: False,
) -> list[list[int]]:
    """Each prompt's new tokens. `choose` turns logits `[B, V]` into ids `[B]`."""
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts], device=runner.device)
    mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=runner.device)
    continuations: list[list[int]] = [[] for _ in prompts]
    # transformers is renaming this argument.
    cache_name = "cache" if "cache" in signature(runner.module.forward).parameters else "past_key_values"
    cache = None
    for _ in range(steps):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = runner.hidden_states(
            ids, attention_mask=mask, position_ids=positions, use_cache=True, **{cache_name: cache}
        )
        cache = output[cache_name]
        ids = choose(runner.logits(output.last_hidden_state[:, -1]))[:, None].to(runner.device)
        mask = torch.cat([mask, torch.ones_like(ids)], 1)
        for continuation, token in zip(continuations, ids[:, 0].tolist(), strict=True):
            continuation.append(token)
        if is_done(continuations):
            break
    return continuations
