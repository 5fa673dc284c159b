//! Every size, offset and constant that halay-verbs declares is that of rdma-core's headers.
//!
//! The declarations are read from the crate's own file, so none can be left out.
#![allow(non_camel_case_types, unsafe_code)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::{MaybeUninit, offset_of};
use std::process::Command;

/// For a constant below 64 that rdma-sys leaves out: the one value that the C compiler accepts.
fn in_the_header(name: &str) -> u8 {
    let is = |value: &u8| {
        let script = format!(
            "echo '_Static_assert({name} == {value});' | cc -include infiniband/verbs.h -fsyntax-only -xc -"
        );
        Command::new("sh").args(["-c", &script]).output().unwrap().status.success()
    };
    (0..64).find(is).unwrap()
}

fn size_behind<T>(_: *const T) -> usize {
    size_of::<T>()
}

/// A field whose name starts with `_` stands for several of theirs. Its neighbours prove its size.
macro_rules! field {
    ($name:ident, _before_poll $($rest:tt)*) => {};
    ($name:ident, _before_post $($rest:tt)*) => {};
    ($name:ident, _after_post $($rest:tt)*) => {};
    ($name:ident, _other_opcodes $($rest:tt)*) => {};
    ($name:ident, $field:ident: $type:ty) => { field!($name, $field: $type as $field) };
    ($name:ident, $field:ident: $type:ty as $($theirs:ident).+) => {
        let room = MaybeUninit::<rdma_sys::$name>::uninit();
        // SAFETY: only the address of the field is taken.
        let size = size_behind(unsafe { &raw const (*room.as_ptr()).$($theirs).+ });
        assert_eq!(
            (offset_of!(super::$name, $field), size_of::<$type>()),
            (offset_of!(rdma_sys::$name, $($theirs).+), size),
            "the offset and size of {}", stringify!($field),
        );
    };
}

macro_rules! structures {
    ($($extent:ident $name:ident { $($field:ident: $type:ty $(as $($theirs:ident).+)?,)* })*) => {
        $(#[repr(C)]
        struct $name { $($field: $type,)* })*

        mod structure {
            use super::*;

            $(#[test]
            fn $name() {
                $(field!($name, $field: $type $(as $($theirs).+)?);)*
                let ours = (size_of::<super::$name>(), align_of::<super::$name>());
                let theirs = (size_of::<rdma_sys::$name>(), align_of::<rdma_sys::$name>());
                match stringify!($extent) {
                    "whole" => assert_eq!(ours, theirs),
                    _ => assert!(ours.0 <= theirs.0 && ours.1 <= theirs.1),
                }
            })*
        }
    };
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:literal as $theirs:expr;)*) => {
        #[test]
        fn constants() {
            use rdma_sys::*;
            $(let ours: $type = $value;
            assert_eq!(i64::from(ours), i64::from($theirs), stringify!($name));)*
        }
    };
}

include!("../../../crates/halay-verbs/src/ibv/declarations.rs");
