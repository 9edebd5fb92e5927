"""The roundings that use text. A new one is a class here, and its name in `numerics.rounding`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from moeconv.numerics.formats import Format
from moeconv.numerics.gptq import round_with_hessian
from moeconv.numerics.tensor import QuantizedTensor
from moeconv.verification.checks.agreement import disagreeing


@dataclass(frozen=True)
class InputStatistics:
    """What the text has shown of the inputs of a stack of matrices."""

    hessians: Tensor  # [E, in, in], damped


class CalibratedRounding(ABC):
    """Rounds a stack of matrices, given statistics of their inputs. Its attributes say what a fit does for it."""

    # Whether the channels between up and down are to be rescaled first, where the activation allows it.
    needs_rescaling = False
    # How far down's weights may move before they are rounded, as a share of their row's root mean square. They move
    # towards the unquantized model's hidden states, which corrects the errors of earlier layers. Zero skips that refit.
    refit_limit = 0.0

    @abstractmethod
    def round(self, weights: Tensor, statistics: InputStatistics, fmt: Format) -> QuantizedTensor:
        """Quantize float32 weights `[E, out, in]`."""

    def moved_too_far(self, quantized: QuantizedTensor, source: Tensor) -> Tensor:
        """Mark the matrices, `[E]`, that have moved further than this rounding allows. They are rounded plainly.

        The default is as far as `verify --source` allows. The weight check lets no rounding go further than that.
        """
        return disagreeing(quantized, source)


class WeightedRounding(CalibratedRounding):
    """Searches for the block scales that serve the large inputs best, and rounds every weight to its nearest code."""

    def round(self, weights: Tensor, statistics: InputStatistics, fmt: Format) -> QuantizedTensor:
        return round_with_hessian(weights, statistics.hessians, fmt, False)


class GptqRounding(CalibratedRounding):
    """Also moves the columns that are not yet rounded, so that they make up for the errors of those that are."""

    needs_rescaling = True
    refit_limit = 0.25

    def round(self, weights: Tensor, statistics: InputStatistics, fmt: Format) -> QuantizedTensor:
        return round_with_hessian(weights, statistics.hessians, fmt, True)


ROUNDING_METHODS: dict[str, CalibratedRounding] = {"weighted": WeightedRounding(), "gptq": GptqRounding()}
