"""An OpenAI-compatible server, as a model that lm-eval can question. Importing this needs the `eval` extra."""

from dataclasses import replace
from typing import Any

from moeconv.errors import require_extra

# lm-eval's client has requirements of its own, whose absence should be explained too.
_completions = require_extra("lm_eval.models.openai_completions", "eval")
_normalize_settings = require_extra("lm_eval.models.utils", "eval").normalize_gen_kwargs


class ServerModel(_completions.LocalCompletionsAPI):  # type: ignore[name-defined]
    """Uses the completions endpoint. `url` may be the server's root, or end in `/v1` or `/v1/completions`."""

    def __init__(self, url: str, name: str, tokenizer: Any) -> None:
        root = url.rstrip("/").removesuffix("/completions").removesuffix("/v1")
        super().__init__(
            model=name,
            base_url=f"{root}/v1/completions",
            tokenizer_backend=None,
            tokenized_requests=False,
            batch_size=1,
            max_length=2**20,
            max_retries=2,
        )
        # lm-eval would load a tokenizer itself, without regard to --trust-remote-code.
        self.tokenizer = tokenizer
        self.tokenizer_backend = "huggingface"

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        """lm-eval's client reads only two of the four names that a task may give its limit of tokens."""
        normalized = []
        for request in requests:
            prompt, settings = request.args[:2]
            normalized.append(replace(request, arguments=(prompt, _normalize_settings(settings))))
        return super().generate_until(normalized, disable_tqdm)
