//! Element types and operations, under the names of both Rust and nccl-tests.

use halay::{DType, Op};

#[derive(clap::Args)]
pub struct Reductions {
    /// Element types: all, or a list of half, bfloat16, float, double, int8 to uint64, or Rust's
    /// names
    #[arg(short, long, value_name = "LIST", default_value = "float", value_delimiter = ',')]
    #[arg(value_parser = parse_types)]
    datatype: Vec<&'static [DType]>,

    /// Operations: all, or a list of sum, prod, min, max, avg
    #[arg(short, long, value_name = "LIST", default_value = "sum", value_delimiter = ',')]
    #[arg(value_parser = parse_ops)]
    op: Vec<&'static [Op]>,
}

impl Reductions {
    /// Each chosen type with each chosen operation.
    pub fn pairs(&self) -> Vec<(DType, Op)> {
        let ops = self.op.concat();
        self.datatype
            .concat()
            .iter()
            .flat_map(|&dtype| ops.iter().map(move |&op| (dtype, op)))
            .collect()
    }
}

fn parse_types(text: &str) -> Result<&'static [DType], String> {
    let name = match text.trim().to_ascii_lowercase().as_str() {
        "half" => "f16".to_owned(),
        "float" => "f32".to_owned(),
        "double" => "f64".to_owned(),
        "int" => "i32".to_owned(),
        other => other.replace("float", "f").replace("uint", "u").replace("int", "i"),
    };
    select(&name, DType::ALL, DType::name)
}

fn parse_ops(text: &str) -> Result<&'static [Op], String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "prod" => Ok(&[Op::Product]),
        "avg" | "mean" => Ok(&[Op::Average]),
        name => select(name, Op::ELEMENTWISE, Op::name),
    }
}

fn select<T: Copy>(
    name: &str,
    all: &'static [T],
    name_of: fn(T) -> &'static str,
) -> Result<&'static [T], String> {
    if name == "all" {
        return Ok(all);
    }
    all.iter().find(|&&known| name_of(known) == name).map(std::slice::from_ref).ok_or_else(|| {
        let names: Vec<_> = all.iter().map(|&known| name_of(known)).collect();
        format!("expected all, {}", names.join(", "))
    })
}

/// Evaluates `$body` with `$type` standing for the Rust type of `$dtype`.
macro_rules! with_type {
    ($dtype:expr, $type:ident => $body:expr) => {
        $crate::bench::types::with_type!($dtype, $type => $body;
            F16 halay::f16, BF16 halay::bf16, F32 f32, F64 f64,
            I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64)
    };
    ($dtype:expr, $type:ident => $body:expr; $($variant:ident $rust:ty),*) => {
        match $dtype {
            $(halay::DType::$variant => {
                type $type = $rust;
                $body
            })*
            other => unreachable!("{other} is missing from with_type"),
        }
    };
}
pub(super) use with_type;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_names_of_nccl_tests_are_understood() {
        let names = "half bfloat16 float Double int8 uint8 int32 uint32 int64 uint64 float32 u16";
        let types: Vec<_> = names.split(' ').map(|n| parse_types(n).unwrap()[0].name()).collect();
        assert_eq!(types.join(" "), "f16 bf16 f32 f64 i8 u8 i32 u32 i64 u64 f32 u16");
        assert_eq!(parse_ops("prod"), parse_ops("product"));
        assert_eq!(parse_ops("avg"), parse_ops("average"));
    }
}
