//! Collectives on GPU memory.
