"""The examples, and Fashion-MNIST cut short for them."""

import gzip
import os
import re
import struct
from pathlib import Path

FRAMEWORKS = ("candle", "burn")
HALAY = os.environ["HALAY"]
PROGRAMS = Path(os.environ["PROGRAMS"])
DATA = Path(os.environ["MNIST_DATA"])


def shorten(folder, training, test):
    """Fills `folder` with the first so many images of each part."""
    folder.mkdir(exist_ok=True)
    for part, count in (("train", training), ("t10k", test)):
        for name, header, size in (("images-idx3", 16, 784), ("labels-idx1", 8, 1)):
            with gzip.open(DATA / f"{part}-{name}-ubyte.gz") as whole:
                start = whole.read(header + count * size)
            cut = start[:4] + struct.pack(">I", count) + start[8:]
            (folder / f"{part}-{name}-ubyte").write_bytes(cut)
    return folder


def example(framework, data, *flags):
    return [PROGRAMS / f"convnet-{framework}", "--data", data, *map(str, flags)]


def figures(pattern, output):
    """Each number that stands where `pattern` has a `#`."""
    return [float(number) for number in re.findall(pattern.replace("#", "([0-9.e-]+)"), output)]
