//! Reads the manual, which is README.md and the pages in docs/, for the tests that run it.
//!
//! A fenced block with a title, as in `python title="train.py"`, is a whole program. A later block
//! that is fenced as `text output` has lines that this program must print, in any order.

mod page;
mod programs;
mod script;

pub use page::{Block, Page, root};
pub use programs::{Program, programs, write_rust_programs};
pub use script::script;
