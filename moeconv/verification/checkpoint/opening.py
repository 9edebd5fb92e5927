"""Opens a checkpoint that may be broken, and says how it is."""

from pathlib import Path

from moeconv.errors import Malformed, MoeconvError
from moeconv.models.dialects.registry import DIALECTS, KEY, read_quantization_config
from moeconv.models.dialects.scheme import StorageScheme, schemes_in
from moeconv.models.dialects.stored import sort_out
from moeconv.models.model import Model, read_model
from moeconv.storage.checkpoint import CONFIG, Checkpoint, open_checkpoint
from moeconv.storage.files import Files
from moeconv.verification.checkpoint.findings import Findings


def open_for_audit(files: Files, family: Path | None, findings: Findings) -> Model | None:
    """None if it is too broken to look further. Raises if it is beyond moeconv, such as an AWQ model."""
    checkpoint = None
    try:
        return read_model(checkpoint := open_checkpoint(files), family)
    except MoeconvError as error:
        code = error.code if isinstance(error, Malformed) else None
        if checkpoint and code in (None, "tensor-incomplete") and (actual := _another_format(checkpoint)):
            declared = "another" if checkpoint.config.get(KEY) else "no"
            findings.add(
                "config-mismatch", CONFIG, f"The tensors are {actual}, and the config declares {declared} quantization."
            )
        elif isinstance(error, Malformed):
            findings.add_error(error)
        else:
            raise
    return None


def _another_format(checkpoint: Checkpoint) -> str | None:
    """What the tensors are throughout, if that is not what the config says."""
    declared: list[StorageScheme] = []
    try:
        declared = quantization.schemes if (quantization := read_quantization_config(checkpoint)) else []
    except MoeconvError:
        config = checkpoint.config.get(KEY)
        if not any(
            isinstance(config, dict) and config.get("quant_method") in each.methods for each in DIALECTS.values()
        ):
            return None
    if not sort_out(checkpoint.tensors, declared)[1]:
        return None
    for dialect in DIALECTS:
        weights, loose = sort_out(checkpoint.tensors, schemes_in(dialect))
        found = {weight.scheme for weight in weights.values() if weight.scheme}
        if not loose and len(found) == 1 and not found & set(declared):
            return f"{found.pop().format_name} in the {dialect} dialect"
    return None
