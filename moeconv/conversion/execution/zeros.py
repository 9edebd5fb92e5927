"""Finds the zeros that an unfinished download or copy leaves in a shard of the right length."""

import threading
from collections import defaultdict
from collections.abc import Iterable

from moeconv.errors import Malformed, listing
from moeconv.models.model import Model
from moeconv.storage.header import TensorInfo, span_of
from moeconv.storage.spans import read_chunks
from moeconv.verification.checkpoint.dead_tensors import Need, is_zero, needed_weights

_PAGE = 4096  # files are written in whole pages, so a shorter run of zeros is not a missing part
_CHANCE_ZEROS = 8  # bytes that may happen to be zero just before a row that is zero on purpose
_READ_BYTES = 2**20
_REMEDY = "That is what an unfinished download or copy leaves. Download or copy the shard again."
_DEAD_REMEDY = "If the original has values there, download or copy the shard again. Otherwise the model is broken."


class ZeroCheck:
    """Checks each shard once, when it is on the disk. Of a whole shard it reads only a few bytes."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._needs = needed_weights(model)
        self._essential = _essential_tensors(model, self._needs)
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
        zeroed = [name for name, tensor in self._essential[shard].items() if self._is_zero(tensor)]
        fatal = [name for name in zeroed if self._needs[name] is Need.ESSENTIAL]
        where = self._model.checkpoint.files.show(shard)
        if fatal:
            message = f"{where} holds only zeros for {listing(fatal)} (tensor-dead). {_DEAD_REMEDY}"
            raise Malformed("file-damaged", shard, message)
        if zeroed:
            advice = "If this is meant, verify the output with --source."
            self.warnings.append(f"{where} holds only zeros for {listing(zeroed)}. {advice}")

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

    def _is_zero(self, tensor: TensorInfo) -> bool:
        first_page = self._model.checkpoint.files.read(tensor.file, tensor.offset, min(tensor.nbytes, _PAGE))
        if not first_page or not is_zero(first_page, tensor.dtype):
            return False
        return all(is_zero(chunk, tensor.dtype) for chunk in read_chunks(self._model.folder, span_of(tensor)))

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


def _essential_tensors(model: Model, needs: dict[str, Need]) -> dict[str, dict[str, TensorInfo]]:
    """Return, by shard and then by weight, the tensors outside the experts without which the model cannot answer."""
    by_shard: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
    for name in sorted(needs):
        if needs[name] is not Need.UNKNOWN:
            parts = model.weights[name].parts
            tensor = parts.get("values") or parts["codes"]
            by_shard[tensor.file][name] = tensor
    return by_shard
