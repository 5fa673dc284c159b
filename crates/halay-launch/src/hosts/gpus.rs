//! Lists of GPUs, for `CUDA_VISIBLE_DEVICES`.

use std::sync::Arc;

use super::words::Word;

pub const VARIABLE: &str = "CUDA_VISIBLE_DEVICES";
const MAX_GPUS: usize = 256;
const MAX_UUID_BYTES: usize = 64;

/// Reads numbers, ranges and UUIDs. CUDA itself would silently drop all that follows a mistake.
pub fn parse(text: &str) -> Result<Vec<String>, String> {
    let mut gpus: Vec<String> = Vec::new();
    for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        let named = expand(item).ok_or_else(|| {
            format!("GPUs are numbers below {MAX_GPUS}, rising ranges or UUIDs, such as 5,6 or 0-3")
        })?;
        for gpu in named {
            if gpus.contains(&gpu) {
                return Err(format!("GPU {gpu} is listed twice"));
            }
            gpus.push(gpu);
        }
        if gpus.len() > MAX_GPUS {
            return Err(format!("a host has at most {MAX_GPUS} GPUs"));
        }
    }
    if gpus.is_empty() { Err("no GPU is listed; write, say, 5,6".into()) } else { Ok(gpus) }
}

/// Those of a host that is listed twice.
pub fn union(first: &Arc<[String]>, second: &Arc<[String]>) -> Arc<[String]> {
    if first == second || second.is_empty() {
        return first.clone();
    }
    let added = second.iter().filter(|gpu| !first.contains(gpu));
    first.iter().chain(added).take(MAX_GPUS).cloned().collect()
}

/// Puts back together what the commas in `gpus=5,6` have cut apart.
pub fn rejoin(words: Vec<Word>) -> Vec<Word> {
    let mut joined: Vec<Word> = Vec::new();
    let is_list = |text: &str| text.get(..5).is_some_and(|key| key.eq_ignore_ascii_case("gpus="));
    let is_item =
        |text: &str| is_uuid(text) || text.chars().all(|c| c.is_ascii_digit() || c == '-');
    for word in words {
        match joined.last_mut() {
            Some(list) if word.leads && is_list(&list.text) && is_item(&word.text) => {
                list.text.extend([",", &word.text]);
            }
            _ => joined.push(word),
        }
    }
    joined
}

fn expand(item: &str) -> Option<Vec<String>> {
    if is_uuid(item) {
        return Some(vec![item.into()]);
    }
    let (first, last) = item.split_once('-').unwrap_or((item, item));
    let (first, last): (usize, usize) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
    (first <= last && last < MAX_GPUS).then(|| (first..=last).map(|gpu| gpu.to_string()).collect())
}

/// CUDA takes the start of one too. Eight digits keep a host such as `GPU-01` from passing for it.
fn is_uuid(text: &str) -> bool {
    let digits = text.strip_prefix("GPU-").or_else(|| text.strip_prefix("MIG-"));
    digits.is_some_and(|digits| {
        (8..=MAX_UUID_BYTES).contains(&digits.len())
            && digits.chars().all(|letter| letter.is_ascii_hexdigit() || letter == '-')
    })
}
