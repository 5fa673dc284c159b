//! The launcher's hold on its agents, one for each site.

use std::collections::HashMap;
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use crate::plan::Site;
use crate::protocol::{Order, Report};
use crate::remote::{self, Session};
use crate::{Error, HostFault, Job, agent};

/// Once one login has failed, the others have this long to show their own faults.
const STRAGGLERS: Duration = Duration::from_secs(2);

/// An agent's number, and its report or how it was lost.
pub type News = (usize, Result<Report, HostFault>);

/// Dropping this kills every rank.
pub struct AgentGroup {
    agents: HashMap<usize, UnboundedSender<Order>>,
    tell: UnboundedSender<News>,
    news: UnboundedReceiver<News>,
    tasks: JoinSet<()>,
}

impl AgentGroup {
    pub fn new() -> Self {
        let (tell, news) = unbounded_channel();
        AgentGroup { agents: HashMap::new(), tell, news, tasks: JoinSet::new() }
    }

    /// Returns once every site has an agent, numbered by its index, with no orders yet.
    pub async fn assemble(job: &Job, sites: &[Site]) -> Result<Self, Error> {
        let (mut agent_group, mut faults, mut deadline) = (AgentGroup::new(), Vec::new(), None);
        let mut logins = remote::log_in(sites, job.shell.as_ref(), job.patience())?;
        while let Some(Ok((index, session))) = match deadline {
            Some(deadline) => timeout_at(deadline, logins.join_next()).await.unwrap_or(None),
            None => logins.join_next().await,
        } {
            match session {
                // Its heartbeats start now, however long the other hosts take.
                Ok(session) => agent_group.start_agent(index, Some(session)),
                Err(fault) => {
                    faults.push((index, fault));
                    deadline.get_or_insert(Instant::now() + STRAGGLERS);
                }
            }
        }
        if !faults.is_empty() {
            faults.sort_by_key(|&(index, _)| index);
            return Err(Error::Hosts(faults.into_iter().map(|(_, fault)| fault).collect()));
        }
        let local = sites.iter().enumerate().filter(|(_, site)| site.is_local);
        local.for_each(|(index, _)| agent_group.start_agent(index, None));
        Ok(agent_group)
    }

    /// Takes on the agent at the far end of `session`, or else one on this host.
    pub fn start_agent(&mut self, number: usize, session: Option<Session>) {
        while self.tasks.try_join_next().is_some() {}
        let ((agent, orders), tell) = (unbounded_channel(), self.tell.clone());
        self.agents.insert(number, agent);
        self.tasks.spawn(async move {
            let deliver = |report| _ = tell.send((number, Ok(report)));
            match session {
                None => agent::serve(orders, deliver).await,
                Some(session) => {
                    if let Err(fault) = session.converse(orders, deliver).await {
                        let _ = tell.send((number, Err(fault)));
                    }
                }
            }
        });
    }

    pub fn agent(&self, number: usize) -> Option<&UnboundedSender<Order>> {
        self.agents.get(&number)
    }

    pub fn order(&self, number: usize, order: Order) {
        let _ = self.agent(number).map(|agent| agent.send(order));
    }

    pub fn order_all(&self, order: &Order) {
        self.agents.values().for_each(|agent| _ = agent.send(order.clone()));
    }

    pub async fn next(&mut self) -> News {
        match self.news.recv().await {
            Some(news) => news,
            // We hold a sender ourselves.
            None => std::future::pending().await,
        }
    }

    /// Hangs up on one agent.
    pub fn release(&mut self, number: usize) {
        self.agents.remove(&number);
    }

    /// Hangs up, and lets each ssh end by itself.
    pub async fn dismiss(mut self) {
        self.agents.clear();
        while self.tasks.join_next().await.is_some() {}
    }
}
