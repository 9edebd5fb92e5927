"""`verify` against the real loaders, over sound and broken checkpoints."""

import pytest

import moeconv
from tests.support.corpus import STRUCTURE


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_we_predict_each_loaders_verdict(loaders, converted, engine, tmp_path):
    folders = {
        name: case.build(converted, tmp_path / str(index)) for index, (name, case) in enumerate(STRUCTURE.items())
    }
    # Breaches that load, and change the answers: the loader must take them, and verify must not.
    silent = {name for name, case in STRUCTURE.items() if engine in case.silent}
    flags = ["--disable-shared-experts-fusion"]  # test_families.py has the cases in which SGLang fuses
    wrong = {}
    for name, folder in folders.items():
        verdict = loaders[engine].verdict(folder, flags)
        sound = moeconv.verify(folder, engine=engine, headers_only=True).sound
        assert name not in silent or not sound, f"{name}: the loader stays silent, so verify must not"
        predicted = "ok" if sound or name in silent else "FAIL"
        print(f"{engine:7}{name}: {verdict.split()[0]}")
        if verdict.split()[0] != predicted:
            wrong[name] = verdict
            print(f"MISPREDICTED {verdict}")
    assert not wrong
