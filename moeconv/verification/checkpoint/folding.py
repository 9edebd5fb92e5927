"""Follows the factors that AWQ and SmoothQuant move between neighbouring tensors, which they record nowhere.

They divide a channel of a norm, or a row of `v_proj` or of up, by a factor, and multiply the columns that read it.
The model then computes the same. So the factors are measured on one side, and demanded of the other.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.experts import ExpertWeights
from moeconv.models.families.structure import Layer, MlpSpec
from moeconv.models.matrices import load_weight
from moeconv.models.model import Model
from moeconv.models.stored_mlp import StoredMlp
from moeconv.numerics.tensor import Matrices, QuantizedTensor, dequantize
from moeconv.storage.header import FLOAT_DTYPES
from moeconv.storage.tensors import CPU
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checks.agreement import disagreeing
from moeconv.verification.checks.factors import carries, row_factors
from moeconv.verification.checks.runs import true_indices

_CODE = "scales-folded"
_UNQUANTIZED_BITS = 16


@dataclass(frozen=True)
class Counterparts:
    """Finds a checkpoint's weights in its source. Each function returns None where the source has none that fits."""

    source: Model
    weight: Callable[[StoredWeight], StoredWeight | None]
    mlp: Callable[[Layer, MlpSpec], StoredMlp | None]


@dataclass(frozen=True, eq=False)
class _NormChange:
    norm: str
    factors: Tensor  # by which the source's gains were divided


@dataclass
class Folding:
    """The factors that were found in a checkpoint."""

    # By weight, what the source's has been multiplied with. Each tensor is a column, a row, or a whole vector.
    factors: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    inputs: dict[str, Tensor] = field(default_factory=dict)  # by MLP, the factors on the columns of its gate and up
    settled: set[str] = field(default_factory=set)  # unquantized weights that need no further comparison

    def expected(self, name: str, source: Tensor) -> Tensor:
        for factors in self.factors.get(name, ()):
            source = source * factors.to(source.device)
        return source

    def expected_experts(self, mlp: MlpSpec, source: ExpertWeights[Tensor]) -> ExpertWeights[Tensor]:
        if mlp.module not in self.inputs:
            return source
        factors = self.inputs[mlp.module].to(source.up.device)
        reading = {name: stack * factors for name, stack in source.projections.items() if name != "down"}
        return source.with_projections(reading)


def find_folding(model: Model, counterparts: Counterparts, findings: Findings) -> Folding:
    """Finds the factors outside the MLPs and on their inputs, and compares the unquantized tensors that have any."""
    folding = Folding()
    in_mlps = {name for layer in model.layers for mlp in layer.mlps for name in mlp.all_weights()}
    others = [weight for name, weight in model.weights.items() if name not in in_mlps and _has_numbers(weight)]
    for layer in model.layers:
        own = [weight for weight in others if weight.name.startswith(f"{layer.name}.")]
        _LayerFolding(model, layer, own, counterparts, folding).find(findings)
    return folding


def with_inner_factors(
    experts: ExpertWeights[Matrices], source: ExpertWeights[Tensor], names: list[str], findings: Findings
) -> dict[str, Tensor]:
    """The source's projections, with the factors of each expert in which those of up and of down cancel."""
    if not experts.activation.scales_with_up or experts.up_bias is not None:
        return source.projections
    power = 1 if experts.activation.gated else 2  # the squared ReLU squares a factor on up
    up, down = dequantize(experts.up).float(), dequantize(experts.down).float()
    source_up, source_down = source.up.float(), source.down.float()
    if _bits(experts.down) > _bits(experts.up):
        factors = row_factors(down.mT, source_down.mT) ** (-1 / power)
    else:
        factors = row_factors(up, source_up)
    on_rows, on_columns = factors[:, :, None], factors[:, None] ** -power
    is_folded = carries(up, source_up, on_rows) & carries(down, source_down, on_columns)
    findings.add(_CODE, (names[index] for index in true_indices(is_folded)), "Its rows have factors that down undoes.")
    chosen = is_folded[:, None, None]
    folded = {"up": source_up * on_rows.where(chosen, 1.0), "down": source_down * on_columns.where(chosen, 1.0)}
    return source.projections | folded


