"""Finds the zeros that an unfinished download or copy leaves in a shard of the right length."""

import threading
from collections import defaultdict
from collections.abc import Iterable

from moeconv.errors import Malformed, listing
from moeconv.models.model import Model
from moeconv.storage.header import TensorInfo, span_of
from moeconv.storage.spans import Span, read_chunks

_PAGE = 4096  # files are written in whole pages, so a shorter run of zeros is not a missing part
_CHANCE_ZEROS = 8  # bytes that may happen to be zero just before a row that is zero on purpose
_READ_BYTES = 2**20
_REMEDY = "That is what an unfinished download or copy leaves. Download or copy the shard again."
# Merged and upcycled models switch a sublayer off by zeroing these.
_OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "down_proj")


class ZeroCheck:
    """Checks each shard once, when it is on the disk. Of a whole shard it reads only a few bytes."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._essential = _essential_tensors(model)
        self._checked: set[str] = set()
        self._lock = threading.Lock()
        self.warnings: list[str] = []

    def check(self, shards: Iterable[str]) -> None:
        """Raise `Malformed` for zeros that no working model has, and add any other zeros to `warnings`."""
        with self._lock:
            for shard in shards:
                if shard not in self._checked and (self._model.folder / shard).exists():
                    self._check_essential_tensors(shard)
                    self._check_tail(shard)
                    self._checked.add(shard)

    def _check_essential_tensors(self, shard: str) -> None:
        zeroed = [tensor.name for tensor in self._essential[shard] if self._is_zero(span_of(tensor))]
        fatal = [name for name in zeroed if name.split(".")[-2] not in _OUTPUT_PROJECTIONS]
        where = self._model.checkpoint.files.show(shard)
        if fatal:
            raise Malformed("file-damaged", shard, f"{where} holds only zeros for {listing(fatal)}. {_REMEDY}")
        if zeroed:
            self.warnings.append(f"{where} holds only zeros for {listing(zeroed)}. Check that this is meant.")

    def _check_tail(self, shard: str) -> None:
        checkpoint = self._model.checkpoint
        size = checkpoint.files.sizes[shard]
        start = self._start_of_trailing_zeros(shard, size)
        if size - start < _PAGE:
            return
        covered = [
            tensor
            for tensor in checkpoint.tensors.values()
            if tensor.file == shard and tensor.offset + tensor.nbytes > start + _CHANCE_ZEROS
        ]
        covered.sort(key=lambda tensor: tensor.offset)
        matrices = [tensor.name for tensor in covered if len(tensor.shape) > 1]
        if not matrices:  # biases may well be zero
            return
        found = f"{checkpoint.files.show(shard)} ends in {size - start:,} bytes of zeros, over {listing(matrices)}."
        if _looks_like_a_cut(covered, start):
            raise Malformed("file-damaged", shard, f"{found} {_REMEDY}")
        self.warnings.append(f"{found} Unless these are padding or dead experts, download or copy the shard again.")

    def _is_zero(self, span: Span) -> bool:
        if any(self._model.checkpoint.files.read(span.file, span.offset, min(span.length, _PAGE))):
            return False
        return not any(bytes(chunk).strip(b"\0") for chunk in read_chunks(self._model.folder, span))

    def _start_of_trailing_zeros(self, shard: str, size: int) -> int:
        end = size
        count = _PAGE
        while end:
            start = max(end - count, 0)
            before_zeros = self._model.checkpoint.files.read(shard, start, end - start).rstrip(b"\0")
            if before_zeros:
                return start + len(before_zeros)
            end = start
            count = _READ_BYTES
        return 0


def _looks_like_a_cut(covered: list[TensorInfo], start: int) -> bool:
    """Whether the zeros from byte `start` on, which lie over the tensors `covered`, begin at an arbitrary place.

    Dead experts are whole tensors of zeros, and padding is one tensor's last rows, but a download stops anywhere.
    """
    first = covered[0]
    if len(first.shape) < 2 or start <= first.offset:
        return False
    if any(len(tensor.shape) > 1 for tensor in covered[1:]):
        return True
    row_bytes = first._replace(shape=first.shape[-1:]).nbytes
    return (first.offset - start) % row_bytes > _CHANCE_ZEROS


def _essential_tensors(model: Model) -> dict[str, list[TensorInfo]]:
    """Return, by shard, the tensors outside the experts without which the model cannot answer."""
    family = model.family
    names = {
        name for name in model.weights if name.endswith(("embed_tokens.weight", "embeddings.weight", "lm_head.weight"))
    }
    for layer in model.layers:
        names.update(name for fused in layer.attention for name in fused)
        names.update(name for mlp in layer.mlps if mlp.role == "dense" for name in mlp.all_weights())
        if layer.routed:
            names.add(family.in_block(layer.name, f"{family.router}.weight"))
        if family.norm_gain == "weight":  # otherwise zeros may mean a gain of one
            names.update(f"{layer.name}.{norm}.weight" for norm in (family.norm, "input_layernorm"))
    if family.norm_gain == "weight":
        names.add(f"{model.layers[0].name.rpartition('layers.')[0]}norm.weight")
    mtp_prefixes = tuple(f"{layer.name}." for layer in model.layers if layer.is_mtp)

    by_shard = defaultdict(list)
    for name in sorted(names & model.weights.keys()):
        parts = model.weights[name].parts
        if not name.startswith(mtp_prefixes):  # an MTP layer that was never trained does not stop the model
            tensor = parts.get("values") or parts["codes"]
            by_shard[tensor.file].append(tensor)
    return by_shard
