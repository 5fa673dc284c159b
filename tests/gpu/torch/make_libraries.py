"""Makes the libraries that PyTorch's build for CUDA loads, in place of NVIDIA's.

    python make_libraries.py DOUBLE DIRECTORY

The driver and NCCL are the double, and the runtime is runtime.c. Any other function aborts.
"""

import importlib.util
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

RUNTIME = Path(__file__).with_name("runtime.c")
DOUBLED = ("libcuda.so", "libcuda.so.1", "libnccl.so.2")
PRELUDE = """#include <stdio.h>
#include <stdlib.h>
#define LACKS(name) __attribute__((weak)) void name(void) { \\
    fprintf(stderr, "violation: the double lacks " #name "\\n"); abort(); }
"""


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def main(double, directory):
    directory.mkdir(parents=True, exist_ok=True)
    for name in DOUBLED:
        (directory / name).unlink(missing_ok=True)
        (directory / name).symlink_to(double)
    files = list((Path(importlib.util.find_spec("torch").origin).parent / "lib").glob("*.so"))
    needed = set(re.findall(r"\[(lib(?:cu|nv)\S+)\]", output("readelf", "-d", *files)))
    doubled = set(output("nm", "-Dj", "--defined-only", double).split())
    wanted = defaultdict(set)
    for symbol in output("nm", "-Dj", "--undefined-only", *files).split():
        name, _, version = symbol.partition("@")
        if version in needed or version == "NVSHMEM":
            wanted[version].add(name)
        elif not version and re.match("cu[A-Zs]|nccl|nv[A-Zs]", name) and name not in doubled:
            wanted[None].add(name)

    for library in sorted(needed - set(DOUBLED)):
        version = "NVSHMEM" if "nvshmem" in library else library
        names, more = wanted[version], []
        if library.startswith("libcudart"):
            names, more = names | wanted[None], [RUNTIME, f"-L{directory}", "-lcuda"]
        source, versions = directory / "lacks.c", directory / "versions"
        source.write_text(PRELUDE + "".join(f"LACKS({name})\n" for name in sorted(names)))
        versions.write_text(f"{version} {{ global: *; }};")
        linking = f"-Wl,-soname,{library},--version-script={versions}"
        output("cc", "-shared", "-fPIC", linking, source, *more, "-o", directory / library)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
