//! The settings that bear on RDMA: `HALAY_HCA`, NCCL's and Open MPI's.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::IpNet;

use super::filter::{self, Filter};
use super::{Layer, Port};

/// A try waits 4.096 µs times two to the power of the timeout.
const TIMEOUT_UNIT: Duration = Duration::from_nanos(4096);
/// From 67 ms, below which a busy switch looks like a dead one, to NCCL's 4.3 s.
const TIMEOUTS: RangeInclusive<u8> = 14..=20;
/// With NCCL's 7, Soft-RoCE never gives up.
const RETRIES: u8 = 6;
/// DSCP 26 with ECN, which NVIDIA's recipes for lossless RoCE use. It is UCX's default too.
const ROCE_TRAFFIC_CLASS: u8 = 106;
/// NCCL's.
const SPLIT_ABOVE_BYTES: u32 = 8192;

/// The value of each.
#[derive(Clone, Debug)]
pub struct Options {
    /// Whether `NCCL_IB_DISABLE` turns RDMA off.
    pub disabled: bool,
    pub(super) filters: Vec<Filter>,
    /// The names and addresses of the only interfaces that RoCE may use.
    pub(super) interfaces: Option<Vec<(String, IpAddr)>>,
    pub(super) gid_index: Option<u32>,
    pub(super) routable_gid_index: u32,
    pub(super) ipv4: Option<bool>,
    pub(super) range: Option<IpNet>,
    pub(super) roce_version: Option<u8>,
    pub(crate) timeout: u8,
    pub(crate) retries: u8,
    pub(crate) service_level: u8,
    traffic_class: Option<u8>,
    partition_index: Option<u16>,
    adaptive_routing: Option<bool>,
    split_above_bytes: u32,
    pub(crate) queue_pairs: usize,
    pub(crate) inline: bool,
    pub(crate) relaxed_ordering: bool,
}

/// What the settings and a port's own configuration come to, for its queue pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortSettings {
    pub number: u8,
    pub partition_index: u16,
    pub traffic_class: u8,
    /// Under adaptive routing, a longer write goes apart from its immediate value.
    pub split_above_bytes: Option<u32>,
}

