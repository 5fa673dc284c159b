//! Halay's C interface. cbindgen turns the public items, and their comments, into `halay.h`.
//!
//! Everything in that header is frozen: add functions and constants, and grow `halay_options` at its
//! end, but change nothing that is there.

// Exporting a function is unsafe. Only `caller` and `span` read through the program's pointers.
#![allow(unsafe_code)]
// Public items have the names that C sees, and the header's opening gives the one rule of safety.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

#[cfg(panic = "abort")]
compile_error!("libhalay turns panics into error codes, so it needs panic = \"unwind\"");

// The header has these in this order.

mod status;

mod options;

mod world;

mod reductions;

mod exchanges;

mod uneven;

mod messages;

mod named;

mod tagged;

mod pending;

mod buffer;

// These add nothing to it.

mod call;
mod caller;
mod handles;
mod span;
mod submission;
