"""`WeightSync`: weight updates for reinforcement learning, from a trainer's tensors to an engine's."""

import warnings
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor

from moeconv.conversion.sync.finite import FiniteCheck
from moeconv.conversion.sync.inputs import Rename, Weights, renamer, whole_tensors
from moeconv.conversion.sync.options import SyncOptions, SyncRounding, warn_of_no_effect
from moeconv.conversion.sync.preparation import prepare_routes
from moeconv.conversion.sync.update import Update, checked_input_scales
from moeconv.engines.registry import ServingEngineName
from moeconv.errors import MoeconvError, listing
from moeconv.kernels.packed_model import open_any
from moeconv.models.dialects.registry import DialectName
from moeconv.numerics.devices import explained


class WeightSync:
    """Quantizes a trainer's weights on their device, as `moeconv quantize` would. Make it once, for all updates.

    It reads the config and the headers of `model`, and none of its weights. An option that has no effect gives a
    Python warning.

    Args:
        model: A folder or a Hub id. Give the quantized or packed checkpoint that the engine serves, and updates take
            its form. Or give the unquantized one, with a `format` or a `recipe`.
        format: The format to quantize to, such as `"mxfp8"` or `"nvfp4"`.
        group_size: With the format `"int4"`, the weights under one scale: 32, 64 or 128.
        recipe: A recipe's name, or its TOML file.
        dialect: The dialect whose tensor names and dtypes the updates have.
        engine: The engine that must be able to load the result.
        rounding: How block scales are chosen. The default is the served checkpoint's way, or else the format's.
        power_of_two_scales: Round float32 block scales up to powers of two.
        kernel: Send the routed experts packed for this kernel. It is a provider such as `"trtllm"`, or one kernel as
            `moeconv kernels` lists it.
        arch: The GPU architecture to pack for, such as `"sm100"`. The default is that of this machine's GPU.
        revision: The branch, tag or commit of a model on the Hub.
        family: A TOML file that describes a model family which moeconv does not know.
        rename: Turns the trainer's names into the checkpoint's. It is a function, or replacements such as
            `{"module.": "", "_orig_mod.": ""}`.
        rescale: Repeat the rescaling that calibration gave the served checkpoint. Pass False if the trainer's
            weights have it already.

    Raises:
        MoeconvError: The model cannot be read, an option is unknown or contradicts the served checkpoint, or that
            checkpoint is stored in a way that updates cannot reproduce.
    """

    @explained()
    def __init__(
        self,
        model: str | Path,
        *,
        format: str | None = None,
        group_size: int | None = None,
        recipe: str | Path | None = None,
        dialect: DialectName | None = None,
        engine: ServingEngineName | None = None,
        rounding: SyncRounding | None = None,
        power_of_two_scales: bool | None = None,
        kernel: str | None = None,
        arch: str | None = None,
        revision: str | None = None,
        family: str | Path | None = None,
        rename: Rename | None = None,
        rescale: bool = True,
    ) -> None:
        self._rename = renamer(rename)
        self._options = SyncOptions(
            format=format,
            group_size=group_size,
            recipe=recipe,
            dialect=dialect,
            engine=engine,
            rounding=rounding,
            power_of_two_scales=power_of_two_scales,
            kernel=kernel,
            arch=arch,
            rescale=rescale,
        )
        source, packed = open_any(model, revision, family)
        if packed and family:
            warn_of_no_effect("family", "a packed checkpoint records its own")
        self._routes = prepare_routes(source, packed.layers if packed else {}, self._options)
        self._unfinished_check: FiniteCheck | None = None  # of an update that was not iterated to its end

    def __call__(
        self,
        weights: Weights,
        *,
        input_scales: Mapping[str, tuple[float, float]] | None = None,
        out: Mapping[str, Tensor] | None = None,
    ) -> Iterator[tuple[str, Tensor]]:
        """Return one update, which does its work only as it is iterated.

        Args:
            weights: The trainer's tensors, as a mapping or as pairs of a name and a tensor, in any order. DTensors
                are gathered, so all ranks must iterate.
            input_scales: By experts' module, the scales of FC1's input and FC2's. Other layers send no input scales.
            out: Buffers by name. A tensor that has one is written into it, and the buffer is yielded.

        Returns:
            An iterator over the engine's tensors, each with its name. Tensors that are not quantized pass through.

        Raises:
            MoeconvError: A tensor, a buffer or an input scale does not fit the model, a tensor's partner never came,
                or a weight holds a NaN or an infinity. On a GPU, those values raise only after the last tensor, so
                serve nothing until the iteration has ended.
        """
        update = Update(
            self._routes,
            input_scales=checked_input_scales(input_scales or {}, self._routes),
            buffers=out or {},
            check=FiniteCheck(),
        )
        iterator = self._run(update, weights)
        if out:
            weakref.finalize(iterator, _warn_if_never_run, update)
        return iterator

    def update(
        self,
        weights: Weights,
        out: Mapping[str, Tensor],
        *,
        input_scales: Mapping[str, tuple[float, float]] | None = None,
    ) -> list[str]:
        """Write one whole update into the engine's buffers, in place.

        Args:
            weights: The trainer's tensors, as for a call.
            out: Buffers by name. Every tensor needs one here, since it would otherwise be lost.
            input_scales: By experts' module, the scales of FC1's input and FC2's.

        Returns:
            The names of the buffers that were written.

        Raises:
            MoeconvError: A tensor has no buffer, or a call would raise.
        """
        written = []
        for name, _ in self(weights, input_scales=input_scales, out=out):
            if name not in out:
                raise MoeconvError(
                    f"out has no buffer for {name}, so the update stopped there. Add one, or leave that weight out."
                )
            written.append(name)
        return written

    def _run(self, update: Update, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        update.started = True
        earlier_check = self._unfinished_check
        if earlier_check:
            self._unfinished_check = None  # so that it raises only once
            earlier_check.finish("the previous, unfinished update")

        self._unfinished_check = update.check
        for name, tensor in whole_tensors(weights, self._rename):
            yield from update.add(name, tensor)
        self._unfinished_check = None

        update.check.finish()
        update.require_all_partners()
        if update.unsent_input_scales:
            warn_of_no_effect(
                f"input_scales for {listing(update.unsent_input_scales)}", "the update had none of these experts"
            )


def _warn_if_never_run(update: Update) -> None:
    if not update.started:
        message = "WeightSync: nothing was written, because sync(..., out=...) was never iterated. Call sync.update()."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
