//! This host's RDMA ports, for `halay info`.

use halay_bootstrap::{Environment, verbs};
use halay_core::settings::Settings;
use halay_core::text::plain;
use halay_verbs::{Gid, Layer, Port, Verdict};
use serde::Serialize;

#[derive(Serialize)]
pub struct Entry {
    name: String,
    taken: bool,
    why: String,
    /// Known for a port that could be opened.
    mtu_bytes: Option<u32>,
    /// The index of the GID that it tries first.
    gid_index: Option<u8>,
    #[serde(flatten)]
    port: Port,
}

/// The ports in the order that they are tried. The error is a bad setting.
pub fn survey(environment: &Environment) -> Result<Vec<Entry>, String> {
    let settings = Settings::parse(environment.0.clone()).unwrap_or_default();
    let (rdma, verdicts) = verbs::survey(&settings, environment, 2)?;
    let entry = |Verdict { port, gids, is_near }| {
        let (name, first) = (port.name(), gids.map(|gids| gids.into_iter().next()));
        let first = first.and_then(|first| match settings.transports.verbs {
            true => Ok(first),
            false => Err(format!("barred by HALAY_TRANSPORT={}", settings.transports)),
        });
        Entry {
            mtu_bytes: rdma.as_ref().ok().and_then(|rdma| rdma.mtu_bytes(&name)),
            gid_index: first.as_ref().ok().and_then(|gid| Some(gid.as_ref()?.index)),
            taken: first.is_ok(),
            why: first.err().unwrap_or_else(|| {
                if is_near { "it opens" } else { "it opens, but is on another socket" }.into()
            }),
            name,
            port,
        }
    };
    Ok(verdicts.into_iter().map(entry).collect())
}

pub fn section(entries: &[Entry]) -> String {
    if entries.is_empty() {
        return "RDMA ports: none".into();
    }
    let lines = entries.iter().flat_map(Entry::lines).map(|line| plain(&line));
    format!("RDMA ports, in the order that they are tried\n{}", Vec::from_iter(lines).join("\n"))
}

impl Entry {
    fn lines(&self) -> Vec<String> {
        let port = &self.port;
        let link = [
            Some(format!("{} ({})", port.state, port.physical_state)),
            Some(port.layer.to_string()),
            Some(format!("{} Gbit/s", f64::from(port.mbits_s) / 1e3)),
            self.mtu_bytes.map(|bytes| format!("MTU {bytes}")),
            (port.layer == Layer::InfiniBand).then(|| format!("LID {}", port.lid)),
        ];
        let device = [
            Some(format!("GUID {}", port.guid)),
            (!port.firmware.is_empty()).then(|| format!("firmware {}", port.firmware)),
            port.pci.as_ref().map(|address| format!("at {address}")),
            port.virtual_function_of
                .as_ref()
                .map(|parent| format!("a virtual function of {parent}")),
        ];
        let list = |facts: &[Option<String>]| {
            format!("   {}", facts.iter().flatten().cloned().collect::<Vec<_>>().join(", "))
        };
        let gid = |gid: &Gid| {
            format!(
                "   GID {gid}{}",
                if self.gid_index == Some(gid.index) { ", tried first" } else { "" }
            )
        };
        let verdict =
            format!(" {}  {}: {}", self.name, super::TAKEN[usize::from(self.taken)], self.why);
        [verdict, list(&link), list(&device)].into_iter().chain(port.gids.iter().map(gid)).collect()
    }
}
