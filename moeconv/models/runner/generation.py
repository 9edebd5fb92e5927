"""Continues a batch of prompts. Each new token is one pass over the weights, so batches should be large."""

from collections.abc import Callable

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
    """Return up to `steps` new tokens for each prompt.

    `choose` turns logits `[B, V]` into token ids `[B]`. After each step, `is_done` sees all prompts' new tokens
    so far, and may end the whole batch.
    """
    ids, mask = _padded_on_the_left(prompts, runner.device)
    continuations: list[list[int]] = [[] for _ in prompts]
    cache = None
    for _ in range(steps):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = runner.hidden_states(
            ids, attention_mask=mask, position_ids=positions, use_cache=True, **{runner.cache_name: cache}
        )
        cache = output[runner.cache_name]
        logits = runner.logits(output.last_hidden_state[:, -1])
        ids = choose(logits)[:, None].to(runner.device)
        mask = torch.cat([mask, torch.ones_like(ids)], 1)
        for continuation, token in zip(continuations, ids[:, 0].tolist(), strict=True):
            continuation.append(token)
        if is_done(continuations):
            break
    return continuations


def _padded_on_the_left(prompts: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the token ids and the attention mask, both `[B, longest prompt]`."""
    longest = max(len(prompt) for prompt in prompts)
    ids, mask = [], []
    for prompt in prompts:
        padding = [0] * (longest - len(prompt))
        ids.append(padding + prompt)
        mask.append(padding + [1] * len(prompt))
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)
