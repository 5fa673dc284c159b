//! Halay.
