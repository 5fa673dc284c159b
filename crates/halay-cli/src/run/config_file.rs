//! horovodrun's YAML file.
//!
//! It is read as a stream of events and nothing is built from them, so aliases cannot multiply it.

use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;
use std::str::Chars;

use halay_core::text;
use yaml_rust2::parser::{Event, Parser};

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
    let (mut tuning, mut unknown) = (Tuning::default(), Vec::new());
    let hint =
        if text.contains("\n\t") { "; indent with blanks or with tabs, not both" } else { "" };
    for Leaf { key, value, line } in leaves(&untab(text)).map_err(|why| why + hint)? {
        let knob = KNOBS.iter().find(|knob| knob.key == key);
        let is_section = KNOBS.iter().any(|knob| knob.key.split('.').next() == Some(&key));
        let outcome = match (knob, value.as_deref()) {
            (_, Some("" | "~" | "null" | "Null" | "NULL")) => Ok(()),
            (Some(knob), Some(value)) => tuning.set(knob, value),
            (Some(_), None) => Err("expected a single value"),
            _ if key.is_empty() || is_section => {
                Err("expected lines such as `key: value`, with a blank after the colon")
            }
            _ if key == "controller" => Ok(()),
            _ => {
                unknown.push(format!("{key:?} (line {line})"));
                Ok(())
            }
        };
        outcome.map_err(|why| {
            format!("line {line}: {key}{}{why}", if key.is_empty() { "" } else { ": " })
        })?;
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

/// A value, under its keys joined by dots. A list, or an alias of more than a scalar, is `None`.
struct Leaf {
    key: String,
    value: Option<Rc<str>>,
    line: usize,
}

fn leaves(text: &str) -> Result<Vec<Leaf>, String> {
    let mut parser = Parser::new_from_str(text);
    // For each open mapping, the key whose value comes next.
    let mut keys: Vec<Option<String>> = Vec::new();
    let (mut found, mut anchors) = (Vec::new(), HashMap::new());
    loop {
        let (event, line) = next_event(&mut parser, keys.len())?;
        let value = match event {
            Event::StreamEnd => return Ok(found),
            Event::MappingStart(..) => {
                keys.push(None);
                continue;
            }
            Event::MappingEnd => {
                keys.pop();
                keys.last_mut().map(Option::take);
                continue;
            }
            Event::SequenceStart(..) => skip_list(&mut parser, keys.len()).map(|()| None)?,
            Event::Scalar(text, _, anchor, _) => {
                let text = Rc::<str>::from(text);
                anchors.insert(anchor, text.clone());
                Some(text)
            }
            Event::Alias(anchor) => anchors.get(&anchor).cloned(),
            _ => continue,
        };
        if let Some(key @ None) = keys.last_mut() {
            let start: String = value.unwrap_or_default().chars().take(80).collect();
            *key = Some(start.to_lowercase().replace('-', "_"));
        } else {
            let key = Vec::from_iter(keys.iter().flatten().map(String::as_str)).join(".");
            found.push(Leaf { key, value, line });
            keys.last_mut().map(Option::take);
        }
    }
}

fn skip_list(parser: &mut Parser<Chars>, outer_depth: usize) -> Result<(), String> {
    let mut depth = 1;
    while depth > 0 {
        match next_event(parser, outer_depth + depth)?.0 {
            Event::SequenceStart(..) | Event::MappingStart(..) => depth += 1,
            Event::SequenceEnd | Event::MappingEnd | Event::StreamEnd => depth -= 1,
            _ => {}
        }
    }
    Ok(())
}

/// With its line.
fn next_event(parser: &mut Parser<Chars>, depth: usize) -> Result<(Event, usize), String> {
    match parser.next_token() {
        Ok((event, place)) if depth <= MAX_DEPTH => Ok((event, place.line())),
        Ok((_, place)) => Err(format!("line {}: it is nested over {MAX_DEPTH} deep", place.line())),
        Err(error) => {
            Err(format!("line {}: this is not YAML: {}", error.marker().line(), error.info()))
        }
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
            ("params:\n  cache_capacity: [1]", "single value"),
            ("params:\n  cache_capacity:1", "a blank after the colon"),
            ("params:\n  cache_capacity: 1\n  cache_capacity: 2", "line 3"),
            ("params: {", "not YAML"),
            (&"- ".repeat(10_000), "16 deep"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
