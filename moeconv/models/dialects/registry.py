"""The dialects, and which of them a checkpoint speaks."""

from dataclasses import dataclass
from typing import Any

from moeconv.errors import Malformed, MoeconvError
from moeconv.models.dialects.compressed_tensors import CompressedTensors
from moeconv.models.dialects.dialect import Config, Dialect
from moeconv.models.dialects.modelopt import QUANT_FILE, ModelOpt, config_in_file
from moeconv.models.dialects.native import Native
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.numerics.formats import all_formats
from moeconv.storage.checkpoint import Checkpoint

DIALECTS: dict[str, Dialect] = {each.name: each for each in (Native(), ModelOpt(), CompressedTensors())}
KEY = "quantization_config"
PACKED_METHOD = "moeconv_packed"


@dataclass(frozen=True)
class QuantizationConfig:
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
    """None for an unquantized checkpoint. Like vLLM and SGLang, this prefers `config.json` to ModelOpt's file."""
    files, text = checkpoint.files, checkpoint.config.get("text_config")
    config = checkpoint.config.get(KEY) or (text.get(KEY) if isinstance(text, dict) else None)
    if not config and QUANT_FILE in files.sizes:
        config = config_in_file(files.read_json(QUANT_FILE))
    if not config:
        return None
    if not isinstance(config, dict):
        raise Malformed(
            "config-invalid", "config.json", f"{KEY} in {files.show('config.json')} must be a JSON object. Mend it."
        )
    method = str(config.get("quant_method") or ("modelopt" if "quant_algo" in config else None)).lower()
    if method == PACKED_METHOD:
        raise Malformed(
            "packed", "config.json", f"{files.label} is packed for a kernel. Run `moeconv unpack` on it first."
        )
    for dialect in DIALECTS.values():
        if method in dialect.methods and (schemes := dialect.declared(config)):
            return QuantizationConfig(dialect, config, schemes)
    scheme = " ".join(str(config[key]) for key in ("quant_algo", "format", "weight_block_size") if key in config)
    raise MoeconvError(
        f"{files.label} is quantized as {f'{method} {scheme}'.strip():.100}, which moeconv cannot read. "
        f"Start from the unquantized model, or from one in: {', '.join(all_formats())}."
    )


def with_quantization_config(raw: dict[str, Any], config: Config | None) -> dict[str, Any]:
    """`config.json` with its `quantization_config` replaced, or removed."""
    result = {key: value for key, value in raw.items() if key != KEY}
    if isinstance(text := result.get("text_config"), dict):
        result["text_config"] = with_quantization_config(text, None)
    return result | ({KEY: config} if config else {})
