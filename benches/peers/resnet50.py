"""ResNet-50's parameters, under the names that torchvision gives them."""

from collections.abc import Iterator

STAGES = ((3, 64), (4, 128), (6, 256), (3, 512))  # bottleneck blocks, and their inner width
CLASSES = 1000


def parameters() -> Iterator[tuple[str, int]]:
    """Yields each tensor's name and element count, in the order of the forward pass."""
    yield from _convolution("conv1", "bn1", 3, 64, side=7)
    channels = 64
    for stage, (blocks, width) in enumerate(STAGES, start=1):
        for block in range(blocks):
            at = f"layer{stage}.{block}"
            yield from _convolution(f"{at}.conv1", f"{at}.bn1", channels, width)
            yield from _convolution(f"{at}.conv2", f"{at}.bn2", width, width, side=3)
            yield from _convolution(f"{at}.conv3", f"{at}.bn3", width, 4 * width)
            if block == 0:
                shortcut = f"{at}.downsample"
                yield from _convolution(f"{shortcut}.0", f"{shortcut}.1", channels, 4 * width)
            channels = 4 * width
    yield "fc.weight", channels * CLASSES
    yield "fc.bias", CLASSES


def _convolution(
    name: str, norm: str, inputs: int, outputs: int, side: int = 1
) -> Iterator[tuple[str, int]]:
    yield f"{name}.weight", inputs * outputs * side * side
    yield f"{norm}.weight", outputs
    yield f"{norm}.bias", outputs
