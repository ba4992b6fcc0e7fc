"""Trains a small Model Garden RetinaNet on composed digit scenes, and reports its COCO AP."""

import sys
import tempfile
import time

from common import ROOT, launch, rows

sys.path.insert(0, str(ROOT))
from tests import garden_data

with tempfile.TemporaryDirectory() as folder:
    garden_data.write(f"{folder}/data", train=8000, validation=500, size=64)
    began = time.monotonic()
    launch(ROOT / "benchmarks/retinanet.gin", f"{folder}/run", f"DATA_DIR = '{folder}/data'")
    scores = rows(f"{folder}/run", "validation")[-1]["metrics"]
print(f"AP50 {scores['AP50']:.3f}, AP {scores['AP']:.3f}, in {time.monotonic() - began:.0f} s.")
sys.exit(scores["AP50"] < 0.3)
