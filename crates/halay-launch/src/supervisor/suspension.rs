//! Ctrl-Z, which suspends the ranks on every host along with the launcher.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Supervisor;
use crate::clock::Timer;
use crate::protocol::Order;
use crate::signals;

/// For the order to leave this process, which an agent's answer proves.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

/// A suspension that has been ordered.
pub struct Suspension {
    /// The agents that have yet to answer.
    awaited: BTreeSet<usize>,
    pub timer: Timer,
}

impl Supervisor<'_> {
    pub(super) fn begin_suspension(&mut self) {
        self.agent_group.order_all(&Order::Suspend);
        let awaited = self.sites.keys().copied().collect();
        self.suspension = Some(Suspension { awaited, timer: Timer::new(ANSWER_TIMEOUT) });
    }

    pub(super) fn note_suspended(&mut self, agent: usize) {
        if let Some(Suspension { awaited, .. }) = &mut self.suspension
            && awaited.remove(&agent)
            && awaited.is_empty()
        {
            self.suspend();
        }
    }

    /// Returns once this process is continued.
    pub(super) fn suspend(&mut self) {
        self.suspension = None;
        signals::suspend_this_process();
        self.agent_group.order_all(&Order::Resume);
    }
}
