//! Checkpoints, samplers and stop requests.
