"""A packed checkpoint's declaration, and the record from which its original is restored."""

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
from moeconv.storage.checkpoint import CONFIG, Checkpoint, open_checkpoint
from moeconv.storage.files import ReplacedFiles, parse_json
from moeconv.storage.header import ITEM_BYTES, TensorInfo
from moeconv.storage.hub import locate
from moeconv.storage.side_files import UNPACK_RECORD

PACKED_VERSION = 1
CONFIG_FILES = (CONFIG, QUANT_FILE)


def layer_entry(packed: PackedMlp) -> dict[str, Any]:
    packing = packed.packing
    return {
        "kernel": packed.kernel.id,
        "format": packed.format.name if packed.format else "bf16",
        "experts": packed.spec.count,
        "activation": packing.activation.kind,
        "sizes": asdict(packing.sizes),
        "steps": packing.layout.describe(packing.activation.gated),
    }


def packed_quantization_config(layers: list[PackedMlp], arch: int) -> dict[str, Any]:
    """The engines refuse this method, as they must: they would repack these bytes and answer nonsense."""
    entries = {packed.spec.module: layer_entry(packed) for packed in layers}
    return {"quant_method": PACKED_METHOD, "version": PACKED_VERSION, "arch": f"sm{arch}", "layers": entries}


def unpack_record(layers: list[PackedMlp], family: Family, files: dict[str, bytes]) -> dict[str, Any]:
    tensors = (tensor for packed in layers for tensor in packed.canonical.tensors())
    return {
        "version": PACKED_VERSION,
        "family": family_record(family),
        "files": {name: data.decode("latin-1") for name, data in files.items()},  # one character per byte
        "tensors": {tensor.name: f"{tensor.dtype} {' '.join(map(str, tensor.shape))}".strip() for tensor in tensors},
    }


@dataclass(frozen=True)
class PackedModel:
    checkpoint: Checkpoint
    original: Model  # its expert codes and block scales have names and shapes, but lie nowhere
    layers: dict[str, PackedMlp]  # by module
    files: dict[str, bytes]  # the original's configs


def open_any(model: str | Path, revision: str | None, family: str | Path | None) -> tuple[Model, PackedModel | None]:
    """A checkpoint that may be packed. If so, the model is its original."""
    checkpoint = open_checkpoint(locate(model, revision))
    packed = open_packed(checkpoint) if is_packed(checkpoint) else None
    return packed.original if packed else read_model(checkpoint, Path(family) if family else None), packed


def is_packed(checkpoint: Checkpoint) -> bool:
    quantization = checkpoint.config.get(KEY)
    return isinstance(quantization, dict) and quantization.get("quant_method") == PACKED_METHOD


def open_packed(checkpoint: Checkpoint) -> PackedModel:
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
    configs = {name: record["files"][name].encode("latin-1") for name in CONFIG_FILES if name in record["files"]}
    tensors = {name: _tensor(name, *text.split()) for name, text in record["tensors"].items()}
    ours = tuple(f"{module}.{start}" for module in entries for start in ("fc1_", "fc2_", "original_"))
    tensors |= {name: tensor for name, tensor in checkpoint.tensors.items() if not name.startswith(ours)}
    where = checkpoint.files.show(UNPACK_RECORD)
    family = family_from_record(record["family"], where)
    files = ReplacedFiles(checkpoint.files, configs)
    original = Checkpoint(files, parse_json(configs[CONFIG], where), checkpoint.shards, tensors)
    model = read_model(original, STANDARD if family == STANDARD else family)

    layers = {}
    for _, mlp in model.routed:
        entry = entries[mlp.module]
        layers[mlp.module] = packed = PackedMlp(model.stored(mlp), KERNELS[entry["kernel"]]).stored_in(
            checkpoint.tensors
        )
        if entry != layer_entry(packed):
            raise MoeconvError(
                f"{checkpoint.files.show(CONFIG)} gives {mlp.module} other steps or sizes than the kernel "
                f"{packed.kernel.id} has for it. Restore that file, or pack the model again."
            )
    return PackedModel(checkpoint, model, layers, configs)


def _tensor(name: str, dtype: str, *shape: str) -> TensorInfo:
    if dtype not in ITEM_BYTES or not all(size.isdecimal() for size in shape):
        raise ValueError(name)
    return TensorInfo(name, dtype, tuple(map(int, shape)))
