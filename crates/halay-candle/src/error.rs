//! An error of either library.

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. `?` also turns it into candle's error.
///
/// Its source is the error inside, which is how [`Member::run`](halay::elastic::Member::run) finds
/// out that a rank was lost.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Communication failed, or the ranks disagree.
    #[error("{0}")]
    Halay(#[from] halay::Error),
    /// The backward pass, the optimizer or a copy of a tensor failed on this rank.
    #[error("{0}")]
    Candle(#[from] candle_core::Error),
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Halay(error) => candle_core::Error::wrap(error),
            Error::Candle(error) => error,
        }
    }
}
