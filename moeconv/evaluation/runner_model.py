"""moeconv's runner, as a model that lm-eval can question. Importing this needs the `eval` extra."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from torch import Tensor

from moeconv.errors import MoeconvError
from moeconv.models.runner.generation import generate
from moeconv.models.runner.runner import Runner
from moeconv.progress import Progress

_BATCH_TOKENS = {"cpu": 16_384, "cuda": 65_536}
_DEFAULT_CONTEXT_LENGTH = 4096

Row = tuple[int, ...]  # token ids


class RunnerModel(TemplateLM):
    def __init__(self, runner: Runner, tokenizer: Any, progress: Progress) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self._runner = runner
        self._progress = progress
        self._context_length = runner.model.config.count("max_position_embeddings") or _DEFAULT_CONTEXT_LENGTH

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id or 0

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = True
        return self.tokenizer(string, add_special_tokens=add_special_tokens).input_ids

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        """Return each continuation's log-probability after its context, and whether greedy decoding gives it."""
        # The choices of one question mostly differ in their last token alone, and then share a row.
        requests_by_row: dict[Row, list[int]] = defaultdict(list)
        for index, (_key, context, continuation) in enumerate(requests):
            row = (*context, *continuation)[-self._context_length - 1 : -1]
            requests_by_row[row].append(index)

        results = [(0.0, False)] * len(requests)
        for batch in self._batches(list(requests_by_row), new_tokens=0):
            longest = len(batch[0])
            ids = torch.tensor([row + (0,) * (longest - len(row)) for row in batch])
            for row, hidden in zip(batch, self._runner.hidden_states(ids).last_hidden_state, strict=True):
                for index in requests_by_row[row]:
                    _key, _context, continuation = requests[index]
                    results[index] = self._score(hidden[: len(row)], continuation)
        return results

    def loglikelihood_rolling(self, requests: Any, disable_tqdm: bool = False) -> list[float]:
        raise MoeconvError("This task measures perplexity, and has no score to test. Use --text for that.")

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """Decode greedily, so that two models' answers can be paired."""
        all_settings = [normalize_gen_kwargs(request.args[1]) for request in requests]
        steps = min(max(settings["max_gen_toks"] for settings in all_settings), self._context_length // 2)
        longest_prompt = self._context_length - steps
        prompts = [tuple(self.tok_encode(request.args[0])[-longest_prompt:]) for request in requests]
        common_stops = list(set.intersection(*(set(settings["until"]) for settings in all_settings)))

        def all_have_stopped(continuations: list[list[int]]) -> bool:
            return all(self._has_stopped(tokens, common_stops) for tokens in continuations)

        tokens_by_prompt: dict[Row, list[int]] = {}
        for batch in self._batches(list(dict.fromkeys(prompts)), new_tokens=steps):
            continuations = generate(
                self._runner,
                [list(prompt) for prompt in batch],
                steps,
                choose=lambda logits: logits.argmax(1),
                is_done=all_have_stopped,
            )
            tokens_by_prompt.update(zip(batch, continuations, strict=True))

        answers = []
        for prompt, settings in zip(prompts, all_settings, strict=True):
            tokens = tokens_by_prompt[prompt][: settings["max_gen_toks"]]
            answers.append(_before_first_stop(self._decode(tokens), settings["until"]))
        return answers

    def _score(self, hidden: Tensor, continuation: list[int]) -> tuple[float, bool]:
        """`hidden` is `[length, H]`, and its last position predicts the continuation's last token."""
        tokens = torch.tensor(continuation)
        log_probabilities = self._runner.logits(hidden[len(hidden) - len(tokens) :]).log_softmax(-1).cpu()
        total = float(log_probabilities.gather(1, tokens[:, None]).sum())
        is_greedy = torch.equal(log_probabilities.argmax(1), tokens)
        return total, is_greedy

    def _decode(self, tokens: list[int]) -> str:
        """Return the text up to the end-of-text token."""
        if self.eot_token_id in tokens:
            tokens = tokens[: tokens.index(self.eot_token_id)]
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def _has_stopped(self, tokens: list[int], stops: list[str]) -> bool:
        if self.eot_token_id in tokens:
            return True
        text = self._decode(tokens)
        return _before_first_stop(text, stops) != text

    def _batches(self, rows: list[Row], new_tokens: int) -> Iterator[list[Row]]:
        """Yield batches whose first row is their longest. Progress counts a batch as one pass over the weights."""
        batches = []
        remaining = sorted(rows, key=len, reverse=True)
        while remaining:
            padded_length = max(len(remaining[0]) + new_tokens, 1)
            batch_size = max(_BATCH_TOKENS[self._runner.device.type] // padded_length, 1)
            batches.append(remaining[:batch_size])
            remaining = remaining[batch_size:]

        model_bytes = self._runner.model.checkpoint.nbytes
        self._progress.start(model_bytes * len(batches))
        for batch in batches:
            yield batch
            self._progress.advance(model_bytes)


def _before_first_stop(text: str, stops: list[str]) -> str:
    ends = [text.index(stop) for stop in stops if stop and stop in text]
    return text[: min(ends, default=len(text))]
