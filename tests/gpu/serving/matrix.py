"""Quantize tiny models with moeconv, serve each in vLLM, and compare with transformers on the dequantized weights.

python -m tests.gpu.serving.matrix OUT [--jobs N] [--seconds S] < tests/gpu/serving/cases.txt

A case is a line: a family, then settings. With none but `model.` and `vllm.` ones, the BF16 model is served.

    qwen3_moe format=nvfp4 dialect=modelopt vllm.moe_backend=marlin model.moe_intermediate_size=768

    KEY=VALUE         an argument of moeconv.quantize; calibration=true is random text like the prompts
    first.KEY=VALUE   the same, for a quantization before that one
    model.KEY=VALUE   a key of the model's config
    vllm.KEY=VALUE    an argument of vllm.LLM, beside the flags of the command that moeconv prints
    most.error=VALUE  the largest error that is ok

It prints a line for each case, writes OUT/results.jsonl and OUT/log.txt, and exits 1 unless every case is ok.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

# Cases are forked from a process that has imported these, and has not touched the GPU.
PRELOADED = ["tests.gpu.serving.engine", "transformers.modeling_utils", "vllm.entrypoints.llm", "vllm.v1.engine.core"]
SETTINGS = {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
MOE_ROW = re.compile(r" moe +\| +\d+ \| (\w+)")  # in the table of backends that vLLM logs
PRINTABLE = [chr(code) for code in range(32, 127)]
MOST_ERROR, LEAST_CONTROL = 0.08, 0.2


def parse(line):
    family, *words = line.split()
    settings = {group: {} for group in ("", "first", "model", "vllm", "most")}
    for word in words:
        name, value = word.split("=", 1)
        group, _, key = name.rpartition(".")
        with contextlib.suppress(ValueError):
            value = json.loads(value)
        settings[group][key] = value
    return family, settings


def quantize(source, output, options):
    import moeconv

    if options.get("calibration") is True:
        (text := output.with_suffix(".txt")).write_text("".join(random.Random(0).choices(PRINTABLE, k=20_000)))
        options = options | {"calibration": text, "samples": 16, "sequence_length": 128, "generated_samples": 0}
    return moeconv.quantize(source, output, **options)


def uses_the_stored_cache(served, folder):
    """Whether the engine keeps an FP8 cache, under the checkpoint's scales or, if it has none, under 1."""
    from tests.support.checkpoints import load

    stored = [float(tensor) for name, tensor in load(folder).items() if name.endswith(("k_scale", "v_scale"))]
    is_fp8 = bool(served.cache_dtypes) and all(dtype.startswith("fp8") for dtype in served.cache_dtypes)
    # Except in compressed-tensors, vLLM loads the scales into parameters of the model's dtype.
    return is_fp8 and in_bfloat16(served.cache_scales) == in_bfloat16(stored or [1.0])


def in_bfloat16(values):
    import torch

    return set(torch.tensor(values).bfloat16().tolist())


def measure(line, scratch, result):
    import moeconv
    from tests.gpu.serving import engine, models

    family, settings = parse(line)
    result["step"] = "build"
    source = model = decoded = models.tiny(family, scratch / "source", **settings["model"])
    printed_options = {}
    if settings[""]:
        result["step"] = "quantize"
        models.add_tokenizer(source)
        if settings["first"]:
            quantize(source, model := scratch / "first", settings["first"])
        report = quantize(model, model := scratch / "quantized", settings[""])
        result |= {"format": report.format, "dialect": report.dialect, "serve": report.serve, "step": "verify"}
        printed_options = engine.options_in(report.serve.get("vllm", ""))
        verdict = moeconv.verify(model, engine="vllm", arch="sm90")
        findings = [each.code for each in verdict.findings if "vllm" in each.engines]
        result |= {"sound": verdict.sound, "findings": findings, "step": "dequantize"}
        moeconv.dequantize(model, decoded := scratch / "decoded")
    result["step"] = "serve"
    served = engine.serve(model, **printed_options | settings["vllm"])
    result["step"] = "compare"
    errors = engine.errors(served, decoded)
    result |= {"error": errors.median().item(), "tail": errors.quantile(0.9).item()}
    result["source"] = engine.errors(served, source).median().item()
    result["control"] = engine.errors(served, decoded, exchanged=True).median().item()
    result["ok"] = result["error"] < settings["most"].get("error", MOST_ERROR) and result["control"] > LEAST_CONTROL
    if settings[""].get("kv_cache"):
        result["cache"] = f"cache {' '.join(served.cache_dtypes)} under {served.cache_scales}"
        result["ok"] &= uses_the_stored_cache(served, model)


def child(line, scratch):
    os.setpgid(0, 0)
    with (scratch / "log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    result = {}
    try:
        measure(line, scratch, result)
    except Exception as error:
        traceback.print_exc()
        result["failure"] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    (scratch / "result").write_text(json.dumps(result))
    os._exit(0)


def run(line, deadline):
    """One case in a process of its own: its result and its log."""
    result = {"case": line, "ok": False}
    if (start := time.monotonic()) > deadline:
        return result | {"failure": "not started"}, ""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        process = multiprocessing.Process(target=child, args=(line, Path(scratch)))
        process.start()
        process.join(max(deadline - time.monotonic(), 1))
        if process.is_alive():
            os.killpg(process.pid, signal.SIGKILL)
        stored, log = Path(scratch, "result"), Path(scratch, "log")
        ended = "out of time" if process.exitcode is None else f"exit status {process.exitcode}"
        result |= json.loads(stored.read_text()) if stored.exists() else {"failure": ended}
        text = log.read_text(errors="replace")
    experts = " + ".join(MOE_ROW.findall(text))
    return result | {"experts": experts, "seconds": round(time.monotonic() - start)}, text


def describe(result):
    figures = [f"{key} {result[key]:.3f}" for key in ("error", "tail", "source", "control") if key in result]
    failure = [result.get("step", ""), result["failure"]] if "failure" in result else []
    verdict = [f"verify {'sound' if result['sound'] else 'FAULT'}", *result["findings"]] if "sound" in result else []
    words = filter(None, [result.get("experts"), *figures, result.get("cache"), *failure, *verdict])
    return f"{'ok  ' if result['ok'] else 'FAIL'} {result['case']}: {', '.join(words)}"


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=300)
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    cases = [line.strip() for line in sys.stdin if line.strip() and not line.startswith("#")]
    os.environ |= SETTINGS
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(PRELOADED)
    arguments.out.mkdir(parents=True, exist_ok=True)
    passed = 0
    with (
        ThreadPoolExecutor(arguments.jobs) as pool,
        (arguments.out / "results.jsonl").open("a", buffering=1) as results,
        (arguments.out / "log.txt").open("a", buffering=1) as logs,
    ):
        for done in as_completed([pool.submit(run, line, deadline) for line in cases]):
            result, log = done.result()
            print(describe(result), flush=True)
            print(json.dumps(result), file=results)
            print(f"==== {result['case']}\n{log}", file=logs)
            passed += result["ok"]
    return passed == len(cases)


if __name__ == "__main__":
    sys.exit(not main())
