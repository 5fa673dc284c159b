//! Reads a list of tensors: lines of `name count`, as editors and spreadsheets save them.

use std::collections::HashMap;
use std::path::Path;

use halay_core::text;
use serde::{Deserialize, Serialize};

use crate::failure::Failure;

const MAX_FILE_KIB: u64 = 16 << 10;
pub const MAX_TENSORS: usize = 100_000;
const MAX_NAME_BYTES: usize = 1024;
const MAX_COUNT: u64 = 1 << 40;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Tensor {
    pub name: String,
    pub count: usize,
    /// The multiplications that each element takes part in, for one sample.
    pub uses: usize,
}

impl Tensor {
    /// One whose layer's work is taken to follow its size.
    fn new(name: impl Into<String>, count: usize) -> Self {
        Tensor { name: name.into(), count, uses: 1 }
    }

    pub fn work(&self) -> f64 {
        self.count as f64 * self.uses as f64
    }
}

/// `tensors` of `count` elements each, with names as long as a real model's.
pub fn equal(tensors: usize, count: usize) -> Vec<Tensor> {
    (0..tensors).map(|index| Tensor::new(format!("layers.{index}.weight"), count)).collect()
}

pub fn read(path: &Path) -> Result<Vec<Tensor>, Failure> {
    let refuse = |why| Failure::usage(format!("--tensors {}: {why}", path.display()));
    let text = text::read(path, MAX_FILE_KIB).map_err(|cause| refuse(cause.to_string()))?;
    parse(&text).map_err(refuse)
}

fn parse(text: &str) -> Result<Vec<Tensor>, String> {
    let mut tensors = Vec::new();
    let mut first_lines = HashMap::new();
    for (line, number) in text.lines().zip(1..) {
        let at = |why: String| format!("line {number}: {why}");
        let Some(tensor) = parse_line(line).map_err(at)? else { continue };
        if let Some(first) = first_lines.insert(tensor.name.clone(), number) {
            let name = tensor.name;
            return Err(at(format!("{name:?} is also on line {first}; names must differ")));
        }
        if is_total(&tensor, &tensors) {
            return Err(at("this is the total of the lines above; put a # before it".into()));
        }
        if tensors.len() == MAX_TENSORS {
            return Err(at(format!("a step has at most {MAX_TENSORS} tensors")));
        }
        tensors.push(tensor);
    }
    if tensors.is_empty() {
        return Err("no tensors are listed; expected lines such as `fc.weight 2048000`".into());
    }
    Ok(tensors)
}

/// A spreadsheet's last row, which would silently double the step.
fn is_total(row: &Tensor, above: &[Tensor]) -> bool {
    let name = row.name.trim_end_matches(':');
    ["total", "sum"].iter().any(|word| name.eq_ignore_ascii_case(word))
        && row.count == above.iter().map(|tensor| tensor.count).sum::<usize>()
}

fn parse_line(line: &str) -> Result<Option<Tensor>, String> {
    let fields = line.split(|c: char| c.is_whitespace() || c == ',' || c == ';');
    let fields = fields.map(|field| field.trim_matches('"')).filter(|field| !field.is_empty());
    let fields: Vec<_> = fields.take_while(|field| !field.starts_with('#')).take(3).collect();
    let excerpt = || line.trim().chars().take(80).collect::<String>();
    match fields[..] {
        [] => Ok(None),
        [name, _] if name.len() > MAX_NAME_BYTES => {
            Err(format!("the name is longer than {MAX_NAME_BYTES} bytes"))
        }
        [name, count] => match count.parse::<usize>() {
            Ok(count) if count as u64 <= MAX_COUNT => Ok(Some(Tensor::new(name, count))),
            _ => Err(format!(
                "the count in {:?} is not a whole number from 0 to 2^40; a heading needs a # \
                 before it",
                excerpt()
            )),
        },
        _ => Err(format!(
            "expected a name and one element count, such as `fc.weight 2048000`, but found {:?}; \
             a comment needs a # before it",
            excerpt()
        )),
    }
}

#[cfg(test)]
mod tests {
    use halay_core::text::decode;

    use super::*;

    #[test]
    fn untidy_files_read_like_clean_ones() {
        let clean = "a#1 10\nbé 0\n";
        let expected = [("a#1", 10), ("bé", 0)].map(|(name, count)| Tensor::new(name, count));
        let utf16 = |unit: fn(u16) -> [u8; 2]| -> Vec<u8> {
            format!("\u{feff}{clean}").encode_utf16().flat_map(unit).collect()
        };
        let texts = [
            clean,
            "\u{feff}a#1 10\r\nbé 0",
            "a#1\t10\rbé\u{a0}0\r",
            "# name, count\n\n  a#1, 10  # first\n,,\n\"bé\";\"0\";\n",
        ];
        let encoded = [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)];
        for bytes in texts.map(Vec::from).iter().chain(&encoded) {
            assert_eq!(parse(&decode(bytes)).unwrap(), expected, "{}", bytes.escape_ascii());
        }
    }

    #[test]
    fn errors_name_the_line() {
        let too_many: String = (0..=MAX_TENSORS).map(|index| format!("t{index} 1\n")).collect();
        for (text, expected) in [
            ("a 1\r\n\r\na 2", "line 3: \"a\" is also on line 1"),
            ("a 1\nb", "line 2: expected a name and one element count"),
            ("a 1,024", "line 1: expected a name and one element count"),
            ("a 1.024", "line 1: the count"),
            ("a 1\nb 2\nTotal 3", "line 3: this is the total"),
            ("a -1", "line 1: the count"),
            ("a 1099511627777", "line 1: the count"),
            ("a\0 \x001\0", "line 1: the count"),
            (&format!("{} 1", "a".repeat(1025)), "line 1: the name is longer"),
            (&too_many, "line 100001: a step has at most"),
            ("# nothing\n", "no tensors"),
        ] {
            let error = parse(&decode(text.as_bytes())).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
