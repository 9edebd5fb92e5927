"""Measures the KL divergence from a source for several of its quantized versions. The source runs once.

python -m tests.benchmarks.accuracy SOURCE --texts A.txt B.txt --models DIR[+] ...

A `+` after a folder simulates its activation quantization too. Shares of the first model's KL are in brackets.
"""

import argparse
import math
from pathlib import Path
from statistics import fmean

import torch

from moeconv import Progress
from moeconv.evaluation.estimates import estimate_mean
from moeconv.evaluation.serving import ServedModel
from moeconv.models.model import open_model
from moeconv.models.runner.divergence import compare_log_probabilities
from moeconv.models.runner.texts import load_tokenizer, token_rows
from moeconv.numerics.devices import choose_device

SEQUENCE_LENGTH = 512


def predict(folder, rows, round_activations=False):
    served = ServedModel(open_model(folder), choose_device(None), round_activations=round_activations)
    return served.predictor(Progress()).predict(rows)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("source")
    parser.add_argument("--texts", nargs="+", type=Path)
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--samples", type=int, default=6)
    options = parser.parse_args()

    tokenizer = load_tokenizer(open_model(options.source))
    rows_by_text = [token_rows(text, tokenizer, options.samples, SEQUENCE_LENGTH) for text in options.texts]
    row_counts = [len(rows) for rows in rows_by_text]
    rows = torch.cat(rows_by_text)
    expected = predict(options.source, rows)

    print("model", *(text.stem for text in options.texts), "mean", "its error", "top-1", sep=" | ")
    first_models_kls = None
    for name in options.models:
        actual = predict(name.rstrip("+"), rows, round_activations=name.endswith("+"))
        comparison = compare_log_probabilities(
            expected.log_probabilities, actual.log_probabilities, rows, expected.vocabulary_size
        )
        estimates = [estimate_mean(kl) for kl in comparison.kl.split(row_counts)]
        kls = [estimate.value for estimate in estimates]
        kls.append(fmean(kls))
        if first_models_kls is None:
            first_models_kls = kls
        figures = [f"{kl:.4f} ({kl / first:.2f})" for kl, first in zip(kls, first_models_kls, strict=True)]
        error = math.hypot(*(estimate.standard_error for estimate in estimates)) / len(estimates)
        top1 = fmean(float(agrees.mean()) for agrees in comparison.same_top.split(row_counts))
        print(Path(name).name, *figures, f"{error:.4f}", f"{top1:.1%}", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
