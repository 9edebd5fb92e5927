"""The dialects, and which of them a checkpoint uses."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from moeconv.errors import Malformed, MoeconvError, listing
from moeconv.models.dialects.auto_round import AutoRound
from moeconv.models.dialects.awq import Awq
from moeconv.models.dialects.compressed_tensors import CompressedTensors
from moeconv.models.dialects.dialect import Config, Dialect, ReadOnlyDialect
from moeconv.models.dialects.gptq import Gptq
from moeconv.models.dialects.mistral import MISTRAL_KEY, as_quantization_config, is_mistral_setting
from moeconv.models.dialects.modelopt import QUANT_FILE, ModelOpt, config_in_file
from moeconv.models.dialects.native import EXPERT_DTYPE, Native
from moeconv.models.dialects.quark import Quark
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.dialects.w4afp8 import W4afp8
from moeconv.models.families.config import ModelConfig
from moeconv.models.families.family import STANDARD
from moeconv.models.families.registry import family_of
from moeconv.storage.checkpoint import Checkpoint

DialectName = Literal["native", "modelopt", "compressed-tensors", "quark"]
DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect
    for dialect in (Native(), ModelOpt(), CompressedTensors(), Quark(), Gptq(), Awq(), AutoRound(), W4afp8())
}
WRITTEN_DIALECTS = [name for name, dialect in DIALECTS.items() if not isinstance(dialect, ReadOnlyDialect)]
KEY = "quantization_config"
PACKED_METHOD = "moeconv_packed"
# The keys, at any level of a model's config, that say how its weights are stored.
QUANTIZATION_KEYS = (KEY, MISTRAL_KEY, EXPERT_DTYPE, "ple_embedding_dtype")


@dataclass(frozen=True)
class QuantizationConfig:
    """A checkpoint's `quantization_config`, with the dialect and the schemes that it declares."""

    dialect: Dialect
    config: Config
    schemes: list[StorageScheme]
    has_known_family: bool = True

    @property
    def is_rotated(self) -> bool:
        return self.dialect.is_rotated(self.config)

    @property
    def unread_kinds(self) -> list[str]:
        """The kinds of quantization that the config names beside its schemes, and that moeconv cannot read."""
        return self.dialect.unread_kinds(self.config, self.schemes)

    def gives(self, module: str, scheme: StorageScheme) -> bool:
        """Whether the config gives this scheme to this module."""
        settings = self.dialect.settings_of(self.config, module)
        return settings is not None and self.dialect.declares(settings, scheme)

    @property
    def power_of_two(self) -> bool:
        """Whether the config promises that float32 block scales are powers of two."""
        return self.config.get("scale_fmt") == "ue8m0"


def read_quantization_config(checkpoint: Checkpoint) -> QuantizationConfig | None:
    """None for an unquantized checkpoint. Raises `MoeconvError` for a method or format that moeconv cannot read."""
    files, file_name, config = checkpoint.files, checkpoint.layout.config, raw_quantization_config(checkpoint)
    if not config:
        return None
    if not isinstance(config, dict):
        raise Malformed(
            "config-invalid", file_name, f"{KEY} in {files.show(file_name)} must be a JSON object. Correct it."
        )

    method = _method(config)
    if method == PACKED_METHOD:
        raise Malformed("packed", file_name, f"{files.label} is packed for a kernel. Run `moeconv unpack` on it first.")
    settings = ModelConfig(checkpoint.config)
    dialect = dialect_of(config)
    family = family_of(settings)
    if dialect and (schemes := dialect.declared(config, family.name)):
        schemes = [_with_chunks(scheme, settings) for scheme in schemes]
        return QuantizationConfig(dialect, config, schemes, has_known_family=family is not STANDARD)

    details = [str(config[key]) for key in ("quant_algo", "format", "weight_block_size") if key in config]
    if dialect and (kinds := [kind for kind in dialect.unread_kinds(config, []) if kind not in details]):
        details.append(f"({listing(kinds)})")
    raise MoeconvError(
        f"{files.label} is quantized as {' '.join([method, *details]):.200}, which moeconv cannot read. "
        "Start from the unquantized model, or from a form that docs/formats.md lists."
    )


def dialect_of(config: Config) -> Dialect | None:
    claiming = [dialect for dialect in DIALECTS.values() if dialect.claims(config)]
    named = [dialect for dialect in DIALECTS.values() if _method(config) in dialect.methods]
    return next(iter(claiming + named), None)


def with_quantization_config(raw: dict[str, Any], config: Config | None) -> dict[str, Any]:
    """A copy of `config.json` with its `quantization_config` replaced, or with none if `config` is None."""
    result = {key: value for key, value in raw.items() if key not in (KEY, EXPERT_DTYPE)}
    if is_mistral_setting(result.get(MISTRAL_KEY)):
        del result[MISTRAL_KEY]
    if isinstance(result.get("text_config"), dict):
        result["text_config"] = with_quantization_config(result["text_config"], None)
    if config:
        result[KEY] = config
        if EXPERT_DTYPE in config:  # vLLM looks for it here
            result[EXPERT_DTYPE] = config[EXPERT_DTYPE]
    return result


def raw_quantization_config(checkpoint: Checkpoint) -> Any:
    """The untrusted value, from wherever it is. Like vLLM and SGLang, this looks in ModelOpt's own file last."""
    if is_mistral_setting(checkpoint.config.get(MISTRAL_KEY)):
        return as_quantization_config(checkpoint.config[MISTRAL_KEY])
    for level in (checkpoint.config, checkpoint.config.get("text_config")):
        if isinstance(level, dict) and level.get(KEY):
            expert_dtype = ModelConfig(checkpoint.config).get(EXPERT_DTYPE)
            if expert_dtype and isinstance(level[KEY], dict) and _method(level[KEY]) == "fp8":
                return level[KEY] | {EXPERT_DTYPE: expert_dtype}
            return level[KEY]
    if QUANT_FILE in checkpoint.files.sizes:
        return config_in_file(checkpoint.files.read_json(QUANT_FILE))
    return None


def _method(config: Config) -> str:
    if not config.get("quant_method") and "quant_algo" in config:  # older ModelOpt exports name no method
        return ModelOpt.name
    return str(config.get("quant_method") or None).lower()


def _with_chunks(scheme: StorageScheme, settings: ModelConfig) -> StorageScheme:
    return replace(scheme, chunks=settings.count(scheme.chunks_key) or 1) if scheme.chunks_key else scheme
