"""Scores the fine-tuning experiments beside the same models trained from random weights.

It needs the extra `hub`, and the data of three Debian packages:

- `fortunes`: quotations, which the maintainers of fortune-mod have filed by subject.
- `dataset-fashion-mnist`: Zalando Research's Fashion-MNIST, by Xiao, Rasul and Vollgraf.
- `tuxpaint-stamps-default`: cut-out photographs, which Tux Paint's contributors have filed by kind.
"""

import argparse
import gzip
import itertools
import random
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks import common

SUBJECTS = ("computers", "food", "law", "love", "sports")
QUOTATIONS_A_SUBJECT = 100
GARMENTS = (
    "top",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "boot",
)
GARMENTS_A_CLASS = {"train": 30, "validation": 10, "test": 100}
STAMPS = (
    "animals/birds",
    "animals/mammals",
    "food/fruit",
    "food/vegetables",
    "plants/flowers",
    "symbols/money",
)

FROM_SCRATCH = "Pretrained.load_weights = False"
# Random weights have nothing to protect, so the second baseline trains them all at one rate.
AT_ONE_RATE = (FROM_SCRATCH, "Solver.backbone_learning_rate_multiplier = 1")
TEXT_VARIANTS = {
    "pretrained": (),
    "lora": ("LORA_RANK = 8",),
    "scratch": (FROM_SCRATCH,),
    "scratch_one_rate": (*AT_ONE_RATE, "Solver.base_learning_rate = 2e-4"),
}
IMAGE_VARIANTS = {
    "pretrained": (),
    "scratch": (FROM_SCRATCH,),
    "scratch_one_rate": (
        *AT_ONE_RATE,
        "Solver.base_learning_rate = 1e-3",
        "Solver.freeze = None",
        "Solver.unfreeze_at = None",
    ),
}


def write_fortunes(share, path):
    """Writes a table of quotations and their subjects."""
    rows = []
    for subject in SUBJECTS:
        entries = (share / "games/fortunes" / subject).read_text().split("\n%\n")
        texts = sorted({" ".join(entry.split()) for entry in entries} - {""})
        rows += [(text, subject) for text in random.Random(0).sample(texts, QUOTATIONS_A_SUBJECT)]
    pd.DataFrame(rows, columns=["text", "label"]).to_csv(path, index=False)


def write_fashion(share, folder):
    """Writes some of Fashion-MNIST as PNG files. The test images are from its own test set."""
    for part, splits in (("train", ("train", "validation")), ("t10k", ("test",))):
        stem = share / "datasets/fashion-mnist" / part
        images = _idx_values(f"{stem}-images-idx3-ubyte.gz", header_bytes=16).reshape(-1, 28, 28)
        labels = _idx_values(f"{stem}-labels-idx1-ubyte.gz", header_bytes=8)
        for label, name in enumerate(GARMENTS):
            numbers = iter(np.flatnonzero(labels == label))
            for split in splits:
                (folder / split / name).mkdir(parents=True)
                for number in itertools.islice(numbers, GARMENTS_A_CLASS[split]):
                    Image.fromarray(images[number]).save(folder / split / name / f"{number}.png")


def _idx_values(path, header_bytes):
    with gzip.open(path) as file:
        return np.frombuffer(file.read(), np.uint8, offset=header_bytes)


def write_stamps(share, folder):
    """Copies the stamps of some kinds, without the cartoons and the mirror images."""
    for kind in STAMPS:
        source = share / "tuxpaint/stamps" / kind
        target = folder / source.name
        target.mkdir(parents=True)
        for path in sorted(source.rglob("*.png")):
            name = "_".join(path.relative_to(source).parts)
            if "cartoon" not in name and "_mirror" not in name:
                shutil.copy(path, target / name)


# By the data's name: what writes it, its experiment, that one's bindings, and the variants.
CASES = {
    "fortunes.csv": (
        write_fortunes,
        "finetune_text.gin",
        ("DATA_FILE = '{}'", "FinetuneText.sequence_length = 32"),
        TEXT_VARIANTS,
    ),
    "fashion": (
        write_fashion,
        "finetune_images.gin",
        ("DATA_DIR = '{}'", "FinetuneImages.image_size = 64"),
        IMAGE_VARIANTS,
    ),
    "stamps": (
        write_stamps,
        "finetune_images.gin",
        ("DATA_DIR = '{}'", "FinetuneImages.image_size = 96"),
        IMAGE_VARIANTS,
    ),
}


def score(gin_file, bindings):
    """Trains in a new process. Returns the test accuracy, and the seconds from launch to exit."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        common.launch(gin_file, f"{folder}/run", *bindings)
        seconds = time.monotonic() - start
        return common.rows(f"{folder}/run", "test")[-1]["metrics"]["accuracy"], seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the data is written, unless it is there")
    parser.add_argument("--share", type=Path, default="/usr/share", help="the packages' files")
    parser.add_argument("--data", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--variants", nargs="*", choices=TEXT_VARIANTS, default=list(TEXT_VARIANTS))
    parser.add_argument("--bindings", nargs="*", default=[], help="more gin, for every run")
    arguments = parser.parse_args()

    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.data:
        write, gin_file, templates, variants = CASES[name]
        path = arguments.folder.resolve() / name
        if not path.exists():
            write(arguments.share, path)
        shared = [template.format(path) for template in templates]
        for variant in filter(variants.__contains__, arguments.variants):
            accuracy, seconds = score(gin_file, [*shared, *variants[variant], *arguments.bindings])
            print(f"{name}, {variant}: test accuracy {accuracy:.3f} in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
