import subprocess
import sys
from pathlib import Path

OPEN_A_FOLDER = """
import sys
from moeconv.storage import checksums, journal, output, records, shards, side_files, spans
from moeconv.storage.checkpoint import open_checkpoint
from moeconv.storage.hub import locate

files = locate(sys.argv[1])
assert open_checkpoint(files).tensors and records.read_report(files)
print(*{"torch", "numpy", "huggingface_hub"} & set(sys.modules))
"""


def test_opening_a_folder_imports_no_large_library():
    folder = Path(__file__).parents[1] / "stored/v1/calibrated"
    assert subprocess.check_output([sys.executable, "-c", OPEN_A_FOLDER, folder], text=True).split() == []
