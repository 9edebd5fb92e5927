"""Puts a family's table together from its model in memory and its names on disk."""

import re
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import torch
import transformers
from torch import nn

from moeconv.models.families.activation_rule import ActivationRule
from moeconv.models.families.family import STANDARD, Role
from moeconv.models.families.introspection import NotUnderstood
from moeconv.models.families.introspection.building import build, experts_in
from moeconv.models.families.introspection.disk_names import DiskNames, DiskTensor
from moeconv.models.families.introspection.functions import Children, single_mlps
from moeconv.models.families.introspection.settings import activation_rules, config_keys, role_of
from moeconv.models.families.introspection.tracing import Call, LayerTrace, trace

Table = dict[str, Any]

_IN_LAYER = re.compile(r"(?P<layers>.+?)\.\d+\.(?P<rest>.+)")
_PER_EXPERT = re.compile(r"(?:(?P<block>.+)\.)?experts\.\d+\.(?P<projection>\w+)\.weight")
# What transformers may do to the experts' tensors on loading, such that we can still say what they hold.
# The last decodes quantized experts, and leaves others as they are.
_KNOWN_OPERATIONS = {"MergeModulelist", "Concatenate", "Transpose", "Interleave", "Inkling2LoopDequantizeExperts"}
# Attention's linears by their names in memory. Those that the engines fuse stand together.
_ATTENTION = (
    ("q_proj", "k_proj", "v_proj"),
    ("qkv_proj",),
    ("q_a_proj", "kv_a_proj_with_mqa", "kv_proj"),
    ("q_b_proj",),
    ("kv_b_proj",),
    ("o_proj",),
    ("out_proj",),
    ("o_b_proj",),
)
_ATTENTION_MODULE = re.compile(r"(self_attn|mixer)(\.\d+)?")


def describe(raw_config: dict[str, Any], tensor_names: Iterable[str]) -> Table:
    """Returns the table of the family that a checkpoint belongs to, with `Family`'s keys.

    Raises:
        NotUnderstood: A table cannot describe the model. transformers' own errors pass through as well.
    """
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its advice about slow kernels means nothing here
    try:
        return _Description(raw_config, list(tensor_names)).table()
    finally:
        transformers.logging.set_verbosity(verbosity)


