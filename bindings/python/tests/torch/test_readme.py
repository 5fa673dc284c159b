"""The Python program of the README, taken from that page itself."""

import re
from pathlib import Path

import jobs

README = Path(__file__).parents[4] / "README.md"


def test_all_ranks_find_the_same_line():
    [program] = re.findall(r"```python\n(.*?)```", README.read_text(), re.DOTALL)
    slopes = re.findall(r"y = ([\d.]+)x", jobs.launch_code(2, program).stdout)
    # Each rank has noise of its own, so ranks that trained apart would differ.
    assert slopes == [slopes[0]] * 2
    assert abs(float(slopes[0]) - 3) < 0.05
