"""Mistral's `params.json`, which stands in place of `config.json`. It has no `model_type`, and keys of its own."""

from typing import Any

_USUAL_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "hidden_dim": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "tied_embeddings": "tie_word_embeddings",
}


def with_usual_keys(raw: dict[str, Any]) -> dict[str, Any]:
    """Adds the usual keys to a `params.json`, and the type that vLLM takes it for. Any other config stays as it is."""
    moe = raw.get("moe")
    if "model_type" in raw or "dim" not in raw or not isinstance(moe, dict):
        return raw
    usual = {usual_key: raw[key] for key, usual_key in _USUAL_KEYS.items() if key in raw}
    if moe.get("num_shared_experts"):
        usual["model_type"] = "mistral_large4_native" if raw.get("dsa") else "mistral_large3"
    return usual | raw
