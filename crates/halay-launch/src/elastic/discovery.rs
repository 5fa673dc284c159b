//! The user's script, which prints the hosts that a job may use.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use halay_core::text;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::Host;
use crate::clock::timeout;
use crate::lines::Tail;
use crate::remote::detached;

const MAX_OUTPUT_BYTES: u64 = 8 << 20;
const TIMEOUT: Duration = Duration::from_secs(60);

/// Runs `script` once. A host that states no slots gets `slots`.
pub async fn discover(script: &OsStr, slots: usize) -> Result<Vec<Host>, String> {
    let printed = timeout(TIMEOUT, run(script)).await;
    let printed = printed.unwrap_or_else(|_| Err(format!("it took over {TIMEOUT:?}")));
    let hosts = printed.and_then(|bytes| parse(&bytes, slots));
    hosts.map_err(|why| format!("--host-discovery-script {}: {why}", script.display()))
}

pub fn parse(printed: &[u8], slots: usize) -> Result<Vec<Host>, String> {
    let hosts = Host::parse_discovered(&(text::decode(printed) + "\n"), slots);
    hosts.map_err(|why| format!("in its output, {why}"))
}

async fn run(script: &OsStr) -> Result<Vec<u8>, String> {
    let mut command = detached(&"/bin/sh".into());
    command.arg("-c").arg(as_command(script));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(|cause| format!("cannot run /bin/sh: {cause}"))?;
    let mut group = Group(child.id().and_then(|id| Pid::from_raw(id as i32)));
    let (stdout, stderr) = tokio::try_join!(read(child.stdout.take()), read(child.stderr.take()))?;
    let status = child.wait().await.map_err(|cause| cause.to_string())?;
    group.0 = None;
    if status.success() {
        return Ok(stdout);
    }
    let mut said = Tail::default();
    said.push(&stderr);
    let last = said.lines().pop().map(|line| format!(": {line}")).unwrap_or_default();
    Err(format!("it {}{last}", crate::outcome::fate(status)))
}

/// A file's name needs no `./` and no quotes.
fn as_command(script: &OsStr) -> OsString {
    let path = Path::new(".").join(script);
    let quoted =
        path.to_str().filter(|_| path.is_file()).and_then(|path| shlex::try_quote(path).ok());
    quoted.map_or_else(|| script.into(), |quoted| quoted.into_owned().into())
}

async fn read(stream: Option<impl AsyncRead + Unpin>) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    if let Some(stream) = stream {
        let read = stream.take(MAX_OUTPUT_BYTES + 1).read_to_end(&mut bytes).await;
        read.map_err(|cause| cause.to_string())?;
    }
    if bytes.len() as u64 > MAX_OUTPUT_BYTES {
        return Err(format!("it printed over {} MiB", MAX_OUTPUT_BYTES >> 20));
    }
    Ok(bytes)
}

/// Kills all that a script started, if it is given up on.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}
