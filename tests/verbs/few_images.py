"""usage: few_images.py FROM TO. Keeps the first images of a data set, for an emulated processor."""

import gzip
import math
import struct
import sys
from pathlib import Path

KEPT = {"train": 1280, "t10k": 200}

source, target = map(Path, sys.argv[1:])
target.mkdir(exist_ok=True)
for path in source.glob("*-ubyte.gz"):
    with gzip.open(path) as file:
        magic = file.read(4)
        shape = [
            KEPT[path.name.split("-")[0]],
            *struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))[1:],
        ]
        (target / path.stem).write_bytes(
            magic + struct.pack(f">{len(shape)}I", *shape) + file.read(math.prod(shape))
        )
