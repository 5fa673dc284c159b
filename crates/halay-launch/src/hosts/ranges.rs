//! Slurm's notation for many names, such as `r[1-2]n[03,07-09]`.

use halay_core::settings::MAX_RANKS;

/// Which bounds the memory that a short pattern can take.
const MAX_NAME_BYTES: usize = 512;

/// Every name that `pattern` stands for. Too many are refused before any is made.
pub fn expand(pattern: &str) -> Result<Vec<String>, String> {
    let (mut names, mut rest) = (vec![String::new()], pattern);
    while let Some((plain, bracketed)) = rest.split_once('[') {
        let (list, after) = bracketed.split_once(']').ok_or("a [ is never closed")?;
        let mut numbers = Vec::new();
        for range in list.split(',') {
            let (first, last, width) = bounds(range).ok_or_else(|| {
                format!("[{list}] is not a list of numbers and rising ranges, such as [01-04,7]")
            })?;
            if (numbers.len() + (last - first) as usize + 1) * names.len() > MAX_RANKS {
                return Err(format!("it stands for over {MAX_RANKS} hosts"));
            }
            if names[0].len() + plain.len() + width + after.find('[').unwrap_or(after.len())
                > MAX_NAME_BYTES
            {
                return Err("the name is too long".into());
            }
            numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
        }
        let with_each = |name| numbers.iter().map(move |number| format!("{name}{plain}{number}"));
        (names, rest) = (names.iter().flat_map(with_each).collect(), after);
    }
    Ok(names.into_iter().map(|name| name + rest).collect())
}

/// The first and last number, and the width to which zeros pad them.
fn bounds(range: &str) -> Option<(u32, u32, usize)> {
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let width = first.trim().len();
    let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
    (first <= last).then_some((first, last, width))
}
