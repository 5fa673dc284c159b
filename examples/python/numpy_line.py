"""Fits a line to points that are spread over the ranks: `halay run -np 2 python numpy_line.py`."""

import numpy as np

import halay.numpy as hvd


def main() -> None:
    hvd.init()
    random = np.random.default_rng(hvd.rank())
    x = random.uniform(-1, 1, 1000)
    y = 3 * x + 2

    line = hvd.broadcast(random.normal(size=2), root_rank=0)
    for _step in range(200):
        error = line[0] * x + line[1] - y
        gradient = np.array([np.mean(error * x), np.mean(error)])
        line -= 0.5 * hvd.allreduce(gradient, name="gradient")

    if hvd.rank() == 0:
        print(f"{hvd.size()} ranks found y = {line[0]:.3f}x + {line[1]:.3f}")


if __name__ == "__main__":
    main()
