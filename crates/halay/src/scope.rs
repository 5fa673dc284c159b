//! Calls that borrow their buffers.
#![allow(unsafe_code)]

use bytemuck::TransparentWrapper;
use halay_runtime::{Matching, Naming};

use crate::{Submission, Tagged};

/// Lets named calls borrow their buffers. [`ProcessSet::scope`](crate::ProcessSet::scope) has an example.
///
/// A buffer must outlive the scope, even if its [`Pending`](crate::Pending) is forgotten:
///
/// ```compile_fail,E0597
/// halay::init()?.scope(|scope| {
///     let mut gradient = [0.5f32; 10];
///     std::mem::forget(scope.submit("bias").allreduce(&mut gradient, halay::Op::Sum)?);
///     Ok(())
/// })?;
/// # Ok::<(), halay::Error>(())
/// ```
///
/// It cannot be lent to two calls that write it:
///
/// ```compile_fail,E0499
/// let mut gradient = [0.5f32; 10];
/// halay::init()?.scope(|scope| {
///     std::mem::forget(scope.submit("one").allreduce(&mut gradient, halay::Op::Sum)?);
///     scope.submit("other").allreduce(&mut gradient, halay::Op::Sum)?;
///     Ok(())
/// })?;
/// # Ok::<(), halay::Error>(())
/// ```
///
/// Nor can it be freed while a call reads it:
///
/// ```compile_fail,E0506
/// let mut input = vec![0.5f32; 10];
/// halay::init()?.scope(|scope| {
///     drop(scope.submit("bias").allgather(&input)?);
///     input = Vec::new();
///     Ok(())
/// })?;
/// # Ok::<(), halay::Error>(())
/// ```
///
/// The scope cannot be kept, to submit to after it has waited:
///
/// ```compile_fail,E0521
/// let (world, mut kept) = (halay::init()?, None);
/// world.scope(|scope| Ok(kept = Some(scope)))?;
/// # Ok::<(), halay::Error>(())
/// ```
#[repr(transparent)]
pub struct Scope<'scope, 'env: 'scope>(halay_runtime::Scope<'scope, 'env>);

// SAFETY: it is `repr(transparent)` over that type, and has no rules of its own.
unsafe impl<'scope, 'env> TransparentWrapper<halay_runtime::Scope<'scope, 'env>>
    for Scope<'scope, 'env>
{
}

impl<'scope> Scope<'scope, '_> {
    /// As [`ProcessSet::submit`](crate::ProcessSet::submit), for a buffer that borrows. The
    /// [`Pending`](crate::Pending) may be dropped, since the scope waits.
    pub fn submit(&'scope self, name: impl Into<String>) -> Submission<'scope, 'scope> {
        Submission(self.0.submission(Matching::Name(Naming::new(name.into()))))
    }

    /// As [`ProcessSet::start`](crate::ProcessSet::start), for a buffer that borrows.
    pub fn start(&'scope self) -> Submission<'scope, 'scope> {
        Submission(self.0.submission(Matching::Order))
    }

    /// As [`ProcessSet::tagged`](crate::ProcessSet::tagged), for a buffer that borrows.
    pub fn tagged(&'scope self, tag: u64) -> Tagged<'scope, 'scope> {
        Tagged { submission: self.0.submission(Matching::Order), tag }
    }
}
