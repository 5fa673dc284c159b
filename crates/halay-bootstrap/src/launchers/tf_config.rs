//! TensorFlow's description of a cluster, as a way to start.
//!
//! Ranks are the chief or master, the workers, and then the `ps` tasks. An evaluator is no part of
//! the training cluster, so it runs alone.

use halay_core::settings::{Address, MAX_RANKS};
use halay_core::text::decode;
use serde_json::{Map, Value};

use super::{Launch, Means};
use crate::Environment;
use crate::identity::stays_on_host;

pub const VARIABLE: &str = "TF_CONFIG";
/// In the order of their ranks.
const JOBS: [&str; 4] = ["chief", "master", "worker", "ps"];
const EVALUATOR: &str = "evaluator";
const EXAMPLE: &str = r#"{"cluster": {"worker": ["node1:2222", "node2:2222"]}, "task": {"type": "worker", "index": 0}}"#;

/// Gives `None` for a process that runs alone.
pub fn detect(environment: &Environment) -> Result<Option<Launch>, String> {
    read(environment).and_then(|config| place(&config)).map_err(|why| {
        format!("{VARIABLE} cannot be used: {why}; expected the like of {EXAMPLE}, or unset it")
    })
}

pub fn is_ps_task(environment: &Environment) -> bool {
    read(environment).is_ok_and(|config| job_of(&config).as_deref() == Some("ps"))
}

fn read(environment: &Environment) -> Result<Value, String> {
    match decode(environment.get(VARIABLE).unwrap_or_default().as_bytes()).trim() {
        "" => Ok(Value::Null),
        text => match serde_json::from_str(text).map_err(|why| format!("it is not JSON: {why}"))? {
            config @ Value::Object(_) => Ok(config),
            _ => Err("it is not a JSON object".into()),
        },
    }
}

fn place(config: &Value) -> Result<Option<Launch>, String> {
    let own_job = job_of(config);
    let cluster = match &config["cluster"] {
        _ if own_job.as_deref() == Some(EVALUATOR) => return Ok(None),
        Value::Null => return Ok(None),
        Value::Object(cluster) => cluster,
        _ => return Err("\"cluster\" is not an object".into()),
    };
    let tasks = tasks(cluster)?;
    if tasks.is_empty() || tasks.len() == 1 && own_job.is_none() {
        return Ok(None);
    }
    let job = own_job.ok_or("\"task\" has no \"type\"")?;
    let index = match &config["task"]["index"] {
        Value::Null => Some(0),
        Value::String(text) => text.trim().parse().ok(),
        number => number.as_u64().and_then(|index| index.try_into().ok()),
    };
    let index: usize = index.ok_or("the task's \"index\" is not a whole number")?;
    let ranks = || (0..tasks.len()).filter(|&rank| tasks[rank].0 == job);
    let rank = ranks().nth(index).ok_or_else(|| {
        format!(
            "this task is {job:?} {index}, counting from 0, and the cluster has {}",
            ranks().count()
        )
    })?;
    if tasks.len() == 1 {
        return Ok(None);
    }

    // Only the first task's address is ever dialled.
    let address = |text: &str| text.split_once("://").map_or(text, |(_, rest)| rest).trim().parse();
    let Ok(Address::Network(host, port)) = address(tasks[0].1) else {
        return Err(format!("the address {:?} is not host:port", tasks[0].1));
    };
    Ok(Some(Launch {
        launcher: VARIABLE,
        rank,
        size: tasks.len(),
        on_one_host: tasks.iter().all(|task| address(task.1).is_ok_and(|at| stays_on_host(&at))),
        means: Some(Means::Derived { host, port, job: format!("tf-{port}") }),
    }))
}

fn job_of(config: &Value) -> Option<String> {
    config["task"]["type"].as_str().map(str::to_ascii_lowercase)
}

