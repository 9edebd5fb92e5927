"""Asks transformers, if it is installed, what an untrusted config means. No code that the config names is run."""

import re
from typing import Any

from moeconv.storage.limits import MAX_LAYERS

# A config class makes lists of the length that such a key gives.
_LENGTH_KEY = re.compile(r".*(layers?|depth|labels|blocks)")


def as_transformers_reads(config: dict[str, Any]) -> dict[str, Any] | None:
    """The config with every default filled in and every key under its present name, or None if that is not known."""
    if _has_absurd_length(config):
        return None
    try:
        import transformers

        from moeconv.models.families.introspection.building import trusted_config
    except ImportError:
        return None
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        read: dict[str, Any] = (
            transformers.CONFIG_MAPPING[config["model_type"]].from_dict(trusted_config(config)).to_dict()
        )
    except Exception:  # Each class refuses a config in its own way.
        return None
    finally:
        transformers.logging.set_verbosity(verbosity)
    return read


def _has_absurd_length(config: dict[str, Any]) -> bool:
    for key, value in config.items():
        if isinstance(value, dict) and _has_absurd_length(value):
            return True
        if isinstance(value, int) and value > MAX_LAYERS and _LENGTH_KEY.fullmatch(key):
            return True
    return False
