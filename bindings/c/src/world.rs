//! Starting and ending a world and its process sets.

use std::ffi::c_char;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use halay::{Builder, ProcessSet, World};

use crate::caller::{Caller, index};
use crate::handles::Handles;
use crate::pending;
use crate::status::{Result, guard, halay_status, invalid};

/// The handle of some ranks that make calls together. A world is the set of all. 0 is never one.
pub type halay_set = u64;

/// Anything that a `HALAY_` variable can say.
#[repr(C)]
pub struct halay_setting {
    /// Such as "HALAY_ALGO".
    pub name: *const c_char,
    /// Such as "ring".
    pub value: *const c_char,
}

/// The version of the library that is loaded, such as "1.2.3". It lasts for ever.
#[unsafe(no_mangle)]
pub extern "C" fn halay_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Joins the job that a launcher describes, and returns once every rank has. With no launcher, it is
/// rank 0 of 1. The `settings` override the environment, and may be null if there are none.
///
/// A process may have several worlds, at once or in turn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_init(
    settings: *const halay_setting,
    setting_count: u64,
    world: *mut halay_set,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_init") }.run(|caller| {
        let (out, mut builder) = (caller.out("world", world)?, Builder::new());
        for setting in caller.array("settings", settings, setting_count)? {
            let name = caller.text("a setting's name", setting.name)?;
            builder = builder.set(name, caller.text(name, setting.value)?);
        }
        let job = Arc::new(Job { world: builder.init()?, is_over: false.into() });
        out.put(SETS.add(Arc::new(Set { job, subset: None })));
        Ok(())
    })
}

/// Leaves the job, without waiting for other ranks to do so. Calls in progress finish if they keep
/// moving, and otherwise fail within a fraction of a second.
///
/// It spends the handles of the world, its sets and its pending calls, whose buffers are then the
/// program's again. Each `halay_buffer` lasts until it is freed.
#[unsafe(no_mangle)]
pub extern "C" fn halay_shutdown(world: halay_set) -> halay_status {
    guard("halay_shutdown", || {
        Set::find(world)?.world()?;
        let job = &SETS.spend(world)?.job;
        job.is_over.store(true, Ordering::SeqCst);
        job.world.shutdown();
        job.spend_handles();
        Ok(())
    })
}

/// This rank's place in the set, from 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_rank(set: halay_set, rank: *mut i32) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_rank") }
        .run(|caller| answer(caller, set, rank, |set| Ok(set.rank())))
}

/// The number of ranks in the set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_size(set: halay_set, size: *mut i32) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_size") }
        .run(|caller| answer(caller, set, size, |set| Ok(set.size())))
}

/// This rank's place among those on its host, from 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_local_rank(world: halay_set, rank: *mut i32) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_local_rank") }
        .run(|caller| answer(caller, world, rank, |set| Ok(set.world()?.local_rank())))
}

/// The number of ranks on this host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_local_size(world: halay_set, size: *mut i32) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_local_size") }
        .run(|caller| answer(caller, world, size, |set| Ok(set.world()?.local_size())))
}

/// The lowest rank on the host of `rank`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_host_of(
    world: halay_set,
    rank: i32,
    host: *mut i32,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_host_of") }.run(|caller| {
        answer(caller, world, host, |set| {
            let world = set.world()?;
            Ok(world.host_of(set.member(rank)?).expect("each rank has a host"))
        })
    })
}

/// The place in the world of the set's `rank`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_world_rank(
    set: halay_set,
    rank: i32,
    world_rank: *mut i32,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_world_rank") }
        .run(|caller| answer(caller, set, world_rank, |set| set.member(rank)))
}

/// Makes a set of `ranks`, given in any order, and returns once all of them have. Another rank gets
/// 0 at once, and need not call it. Ranks and roots count within a set, in the world's order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_set_create(
    world: halay_set,
    ranks: *const i32,
    rank_count: u64,
    set: *mut halay_set,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_set_create") }.run(|caller| {
        let (all, out) = (Set::find(world)?, caller.out("set", set)?);
        if rank_count > all.world()?.size() as u64 {
            return Err(invalid(format!("{rank_count} ranks are more than the world has")));
        }
        let ranks = caller.array("ranks", ranks, rank_count)?.iter();
        let ranks: Vec<_> = ranks.map(|&rank| index("a rank", rank)).collect::<Result<_>>()?;
        out.put(match all.world()?.process_set(ranks)? {
            Some(subset) => SETS.add(Arc::new(Set { job: all.job.clone(), subset: Some(subset) })),
            None => 0,
        });
        all.job.catch_up();
        Ok(())
    })
}

/// Ends a set from `halay_set_create`, and spends its handle even if that fails. It is an ordered
/// call of all members. Named calls that are still unmatched fail, and must still be waited for.
#[unsafe(no_mangle)]
pub extern "C" fn halay_set_remove(set: halay_set) -> halay_status {
    guard("halay_set_remove", || match Set::find(set)?.subset {
        Some(_) => Ok(SETS.spend(set)?.remove()?),
        None => Err(invalid("a world cannot be removed; call halay_shutdown")),
    })
}

/// Says that this rank has run out of data, and returns once every member has, with the one that
/// did `last`.
///
/// Meanwhile the others' named allreduces and barriers go on without this rank, and an average still
/// divides by the whole size. Their other named calls fail, and their ordered calls wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_join(set: halay_set, last: *mut i32) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_join") }
        .run(|caller| answer(caller, set, last, |set| Ok(set.join()?)))
}

static SETS: Handles<Arc<Set>> = Handles::new("a set", "halay_shutdown or halay_set_remove");

/// A call holds its own reference, so another thread can spend the handle meanwhile.
pub(crate) struct Set {
    pub job: Arc<Job>,
    subset: Option<ProcessSet>,
}

pub(crate) struct Job {
    world: World,
    is_over: AtomicBool,
}

impl Set {
    pub fn find(handle: halay_set) -> Result<Arc<Set>> {
        SETS.read(handle, Arc::clone)
    }

    #[inline]
    pub fn untyped(&self) -> &halay_runtime::Set {
        (**self).as_ref()
    }

    pub fn world(&self) -> Result<&World> {
        match self.subset {
            None => Ok(&self.job.world),
            Some(_) => Err(invalid("this is a process set; give the handle from halay_init")),
        }
    }

    /// The place in the world of one of the set's ranks.
    fn member(&self, rank: i32) -> Result<usize> {
        let missing =
            || invalid(format!("there is no rank {rank}; the last is {}", self.size() - 1));
        self.ranks().get(index("rank", rank)?).copied().ok_or_else(missing)
    }
}

impl Deref for Set {
    type Target = ProcessSet;

    fn deref(&self) -> &ProcessSet {
        self.subset.as_ref().unwrap_or(&self.job.world)
    }
}

impl Job {
    /// Follows the making of a handle, which a shutdown on another thread may have missed.
    pub fn catch_up(self: &Arc<Self>) {
        if self.is_over.load(Ordering::SeqCst) {
            self.spend_handles();
        }
    }

    fn spend_handles(self: &Arc<Self>) {
        drop(SETS.spend_all(|set| Arc::ptr_eq(&set.job, self)));
        pending::spend_all(self);
    }
}

fn answer(
    caller: Caller,
    set: halay_set,
    place: *mut i32,
    ask: impl FnOnce(&Set) -> Result<usize>,
) -> Result {
    let (set, out) = (Set::find(set)?, caller.out("the place for the answer", place)?);
    // A world has at most 65,536 ranks.
    out.put(ask(&set)? as i32);
    Ok(())
}
