"""The dialects, and which of them a checkpoint uses."""

from dataclasses import dataclass
from typing import Any, Literal

from moeconv.errors import Malformed, MoeconvError
from moeconv.models.dialects.compressed_tensors import CompressedTensors
from moeconv.models.dialects.dialect import Config, Dialect
from moeconv.models.dialects.modelopt import QUANT_FILE, ModelOpt, config_in_file
from moeconv.models.dialects.native import Native
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.numerics.formats import all_formats
from moeconv.storage.checkpoint import CONFIG, Checkpoint

DialectName = Literal["native", "modelopt", "compressed-tensors"]
DIALECTS: dict[str, Dialect] = {dialect.name: dialect for dialect in (Native(), ModelOpt(), CompressedTensors())}
KEY = "quantization_config"
PACKED_METHOD = "moeconv_packed"


@dataclass(frozen=True)
class QuantizationConfig:
    """A checkpoint's `quantization_config`, with the dialect and the schemes that it declares."""

    dialect: Dialect
    config: Config
    schemes: list[StorageScheme]

    @property
    def is_rotated(self) -> bool:
        return self.dialect.is_rotated(self.config)

    @property
    def power_of_two(self) -> bool:
        """Whether the config promises that float32 block scales are powers of two."""
        return self.config.get("scale_fmt") == "ue8m0"


def read_quantization_config(checkpoint: Checkpoint) -> QuantizationConfig | None:
    """None for an unquantized checkpoint. Raises `MoeconvError` for a method or format that moeconv cannot read."""
    files, config = checkpoint.files, _raw_config(checkpoint)
    if not config:
        return None
    if not isinstance(config, dict):
        raise Malformed("config-invalid", CONFIG, f"{KEY} in {files.show(CONFIG)} must be a JSON object. Correct it.")

    method = config.get("quant_method")
    if not method and "quant_algo" in config:  # older ModelOpt exports name no method
        method = ModelOpt.name
    method = str(method or None).lower()
    if method == PACKED_METHOD:
        raise Malformed("packed", CONFIG, f"{files.label} is packed for a kernel. Run `moeconv unpack` on it first.")
    for dialect in DIALECTS.values():
        if method in dialect.methods and (schemes := dialect.declared(config)):
            return QuantizationConfig(dialect, config, schemes)

    details = [str(config[key]) for key in ("quant_algo", "format", "weight_block_size") if key in config]
    raise MoeconvError(
        f"{files.label} is quantized as {' '.join([method, *details]):.100}, which moeconv cannot read. "
        f"Start from the unquantized model, or from one in: {', '.join(all_formats())}."
    )


def with_quantization_config(raw: dict[str, Any], config: Config | None) -> dict[str, Any]:
    """A copy of `config.json` with its `quantization_config` replaced, or with none if `config` is None."""
    result = {key: value for key, value in raw.items() if key != KEY}
    if isinstance(result.get("text_config"), dict):
        result["text_config"] = with_quantization_config(result["text_config"], None)
    if config:
        result[KEY] = config
    return result


def _raw_config(checkpoint: Checkpoint) -> Any:
    """Like vLLM and SGLang, this prefers `config.json` to ModelOpt's own file."""
    for level in (checkpoint.config, checkpoint.config.get("text_config")):
        if isinstance(level, dict) and level.get(KEY):
            return level[KEY]
    if QUANT_FILE in checkpoint.files.sizes:
        return config_in_file(checkpoint.files.read_json(QUANT_FILE))
    return None
