//! Finds hosts, logs in to them, and starts workers there.

use std::ffi::OsString;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::Driver;
use crate::elastic::discovery::discover;
use crate::elastic::pool::Batch;
use crate::remote::{LoginPool, Session};
use crate::supervisor::Stage;
use crate::system::{self, DESCRIPTORS_A_RANK};
use crate::{Error, Host, HostFault};

const DISCOVERY_PERIOD: Duration = Duration::from_secs(1);

/// The result of something that took time.
pub enum TaskResult {
    Discovery(Result<Vec<Host>, String>),
    Login(Batch, Result<Box<Session>, HostFault>),
}

impl Driver<'_> {
    pub(super) fn discover_after(&mut self, pause: Duration, script: OsString) {
        let slots = self.elastic.slots_per_host;
        self.tasks.spawn(async move {
            sleep(pause).await;
            TaskResult::Discovery(discover(&script, slots).await)
        });
    }

    pub(super) fn receive(&mut self, result: TaskResult) {
        match result {
            TaskResult::Discovery(found) => self.take_offer(found),
            TaskResult::Login(batch, Ok(session)) => self.deploy(batch, Some(*session)),
            TaskResult::Login(batch, Err(fault)) => {
                self.lose_all(batch.site.ranks.collect(), fault)
            }
        }
    }

    fn take_offer(&mut self, found: Result<Vec<Host>, String>) {
        match found {
            Ok(hosts) => {
                self.pool.offer(hosts);
                self.membership.handle_offer(|worker| self.pool.is_wanted(worker));
                let (slots, first) = (self.pool.slots(), self.sizes.first);
                if !self.has_hosts && slots < first {
                    self.remark(format_args!(
                        "waiting for {first} slots; the script offers {slots}"
                    ));
                }
                (self.has_hosts, self.last_warning) = (true, None);
                self.replenish();
            }
            Err(why) if !self.has_hosts => return self.supervisor.abort(Error::Elastic(why)),
            Err(why) if self.last_warning.as_ref() == Some(&why) => {}
            Err(why) => {
                self.remark(format_args!("warning: {why}; the hosts stay as they were"));
                self.last_warning = Some(why);
            }
        }
        if let Some(script) = self.elastic.discovery_script.clone() {
            self.discover_after(DISCOVERY_PERIOD, script);
        }
    }

    pub(super) fn replenish(&mut self) {
        self.has_begun |= self.pool.slots() >= self.sizes.first;
        if !self.has_begun || self.supervisor.stage != Stage::Running {
            return;
        }
        for batch in self.pool.fill(self.membership.room(), Instant::now()) {
            for (worker, &seat) in batch.site.ranks.clone().zip(&batch.seats) {
                self.membership.enrol(worker, seat);
                self.names.insert(worker, format!("worker {worker} ({})", batch.site.name()));
            }
            if let Err(error) = self.start(batch) {
                return self.supervisor.abort(error);
            }
        }
    }

    fn start(&mut self, batch: Batch) -> Result<(), Error> {
        // With its log files and its launcher connection.
        let workers = self.names.len();
        system::reserve_descriptors(workers as u64 * (DESCRIPTORS_A_RANK + 3), workers)?;
        let Some((host, shell)) = batch.site.remote().zip(self.job.shell.as_ref()) else {
            self.deploy(batch, None);
            return Ok(());
        };
        let login_pool = self
            .login_pool
            .take()
            .map_or_else(|| LoginPool::new(shell, self.job.patience()), Ok)?;
        let login = self.login_pool.insert(login_pool).clone().log_in(host.clone());
        self.tasks.spawn(async move { TaskResult::Login(batch, login.await.map(Box::new)) });
        Ok(())
    }

    fn deploy(&mut self, Batch { site, seats }: Batch, session: Option<Session>) {
        // An offer may have shrunk during the login. What is left of it is taken up again.
        if !site.ranks.clone().all(|worker| self.membership.has(worker)) {
            for worker in site.ranks {
                self.membership.retire(worker);
                self.vacate(worker);
            }
            return;
        }
        if let Err(error) = self.supervisor.printer.open_logs(site.ranks.clone()) {
            return self.supervisor.abort(error);
        }
        let mut assignment = self.job.assignment(&site, None, &[]);
        assignment.slots = seats.iter().map(|seat| seat.slot).collect();
        assignment.local_size = site.host.as_ref().map_or(1, Host::slots).min(self.sizes.max);
        // Its first worker's number is no other agent's.
        self.supervisor.agent_group.start_agent(site.ranks.start, session);
        self.supervisor.deploy(site.ranks.start, site, assignment);
    }
}
