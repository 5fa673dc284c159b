"""Runs on both guests. Arguments, if any, keep only the tests whose names contain one of them."""

import os
import subprocess
import sys
import unittest

from tests.verbs import lab

node = int(os.environ["VERBS_VM_NODE"])
subprocess.run(["ip", "address", "add", f"{lab.ADDRESSES[node]}/24", "dev", "fabric"], check=True)
if node == 1:
    lab.serve()
    sys.exit()

lab.await_other_node()
try:
    loader = unittest.TestLoader()
    loader.testNamePatterns = [f"*{word}*" for word in sys.argv[1:]] or None
    result = unittest.TextTestRunner(verbosity=2).run(
        loader.discover("tests/verbs", top_level_dir=".")
    )
finally:
    lab.NODES[1].stop()
sys.exit(not result.wasSuccessful() or result.testsRun == 0)
