//! The part of `verbs.h` that Halay uses, under its own names.
//!
//! `tests/verbs/layout` reads the same declarations with other macros, and compares each with
//! `rdma-sys`. What follows `as` is the name there.
#![allow(non_camel_case_types, unsafe_code)]

use std::ffi::{c_char, c_int, c_uint, c_void};

macro_rules! structures {
    ($($extent:ident $name:ident { $($field:ident: $type:ty $(as $($theirs:ident).+)?,)* })*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub struct $name { $(pub $field: $type,)* }

        impl Default for $name {
            fn default() -> Self {
                // SAFETY: every field is a number, a raw pointer or an optional function.
                unsafe { std::mem::zeroed() }
            }
        }
    )*};
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:literal as $theirs:expr;)*) => {
        $(pub const $name: $type = $value;)*
    };
}

include!("declarations.rs");