class _LayerFolding:
    def __init__(
        self, model: Model, layer: Layer, weights: list[StoredWeight], counterparts: Counterparts, folding: Folding
    ) -> None:
        self._model = model
        self._layer = layer
        self._counterparts = counterparts
        self._folding = folding
        pairs = ((weight, counterparts.weight(weight)) for weight in weights)
        self._pairs = {weight.name: (weight, source) for weight, source in pairs if source and _has_numbers(source)}

    def find(self, findings: Findings) -> None:
        norms = [name for name, pair in self._pairs.items() if len(pair[0].shape) == 1 and name.endswith(".weight")]
        changes = [change for norm in norms for change in self._changes_of(norm)]
        # The factors of `o_proj` come from a norm only if they do not come from `v_proj`.
        outputs = [name for name in self._pairs if name.endswith(".o_proj.weight")]
        others = [name for name in self._pairs if name not in outputs]
        found = {*self._follow_into_mlps(changes), *self._follow_into_linears(changes, others)}
        for name in outputs:
            if self._follow_values(name.removesuffix("o_proj.weight")):
                findings.add(_CODE, name, "Its columns have factors that v_proj undoes.")
        for change in {*found, *self._follow_into_linears(changes, outputs)}:
            self._folding.settled.add(change.norm)
            self._give_to_bias(change.norm, 1 / change.factors)
            findings.add(_CODE, change.norm, "It is the source's divided by factors that the linears after it have.")
        for name, pair in self._pairs.items():
            if name in self._folding.factors and not any(weight.scheme for weight in pair):
                self._folding.settled.add(name)
                values, expected = self._read(name)
                if disagreeing(values, expected):
                    detail = "It is not the source's under the factors that were folded into its neighbours."
                    findings.add("tensor-changed", name, detail)

    def _read(self, name: str) -> tuple[Tensor, Tensor]:
        """A weight, and its source with the factors that are known so far. Both are `[1, out, in]`."""
        weight, source = self._pairs[name]
        values = load_weight(self._model.folder, weight)
        expected = self._folding.expected(name, load_weight(self._counterparts.source.folder, source))
        return values.view(1, -1, weight.shape[-1]), expected.view(1, -1, weight.shape[-1])

    def _changes_of(self, norm: str) -> Iterator[_NormChange]:
        """One for each way to read this family's norms."""
        gain, source_gain = (values.flatten() for values in self._read(norm))
        if torch.equal(gain, source_gain):
            return
        for offset in {"weight": (0,), "one-plus-weight": (1,), "unknown": (0, 1)}[self._model.family.norm_gain]:
            factors = torch.where(gain == source_gain, 1.0, (source_gain + offset) / (gain + offset))
            if (factors.isfinite() & (factors > 0)).all():
                yield _NormChange(norm, factors)

    def _follow_into_mlps(self, changes: list[_NormChange]) -> Iterator[_NormChange]:
        """If any MLP or router has the factors of its norm, then all that read this norm must have them."""
        for mlp in self._layer.mlps:
            own = [change for change in changes if self._reads(mlp, change)]
            if not own or mlp.module in self._folding.inputs:
                continue
            witnesses = [*self._first_matrix(mlp), *map(self._read, self._routers(mlp))]
            change = next(filter(None, (_best_fit(*witness, own) for witness in witnesses)), None)
            if change is None:
                continue
            for reader in (other for other in self._layer.mlps if self._reads(other, change)):
                self._folding.inputs[reader.module] = change.factors
                self._folding.factors |= {router: [change.factors] for router in self._routers(reader)}
            yield change

    def _follow_into_linears(self, changes: list[_NormChange], names: list[str]) -> Iterator[_NormChange]:
        """Linears that are fused share their input, so they must all have the factors that one has."""
        for name in names:
            weight, _ = self._pairs[name]
            fitting = [change for change in changes if weight.shape[1:] == change.factors.shape]
            if not fitting or name in self._folding.factors:
                continue
            if change := _best_fit(*self._read(name), fitting):
                for fused in next((group for group in self._layer.attention if name in group), (name,)):
                    if fused in self._pairs and self._pairs[fused][0].shape[1:] == weight.shape[1:]:
                        self._folding.factors[fused] = [change.factors]
                yield change

    def _give_to_bias(self, weight_name: str, factors: Tensor) -> None:
        bias = f"{weight_name.removesuffix('weight')}bias"
        if bias in self._pairs and self._pairs[bias][0].shape == factors.shape:
            self._folding.factors[bias] = [factors]

    def _reads(self, mlp: MlpSpec, change: _NormChange) -> bool:
        family = self._model.family
        latent = [f"{family.in_block(self._layer.name, name)}.weight" for name in family.latent[:1]]
        is_latent = mlp.role == "routed" and any(name in self._model.weights for name in latent)
        return change.norm in mlp.norms and mlp.hidden == len(change.factors) and not is_latent

    def _routers(self, mlp: MlpSpec) -> list[str]:
        """The gates that read the experts' input. A router that has modules of its own may have a norm of its own."""
        family = self._model.family
        last_name = {"routed": family.router, "shared": family.shared_gate}.get(mlp.role)
        if not last_name or "." in last_name:
            return []
        name = f"{family.in_block(self._layer.name, last_name)}.weight"
        return [name] if name in self._pairs and self._pairs[name][0].shape[1:] == (mlp.hidden,) else []

    def _first_matrix(self, mlp: MlpSpec) -> Iterator[tuple[Tensor, Tensor]]:
        """The first expert's gate, or else its up, beside the source's."""
        if source_mlp := self._counterparts.mlp(self._layer, mlp):
            first = next(iter(mlp.projections))
            values = self._model.stored(mlp).load(self._model.folder, range(1), CPU).projections[first]
            source = source_mlp.load(self._counterparts.source.folder, range(1), CPU).projections[first]
            yield dequantize(values).float(), dequantize(source).float()

    def _follow_values(self, prefix: str) -> bool:
        """Finds factors between the rows of `v_proj` and the columns of `o_proj`. Returns whether there are any."""
        v_name, o_name = f"{prefix}v_proj.weight", f"{prefix}o_proj.weight"
        if v_name not in self._pairs:
            return False
        v_weight, o_weight = self._pairs[v_name][0], self._pairs[o_name][0]
        heads = self._model.config.count("num_attention_heads")
        if len(v_weight.shape) != 2 or len(o_weight.shape) != 2 or not heads or o_weight.shape[1] % heads:
            return False
        head_size = o_weight.shape[1] // heads
        if v_weight.shape[0] % head_size or o_weight.shape[1] % v_weight.shape[0]:
            return False
        repeats = o_weight.shape[1] // v_weight.shape[0]  # so many heads read each value head

        (v, source_v), (o, source_o) = self._read(v_name), self._read(o_name)
        if _stored_bits(o_weight) > _stored_bits(v_weight):
            factors = 1 / row_factors(o.mT, source_o.mT).view(-1, repeats, head_size).mean(1).flatten()
        else:
            factors = row_factors(v, source_v).flatten()
        on_columns = 1 / factors.view(-1, head_size).repeat_interleave(repeats, 0).flatten()
        if not (carries(v, source_v, factors[:, None]) and carries(o, source_o, on_columns)):
            return False
        self._folding.factors[v_name].append(factors[:, None])
        self._folding.factors[o_name].append(on_columns)
        self._give_to_bias(v_name, factors)
        return True


def _best_fit(values: Tensor, source: Tensor, changes: list[_NormChange]) -> _NormChange | None:
    """A layer's norms may have much the same factors, so the nearest counts."""
    carried = [change for change in changes if carries(values, source, change.factors)]
    return min(carried, key=lambda change: float((values - source * change.factors).norm()), default=None)


def _has_numbers(weight: StoredWeight) -> bool:
    """Whether it is a vector or a matrix that may have factors, and is small enough to read whole."""
    is_readable = weight.scheme is not None or weight.parts["values"].dtype in FLOAT_DTYPES
    is_lookup = weight.is_table or "embed" in weight.name
    return is_readable and not is_lookup and len(weight.shape) in (1, 2) and 0 not in weight.shape


def _bits(matrices: Matrices) -> int:
    return matrices.coding.element.bits if isinstance(matrices, QuantizedTensor) else _UNQUANTIZED_BITS


def _stored_bits(weight: StoredWeight) -> int:
    return weight.format.coding.element.bits if weight.format else _UNQUANTIZED_BITS
