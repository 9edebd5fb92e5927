"""Opens a checkpoint that may be broken, and says how it is."""

from pathlib import Path

from moeconv.audit.findings import Findings
from moeconv.dialects.registry import DIALECTS, KEY, read_declaration
from moeconv.dialects.spelling import Spelling, spellings_in
from moeconv.dialects.stored import sort_out
from moeconv.errors import Malformed, MoeconvError
from moeconv.storage.checkpoint import CONFIG, Checkpoint, open_checkpoint
from moeconv.storage.files import Files
from moeconv.weights.model import Model, survey


def open_for_audit(files: Files, family: Path | None, findings: Findings) -> Model | None:
    """None if it is too broken to look further. Raises if it is beyond moeconv, such as an AWQ model."""
    checkpoint = None
    try:
        return survey(checkpoint := open_checkpoint(files), family)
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
    declared: list[Spelling] = []
    try:
        declared = declaration.spellings if (declaration := read_declaration(checkpoint)) else []
    except MoeconvError:
        config = checkpoint.config.get(KEY)
        if not any(
            isinstance(config, dict) and config.get("quant_method") in each.methods for each in DIALECTS.values()
        ):
            return None
    if not sort_out(checkpoint.tensors, declared)[1]:
        return None
    for dialect in DIALECTS:
        weights, loose = sort_out(checkpoint.tensors, spellings_in(dialect))
        found = {weight.spelling for weight in weights.values() if weight.spelling}
        if not loose and len(found) == 1 and not found & set(declared):
            return f"{found.pop().format_name} in the {dialect} dialect"
    return None
