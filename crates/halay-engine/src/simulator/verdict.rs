//! What must hold once a simulated job has gone quiet.

use std::sync::Arc;

use super::Coverage;
use super::cluster::Rank;
use super::plan::Plan;
use crate::{Claim, Decision, Entry};

/// Each rank's own submission under one name.
type Submissions<'a> = Vec<Option<&'a Arc<Entry>>>;

macro_rules! require {
    ($condition:expr, $($why:tt)*) => {
        if !$condition {
            return Err(format!($($why)*));
        }
    };
}

pub fn judge(plan: &Plan, ranks: &[Rank], coverage: &mut Coverage) -> Result<(), String> {
    let longest = &ranks.iter().max_by_key(|rank| rank.log.len()).unwrap().log;
    for (id, rank) in ranks.iter().enumerate() {
        let agrees = rank.log.iter().zip(longest).all(|(own, other)| own.0 == other.0);
        require!(agrees, "rank {id} took its decisions in an order of its own");
        let blamed = rank.liveness.news().failure.as_ref().and_then(|error| error.rank());
        let dead = plan.death.map(|(dead, _)| dead);
        require!(rank.is_dead || blamed == dead, "rank {id} blames {blamed:?}, not {dead:?}");
        let finished =
            rank.next == plan.programs[id].len() && rank.pending.is_empty() && !rank.is_joining;
        require!(finished || dead.is_some(), "rank {id} hangs at action {}", rank.next);
        // Beyond its capacity, it may hold what was learnt since a child last spoke.
        let kept = rank.coordinator.cache.kept();
        require!(kept <= plan.cache_entries + 24, "rank {id} keeps {kept} cache entries");
    }
    coverage.deaths += u64::from(plan.death.is_some());
    coverage.cache_hits += ranks[0].coordinator.cache_hits();

    let taken_by_all = ranks.iter().map(|rank| rank.log.len()).min().unwrap();
    for (index, (decision, _)) in longest[..taken_by_all].iter().enumerate() {
        let submitted = |call: usize| -> Submissions {
            ranks.iter().map(|rank| rank.log[index].1[call].as_ref()).collect()
        };
        match decision {
            Decision::Batch { calls, has_absentees, .. } => {
                let bytes: u64 = calls.iter().flat_map(|(entry, _)| entry.request.sizes()).sum();
                require!(calls.len() == 1 || bytes <= plan.fusion_bytes, "{bytes} bytes fused");
                for (call, (entry, _)) in calls.iter().enumerate() {
                    let alike = entry.request.operation == calls[0].0.request.operation;
                    require!(alike, "unlike operations were fused");
                    judge_call(entry, &submitted(call), *has_absentees)?;
                }
                coverage.fused += u64::from(calls.len() > 1);
                coverage.absent += u64::from(*has_absentees);
            }
            Decision::Refusal(_, claims) => {
                judge_refusal(claims, &submitted(0))?;
                coverage.refusals += 1;
            }
            Decision::Joined { .. } => coverage.joins += 1,
        }
    }
    Ok(())
}

fn judge_call(entry: &Entry, submitted: &Submissions, has_absentees: bool) -> Result<(), String> {
    let name = &entry.name;
    require!(submitted.iter().any(Option::is_some), "{name} ran though nobody submitted it");
    require!(entry.request.not_finite.is_none(), "{name} ran with a NaN");
    for (rank, own) in submitted.iter().enumerate() {
        let may_lack = has_absentees && entry.request.operation.kind.spares_joined_ranks();
        let right = own.map_or(may_lack, |own| **own == *entry);
        require!(right, "{name} ran as {entry:?}, but rank {rank} submitted {own:?}");
    }
    Ok(())
}

fn judge_refusal(claims: &[Claim], submitted: &Submissions) -> Result<(), String> {
    for (rank, own) in submitted.iter().enumerate() {
        let listed = claims.iter().filter(|claim| claim.ranks.contains(rank));
        let truthful = listed.map(|claim| &claim.request).eq(own.map(|own| &own.request));
        require!(truthful, "a refusal misquotes rank {rank}, which submitted {own:?}");
    }
    if let [Claim { request, .. }] = claims {
        let lacks_ranks =
            submitted.contains(&None) && !request.operation.kind.spares_joined_ranks();
        require!(lacks_ranks || request.not_finite.is_some(), "a sound call was refused");
    }
    Ok(())
}
