"""Runs the tests several at a time, since they mostly wait. Each process has a lab of its own.

Arguments, if any, keep only the tests whose names contain one of them.
"""

import subprocess
import sys
import unittest
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

AT_ONCE = 4


def names(suite: unittest.TestSuite) -> Iterator[str]:
    for test in suite:
        yield from names(test) if isinstance(test, unittest.TestSuite) else [test.id()]


def passes(name: str) -> bool:
    command = [sys.executable, "-m", "unittest", "--verbose", name]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(run.stdout if run.returncode else run.stdout.partition("\n\n")[0], flush=True)
    return run.returncode == 0


loader = unittest.TestLoader()
found = names(loader.discover("tests/hosts", top_level_dir="."))
chosen = [name for name in found if any(word in name for word in sys.argv[1:] or [""])]
if loader.errors or not chosen:
    sys.exit("\n".join(map(str, loader.errors)) or "no test has such a name")
with ThreadPoolExecutor(AT_ONCE) as pool:
    passed = sum(pool.map(passes, chosen))
print(f"{passed} of {len(chosen)} tests passed")
sys.exit(passed < len(chosen))
