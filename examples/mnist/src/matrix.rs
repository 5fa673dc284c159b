//! A checked call into `matrixmultiply`, whose interface is raw pointers.

#![allow(unsafe_code)]

/// A borrowed matrix, possibly transposed. Its strides never leave `values`.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    values: &'a [f32],
    rows: usize,
    columns: usize,
    row_stride: isize,
    column_stride: isize,
}

impl<'a> Matrix<'a> {
    /// Views `values` as rows of `columns` numbers each.
    pub fn new(values: &'a [f32], columns: usize) -> Self {
        let rows = values.len() / columns;
        assert_eq!(rows * columns, values.len());
        Matrix { values, rows, columns, row_stride: columns as isize, column_stride: 1 }
    }

    pub fn transposed(self) -> Self {
        Matrix {
            values: self.values,
            rows: self.columns,
            columns: self.rows,
            row_stride: self.column_stride,
            column_stride: self.row_stride,
        }
    }

    /// Overwrites `product`, row by row, with `self` times `other`.
    pub fn times(self, other: Matrix, product: &mut [f32]) {
        assert_eq!(self.columns, other.rows);
        assert_eq!(self.rows.checked_mul(other.columns), Some(product.len()));
        // SAFETY: each factor's shape and strides cover exactly its slice, the assertions fit the
        // shapes to each other and to `product`, and `product` is borrowed exclusively.
        unsafe {
            matrixmultiply::sgemm(
                self.rows,
                self.columns,
                other.columns,
                1.0,
                self.values.as_ptr(),
                self.row_stride,
                self.column_stride,
                other.values.as_ptr(),
                other.row_stride,
                other.column_stride,
                0.0,
                product.as_mut_ptr(),
                other.columns as isize,
                1,
            );
        }
    }
}
