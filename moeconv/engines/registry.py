"""The engines."""

import shlex

ENGINE_NAMES = {"vllm": "vLLM", "sglang": "SGLang", "trtllm": "TensorRT-LLM", "transformers": "transformers"}


_SERVE = {"vllm": "vllm serve", "sglang": "python -m sglang.launch_server --model-path", "trtllm": "trtllm-serve"}


def serve_commands(flags: dict[str, list[str]], model: str) -> dict[str, str]:
    return {engine: f"{_SERVE[engine]} {shlex.join([model, *extra])}" for engine, extra in flags.items()}