class _Description:
    def __init__(self, raw_config: dict[str, Any], tensor_names: list[str]) -> None:
        self._raw_config = raw_config
        self._tensor_names = tensor_names
        self._model = build(raw_config)
        self._disk = DiskNames(self._model, tensor_names)
        # The first layer with experts stands for all. Reading the checkpoint with the table holds the others to it.
        self._index = next(index for index, layer in enumerate(self._model.layers) if experts_in(layer))
        found = experts_in(self._model.layers[self._index])
        if len(found) > 1:
            raise NotUnderstood("a layer has several sets of experts")
        self._experts_name, self._experts = next(iter(found.items()))

    def table(self) -> Table:
        rules = activation_rules(self._raw_config, self._model)
        traces = trace(build(self._raw_config))
        experts_call = traces[self._index].call_of(self._experts_name)
        if experts_call is None:
            raise NotUnderstood("the model does not call its experts")
        top_k = next(ids.shape[-1] for ids in experts_call.arguments[1:] if not ids.is_floating_point())

        table = self._ends() | self._routed()
        block = table["block"]
        table |= self._router(block)
        table |= self._input(block, traces[self._index], experts_call)
        table["activation"] = _rule_table(rules["routed"])
        table |= self._single_mlps(table, rules, traces)
        table["attention"] = self._attention()
        table["config_keys"] = config_keys(self._raw_config, self._model, top_k)
        return table

    def _parts(self, parameter: str, index: int | None = None) -> list[DiskTensor]:
        """Returns the tensors behind a layer's parameter, with their names cut to what follows the layer."""
        layer = f"{self._model.layers_name}.{self._index if index is None else index}"
        parts = []
        for source in self._disk.parts(f"{layer}.{parameter}"):
            if match := _IN_LAYER.fullmatch(source.name):
                parts.append(DiskTensor(match["rest"], source.position, source.operations))
        return parts

    def _module_on_disk(self, module: str, index: int | None = None) -> str | None:
        """Returns a linear's or a norm's name on disk, if it is stored as in memory, or joined with others."""
        parts = self._parts(f"{module}.weight", index)
        if len(parts) == 1 and set(parts[0].operations) <= {"Chunk", "Split"} and parts[0].name.endswith(".weight"):
            return parts[0].name.removesuffix(".weight")
        return None

    def _ends(self) -> Table:
        """The names around the layers: their path, the embeddings, the final norm, the head and the towers."""
        model, root = self._model, self._model.root
        down = self._disk.parts(f"{model.layers_name}.{self._index}.{self._experts_name}.down_proj")
        match = _IN_LAYER.fullmatch(down[0].name) if down else None
        if match is None:
            raise NotUnderstood("transformers would not load this checkpoint's experts")
        names = {module: name for name, module in root.named_modules()}
        norms = [child for name, child in model.decoder.named_children() if "norm" in name]
        modules = {
            "embeddings": model.decoder.get_input_embeddings(),
            "final_norm": next((norm for norm in norms if names[norm].endswith(".norm")), norms[-1] if norms else None),
            "head": next((child for name, child in root.named_modules() if name.endswith("lm_head")), None),
        }
        outline: Table = {"layers": [match["layers"]]}
        for key, module in modules.items():
            on_disk = self._disk.name(f"{names[module]}.weight") if module is not None else None
            outline[key] = [on_disk.removesuffix(".weight")] if on_disk else []
        if modules["head"] is not None and not outline["head"]:  # it is tied here, and another checkpoint may store it
            outline["head"] = [names[modules["head"]]]

        table: Table = {"outline": outline, "layers": match["layers"].rpartition(".")[2]}
        text_config = model.decoder.config
        # A text model that is another family, such as DeepSeek-V3 under a vision tower, has its own table.
        if text_config.model_type.endswith("_text") and text_config.model_type != root.config.model_type:
            table["aliases"] = [text_config.model_type]
        text_is_tied = getattr(type(text_config), "tie_word_embeddings", False)
        outline["ties_head_by_default"] = bool(getattr(type(root.config), "tie_word_embeddings", text_is_tied))
        paths = [name for key in ("layers", "embeddings", "final_norm", "head") for name in outline[key]]
        table["towers"] = self._towers({part for path in paths for part in path.split(".")}, match["layers"])
        return table

    def _towers(self, language_parts: set[str], layers: str) -> list[str]:
        """Returns the usual towers, and the first part of each other name that the language model's names lack."""
        decoder = f"{self._model.decoder_name}."
        own = {
            source.name
            for parameter, sources in self._disk.sources.items()
            if parameter.startswith(decoder)
            for source in sources
        }
        towers = set()
        for name in self._tensor_names:
            if name not in own and not name.startswith(f"{layers}."):
                foreign = [part for part in name.split(".")[:-1] if part not in language_parts]
                if foreign and not foreign[0].isdigit() and not foreign[0].startswith("mtp"):
                    towers.add(foreign[0])
        return [*STANDARD.towers, *sorted(tower for tower in towers if not STANDARD.is_in_tower(f"{tower}.weight"))]

    def _routed(self) -> Table:
        experts = self._experts
        first = self._parts(f"{self._experts_name}.{'gate_up_proj' if experts.has_gate else 'up_proj'}")
        down = self._parts(f"{self._experts_name}.down_proj")
        operations = {operation for part in first + down for operation in part.operations}
        if not first or operations - _KNOWN_OPERATIONS:
            raise NotUnderstood("transformers loads its experts in a way that moeconv cannot follow")
        if "MergeModulelist" in operations:
            table = self._per_expert(first, down)
        else:
            table = self._stacks(first, down, operations)

        stacks = {part.name for part in first + down}
        stacks |= {f"{name}_bias" for name in stacks}
        layer = f"{self._model.layers_name}.{self._index}."
        names = [
            part.name
            for parameter in list(self._disk.sources)
            if parameter.startswith(layer)
            for part in self._parts(parameter.removeprefix(layer))
        ]
        table["beside_experts"] = sorted(name for name in names if ".experts." in f".{name}" and name not in stacks)
        return table

    def _per_expert(self, first: list[DiskTensor], down: list[DiskTensor]) -> Table:
        matches = [match for part in first + down if (match := _PER_EXPERT.fullmatch(part.name))]
        projections = list(dict.fromkeys(match["projection"] for match in matches))
        roles = ["gate", "up", "down"] if self._experts.has_gate else ["up", "down"]
        is_plain = self._experts.is_concatenated and not self._experts.is_transposed and not self._experts.has_bias
        if len(matches) < len(first + down) or len(projections) != len(roles) or not is_plain:
            raise NotUnderstood("its experts are not stored as one plain matrix for each projection")
        return {"block": matches[0]["block"] or "", **dict(zip(roles, projections, strict=True))}

    def _stacks(self, first: list[DiskTensor], down: list[DiskTensor], operations: set[str]) -> Table:
        experts = self._experts
        block = down[0].name.partition(".")[0]
        if block == "experts":
            block = ""
        names = [_after_block(part.name, block) for part in first + down]
        stacking = {
            "gate_up": names[-2],
            "down": names[-1],
            "transposed": experts.is_transposed != ("Transpose" in operations),
            "interleaved": experts.is_concatenated == ("Interleave" in operations),
            "biases": experts.has_bias,
            "stays_stacked": experts.has_bias,  # no per-expert form has a place for biases
        }
        if len(first) == 2:
            stacking["gate"] = names[0]
        return {"block": block, "stacked": stacking, "engines": {"transformers": {"only_stacked": True}}}

    def _router(self, block: str) -> Table:
        """The router's matrix and the bias for choosing. Its arithmetic matters to no conversion, and is not read."""
        count = self._experts.down_proj.shape[0]
        block_in_memory = self._experts_name.rpartition(".")[0]
        table: Table = {"routing": {"scores": "other"}}
        for index, layer in enumerate(self._model.layers):
            if not experts_in(layer):
                continue
            for name, tensor in layer.state_dict().items():
                parts = self._parts(name, index)
                if len(parts) != 1 or not name.startswith(block_in_memory) or "shared" in name:
                    continue
                on_disk = _after_block(parts[0].name, block)
                last = name.rpartition(".")[2]
                if last != "bias" and "bias" in last and not name.startswith(self._experts_name):
                    table["routing"]["choice_bias"] = on_disk
                elif last == "tid2eid":
                    table["routing"]["lookup"] = on_disk
                elif re.search(r"(^|\.)(gate|router)\.", name) and tensor.ndim == 2 and len(tensor) >= count:
                    table["router"] = on_disk.removesuffix(".weight")
                    table["router_has_expert_rows"] = len(tensor) == count and not parts[0].operations
        if "router" not in table:
            raise NotUnderstood("it has no router that moeconv can find")
        return table

    def _input(self, block: str, layer: LayerTrace, experts_call: Call) -> Table:
        """The way to the experts: a norm, then perhaps a latent projection, then perhaps a second norm."""
        steps: list[Call] = []
        step = layer.producer(experts_call.input)
        while step is not None and len(steps) < 3:
            steps.insert(0, step)
            step = layer.producer(step.input)
        linear = next((step for step in steps[1:] if self._is_latent(step)), None)
        if linear is None:
            return self._norm(steps[-1] if steps else None)

        position = next(position for position, step in enumerate(steps) if step is linear)
        table = self._norm(steps[position - 1])
        inverse = (linear.module.in_features, linear.module.out_features)
        later = layer.calls[next(at for at, call in enumerate(layer.calls) if call is experts_call) :]
        latents = [call for call in later if self._is_latent(call)]
        back = next(call for call in latents if (call.module.out_features, call.module.in_features) == inverse)
        table["latent"] = [self._required_name(call.name, block) for call in (linear, back)]
        for norm in steps[position + 1 :]:
            if _gain(norm) != table.get("norm_gain"):
                raise NotUnderstood("its latent projection is followed by something that moeconv does not know")
            table["latent_norm"] = self._required_name(norm.name, block)
        return table

    def _is_latent(self, call: Call) -> bool:
        block = self._experts_name.rpartition(".")[0]
        return isinstance(call.module, nn.Linear) and call.name.rpartition(".")[0] == block

    def _required_name(self, module: str, block: str) -> str:
        name = self._module_on_disk(module)
        if name is None:
            raise NotUnderstood(f"the checkpoint has no plain weight for {module}")
        return _after_block(name, block)

    def _norm(self, call: Call | None, index: int | None = None) -> Table:
        gain = _gain(call) if call else None
        name = self._module_on_disk(call.name, index) if call and gain else None
        return {"norm": name, "norm_gain": gain} if name else {"norm": ""}

    def _single_mlps(self, routed: Table, rules: dict[Role, ActivationRule], traces: list[LayerTrace]) -> Table:
        """Shared experts and dense MLPs. One that is not stored as a matrix for each projection is left out."""
        block = routed["block"]
        usual = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
        routed_names = {role: routed.get(role, name) for role, name in usual.items()}
        table: Table = {}
        dense_norms: dict[str, str] = {}
        for index, layer in enumerate(self._model.layers):
            for name, children in single_mlps(layer).items():
                stored = self._stored_mlp(name, children, index)
                if stored is None:
                    continue
                module, projections = stored
                role = role_of(name, layer)
                if routed_names | projections != routed_names:
                    table[f"{role}_projections"] = projections
                if rules[role] != rules["routed"]:
                    table[f"{role}_activation"] = _rule_table(rules[role])
                call = traces[index].call_of(name)
                norm = self._norm(traces[index].producer(call.input) if call else None, index)
                if role == "dense":
                    is_usable = norm.get("norm_gain") == routed.get("norm_gain")
                    dense_norms[module] = norm["norm"] if is_usable else ""
                elif norm["norm"] == routed["norm"]:
                    table["shared"] = _after_block(module, block)
                else:
                    raise NotUnderstood("its shared expert takes another input than its router")

        if dense_norms and list(dense_norms) != [block]:
            table["dense"] = list(dense_norms)
        table["dense_norms"] = {module: norm for module, norm in dense_norms.items() if norm != routed["norm"]}
        for name, module in self._model.layers[self._index].named_modules():
            if "shared" in name and isinstance(module, nn.Linear) and module.out_features == 1:
                table["shared_gate"] = self._required_name(name, block)
        return table

    def _stored_mlp(self, name: str, children: Children, index: int) -> tuple[str, dict[str, str]] | None:
        """Returns an MLP's name on disk and the last names of its projections."""
        linears = dict.fromkeys(child for child in (children.gate, children.up, children.down) if child)
        parts = [part for linear in linears for part in self._parts(f"{name}.{linear}.weight", index)]
        roles = ["gate", "up", "down"] if children.gate else ["up", "down"]
        is_plain = all(set(part.operations) <= {"Concatenate"} and part.name.endswith(".weight") for part in parts)
        if len(parts) != len(roles) or not is_plain:
            return None
        modules, _, projections = zip(
            *(part.name.removesuffix(".weight").rpartition(".") for part in parts), strict=True
        )
        return modules[0], dict(zip(roles, projections, strict=True))

    def _attention(self) -> list[list[str]]:
        groups: dict[tuple[str, int], dict[str, None]] = {}
        for index, layer in enumerate(self._model.layers):
            for parent, module in layer.named_modules():
                if not _ATTENTION_MODULE.fullmatch(parent) or hasattr(module, "A_log"):  # A_log marks a recurrence
                    continue
                for position, linears in enumerate(_ATTENTION):
                    for linear in linears:
                        if on_disk := self._module_on_disk(f"{parent}.{linear}", index):
                            groups.setdefault((parent, position), {})[on_disk] = None
        return [list(groups[key]) for key in sorted(groups)]


def _gain(call: Call) -> str | None:
    """Returns how a norm's weight gives its gain, or None if the module is no RMS norm or layer norm."""
    weight = getattr(call.module, "weight", None)
    if not isinstance(weight, torch.Tensor) or weight.ndim != 1:
        return None
    # Every kind of norm leaves this input as it is before its gain: its mean is 0, and its RMS is 1.
    unit = torch.tensor([1.0, -1.0]).repeat(len(weight) // 2)
    bias = getattr(call.module, "bias", None)
    output = call.module.forward(100 * unit[None, None]).flatten() - (0 if bias is None else bias)
    for name, gain in (("weight", weight), ("one-plus-weight", 1 + weight)):
        if torch.allclose(output, gain * unit, rtol=1e-4):
            return name
    return None


def _after_block(name: str, block: str) -> str:
    """Returns a name as a table spells it: after the block, or with a leading slash after the layer."""
    if not block:
        return name
    if name.startswith(f"{block}."):
        return name.removeprefix(f"{block}.")
    return f"/{name}"


def _rule_table(rule: ActivationRule) -> Table:
    return {key: value for key, value in asdict(rule).items() if value}
