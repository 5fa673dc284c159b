//! The RDMA ports of a machine, as sysfs describes them. This needs no library and no permission.

use std::path::Path;
use std::{fmt, fs};

use serde::{Deserialize, Serialize};

use super::Gid;

/// Where the kernel lists the devices.
const SYSFS: &str = "/sys/class/infiniband";
const MAX_CORES: usize = 1 << 16;

/// One port of one device.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Port {
    /// As in `mlx5_1`.
    pub device: String,
    /// From 1.
    pub number: u8,
    /// `ACTIVE`, `DOWN`, `INIT` or `ARMED`.
    pub state: String,
    /// `LinkUp`, `Polling`, `Disabled` and so on.
    pub physical_state: String,
    /// What the port is plugged into.
    pub layer: Layer,
    /// The rate of its link.
    pub mbits_s: u32,
    /// Its address within an InfiniBand subnet.
    pub lid: u16,
    /// The device's identifier.
    pub guid: String,
    /// The version of the device's firmware.
    pub firmware: String,
    /// The device's PCI address.
    pub pci: Option<String>,
    /// For a virtual function, the PCI address of its physical one.
    pub virtual_function_of: Option<String>,
    /// The entries of its GID table that are in use.
    pub gids: Vec<Gid>,
    /// The cores on the device's socket, if that is known.
    #[serde(skip)]
    pub cores: Vec<usize>,
    /// The place in its table of P_Keys of the first full membership, or else of the first of any.
    #[serde(skip)]
    pub partition_index: u16,
    /// The traffic class that an administrator has set for all its RoCE connections.
    #[serde(skip)]
    pub traffic_class: Option<u8>,
}

/// A link layer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Layer {
    /// Native InfiniBand.
    InfiniBand,
    /// RDMA over Converged Ethernet.
    RoCE,
    /// iWARP, EFA and the like, which connect in other ways.
    #[default]
    Other,
}

impl Port {
    /// Whether the kernel lists any device. This is all that a job without RDMA pays.
    pub fn any_exist() -> bool {
        !entries(Path::new(SYSFS)).is_empty()
    }

    /// Those of this machine.
    pub fn all() -> Vec<Port> {
        Port::all_under(Path::new(SYSFS))
    }

    /// In the order that people count: `mlx5_2` before `mlx5_10`.
    pub(super) fn all_under(root: &Path) -> Vec<Port> {
        let of_device = |device: String| {
            let folder = root.join(&device);
            let numbers =
                entries(&folder.join("ports")).into_iter().filter_map(|name| name.parse().ok());
            numbers.map(move |number| Port::read(&folder, &device, number))
        };
        let mut ports: Vec<_> = entries(root).into_iter().flat_map(of_device).collect();
        ports.sort_by_cached_key(|port| {
            let stem = port.device.trim_end_matches(|letter: char| letter.is_ascii_digit());
            (stem.to_owned(), port.device.len(), port.device.clone(), port.number)
        });
        ports
    }

    /// As in `mlx5_1:1`.
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.number)
    }

    /// Whether it is on the same socket as one of `cores`, or nothing says otherwise.
    pub fn is_near(&self, cores: &[usize]) -> bool {
        self.cores.is_empty() || self.cores.iter().any(|core| cores.contains(core))
    }

    /// Why no setting could make it usable.
    pub fn objection(&self) -> Option<String> {
        Some(match (self.layer, self.state.as_str()) {
            (Layer::Other, _) => "it is neither InfiniBand nor RoCE".into(),
            (_, "ACTIVE") => return None,
            (Layer::InfiniBand, "INIT") => {
                "it is in state INIT: no subnet manager has set it up".into()
            }
            (_, state) => format!("it is {state} ({})", self.physical_state),
        })
    }

    fn read(device_folder: &Path, device: &str, number: u8) -> Port {
        let folder = device_folder.join(format!("ports/{number}"));
        let (of_port, of_device) =
            (|name| text(&folder.join(name)), |name| text(&device_folder.join(name)));
        // As in "4: ACTIVE".
        let word = |text: String| text.rsplit(": ").next().unwrap_or_default().to_owned();
        let link = |name| {
            Some(fs::read_link(device_folder.join(name)).ok()?.file_name()?.to_str()?.to_owned())
        };
        let gbits_s =
            of_port("rate").split(' ').next().and_then(|figure| figure.parse::<f64>().ok());
        Port {
            device: device.into(),
            number,
            state: word(of_port("state")),
            physical_state: word(of_port("phys_state")),
            layer: match (word(of_device("node_type")).as_str(), of_port("link_layer").as_str()) {
                ("CA", "InfiniBand") => Layer::InfiniBand,
                ("CA", "Ethernet") => Layer::RoCE,
                _ => Layer::Other,
            },
            mbits_s: (gbits_s.unwrap_or(0.0) * 1e3) as u32,
            lid: u16::from_str_radix(of_port("lid").trim_start_matches("0x"), 16).unwrap_or(0),
            guid: of_device("node_guid"),
            firmware: of_device("fw_ver"),
            pci: link("device"),
            virtual_function_of: link("device/physfn"),
            gids: gid_table(&folder),
            cores: core_list(&of_device("device/local_cpulist")),
            partition_index: best_partition(&folder),
            traffic_class: text(&device_folder.join(format!("tc/{number}/traffic_class")))
                .lines()
                .find_map(|line| line.strip_prefix("Global tclass=")?.parse().ok()),
        }
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// The table has holes, in a container above all. A connection can name only the first 256 entries.
fn gid_table(port: &Path) -> Vec<Gid> {
    let lines = (0..=u8::MAX).map_while(|index| {
        Some((index, fs::read_to_string(port.join(format!("gids/{index}"))).ok()?))
    });
    let entry = |(index, line): (u8, String)| {
        let address: std::net::Ipv6Addr = line.trim().parse().ok()?;
        // An unused InfiniBand entry still has the subnet's prefix.
        (address.to_bits() as u64 != 0).then(|| Gid {
            index,
            address,
            version: match text(&port.join(format!("gid_attrs/types/{index}"))).as_str() {
                "" => None,
                kind => Some(if kind.ends_with("v2") { 2 } else { 1 }),
            },
            interface: text(&port.join(format!("gid_attrs/ndevs/{index}"))),
        })
    };
    lines.filter_map(entry).collect()
}

/// Two limited members of a partition cannot reach each other.
fn best_partition(port: &Path) -> u16 {
    const FULL_MEMBER: u16 = 0x8000;
    let keys = (0..=u16::MAX).map_while(|index| {
        let key = text(&port.join(format!("pkeys/{index}")));
        Some((index, u16::from_str_radix(key.trim_start_matches("0x"), 16).ok()?))
    });
    let mut memberships = keys.filter(|(_, key)| key & !FULL_MEMBER != 0).peekable();
    let first = memberships.peek().copied();
    memberships.find(|(_, key)| key & FULL_MEMBER != 0).or(first).map_or(0, |(index, _)| index)
}

/// As in `0-23,48-71`.
fn core_list(list: &str) -> Vec<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(MAX_CORES))
    };
    list.split(',').filter_map(range).flatten().collect()
}

/// Empty if it cannot be read, as many of these files cannot in a container.
fn text(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

fn entries(folder: &Path) -> Vec<String> {
    let listed = fs::read_dir(folder).into_iter().flatten().flatten();
    listed.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}
