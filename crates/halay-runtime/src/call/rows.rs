//! A tensor's rows, and how they are shared among ranks.

use std::ops::Range;

use halay_core::Result;

use super::invalid;

const MAX_DIMENSIONS: usize = 64;

/// The rows of a buffer of this `shape`, and the bytes in each.
pub fn rows_in(shape: &[usize], length: usize, element: usize) -> Result<(usize, usize)> {
    if shape.len() > MAX_DIMENSIONS {
        let count = shape.len();
        return Err(invalid(format!(
            "the shape has {count} dimensions, and the limit is {MAX_DIMENSIONS}"
        )));
    }
    let (&rows, row) = shape.split_first().unwrap_or((&1, &[]));
    let row_bytes = row.iter().copied().try_fold(element, usize::checked_mul);
    match row_bytes.filter(|bytes| bytes.checked_mul(rows) == Some(length * element)) {
        Some(row_bytes) => Ok((rows, row_bytes)),
        None if length == 0 => Err(invalid(format!(
            "the shape {shape:?} does not fit 0 elements; if this is an array with gaps or in \
             another order, copy it to a dense, row-major one"
        ))),
        None => Err(invalid(format!("the shape {shape:?} does not fit {length} elements"))),
    }
}

/// The rows that fall to `rank`. The first ranks get one more when they do not divide evenly.
#[inline]
pub fn share_of_rows(rows: usize, rank: usize, size: usize) -> Range<usize> {
    let start = |rank: usize| rank * (rows / size) + rank.min(rows % size);
    start(rank)..start(rank + 1)
}

#[inline]
pub fn piece_length(length: usize, ranks: usize) -> Result<usize> {
    if length.is_multiple_of(ranks) {
        return Ok(length / ranks);
    }
    Err(invalid(format!(
        "{length} elements do not divide among {ranks} ranks; use the form that finds the sizes"
    )))
}

/// How many of an input's `rows` go to each of `size` ranks.
pub fn split_rows(rows: usize, splits: Option<Vec<usize>>, size: usize) -> Result<Vec<usize>> {
    let total = |splits: &[usize]| splits.iter().copied().fold(0, usize::saturating_add);
    Err(invalid(match splits {
        None if rows.is_multiple_of(size) => return Ok(vec![rows / size; size]),
        None => format!("{rows} rows do not divide among {size} ranks; give splits"),
        Some(splits) if splits.len() != size => {
            format!("there are {} splits for {size} ranks; give one for each", splits.len())
        }
        Some(splits) if total(&splits) > rows => {
            format!("the splits add up to {}, but there are only {rows} rows", total(&splits))
        }
        Some(splits) => return Ok(splits),
    }))
}
