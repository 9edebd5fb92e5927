"""Reads and writes the values of a `StoredMlp`, and undoes or applies its family's stacking."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from moeconv.models import stacking
from moeconv.models.experts import ExpertWeights
from moeconv.models.matrices import (
    Piece,
    Placed,
    load_interleaved,
    load_matrices,
    load_scalars,
    matrix_pieces,
    scalar_pieces,
)
from moeconv.models.stored_mlp import StoredMlp
from moeconv.numerics.tensor import Matrices, dequantize


def load(mlp: StoredMlp, folder: Path, experts: range, device: torch.device) -> ExpertWeights[Matrices]:
    spec = mlp.spec
    weights = {projection: mlp.of(projection, experts) for projection in mlp.stacks}
    # A stacked weight holds every expert, and only a range of it is read.
    within_stack = experts if spec.stacked else None

    stacks: dict[str, Matrices] = {}
    if not spec.stacked:
        stacks |= load_interleaved(folder, weights, device)
    for projection in weights:
        if projection not in stacks:
            stack = load_matrices(folder, weights[projection], device, within_stack)
            stacks[projection] = stacking.transpose(stack) if spec.is_transposed(projection) else stack
    if spec.joins_gate_and_up:
        stacks |= stacking.split(mlp.stacking, stacks["up"])

    scales = {name: load_scalars(folder, weights[name], "input_scale", device, within_stack) for name in weights}
    input_scale, gate_input_scale = scales["up"], scales.get("gate")
    if input_scale is not None and gate_input_scale is not None:
        input_scale = torch.maximum(input_scale, gate_input_scale)

    values = ExpertWeights(
        gate=stacks.get("gate"),
        up=stacks["up"],
        down=stacks["down"],
        activation=mlp.activation,
        input_scale=input_scale,
        down_input_scale=scales["down"],
    )
    return _with_biases(mlp, values, folder, experts) if mlp.has_biases else values


def pieces(mlp: StoredMlp, values: ExpertWeights[Matrices], experts: range, placed: Placed) -> Iterator[Piece]:
    within_stack = experts if mlp.spec.stacked else None
    for projection in mlp.stacks:
        stack = values.projections[projection]
        if mlp.spec.joins_gate_and_up and projection == "up":
            stack = stacking.join(mlp.stacking, values.gate, values.up)
        if mlp.spec.is_transposed(projection):
            stack = stacking.transpose(stack)
        yield from matrix_pieces(mlp.of(projection, experts), stack, placed, within_stack)


def input_scale_pieces(mlp: StoredMlp, first: float, down: float, placed: Placed) -> Iterator[Piece]:
    for projection in mlp.stacks:
        scales = torch.full((mlp.spec.count,), down if projection == "down" else first)
        yield from scalar_pieces(mlp.of(projection), "input_scale", scales, placed)


def _with_biases(
    mlp: StoredMlp, values: ExpertWeights[Matrices], folder: Path, experts: range
) -> ExpertWeights[Matrices]:
    def read_bias(projection: str) -> torch.Tensor:
        bias = mlp.weights[f"{mlp.spec.weights(projection)[0]}_bias"]
        return dequantize(load_matrices(folder, [bias], values.up.device, experts))

    first, down = read_bias("up"), read_bias("down")
    if not mlp.activation.gated:
        return replace(values, up_bias=first, down_bias=down)
    rows = stacking.half_rows(mlp.stacking, mlp.spec.intermediate)
    return replace(values, gate_bias=first[:, rows["gate"]], up_bias=first[:, rows["up"]], down_bias=down)
