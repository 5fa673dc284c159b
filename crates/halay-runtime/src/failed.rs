//! An error that carries a buffer back to its owner.

use std::fmt;

use halay_core::Error;

/// A named or started call, or a message, that failed, with the buffer that it had. `?` turns it into an [`Error`].
///
/// The buffer is untouched if the error's kind is `InvalidCall`, or a `Mismatch` or `NotFinite`
/// over this call. Otherwise the contents of an output are undefined.
///
/// ```
/// halay::testing::run(2, |world| {
///     let length = 2 + world.rank();
///     let pending = world.submit("bias").allreduce(vec![1u8; length], halay::Op::Sum).unwrap();
///     let failed = pending.wait().unwrap_err();
///     assert_eq!(failed.error().kind(), halay::ErrorKind::Mismatch);
///     assert_eq!(failed.into_buffer(), vec![1; length]);
/// });
/// ```
pub struct Failed<B> {
    error: Error,
    /// Boxed, so that a `Result` stays small.
    buffer: Box<B>,
}

impl<B> Failed<B> {
    /// Why the call failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The buffer. Nothing else uses it any more.
    pub fn into_buffer(self) -> B {
        *self.buffer
    }

    pub(crate) fn new(error: Error, buffer: B) -> Self {
        Failed { error, buffer: Box::new(buffer) }
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Error {
        failed.error
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failed<B> {
    /// Lets a program that has boxed this find the kind, whatever the buffer's type.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.error)
    }
}
