"""Finds a model's layers, experts and linears among the names and shapes of its weights."""

import re
from collections import defaultdict
from dataclasses import replace
from fnmatch import fnmatchcase

from moeconv.errors import Malformed, MoeconvError, listing
from moeconv.models.families.config import ModelConfig
from moeconv.models.families.family import STANDARD, Family, Role, Stacking
from moeconv.models.families.structure import Layer, MlpSpec, Shapes
from moeconv.storage.limits import MAX_EXPERTS

_DESCRIBE = "describe the model in a file and pass that with --family"


def layer_pattern(family: Family) -> re.Pattern[str]:
    """Matches the start of a name that lies inside a layer. The groups are the layer's name and its index."""
    lists = "|".join(re.escape(glob).replace(r"\*", r"\w*") for glob in (family.layers, *family.mtp_modules))
    return re.compile(rf"((?:.*?\.)?(?:{lists})\.(\d{{1,9}}))\.")


def find_layers(family: Family, config: ModelConfig, shapes: Shapes) -> list[Layer]:
    """The language model's layers in order, and then the MTP layers.

    Raises `Malformed` if a layer or an expert is incomplete, and `MoeconvError` if there are no experts, or if the
    family is unknown and may simply be built in another way.
    """
    pattern = layer_pattern(family)
    by_layer: dict[tuple[str, int], dict[str, tuple[int, ...]]] = defaultdict(dict)
    for name, shape in shapes.items():
        if match := pattern.match(name):
            by_layer[match[1], int(match[2])][name] = shape

    layers = []
    for (name, index), inside in by_layer.items():
        if family.is_in_tower(name):
            continue
        layer = _LayerReader(family, config, name, index, inside).layer()
        # An MTP module may have other numbered parts than layers, such as a list of norms.
        if name.endswith(f"{family.layers}.{index}") or layer.mlps or layer.attention:
            layers.append(layer)
    layers.sort(key=lambda layer: (layer.is_mtp, layer.index, layer.name))
    _require_experts(family, config, layers, shapes)
    _require_every_layer(family, config, layers)
    return layers


def _require_experts(family: Family, config: ModelConfig, layers: list[Layer], shapes: Shapes) -> None:
    recognized: set[str] = set()
    for layer in layers:
        for mlp in layer.mlps:
            if mlp.role == "routed":
                recognized.update(mlp.all_weights(), _bias_names(mlp))
    others = [name for name in shapes if ".experts." in name and name not in recognized]
    stray = [name for name in others if not _is_left_alone(family, name)]
    if stray and family is STANDARD and not recognized:
        raise MoeconvError(
            f"The model_type {config.model_type} is unknown, and {listing(stray)} has no standard name. moeconv does "
            f"not guess what it holds: {_DESCRIBE}."
        )
    if stray:
        raise Malformed(
            "expert-names",
            stray,
            f"{listing(stray)}: the family {family.name} has no such expert tensor, and moeconv does not guess. "
            + _stray_remedy(config, stray),
        )
    if not recognized:
        message = f"The model has no experts that moeconv can find (its model_type is {config.model_type})."
        if family is STANDARD and (config.experts or any("expert" in name or "moe" in name for name in shapes)):
            raise MoeconvError(f"{message} That type is unknown, so {_DESCRIBE}.")
        raise MoeconvError(f"{message} Only Mixture-of-Experts models can be converted.")


def _stray_remedy(config: ModelConfig, stray: list[str]) -> str:
    numbers = [int(match[1]) for name in stray if (match := re.search(r"\.experts\.(\d{1,9})\.", name))]
    if config.experts and numbers and max(numbers) >= config.experts:
        return f"config.json gives {config.experts} experts. Correct that number."
    if any(name.endswith(".bias") for name in stray):
        return "It cannot convert experts that each have a bias tensor of their own."
    return f"Check config.json's model_type. If that is right, {_DESCRIBE}."


def _is_left_alone(family: Family, name: str) -> bool:
    return family.is_in_tower(name) or any(fnmatchcase(name, f"*.{glob}") for glob in family.beside_experts)


def _require_every_layer(family: Family, config: ModelConfig, layers: list[Layer]) -> None:
    present = {layer.index for layer in layers if not layer.is_mtp}
    absent = [index for index in range(config.layers or 0) if index not in present]
    if absent:
        raise Malformed(
            "tensor-missing",
            [f"{family.layers}.{index}" for index in absent],
            f"config.json gives {config.layers} layers, but layer {listing(absent)} has no tensors. "
            f"Correct {config.keys.layers[0]}, or save the whole model again.",
        )


def _bias_names(routed: MlpSpec) -> list[str]:
    if routed.stacked and routed.stacking.biases:
        return [f"{name}_bias" for name in routed.stacked]
    return []


