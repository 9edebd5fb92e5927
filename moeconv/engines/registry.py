"""The engines. Code outside this package asks them for their facts, and never tests a name."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from moeconv.engines.engine import Engine
from moeconv.engines.sglang import Sglang
from moeconv.engines.transformers import Transformers
from moeconv.engines.trtllm import Trtllm
from moeconv.engines.vllm import Vllm
from moeconv.models.families.family import Family

ServingEngineName = Literal["vllm", "sglang", "trtllm"]
EngineName = Literal[ServingEngineName, "transformers"]
ENGINES: dict[str, Engine] = {engine.name: engine for engine in (Vllm(), Sglang(), Trtllm(), Transformers())}


def engines_where(test: Callable[[Engine], object]) -> list[str]:
    """The names of the engines that pass the test."""
    return [name for name, engine in ENGINES.items() if test(engine)]


SERVING_ENGINES = tuple(engines_where(lambda engine: engine.serves))
# A checkpoint must load in these, unless the user names an engine.
DEFAULT_TARGETS = tuple(engines_where(lambda engine: engine.is_default_target))


def under_every_name(modules: Sequence[str], family: Family) -> list[str]:
    """A skip list with these modules, and with the names that the engines have for them."""
    rules = [engine.family_rule(family) for engine in ENGINES.values()]
    return sorted({*modules, *(rule.own_name(module) for rule in rules for module in modules)})


def serve_commands(flags: Mapping[str, Sequence[str]], model: str) -> dict[str, str]:
    """The command that starts each engine in `flags` on the model, with that engine's extra flags."""
    return {name: f"{ENGINES[name].serve_prefix} {shlex.join([model, *extra])}" for name, extra in flags.items()}
