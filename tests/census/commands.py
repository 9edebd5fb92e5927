"""Puts one tiny model through every command that a user would run on it."""

from dataclasses import dataclass, field

import moeconv
from moeconv import MoeconvError
from tests.support.checkpoints import edited
from tests.support.edits import configure
from tests.support.findings import unexpected_faults
from tests.support.lively import lively
from tests.support.published import FORMS
from tests.support.text import QUICK_CALIBRATION, QUICK_EVALUATION, with_text

# These families have no class in transformers, so a published form stands for each.
ONLY_IN_ENGINES = {
    "deepseek_v41": "deepseek-v4.1",
    "kimi_k3": "kimi-k3",
    "mimo_v2": "mimo-v2.5-fp8",
    "mistral_large3": "mistral-large-3",
    "step5": "step-5",
}
# These are another family's model under a name of their own.
RENAMED = {"kimi_k2": "deepseek_v3"}
# No tiny checkpoint has this family's params.json. Its tensors are those of mistral_large4.
NOT_RUN = ("mistral_large4_native",)


@dataclass
class Result:
    refused: dict[str, str] = field(default_factory=dict)  # by step, moeconv's message
    wrong: dict[str, str] = field(default_factory=dict)  # by step, what is wrong with something that it accepted


def run_commands(family, zoo, scratch):
    """Returns what went wrong for one family. Any error but a `MoeconvError` passes through."""
    if family in ONLY_IN_ENGINES:
        original = scratch / "published"
        FORMS[ONLY_IN_ENGINES[family]](zoo).save(original)
    elif family in RENAMED:
        model = lively(zoo(RENAMED[family]), scratch / "lively")
        original = edited(model, scratch / "renamed", config=configure(model_type=family))
    else:  # the zoo's own gains would magnify any 4-bit rounding to a KL divergence above 1
        original = lively(zoo(family), scratch / "lively")
    source, seen, unseen = with_text(original, scratch)
    result = Result()

    def attempt(step, command, *arguments, **options):
        try:
            return command(*arguments, **options)
        except MoeconvError as error:
            result.refused[step] = str(error)
            return None

    def require_sound(step, folder, made_from):
        verification = attempt(step, moeconv.verify, folder, source=made_from, device="cpu")
        if verification is None:
            return
        if faults := unexpected_faults(verification, family):
            result.wrong[step] = f"{faults[0].code} in {faults[0].tensor}. {faults[0].detail}"
        elif not next(check.ran for check in verification.checks if check.name == "source"):
            result.wrong[step] = "It was not compared with its source."

    def quantize(step, fmt, **options):
        if attempt(step, moeconv.quantize, source, scratch / step, format=fmt, **options) is None:
            return None
        require_sound(step, scratch / step, source)
        return scratch / step

    inspection = attempt("inspect", moeconv.inspect, source)
    if inspection and inspection.family != family:
        result.wrong["inspect"] = f"It was taken for {inspection.family}."

    calibration = {"calibration": seen, **QUICK_CALIBRATION}
    quantize("fp8-block", "fp8-block", device="cpu")
    quantize("calibrated fp8", "fp8", **calibration)
    four_bits = quantize("nvfp4", "nvfp4", device="cpu") or quantize("mxfp4", "mxfp4", device="cpu")
    if not quantize("calibrated nvfp4", "nvfp4", **calibration):
        quantize("calibrated mxfp4", "mxfp4", **calibration)
    if four_bits is None:
        return result

    if attempt("dequantize", moeconv.dequantize, four_bits, scratch / "decoded", device="cpu"):
        require_sound("dequantize", scratch / "decoded", four_bits)
    evaluation = attempt("eval", moeconv.evaluate, four_bits, source=source, text=unseen, **QUICK_EVALUATION)
    if evaluation and not 0 <= evaluation.texts[0].kl.value < 1:
        result.wrong["eval"] = f"Its KL divergence is {evaluation.texts[0].kl.value}."
    return result
