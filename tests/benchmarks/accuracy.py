"""KL from a source, for several of its quantized versions. The source runs once.

python -m tests.benchmarks.accuracy SOURCE --texts A.txt B.txt --models DIR[+] ...

A `+` after a folder simulates its activation quantization too. Shares of the first model's KL are in brackets.
"""

import argparse
import math
from pathlib import Path
from statistics import fmean

import torch

from moeconv import Progress
from moeconv.evaluation.on_text import Pass, measure_text
from moeconv.evaluation.serving import serving_runner
from moeconv.models.model import open_model
from moeconv.models.runner.texts import load_tokenizer, token_rows
from moeconv.numerics.devices import choose_device


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("source")
    parser.add_argument("--texts", nargs="+", type=Path)
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--samples", type=int, default=6)
    given = parser.parse_args()
    source, device = open_model(given.source), choose_device(None)
    tokenizer = load_tokenizer(source)
    rows = torch.cat([token_rows(text, tokenizer, given.samples, 512) for text in given.texts])
    original, reference_norm = Pass.over(serving_runner(source, device, False)[0], rows, Progress()), None
    print("model", *(text.stem for text in given.texts), "mean", "its error", "top-1", sep=" | ")
    for name in given.models:
        quantized = Pass.over(
            serving_runner(open_model(name.rstrip("+")), device, name.endswith("+"))[0], rows, Progress()
        )
        parts = [slice(at, at + given.samples) for at in range(0, len(rows), given.samples)]
        results = [
            measure_text("", rows[part], original.part(part), quantized.part(part), "", math.inf) for part in parts
        ]
        kls = [each.kl.value for each in results]
        kls.append(fmean(kls))
        reference_norm = reference_norm or kls
        figures = [f"{kl:.4f} ({kl / first:.2f})" for kl, first in zip(kls, reference_norm, strict=True)]
        error = math.hypot(*(each.kl.standard_error for each in results)) / len(results)
        top = fmean(each.top1_agreement.value for each in results)
        print(Path(name).name, *figures, f"{error:.4f}", f"{top:.1%}", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
