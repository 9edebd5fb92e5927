"""Takes weights as trainers hold them: under wrappers' names, in mappings, and sharded over ranks."""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping

from torch import Tensor

from moeconv.errors import MoeconvError
from moeconv.numerics.backends import FASTEST

Weights = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
Rename = Mapping[str, str] | Callable[[str], str]

# What torch.compile, activation checkpointing and FSDP put in the middle of a name.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def renamer(rename: Rename | None) -> Callable[[str], str]:
    """Return `rename` as a function. A mapping's keys are replaced where they begin a name or follow a dot."""
    if callable(rename):
        return rename
    replacements = {} if rename is None else rename
    if not _are_replacements(replacements):
        raise MoeconvError(f'rename is {rename!r:.60}. Give a function, or replacements such as {{"module.": ""}}.')
    if not replacements:
        return lambda name: name
    longest_first = sorted(replacements, key=len, reverse=True)
    choices = "|".join(map(re.escape, longest_first))
    pattern = re.compile(rf"(?<![^.])(?:{choices})")
    return lambda name: pattern.sub(lambda match: replacements[match[0]], name)


def whole_tensors(weights: Weights, rename: Callable[[str], str]) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor, detached, under the checkpoint's name. All ranks must gather a DTensor together."""
    items = weights.items() if isinstance(weights, Mapping) else weights
    for item in items:
        if isinstance(item, Tensor | str):
            raise MoeconvError("An update takes tensors with their names. Pass named_parameters() or a state dict.")
        name, tensor = item
        if not isinstance(tensor, Tensor):
            raise MoeconvError(f"{name} is a {type(tensor).__name__}, not a tensor. Leave it out of the update.")
        tensor = tensor.detach()
        if hasattr(tensor, "full_tensor"):  # importing DTensor itself would cost every caller a second
            tensor = tensor.full_tensor()
        if tensor.device.type not in FASTEST:
            raise MoeconvError(f"{name} is on the device {tensor.device}. Move it to a CPU or a CUDA GPU.")
        yield rename(name), tensor


def unwrapped_name(name: str, known: Container[str]) -> str | None:
    """Return the known name that `name` would be without its wrappers' parts, if there is one."""
    parts = [part for part in name.split(".") if part not in _WRAPPERS]
    endings = (".".join(parts[start:]) for start in range(len(parts)))
    return next((ending for ending in endings if ending in known), None)


def _are_replacements(value: object) -> bool:
    if not isinstance(value, Mapping) or "" in value:
        return False
    return all(isinstance(old, str) and isinstance(new, str) for old, new in value.items())
