"""Opens a checkpoint that may be broken, and turns the reason why it does not open into a finding."""

from pathlib import Path

from moeconv.errors import Malformed, MoeconvError
from moeconv.models.dialects.grouping import try_grouping
from moeconv.models.dialects.registry import DIALECTS, KEY, read_quantization_config
from moeconv.models.dialects.scheme import StorageScheme, schemes_in
from moeconv.models.model import Model, read_model
from moeconv.storage.checkpoint import CONFIG, Checkpoint, open_checkpoint
from moeconv.storage.files import Files
from moeconv.verification.checkpoint.findings import Findings


def open_or_report(files: Files, family: Path | None, findings: Findings) -> Model | None:
    """Opens the model, or adds a finding and returns None if it is too broken to check any further.

    A checkpoint that may be valid but that moeconv cannot read, such as an AWQ model, raises `MoeconvError` instead.
    """
    try:
        checkpoint = open_checkpoint(files)
    except Malformed as error:
        findings.add_error(error)
        return None

    try:
        return read_model(checkpoint, family)
    except Malformed as error:
        if error.code != "tensor-incomplete" or not _report_other_format(checkpoint, findings):
            findings.add_error(error)
    except MoeconvError:
        if not _report_other_format(checkpoint, findings):
            raise
    return None


def _report_other_format(checkpoint: Checkpoint, findings: Findings) -> bool:
    """Adds a finding if the tensors are all in one format that the config does not declare. Returns whether it did."""
    stored_scheme = _undeclared_scheme(checkpoint)
    if stored_scheme is None:
        return False
    declared = "another" if checkpoint.config.get(KEY) else "no"
    findings.add(
        "config-mismatch",
        CONFIG,
        f"The tensors are {stored_scheme.format_name} in the {stored_scheme.dialect} dialect, "
        f"and the config declares {declared} quantization.",
    )
    return True


def _undeclared_scheme(checkpoint: Checkpoint) -> StorageScheme | None:
    """The one storage scheme that explains every quantized tensor, if the declared ones do not."""
    declared: list[StorageScheme] = []
    try:
        quantization = read_quantization_config(checkpoint)
    except MoeconvError:
        if not _has_known_method(checkpoint):
            return None  # An unknown method's tensors may resemble one of our formats by chance.
    else:
        if quantization:
            declared = quantization.schemes

    if not try_grouping(checkpoint.tensors, declared).leftovers:
        return None
    for dialect in DIALECTS:
        grouping = try_grouping(checkpoint.tensors, schemes_in(dialect))
        found = {weight.scheme for weight in grouping.weights.values() if weight.scheme}
        if not grouping.leftovers and len(found) == 1 and found.isdisjoint(declared):
            return found.pop()
    return None


def _has_known_method(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config.get(KEY)
    if not isinstance(config, dict):
        return False
    return any(config.get("quant_method") in dialect.methods for dialect in DIALECTS.values())