/// Each rank's job and address.
fn tasks(cluster: &Map<String, Value>) -> Result<Vec<(&'static str, &str)>, String> {
    let mut tasks = Vec::new();
    for (name, addresses) in cluster.iter().filter(|job| !job.0.eq_ignore_ascii_case(EVALUATOR)) {
        let Some(place) = JOBS.iter().position(|job| name.eq_ignore_ascii_case(job)) else {
            return Err(format!("the job {name:?} is none of {} and {EVALUATOR}", JOBS.join(", ")));
        };
        let listed: Option<Vec<_>> = match addresses {
            Value::Array(list) => list.iter().map(Value::as_str).collect(),
            Value::Object(by_index) => (0..by_index.len())
                .map(|index| by_index.get(&index.to_string())?.as_str())
                .collect(),
            _ => None,
        };
        let listed =
            listed.ok_or_else(|| format!("{name:?} does not list every task's address"))?;
        tasks.extend(listed.into_iter().map(|address| (place, address)));
    }
    if tasks.len() > MAX_RANKS {
        return Err(format!("it has over {MAX_RANKS} tasks"));
    }
    tasks.sort_by_key(|&(place, _)| place);
    Ok(tasks.into_iter().map(|(place, address)| (JOBS[place], address)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLUSTER: &str = r#""cluster": {"ps": ["p:1", "q:1"], "evaluator": ["e:1"],
        "worker": {"1": "b:1", "0": "a:1"}, "chief": ["grpc://[fd00::1]:2222"]}"#;

    fn of(text: &str) -> Environment {
        Environment(vec![(VARIABLE.into(), text.into())])
    }

    fn task(task: &str) -> Environment {
        of(&format!("\u{feff}{{{CLUSTER}, \"environment\": \"cloud\", \"task\": {{{task}}}}}\r\n"))
    }

    #[test]
    fn the_chief_comes_first_and_the_ps_tasks_last() {
        for (own, rank) in [
            (r#""type": "chief""#, 0),
            (r#""type": "worker", "index": 0"#, 1),
            (r#""type": "Worker", "index": "1""#, 2),
            (r#""type": "ps", "index": 1"#, 4),
        ] {
            let means =
                Means::Derived { host: "fd00::1".into(), port: 2222, job: "tf-2222".into() };
            let expected = Launch {
                launcher: VARIABLE,
                rank,
                size: 5,
                on_one_host: false,
                means: Some(means),
            };
            assert_eq!(detect(&task(own)), Ok(Some(expected)));
            assert_eq!(is_ps_task(&task(own)), rank == 4);
        }
    }

    #[test]
    fn a_cluster_on_loopback_is_on_one_host() {
        let text = r#"{"cluster": {"master": ["localhost:1"], "ps": ["127.0.0.1:2"]},
            "task": {"type": "master", "index": 0}}"#;
        assert!(detect(&of(text)).unwrap().unwrap().on_one_host);
    }

    #[test]
    fn an_evaluator_or_a_lone_task_runs_alone() {
        assert_eq!(detect(&task(r#""type": "evaluator", "index": 0"#)), Ok(None));
        let lone = r#"{"cluster": {"worker": ["a:1"]}, "task": {"type": "worker"}}"#;
        for text in [" ", "{}", r#"{"cluster": {}}"#, r#"{"task": {"type": "master"}}"#, lone] {
            assert_eq!(detect(&of(text)), Ok(None), "{text}");
        }
    }

    #[test]
    fn a_description_that_makes_no_sense_is_an_error() {
        let workers = |list| of(&format!(r#"{{"cluster": {list}, "task": {{"type": "worker"}}}}"#));
        for (environment, expected) in [
            (of("{'cluster': {}}"), "not JSON: key must be a string at line 1 column 2"),
            (of(&"[".repeat(100_000)), "not JSON"),
            (of("[]"), "not a JSON object"),
            (task(""), "no \"type\""),
            (
                task(r#""type": "worker", "index": 2"#),
                "\"worker\" 2, counting from 0, and the cluster has 2",
            ),
            (task(r#""type": "master""#), "the cluster has 0"),
            (task(r#""type": "ps", "index": -1"#), "not a whole number"),
            (workers("[]"), "\"cluster\" is not an object"),
            (workers(r#"{"workers": ["a:1"]}"#), "\"workers\" is none of chief"),
            (workers(r#"{"worker": "a:1,b:1"}"#), "does not list every"),
            (workers(r#"{"worker": {"0": "a:1", "2": "c:1"}}"#), "does not list every"),
            (workers(r#"{"worker": ["a", "b"]}"#), "\"a\" is not host:port"),
        ] {
            let error = detect(&environment).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
