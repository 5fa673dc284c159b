//! Saying what a job would make of each interface and filter, and why.

use super::{Interface, Network, filters, pairs};
use crate::Environment;
use crate::inventory::Choice;

/// The interfaces, with those that are taken first and in order, and the filters. If the filters
/// cannot be obeyed, the error comes third.
pub fn account(environment: &Environment) -> (Vec<Choice>, Vec<Choice>, Option<String>) {
    let (all, running) = match Interface::all().and_then(|all| Ok((all, Interface::running()?))) {
        Ok(lists) => lists,
        Err(why) => return (Vec::new(), Vec::new(), Some(why)),
    };
    let filters = filters::apply(&running, environment).map(filters::Verdict::choices);
    let (network, problem) = match Network::choose(running, environment) {
        Ok((network, _)) => (network, None),
        Err(why) => (Network::default(), Some(why)),
    };
    let taken =
        network.allowed.iter().map(|interface| choice(interface, true, network.praise(interface)));
    let others = all.iter().filter(|(interface, _)| !network.allowed.contains(interface));
    let skipped = others.map(|(interface, up)| {
        let why = match &network.filter {
            _ if interface.is_loopback() => "loopback is never offered to another host".into(),
            _ if !up => "it is down".into(),
            Some(filter) => format!("barred by {filter}"),
            None => "the filters cannot be obeyed".into(),
        };
        choice(interface, false, why)
    });
    (taken.chain(skipped).collect(), filters.unwrap_or_default(), problem)
}

impl Network {
    fn praise(&self, interface: &Interface) -> String {
        let allowed = self
            .filter
            .as_ref()
            .map_or("no filter bars it".into(), |filter| format!("allowed by {filter}"));
        let role =
            if interface.is_virtual() { "; a bridge or tunnel, so only a last resort" } else { "" };
        format!("{allowed}{role}")
    }
}

fn choice(interface: &Interface, taken: bool, why: String) -> Choice {
    let speed = pairs::mbits_s(&interface.name).map(|speed| format!(", {speed} Mbit/s"));
    let mtu = pairs::mtu_bytes(&interface.name).map(|mtu| format!(", MTU {mtu}"));
    let value =
        format!("{}{}{}", interface.net, speed.unwrap_or_default(), mtu.unwrap_or_default());
    Choice { name: interface.name.clone(), value, taken, why }
}
