//! The launcher's hold on its agents, one for each site.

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

/// A site's index, and its agent's report or how it was lost.
pub type News = (usize, Result<Report, HostFault>);

/// Dropping this kills every rank.
pub struct Crew {
    agents: Vec<UnboundedSender<Order>>,
    news: UnboundedReceiver<News>,
    tasks: JoinSet<()>,
}

impl Crew {
    /// Returns once every site has an agent, with no orders yet.
    pub async fn assemble(job: &Job, sites: &[Site]) -> Result<Self, Error> {
        let (tell, news) = unbounded_channel();
        let (agents, inboxes): (_, Vec<_>) = sites.iter().map(|_| unbounded_channel()).unzip();
        let mut inboxes: Vec<_> = inboxes.into_iter().map(Some).collect();
        let (mut tasks, mut faults, mut deadline) = (JoinSet::new(), Vec::new(), None);
        let mut logins = remote::log_in(sites, job.shell.as_ref(), job.patience())?;
        while let Some(Ok((index, session))) = match deadline {
            Some(deadline) => timeout_at(deadline, logins.join_next()).await.unwrap_or(None),
            None => logins.join_next().await,
        } {
            match (session, inboxes[index].take()) {
                // Its heartbeats start now, however long the other hosts take.
                (Ok(session), Some(orders)) => {
                    _ = tasks.spawn(attend(session, index, orders, tell.clone()))
                }
                (session, _) => {
                    faults.extend(session.err().map(|fault| (index, fault)));
                    deadline.get_or_insert(Instant::now() + STRAGGLERS);
                }
            }
        }
        if !faults.is_empty() {
            faults.sort_by_key(|&(index, _)| index);
            return Err(Error::Hosts(faults.into_iter().map(|(_, fault)| fault).collect()));
        }
        for (index, orders) in inboxes.into_iter().enumerate() {
            if let Some(orders) = orders.filter(|_| sites[index].is_local) {
                let tell = tell.clone();
                tasks.spawn(agent::serve(orders, move |report| _ = tell.send((index, Ok(report)))));
            }
        }
        Ok(Crew { agents, news, tasks })
    }

    pub fn agent(&self, site: usize) -> &UnboundedSender<Order> {
        &self.agents[site]
    }

    pub fn order_all(&self, order: &Order) {
        self.agents.iter().for_each(|agent| _ = agent.send(order.clone()));
    }

    /// Gives `None` once every agent is lost.
    pub async fn next(&mut self) -> Option<News> {
        self.news.recv().await
    }

    /// Hangs up, and lets each ssh end by itself.
    pub async fn dismiss(mut self) {
        self.agents.clear();
        while self.tasks.join_next().await.is_some() {}
    }
}

async fn attend(
    session: Session,
    index: usize,
    orders: UnboundedReceiver<Order>,
    tell: UnboundedSender<News>,
) {
    if let Err(fault) = session.converse(orders, |report| _ = tell.send((index, Ok(report)))).await
    {
        let _ = tell.send((index, Err(fault)));
    }
}
