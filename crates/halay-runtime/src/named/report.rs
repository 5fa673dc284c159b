//! A set's named calls, as a census and `halay status` see them.

use std::sync::Arc;

use halay_engine::Entry;
use halay_engine::census::Wait;

use super::Named;
use crate::status::{CallQueue, JOIN, Operation, PENDING_KEPT, RECENT_KEPT, Record, seconds};

const NAME_BYTES_SHOWN: usize = 200;

impl CallQueue for Named {
    fn waits(&self) -> Vec<Wait> {
        self.with_shared(|shared| {
            let names = shared.names.pending().cloned().map(Some);
            let join = shared.join.is_some().then_some(None);
            names.chain(join).map(|name| (self.context.id, name)).collect()
        })
    }

    fn add_to(&self, record: &mut Record, now_ns: u64) {
        let (mut history, is_joined) = self
            .with_shared(|shared| (Vec::from_iter(shared.names.history()), shared.join.is_some()));
        let set = format!("{:x}", self.context.id);
        history.sort_by_key(|&(_, submitted_ns, is_pending)| (is_pending, submitted_ns));
        let (done, pending) =
            history.split_at(history.partition_point(|&(.., is_pending)| !is_pending));
        let describe = |(entry, submitted_ns, _): &(Arc<Entry>, u64, bool)| {
            let name = &entry.name[..entry.name.floor_char_boundary(NAME_BYTES_SHOWN)];
            Operation {
                call: format!("{} {name:?}", entry.request.operation.kind),
                set: set.clone(),
                sequence: None,
                age_s: Some(seconds(now_ns.saturating_sub(*submitted_ns))),
            }
        };
        record.pending.extend(pending.iter().take(PENDING_KEPT).map(describe));
        record.pending_count += pending.len() + usize::from(is_joined);
        record.recent.extend(done.iter().rev().take(RECENT_KEPT).map(describe));
        if is_joined {
            record.pending.push(Operation { call: JOIN.into(), set, sequence: None, age_s: None });
        }
        for (rank, waited) in self.counters().waited_for {
            *record.waited_for_s.entry(self.context.global(rank)).or_default() +=
                waited.as_secs_f64();
        }
    }
}
