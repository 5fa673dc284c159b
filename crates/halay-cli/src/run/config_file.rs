//! horovodrun's YAML file.

use std::fmt;
use std::path::Path;

use halay_core::text;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_saphyr::{
    DuplicateKeyPolicy, Spanned, budget, options, with_deserializer_from_str_with_options,
};

use super::tuning::{KNOBS, Tuning};
use crate::failure::Failure;
use crate::launch::warn;

const MAX_FILE_KIB: u64 = 64;
const MAX_DEPTH: usize = 16;

pub fn read(path: &Path) -> Result<Tuning, Failure> {
    let file = format!("--config-file {}", path.display());
    let refuse = |why| Failure::usage(format!("{file}: {why}"));
    let text = text::read(path, MAX_FILE_KIB).map_err(|cause| refuse(cause.to_string()))?;
    let (tuning, unknown) = parse(&text).map_err(refuse)?;
    if !unknown.is_empty() {
        warn(format_args!(
            "{file}: these keys are not horovodrun's, and have no effect: {}",
            unknown.join(", ")
        ));
    }
    Ok(tuning)
}

/// Also returns the keys that mean nothing.
fn parse(text: &str) -> Result<(Tuning, Vec<String>), String> {
    let (mut tuning, mut unknown, mut leaves) = (Tuning::default(), Vec::new(), Vec::new());
    // `Tuning::set` refuses a repeated key only if its values differ.
    let options = options! {
        budget: budget! { max_depth: MAX_DEPTH },
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        with_snippet: false,
    };
    let hint =
        if text.contains("\n\t") { "; indent with blanks or with tabs, not both" } else { "" };
    with_deserializer_from_str_with_options(&untab(text), options, |yaml| {
        Section { prefix: String::new(), leaves: &mut leaves }.deserialize(yaml)
    })
    .map_err(|error| error.render_with_formatter(&serde_saphyr::UserMessageFormatter) + hint)?;
    for (key, value, line) in leaves {
        match KNOBS.iter().find(|tunable| tunable.key == key) {
            Some(_) if value.is_empty() => {}
            Some(tunable) => {
                tuning.set(tunable, &value).map_err(|why| format!("line {line}: {key}: {why}"))?
            }
            None if key == "controller" => {}
            None => unknown.push(format!("{key:?} (line {line})")),
        }
    }
    Ok((tuning, unknown))
}

/// YAML forbids tabs in indentation, but editors put them there.
fn untab(text: &str) -> String {
    let widen = |line: &str| {
        let (indent, rest) = line.split_at(line.len() - line.trim_start_matches([' ', '\t']).len());
        format!("{}{rest}\n", indent.replace('\t', "        "))
    };
    text.replace('\u{a0}', " ").lines().map(widen).collect()
}

/// Reads the whole file, or the section whose keys start with `prefix`.
struct Section<'a> {
    prefix: String,
    /// Each key, joined to its section's by a dot, with its line. An unknown key's value is empty.
    leaves: &'a mut Vec<(String, String, u64)>,
}

impl<'de> DeserializeSeed<'de> for Section<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<(), D::Error> {
        yaml.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Section<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("lines such as `key: value`, with a blank after the colon")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let Section { prefix, leaves } = self;
        while let Some(name) = entries.next_key::<Spanned<String>>()? {
            let key = format!("{prefix}{:.80}", name.value.to_lowercase().replace('-', "_"));
            let (prefix, line) = (format!("{key}."), name.referenced.line());
            if KNOBS.iter().any(|tunable| tunable.key.starts_with(&prefix)) {
                entries.next_value_seed(Section { prefix, leaves })?;
            } else if KNOBS.iter().any(|tunable| tunable.key == key) {
                leaves.push((key, entries.next_value::<Option<_>>()?.unwrap_or_default(), line));
            } else if entries.next_value::<Option<IgnoredAny>>()?.is_some() {
                leaves.push((key, String::new(), line));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables(text: &str) -> String {
        let pairs = Tuning::default().over(parse(text).unwrap().0);
        Vec::from_iter(pairs.iter().map(|(name, value)| format!("{name}={value}"))).join(" ")
    }

    #[test]
    fn one_file_in_many_hands() {
        for text in [
            "controller: gloo\nparams:\n  fusion_threshold_mb: 32\nstall_check:\n  enabled: false\n",
            "---\nParams:\n\tFusion-Threshold-MB: '32' # was 64\n\tcache_capacity:\nstall_check:\n\tenabled: No",
            "{mine: [1, {a: [2]}], size: &s 32.0, params: {fusion_threshold_mb: *s}, stall_check: {enabled: off}}",
            "mine: &m {fusion_threshold_mb: 32}\nparams: {<<: *m}\nstall_check: {enabled: 0}\nparams:",
        ] {
            assert_eq!(
                variables(text),
                "HOROVOD_FUSION_THRESHOLD=33554432 HOROVOD_STALL_CHECK_DISABLE=1"
            );
        }
        assert_eq!(variables("# nothing yet\n"), "");
    }

    #[test]
    fn autotune_values_count_only_when_it_is_on() {
        assert_eq!(variables("autotune: {warmup_samples: 5}"), "");
        let both = "HOROVOD_AUTOTUNE=1 HOROVOD_AUTOTUNE_WARMUP_SAMPLES=5";
        assert_eq!(variables("autotune: {warmup_samples: 5, enabled: true}"), both);
    }

    #[test]
    fn unknown_keys_are_listed() {
        assert_eq!(
            parse("params:\n  fusion_mb: 1\n").unwrap().1,
            ["\"params.fusion_mb\" (line 2)"]
        );
    }

    #[test]
    fn mistakes_are_refused_with_their_line() {
        for (text, expected) in [
            ("params:\n  cycle_time_ms: -1", "line 2: params.cycle_time_ms: expected a number"),
            ("autotune:\n  gaussian_process_noise: 1.5", "0 to 1"),
            ("params:\n  cache_capacity: [1]", "scalar at line 2"),
            ("params:\n  cache_capacity:1", "a blank after the colon"),
            ("params:\n  cache_capacity: 1\n  cache_capacity: 2", "line 3"),
            ("params:\n\tcache_capacity: 1\n  cycle_time_ms: 1", "with tabs, not both"),
            ("params: {", "unclosed bracket"),
            (&format!("a:\n{}", "- ".repeat(10_000)), "depth: 17 } at line 2"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
