"""The parts of benches/compare-hosts."""
