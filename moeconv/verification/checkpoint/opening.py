"""Opens a checkpoint that may be broken, and turns the reason why it does not open into a finding."""

from pathlib import Path

from moeconv.errors import Malformed, MoeconvError
from moeconv.models.dialects.grouping import try_grouping, unread_form
from moeconv.models.dialects.registry import DIALECTS, dialect_of, raw_quantization_config, read_quantization_config
from moeconv.models.dialects.scheme import StorageScheme, schemes_in
from moeconv.models.model import Model, read_model
from moeconv.storage.checkpoint import Checkpoint, open_checkpoint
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
    declared = "another" if raw_quantization_config(checkpoint) else "no"
    findings.add(
        "config-mismatch",
        checkpoint.layout.config,
        f"The tensors are {stored_scheme.format_name} in the {stored_scheme.dialect} dialect, "
        f"and the config declares {declared} quantization.",
    )
    return True


def _undeclared_scheme(checkpoint: Checkpoint) -> StorageScheme | None:
    """The one storage scheme that explains every quantized tensor, if the declared ones do not."""
    quantization = None
    try:
        quantization = read_quantization_config(checkpoint)
    except MoeconvError:
        if not _names_known_kinds(checkpoint):
            return None  # The tensors of an unknown kind may resemble one of our formats by chance.
    declared = quantization.schemes if quantization else []

    grouping = try_grouping(checkpoint.tensors, declared)
    if not grouping.leftovers or unread_form(checkpoint.tensors, quantization, grouping):
        return None
    for dialect in DIALECTS:
        grouping = try_grouping(checkpoint.tensors, [scheme for scheme in schemes_in(dialect) if not scheme.read_only])
        found = {weight.scheme for weight in grouping.weights.values() if weight.scheme and not weight.is_table}
        if not grouping.leftovers and len(found) == 1 and found.isdisjoint(declared):
            return found.pop()
    return None


def _names_known_kinds(checkpoint: Checkpoint) -> bool:
    config = raw_quantization_config(checkpoint)
    dialect = dialect_of(config) if isinstance(config, dict) else None
    return dialect is not None and not dialect.unread_kinds(config, [])