impl Options {
    /// `look_up` gives the value of one of Halay's or NCCL's variables, or of a parameter of Open
    /// MPI. Unless the user says otherwise, a device gives up on its peer within `peer_timeout`.
    pub fn read(
        look_up: &dyn Fn(&str) -> Option<String>,
        peer_timeout: Option<Duration>,
    ) -> Result<Self, String> {
        let text = |name: &str| {
            look_up(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
        };
        let bad =
            |name: &str, why: &str| format!("{name}={:?}: {why}", text(name).unwrap_or_default());
        // NCCL takes -1 for "unset", and hexadecimal too.
        let number = |name: &str, range: RangeInclusive<u32>| {
            let Some(value) = text(name).filter(|value| value != "-1") else { return Ok(None) };
            let parsed = value
                .strip_prefix("0x")
                .map_or_else(|| value.parse(), |digits| u32::from_str_radix(digits, 16));
            let expected =
                format!("expected a whole number from {} to {}", range.start(), range.end());
            parsed
                .ok()
                .filter(|number| range.contains(number))
                .map(Some)
                .ok_or_else(|| bad(name, &expected))
        };
        let byte = |name, most: u8| {
            number(name, 0..=most.into()).map(|number| number.map(|number| number as u8))
        };

        let filter = |name| Some(Filter { name, value: text(name)? });
        let filters = match (filter(filter::OWN), filter(filter::INCLUDE), filter(filter::EXCLUDE))
        {
            (Some(own), ..) => match filter::objection(&own.value) {
                Some(why) => return Err(bad(filter::OWN, &why)),
                None => vec![own],
            },
            (None, Some(_), Some(_)) => {
                return Err(format!(
                    "both {} and {} are set; Open MPI allows only one",
                    filter::INCLUDE,
                    filter::EXCLUDE
                ));
            }
            (None, include, exclude) => {
                filter(filter::NCCL).into_iter().chain(include).chain(exclude).collect()
            }
        };
        let range = |range: String| {
            range
                .parse()
                .map_err(|_| bad("NCCL_IB_ADDR_RANGE", "expected a subnet such as 10.0.0.0/24"))
        };
        let retries = byte("NCCL_IB_RETRY_CNT", 7)?.unwrap_or(RETRIES);
        let fits =
            |timeout: &u8| peer_timeout.is_none_or(|limit| patience(*timeout, retries) <= limit);
        Ok(Options {
            disabled: number("NCCL_IB_DISABLE", 0..=u32::MAX)?.is_some_and(|value| value != 0),
            filters,
            interfaces: None,
            gid_index: number("NCCL_IB_GID_INDEX", 0..=u32::MAX)?,
            routable_gid_index: number("NCCL_IB_ROUTABLE_FLID_GID_INDEX", 0..=u32::MAX)?
                .unwrap_or(1),
            ipv4: match text("NCCL_IB_ADDR_FAMILY")
                .map(|family| family.to_ascii_uppercase())
                .as_deref()
            {
                None => None,
                Some("AF_INET") => Some(true),
                Some("AF_INET6") => Some(false),
                Some(_) => return Err(bad("NCCL_IB_ADDR_FAMILY", "expected AF_INET or AF_INET6")),
            },
            range: text("NCCL_IB_ADDR_RANGE").map(range).transpose()?,
            roce_version: number("NCCL_IB_ROCE_VERSION_NUM", 1..=2)?.map(|version| version as u8),
            timeout: byte("NCCL_IB_TIMEOUT", 31)?
                .or_else(|| TIMEOUTS.rev().find(fits))
                .unwrap_or(*TIMEOUTS.start()),
            retries,
            service_level: byte("NCCL_IB_SL", 15)?.unwrap_or(0),
            traffic_class: byte("NCCL_IB_TC", u8::MAX)?,
            partition_index: number("NCCL_IB_PKEY", 0..=u16::MAX.into())?.map(|index| index as u16),
            adaptive_routing: byte("NCCL_IB_ADAPTIVE_ROUTING", 1)?.map(|value| value != 0),
            split_above_bytes: number("NCCL_IB_AR_THRESHOLD", 0..=u32::MAX)?
                .unwrap_or(SPLIT_ABOVE_BYTES),
            queue_pairs: number("NCCL_IB_QPS_PER_CONNECTION", 1..=128)?.unwrap_or(1) as usize,
            inline: byte("NCCL_IB_USE_INLINE", 1)? != Some(0),
            relaxed_ordering: byte("NCCL_IB_PCI_RELAXED_ORDERING", 2)? != Some(0),
        })
    }

    /// Keeps RoCE to the `interfaces` that `HALAY_IFACE` allows, each a name and an address, unless
    /// `HALAY_HCA` chooses the ports.
    pub fn confine_roce(&mut self, interfaces: impl IntoIterator<Item = (String, IpAddr)>) {
        if !self.filters.iter().any(|filter| filter.name == filter::OWN) {
            self.interfaces = Some(interfaces.into_iter().collect());
        }
    }

    pub(crate) fn for_port(&self, port: &Port) -> PortSettings {
        let is_roce = port.layer == Layer::RoCE;
        let own_class = if is_roce { port.traffic_class.unwrap_or(ROCE_TRAFFIC_CLASS) } else { 0 };
        PortSettings {
            number: port.number,
            partition_index: self.partition_index.unwrap_or(port.partition_index),
            traffic_class: self.traffic_class.unwrap_or(own_class),
            split_above_bytes: self
                .adaptive_routing
                .unwrap_or(!is_roce)
                .then_some(self.split_above_bytes),
        }
    }

    /// Whether the user has put the ports in order.
    pub(crate) fn is_ordered(&self) -> bool {
        let names_some =
            |own: &Filter| own.value.split(',').any(|entry| !entry.trim_start().starts_with('^'));
        self.filters.iter().any(|filter| filter.name == filter::OWN && names_some(filter))
    }

    /// How long a device goes on trying. A timeout of 0, which is for ever, counts as the longest.
    pub(crate) fn patience(&self) -> Duration {
        let timeout = if self.timeout == 0 { u8::MAX } else { self.timeout };
        patience(timeout.min(*TIMEOUTS.end()), self.retries)
    }
}

fn patience(timeout: u8, retries: u8) -> Duration {
    TIMEOUT_UNIT * (1 << timeout) * (u32::from(retries) + 1)
}
