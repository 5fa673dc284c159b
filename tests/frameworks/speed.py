"""Times each example on two ranks, with communication and without, in alternation."""

import statistics
import subprocess
import tempfile
from pathlib import Path

from .data import FRAMEWORKS, HALAY, example, figures, shorten

PAIRS = 7
IMAGES = 12800


def speed(command):
    job = [HALAY, "run", "-np", "2", "-x", "RAYON_NUM_THREADS=1", *command]
    output = subprocess.run(job, check=True, capture_output=True, text=True).stdout
    return figures("# images/s", output)[0]


with tempfile.TemporaryDirectory() as folder:
    data = shorten(Path(folder), IMAGES, 1)
    for framework in FRAMEWORKS:
        command = example(framework, data, "--epochs", 1)
        pairs = [(speed(command), speed([*command, "--no-communication"])) for _ in range(PAIRS)]
        ratios = sorted(on / off for on, off in pairs)
        on, off = map(statistics.median, zip(*pairs, strict=True))
        print(
            f"{framework}: {on:.0f} images/s, and {off:.0f} with no communication; "
            f"ratio {statistics.median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f})",
            flush=True,
        )
