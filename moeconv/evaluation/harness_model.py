"""Our runner, as a model that lm-eval can question."""

from collections.abc import Iterator
from typing import Any

import torch
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs

from moeconv.errors import MoeconvError
from moeconv.models.runner.generation import generate
from moeconv.models.runner.runner import Runner
from moeconv.progress import Progress

_BATCH_TOKENS = {"cpu": 16_384, "cuda": 65_536}


class HarnessModel(TemplateLM):
    def __init__(self, runner: Runner, tokenizer: Any, progress: Progress) -> None:
        super().__init__()
        self._runner, self.tokenizer, self._progress = runner, tokenizer, progress
        self._longest = runner.model.config.count("max_position_embeddings") or 4096

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id or 0

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.tokenizer(string, add_special_tokens=add_special_tokens is not False).input_ids

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        # The choices of one question mostly differ in their last token alone, and share a row.
        inputs = [tuple((*context, *ending)[-self._longest - 1 : -1]) for _, context, ending in requests]
        askers: dict[tuple[int, ...], list[int]] = {}
        for index, row in enumerate(inputs):
            askers.setdefault(row, []).append(index)
        results = [(0.0, False)] * len(requests)
        for batch in self._batches(list(askers), 0):
            ids = torch.tensor([[*row, *[0] * (len(batch[0]) - len(row))] for row in batch])
            for row, hidden in zip(batch, self._runner.hidden_states(ids).last_hidden_state, strict=True):
                for index in askers[row]:
                    ending = torch.tensor(requests[index][2])
                    scores = self._runner.logits(hidden[len(row) - len(ending) : len(row)]).log_softmax(-1).cpu()
                    results[index] = (
                        float(scores.gather(1, ending[:, None]).sum()),
                        torch.equal(scores.argmax(1), ending),
                    )
        return results

    def loglikelihood_rolling(self, requests: Any, disable_tqdm: bool = False) -> list[float]:
        raise MoeconvError("This task measures perplexity, and has no score to test. Use --text for that.")

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """Greedily, so that the two models' answers can be paired."""
        answers: dict[tuple[int, ...], list[int]] = {}
        settings = [normalize_gen_kwargs(request.args[1]) for request in requests]
        steps = min(max(each["max_gen_toks"] for each in settings), self._longest // 2)
        stops = [each["until"] for each in settings]
        common = [stop for stop in stops[0] if all(stop in each for each in stops)]
        prompts = [tuple(self.tok_encode(request.args[0])[steps - self._longest :]) for request in requests]
        for batch in self._batches(list(dict.fromkeys(prompts)), steps):
            continuations = generate(
                self._runner, [list(prompt) for prompt in batch], steps, lambda logits: logits.argmax(1),
                lambda so_far: all(self._cut(tokens, common)[1] for tokens in so_far),
            )  # fmt: skip
            answers |= zip(batch, continuations, strict=True)
        return [
            self._cut(answers[prompt][: each["max_gen_toks"]], until)[0]
            for prompt, each, until in zip(prompts, settings, stops, strict=True)
        ]

    def _cut(self, tokens: list[int], stops: list[str]) -> tuple[str, bool]:
        """The text before the first stop, and whether there was one."""
        ended = self.eot_token_id in tokens
        kept = tokens[: tokens.index(self.eot_token_id)] if ended else tokens
        text = self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)
        ends = [text.index(stop) for stop in stops if stop and stop in text]
        return text[: min(ends, default=len(text))], ended or bool(ends)

    def _batches(self, rows: list[tuple[int, ...]], extra: int) -> Iterator[list[tuple[int, ...]]]:
        """The longest first in each. Progress counts a batch as one pass over the weights."""
        batches: list[list[tuple[int, ...]]] = []
        for row in sorted(rows, key=len, reverse=True):
            if (
                not batches
                or (len(batches[-1]) + 1) * (len(batches[-1][0]) + extra) > _BATCH_TOKENS[self._runner.device.type]
            ):
                batches.append([])
            batches[-1].append(row)
        size = self._runner.model.checkpoint.nbytes
        self._progress.start(size * len(batches))
        for batch in batches:
            yield batch
            self._progress.advance(size)