class _LayerReader:
    def __init__(self, family: Family, config: ModelConfig, name: str, index: int, shapes: Shapes) -> None:
        self._family = family
        self._config = config
        self._shapes = shapes
        self._index = index
        in_mtp_module = family.is_in_mtp_module(name)
        # Some families store their MTP layers as further layers, past the number that the config gives.
        self._is_mtp = in_mtp_module or (config.layers is not None and index >= config.layers)
        # A config's lists by layer go on with the MTP layers.
        self._position = index + (config.layers or 0) if in_mtp_module else index
        self._name = name
        body = f"{name}.{family.mtp_body}"
        if self._is_mtp and family.mtp_body and any(weight.startswith(f"{body}.") for weight in shapes):
            self._name = body

    @property
    def _remedy(self) -> str:
        """The shards agree with their index by now, so a second download would bring the same tensors."""
        if self._family.is_from_user:
            return f"Check that the table [{self._family.name}] of the --family file describes this model."
        return "The checkpoint was saved so: save it again from the whole model, or tell its publisher."

    def layer(self) -> Layer:
        family = self._family
        mlps = []
        if routed := self._routed_experts():
            mlps.append(self._with_norms(routed, family.norm))
            if family.vision_experts and not routed.stacked:
                module = family.in_block(self._name, family.vision_experts)
                second = replace(mlps[0], module=module, stored_under=routed.module, first_number=routed.count)
                mlps.append(self._read_separate(second))
        if family.shared and (shared := self._single_mlp("shared", family.in_block(self._name, family.shared))):
            mlps.append(self._with_norms(shared, family.norm))
        for module in family.dense or (family.block,):
            if dense := self._single_mlp("dense", f"{self._name}.{module}"):
                mlps.append(self._with_norms(dense, family.dense_norms.get(module, family.norm)))

        attention = []
        for linears in family.attention:
            weights = [f"{self._name}.{linear}.weight" for linear in linears]
            matrices = tuple(weight for weight in weights if len(self._shapes.get(weight, ())) == 2)
            if matrices:
                attention.append(matrices)
        return Layer(self._name, self._index, self._is_mtp, tuple(mlps), tuple(attention))

    def _unsized(self, role: Role, module: str, count: int) -> MlpSpec:
        activation = self._family.activation_rule(role, self._config).in_layer(self._config, self._position)
        projections = self._family.projections_of(role)
        return MlpSpec(role, module, projections, count, hidden=0, intermediate=0, activation=activation)

    def _with_norms(self, mlp: MlpSpec, norm: str) -> MlpSpec:
        if self._family is STANDARD:
            return replace(mlp, norms=self._possible_norms(mlp))
        return replace(mlp, norms=(f"{self._name}.{norm}.weight",) if norm else ())

    def _possible_norms(self, mlp: MlpSpec) -> tuple[str, ...]:
        """In an unknown family any norm after attention's may feed the MLP, whatever it is called."""
        own_norm = re.compile(rf"{re.escape(self._name)}\.\w*norm\w*\.weight")
        norms = [name for name, shape in self._shapes.items() if shape == (mlp.hidden,) and own_norm.fullmatch(name)]
        first = f"{self._name}.input_layernorm.weight"
        if first not in norms:
            return ()  # The layer may norm its outputs instead of its inputs.
        return tuple(sorted(name for name in norms if name != first)) or (first,)

    def _single_mlp(self, role: Role, module: str) -> MlpSpec | None:
        if f"{module}.{self._family.projections_of(role)['up']}.weight" not in self._shapes:
            return None
        return self._read_separate(self._unsized(role, module, 1))

    def _routed_experts(self) -> MlpSpec | None:
        family, config = self._family, self._config
        module = family.in_block(self._name, "experts")
        router_shape = self._shapes.get(family.in_block(self._name, f"{family.router}.weight"))
        stacking = self._present_stacking()
        indices = self._expert_indices(module)
        if not stacking and not indices:
            # A router with no expert tensor at all means that the experts were lost, which is reported below.
            has_other_tensors = any(name.startswith(f"{module}.") for name in self._shapes)
            if router_shape is None or has_other_tensors or family is STANDARD:
                return None
            stacking = family.stacked

        declared = config.experts
        if self._is_mtp:
            declared = config.count(*config.keys.mtp_experts, most=MAX_EXPERTS) or declared
        count = declared or max(indices, default=0) + 1
        if not declared and router_shape and family.router_has_expert_rows:
            count = router_shape[0]
        if count > MAX_EXPERTS:
            raise Malformed("over-limit", module, f"{module} has {count:,} experts, and the limit is {MAX_EXPERTS:,}.")
        mlp = self._unsized("routed", module, count)
        if stacking and not indices:
            return self._read_stacked(mlp.stacked_as(family, self._name, stacking, stacking.transposed), declared)
        if family.stays_stacked:
            return None
        return self._read_separate(mlp)

    def _present_stacking(self) -> Stacking | None:
        family = self._family
        forms = [family.stacked] if family.stacked else []
        if family is not STANDARD:
            # transformers can save any family that it knows as it holds it in memory: stacked, under its own names.
            forms.append(Stacking())
        for form in forms:
            if any(family.in_block(self._name, name) in self._shapes for name in form.names):
                return form
        return None

    def _expert_indices(self, module: str) -> list[int]:
        projections = "|".join(map(re.escape, self._family.projections.values()))
        pattern = re.compile(rf"{re.escape(module)}\.(\d{{1,9}})\.({projections})\.")
        return [int(match[1]) for match in map(pattern.match, self._shapes) if match]

    def _read_separate(self, mlp: MlpSpec) -> MlpSpec:
        """Read an MLP, or experts, with one matrix for each expert and projection."""
        shapes = self._shapes
        if self._family is STANDARD and not any(name in shapes for name in mlp.weights("gate")):
            raise MoeconvError(
                f"The model_type {self._config.model_type} is unknown, and {mlp.module} has no gate projection. "
                f"If it is built so, {_DESCRIBE}."
            )
        self._require_present(mlp.all_weights())
        first = mlp.weights("up", range(1))[0]
        if len(shapes[first]) != 2 or 0 in shapes[first]:
            message = f"{first} has the shape {list(shapes[first])}, which is not that of a matrix."
            raise Malformed("tensor-shape", first, f"{message} Save the model again.")
        intermediate, hidden = shapes[first]
        mlp = replace(mlp, hidden=hidden, intermediate=intermediate)
        for projection in mlp.projections:
            expected = mlp.shape(projection)
            for name in mlp.weights(projection):
                if shapes[name] != expected:
                    raise Malformed(
                        "tensor-shape",
                        name,
                        f"{name} has the shape {list(shapes[name])}, but {first} calls for {list(expected)}. "
                        + self._remedy,
                    )
        return mlp

    def _read_stacked(self, mlp: MlpSpec, declared_count: int | None) -> MlpSpec:
        names = mlp.all_weights()
        self._require_present(names)
        for candidate in self._sized(mlp, declared_count):
            expected = [candidate.stored_shape(projection) for projection in candidate.stored_projections]
            if expected == [self._shapes[name] for name in names]:
                self._require_biases(candidate)
                return candidate
        found = " and ".join(f"{name} {list(self._shapes[name])}" for name in names)
        raise Malformed(
            "tensor-shape",
            names,
            f"{found} are not the stacked weights of {declared_count or 'the same'} experts. "
            "Correct the number of experts in config.json, or save the model again.",
        )

    def _sized(self, mlp: MlpSpec, declared_count: int | None) -> list[MlpSpec]:
        """The sizes and orientations that down's shape allows, with the likeliest first."""
        shape = self._shapes[mlp.weights("down")[0]]
        if 0 in shape or len(shape) != (2 if mlp.stacking.flat else 3):
            return []
        if mlp.stacking.flat:
            return [replace(mlp, hidden=shape[1], intermediate=shape[0] // mlp.count)]
        count, rows, columns = shape
        mlp = replace(mlp, count=declared_count or count)
        candidates = [
            replace(mlp, hidden=rows, intermediate=columns, transposed=False),
            replace(mlp, hidden=columns, intermediate=rows, transposed=True),
        ]
        usual = self._family.stacked is not None and self._family.stacked.transposed
        candidates.sort(key=lambda candidate: candidate.transposed != usual)
        if not mlp.joins_gate_and_up:
            # Only two halves in one tensor show which way round it is. Without them both fit, so the config decides.
            hidden = self._config.count(*self._config.keys.expert_input)
            candidates.sort(key=lambda candidate: candidate.hidden != hidden)
        return candidates

    def _require_biases(self, mlp: MlpSpec) -> None:
        widths = (len(mlp.projections) - 1) * mlp.intermediate, mlp.hidden
        for name, width in zip(_bias_names(mlp), widths, strict=False):
            if self._shapes.get(name) != (mlp.count, width):
                message = f"{name} is absent, or is not {[mlp.count, width]}. {self._remedy}"
                raise Malformed("tensor-missing", name, message)

    def _require_present(self, names: list[str]) -> None:
        absent = [name for name in names if name not in self._shapes]
        if absent:
            message = f"The expert tensor {listing(absent)} is absent. {self._remedy}"
            raise Malformed("expert-missing", absent, message)
