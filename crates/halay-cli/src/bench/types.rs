//! Element types, operations and roots, under the names of both Rust and nccl-tests.

use halay::{Compression, DType, Op, Reduction};

use super::collective::{Collective, Kind};
use crate::failure::Failure;

#[derive(clap::Args)]
pub struct Operands {
    /// Element types: all, or a list of half, bfloat16, float, double, int8 to uint64, or Rust's
    /// names
    #[arg(short, long, value_name = "LIST", default_value = "float", value_delimiter = ',')]
    #[arg(value_parser = parse_types)]
    datatype: Vec<&'static [DType]>,

    /// Operations of a reduction: all, or a list of sum, prod, min, max, avg
    #[arg(short, long, value_name = "LIST", default_value = "sum", value_delimiter = ',')]
    #[arg(value_parser = parse_ops)]
    op: Vec<&'static [Op]>,

    /// The root of a broadcast, reduce, gather or scatter: a rank, or all
    #[arg(short, long, value_name = "RANK", default_value = "0", value_parser = parse_root)]
    root: Root,

    /// Compress an allreduce or reduce-scatter. Bandwidths count the bytes before that
    #[arg(long, value_enum, value_name = "TYPE", ignore_case = true)]
    compress: Option<WireType>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum WireType {
    #[value(aliases = ["fp16", "half"])]
    F16,
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(alias = "i8")]
    Int8,
    #[value(alias = "i4")]
    Int4,
}

impl WireType {
    pub fn name(self) -> &'static str {
        ["f16", "bf16", "int8", "int4"][self as usize]
    }

    pub fn compression(self) -> Compression {
        [Compression::F16, Compression::BF16, Compression::Int8, Compression::Int4][self as usize]
    }

    /// `op`, compressed if there is a `wire_type`.
    pub fn applied(wire_type: Option<Self>, op: Op) -> Reduction {
        wire_type
            .map_or(op.into(), |wire_type| Reduction::new(op).compress(wire_type.compression()))
    }
}

#[derive(Clone, Copy)]
enum Root {
    Rank(usize),
    All,
}

impl Operands {
    /// Each chosen type with each operation and root. As in nccl-tests, a collective that takes no
    /// operation or root ignores it, so that one command line serves for all.
    pub fn collectives(&self, kind: Kind, ranks: usize) -> Result<Vec<Collective>, Failure> {
        if kind == Kind::Sendrecv && ranks == 1 {
            return Err(Failure::usage("sendrecv needs at least 2 ranks: try -np 2"));
        }
        let ops = if kind.reduces() { self.op.concat() } else { vec![Op::Sum] };
        let is_compressible = matches!(kind, Kind::Allreduce | Kind::ReduceScatter)
            && ops.iter().all(|op| matches!(op, Op::Sum | Op::Average))
            && self.datatype.concat().iter().all(|dtype| dtype.is_float());
        if self.compress.is_some() && !is_compressible {
            let needs = "--compress needs an allreduce or reduce-scatter of floats, by sum or avg";
            return Err(Failure::usage(needs));
        }
        let roots = match self.root {
            _ if !kind.has_root() => 0..1,
            Root::All => 0..ranks,
            Root::Rank(root) if root < ranks => root..root + 1,
            Root::Rank(root) => {
                let last = ranks - 1;
                return Err(Failure::usage(format!("--root {root}: the last rank is {last}")));
            }
        };
        let mut collectives = Vec::new();
        for dtype in self.datatype.concat() {
            for &op in &ops {
                collectives.extend(roots.clone().map(|root| Collective {
                    is_shared: false,
                    compress: self.compress,
                    kind,
                    dtype,
                    op,
                    root,
                    ranks,
                }));
            }
        }
        Ok(collectives)
    }
}

fn parse_root(text: &str) -> Result<Root, &'static str> {
    match text.trim() {
        text if text.eq_ignore_ascii_case("all") => Ok(Root::All),
        text => text.parse().map(Root::Rank).map_err(|_| "expected a rank, or all"),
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
