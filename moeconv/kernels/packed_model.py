"""Writes and reads a packed checkpoint's quantization config, and the record from which its original is restored."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from moeconv.errors import MoeconvError, require_version
from moeconv.kernels.packed_mlp import PackedMlp
from moeconv.kernels.table import KERNELS
from moeconv.models.dialects.modelopt import QUANT_FILE
from moeconv.models.dialects.registry import KEY, PACKED_METHOD
from moeconv.models.families.family import STANDARD, Family
from moeconv.models.families.registry import family_from_record
from moeconv.models.families.version_1 import family_record
from moeconv.models.model import Model, read_model
from moeconv.storage.checkpoint import Checkpoint, open_checkpoint
from moeconv.storage.files import ReplacedFiles, parse_json
from moeconv.storage.header import ITEM_BYTES, TensorInfo
from moeconv.storage.hub import locate
from moeconv.storage.side_files import UNPACK_RECORD

PACKED_VERSION = 1
# The record holds the original configs as text with one character for each byte, so that they come back exactly.
_BYTES_AS_TEXT = "latin-1"
# How the names of the tensors that packing writes begin, within a module.
_PACKED_PREFIXES = ("fc1_", "fc2_", "original_")


@dataclass(frozen=True)
class PackedModel:
    """A packed checkpoint, and the model that it was made from."""

    checkpoint: Checkpoint
    original: Model  # its experts' tensors have names and shapes, but lie in no file
    layers: dict[str, PackedMlp]  # by module
    files: dict[str, bytes]  # the original's configs, by name


def config_files(checkpoint: Checkpoint) -> tuple[str, str]:
    """The names of the files that packing replaces, and that the record keeps."""
    return checkpoint.layout.config, QUANT_FILE


def packed_quantization_config(layers: list[PackedMlp], arch: int) -> dict[str, Any]:
    """Return a packed checkpoint's `quantization_config`.

    The engines refuse its method, as they must: they would repack these bytes and answer nonsense.
    """
    entries = {mlp.spec.module: _layer_entry(mlp) for mlp in layers}
    return {"quant_method": PACKED_METHOD, "version": PACKED_VERSION, "arch": f"sm{arch}", "layers": entries}


def unpack_record(layers: list[PackedMlp], family: Family, files: dict[str, bytes]) -> dict[str, Any]:
    """Return the record that `unpack` needs: the family, the original configs and the canonical tensors' shapes."""
    return {
        "version": PACKED_VERSION,
        "family": family_record(family),
        "files": {name: data.decode(_BYTES_AS_TEXT) for name, data in files.items()},
        "tensors": {tensor.name: _tensor_text(tensor) for mlp in layers for tensor in mlp.canonical.tensors()},
    }


def open_any(model: str | Path, revision: str | None, family: str | Path | None) -> tuple[Model, PackedModel | None]:
    """Open a checkpoint that may be packed.

    If it is, this returns its original and the packed model. Otherwise it returns the model and None.
    """
    checkpoint = open_checkpoint(locate(model, revision))
    if is_packed(checkpoint):
        packed = open_packed(checkpoint)
        return packed.original, packed
    return read_model(checkpoint, Path(family) if family else None), None


def is_packed(checkpoint: Checkpoint) -> bool:
    quantization = checkpoint.config.get(KEY)
    return isinstance(quantization, dict) and quantization.get("quant_method") == PACKED_METHOD


def open_packed(checkpoint: Checkpoint) -> PackedModel:
    """Read a packed checkpoint's config and record, and check them against its headers and the table of kernels."""
    files = checkpoint.files
    if not is_packed(checkpoint):
        raise MoeconvError(f"{files.label} is not packed. Give the output of `moeconv pack`.")
    quantization = checkpoint.config[KEY]
    require_version(quantization.get("version"), PACKED_VERSION, f"The packed checkpoint {files.label}")
    if UNPACK_RECORD not in files.sizes:
        raise MoeconvError(f"{files.show(UNPACK_RECORD)} is absent. Copy the packed folder whole, or pack it again.")
    try:
        return _restore(checkpoint, quantization["layers"], files.read_json(UNPACK_RECORD))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise MoeconvError(
            f"{files.show(UNPACK_RECORD)} or the {KEY} beside it is damaged, at {error}. Pack the model again."
        ) from error


def _restore(checkpoint: Checkpoint, entries: dict[str, Any], record: dict[str, Any]) -> PackedModel:
    where = checkpoint.files.show(UNPACK_RECORD)
    layout, recorded = checkpoint.layout, record["files"]
    configs = {name: recorded[name].encode(_BYTES_AS_TEXT) for name in config_files(checkpoint) if name in recorded}
    tensors = {name: _parse_tensor(name, text) for name, text in record["tensors"].items()}
    packed_prefixes = tuple(f"{module}.{prefix}" for module in entries for prefix in _PACKED_PREFIXES)
    tensors |= {name: tensor for name, tensor in checkpoint.tensors.items() if not name.startswith(packed_prefixes)}
    family = family_from_record(record["family"], where)
    files = ReplacedFiles(checkpoint.files, configs)
    original = Checkpoint(files, parse_json(configs[layout.config], where), checkpoint.shards, tensors, layout=layout)
    model = read_model(original, STANDARD if family == STANDARD else family)

    layers = {}
    for _, spec in model.routed:
        entry = entries[spec.module]
        mlp = PackedMlp(model.stored(spec), KERNELS[entry["kernel"]]).stored_in(checkpoint.tensors)
        if entry != _layer_entry(mlp):
            raise MoeconvError(
                f"{checkpoint.files.show(layout.config)} gives {spec.module} other steps or sizes than the kernel "
                f"{mlp.kernel.name} has for it. Restore that file, or pack the model again."
            )
        layers[spec.module] = mlp
    return PackedModel(checkpoint, model, layers, configs)


def _layer_entry(mlp: PackedMlp) -> dict[str, Any]:
    shapes = mlp.shapes
    return {
        "kernel": mlp.kernel.id,
        "format": mlp.format.name if mlp.format else "bf16",
        "experts": mlp.spec.count,
        "activation": shapes.activation.kind,
        "sizes": asdict(shapes.sizes),
        "steps": shapes.layout.describe(shapes.activation.gated),
    }


def _tensor_text(tensor: TensorInfo) -> str:
    """Write the dtype and the shape as in `U8 768 1024`."""
    return " ".join([tensor.dtype, *map(str, tensor.shape)])


def _parse_tensor(name: str, text: str) -> TensorInfo:
    dtype, *shape = text.split()
    if dtype not in ITEM_BYTES or not all(size.isdecimal() for size in shape):
        raise ValueError(name)
    return TensorInfo(name, dtype, tuple(map(int, shape)))
