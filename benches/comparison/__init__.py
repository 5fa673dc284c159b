"""The parts of benches/compare."""


class ComparisonError(Exception):
    """Something kept a figure from being measured, or from being trusted."""
