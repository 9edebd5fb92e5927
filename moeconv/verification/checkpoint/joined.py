"""Checks that the linears which an engine joins into one matrix have one format.

`schemes.py` does that for the MLPs, and for the attention that a family's table names.
"""

from moeconv.models.fusions import joined_linears
from moeconv.models.model import Model
from moeconv.verification.checkpoint.findings import Findings


def check_joined_formats(model: Model, findings: Findings) -> None:
    for joined in joined_linears(model):
        if not joined.are_alike:
            formats = (
                f"{weight.module.rpartition('.')[2]} is {weight.format.name if weight.format else 'unquantized'}"
                for weight in joined.weights
            )
            detail = f"It is fused into {joined.fusion.name}, where {', '.join(formats)}."
            findings.add("fused-unlike", joined.weights[0].module, detail, joined.fusion.engines)
