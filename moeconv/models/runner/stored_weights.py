"""Gives transformers' modules their weights from a checkpoint, for as long as they run. This needs transformers."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moeconv.errors import MoeconvError, listing
from moeconv.models.families.introspection.disk_names import DiskNames
from moeconv.models.matrices import load_weight
from moeconv.models.model import Model
from moeconv.models.runner.empty_model import WITHOUT_RUNNING, EmptyModel
from moeconv.storage.header import span_of
from moeconv.storage.transfer import read_bytes

# What a layer may hold beside transformers' weights and still be the same model: the scales of a KV cache, a table
# that is computed anew, and an indexer in a layer that takes the choice of an earlier one.
_MAY_BE_UNUSED = (
    r"\.[qkv]v?_(scale|zero_point)$",
    r"(\.prob|output)_scale$|_cache\.scale$",
    r"\.inv_freq$",
    r"\.indexer\.",
)
_EXACT_DTYPES = {"I64": torch.int64, "I32": torch.int32, "BOOL": torch.bool}

# Takes a linear weight's name and its input. It returns what the linear should see in its place.
LinearInput = Callable[[str, Tensor], Tensor]


class StoredWeights:
    """Finds the tensors behind each parameter by transformers' own renamings, and converts them as it does.

    The routed experts are left out, because moeconv reads those itself.
    """

    def __init__(self, model: Model, empty: EmptyModel, device: torch.device, resident: bool) -> None:
        self._model = model
        self._root = empty.built.root
        self._device = device
        self._resident = resident
        routed = {
            name for layer in model.layers for mlp in layer.mlps if mlp.role == "routed" for name in mlp.all_weights()
        }
        names = [name for name in model.weights if name not in routed and name.removesuffix("_bias") not in routed]
        # From the name that transformers expects on disk to the checkpoint's.
        self._stored_names = {name if empty.has_outer_names else _outer_name(model, name): name for name in names}
        self._disk = DiskNames(empty.built, self._stored_names)
        # For each parameter that the checkpoint gives: its shape, and the one under which `_disk` knows its tensors.
        self._shapes: dict[str, torch.Size] = {}
        self._made_with: dict[str, str] = {}
        for first in list(self._disk.sources):
            self._enter(first)
        self._tied: dict[str, str] = {}
        for target, source in self._root.all_tied_weights_keys.items():
            self._tied |= {target: source, source: target}

    def stored_names(self, parameter: str) -> list[str]:
        """Return the checkpoint's tensors that a parameter is made from."""
        first = self._made_with.get(self._given(parameter))
        return [self._stored_names[part.name] for part in self._disk.parts(first)] if first else []

    def require_all_used(self) -> None:
        """Raise if the layers hold weights that transformers would skip, for it would then run another model."""
        used = {self._stored_names[part.name] for parts in self._disk.sources.values() for part in parts}
        layers = tuple(f"{layer.name}." for layer in self._model.layers if not layer.is_mtp)
        harmless = re.compile("|".join([*_MAY_BE_UNUSED, *(self._root._keys_to_ignore_on_load_unexpected or ())]))
        names = self._stored_names.values()
        unused = [name for name in names if name.startswith(layers) and name not in used and not harmless.search(name)]
        if unused:
            raise MoeconvError(
                f"transformers' model has no place for {listing(unused)}, so it would compute something else than "
                f"this one does. {WITHOUT_RUNNING}"
            )

    def shard_large_tables(self, module: nn.Module, name: str) -> None:
        """Replace each embedding that is stored in pieces. Such an n-gram table can outweigh many layers."""
        for path, child in list(module.named_modules(prefix=name)):
            parts = self._disk.parts(f"{path}.weight")
            if type(child) is nn.Embedding and len(parts) > 1 and parts[0].operations == ("Concatenate",):
                self._require(f"{path}.weight", child.weight.shape)
                pieces = self.stored_names(f"{path}.weight")
                if all(self._model.weights[piece].shape[1] == child.embedding_dim for piece in pieces):
                    self._root.set_submodule(path, _ShardedTable(self._model, pieces, self._device))

    def watch_linears(self, module: nn.Module, name: str, linear_input: LinearInput) -> None:
        for path, child in module.named_modules(prefix=name):
            if isinstance(child, nn.Linear):
                child.register_forward_pre_hook(
                    partial(_replace_input, linear_input, self.stored_names(f"{path}.weight"))
                )

    def load_on_use(self, module: Any, parameters: Iterable[str], keep: bool = False) -> None:
        """Make a module read these parameters before it runs, and drop them afterwards unless they are to stay."""
        placeholders = {name: self._placeholder(name) for name in parameters}
        for name, placeholder in placeholders.items():
            self._require(name, placeholder.shape)
            self._set(name, placeholder)
        forward = module.forward
        is_loaded = False

        def forward_with_weights(*arguments: Any, **options: Any) -> Any:
            nonlocal is_loaded
            try:
                if not is_loaded:
                    self._load(placeholders)
                    is_loaded = keep or self._resident
                return forward(*arguments, **options)
            finally:
                if not is_loaded:
                    for name, placeholder in placeholders.items():
                        self._set(name, placeholder)

        module.forward = forward_with_weights

    def _enter(self, first: str) -> None:
        """Convert tensors that have only shapes, which shows every parameter that they give."""

        def shape_only(name: str) -> Tensor:
            return torch.empty(self._model.weights[self._stored_names[name]].shape, device="meta")

        try:
            converted = self._disk.load(first, shape_only)
        except Exception:  # The shapes do not fit. If text needs the parameter, it is then reported as absent.
            return
        for name, tensor in converted.items():
            self._shapes[name] = tensor.shape
            self._made_with[name] = first

    def _given(self, parameter: str) -> str:
        """Return the parameter itself, or the one that it is tied to if the checkpoint has only that."""
        return parameter if parameter in self._shapes else self._tied.get(parameter, parameter)

    def _require(self, parameter: str, shape: torch.Size) -> None:
        found = self._shapes.get(self._given(parameter))
        if found is None:
            raise MoeconvError(
                f"transformers needs {parameter} as {list(shape)}, and the model has no such tensor. "
                "Run `moeconv verify` on it."
            )
        if found != shape:
            raise MoeconvError(
                f"transformers needs {parameter} as {list(shape)}, and {listing(self.stored_names(parameter))} gives "
                f"{list(found)}. Check config.json."
            )

    def _placeholder(self, parameter: str) -> Tensor:
        """Return what stands for a parameter that is not loaded. Using it fails, or spoils the result."""
        owner, _, attribute = parameter.rpartition(".")
        module = self._root.get_submodule(owner)
        empty = getattr(module, attribute)
        if isinstance(module, nn.Embedding):  # some models move the token ids to its device before they call it
            return torch.full((), torch.nan, device=self._device).expand(empty.shape)
        return empty

    def _load(self, placeholders: dict[str, Tensor]) -> None:
        converted: dict[str, Tensor] = {}
        for name, placeholder in placeholders.items():
            given = self._given(name)
            if given not in converted:
                converted |= self._disk.load(self._made_with[given], self._read)
            self._set(name, converted[given].to(placeholder.dtype))

    def _read(self, name: str) -> Tensor:
        """Whole numbers stay exact. They may be a hash's multipliers, which float32 would round."""
        weight = self._model.weights[self._stored_names[name]]
        values = weight.parts.get("values")
        if values is not None and values.dtype in _EXACT_DTYPES:
            data = read_bytes(self._model.folder, [span_of(values)], self._device)
            return data.view(_EXACT_DTYPES[values.dtype]).view(weight.shape)
        return load_weight(self._model.folder, weight, self._device)

    def _set(self, parameter: str, tensor: Tensor) -> None:
        owner, _, attribute = parameter.rpartition(".")
        module = self._root.get_submodule(owner)
        if isinstance(getattr(module, attribute), nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        setattr(module, attribute, tensor)


class _ShardedTable(nn.Module):
    """An embedding that has one of its stored pieces in memory at a time."""

    def __init__(self, model: Model, pieces: list[str], device: torch.device) -> None:
        super().__init__()
        self._model = model
        self._pieces = pieces
        self.weight = torch.empty(0, model.weights[pieces[0]].shape[1], device=device)  # callers ask for its device

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.weight.new_full((*ids.shape, self.weight.shape[1]), torch.nan)
        start = 0
        for name in self._pieces:
            stop = start + self._model.weights[name].shape[0]
            is_here = (ids >= start) & (ids < stop)
            if is_here.any():
                rows[is_here] = self._model.require(name, "", rows.device)[ids[is_here] - start]
            start = stop
        return rows


def _outer_name(model: Model, name: str) -> str:
    """Return the name that a text model's tensor has in the family's multimodal checkpoints."""
    outline = model.family.outline
    if outline is None:
        return name
    if name == "lm_head.weight" and outline.head:
        return f"{outline.head[0]}.weight"
    own_prefix = model.layers[0].name.rpartition(model.family.layers)[0]
    return outline.layers[0].removesuffix(model.family.layers) + name.removeprefix(own_prefix)


def _replace_input(linear_input: LinearInput, names: list[str], _linear: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """A linear that joins several stored weights shows its input to each. The engines round it once for all."""
    first, *_ = [linear_input(name, inputs[0]) for name in names]
    return first
