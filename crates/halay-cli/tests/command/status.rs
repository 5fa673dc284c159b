//! `halay status`.
