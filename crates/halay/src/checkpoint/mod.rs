//! Saving and resuming state.
