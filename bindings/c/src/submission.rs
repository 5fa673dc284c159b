//! Submitting a named call.

use std::ffi::{c_char, c_void};

use halay::call::Kind;

use crate::call::Arguments;
use crate::caller::Caller;
use crate::options::{halay_options, halay_type};
use crate::pending::{self, halay_pending};
use crate::span::{Buffers, Span};
use crate::status::{Result, halay_status, invalid};
use crate::world::halay_set;

/// The library has the same limit, but would meet it only after the copy.
const MAX_GROUP: u64 = 16_384;

impl<'call> Caller<'call> {
    /// Submits the buffers that `body` finds, and puts the handle in `pending`.
    pub fn named(
        self,
        (kind, name): (Kind, *const c_char),
        set: halay_set,
        r#type: halay_type,
        options: *const halay_options,
        pending: *mut halay_pending,
        body: impl FnOnce(&mut Arguments<'call>) -> Result<Vec<Buffers>>,
    ) -> halay_status {
        self.run(|caller| {
            let mut call = Arguments::new(caller, kind, set, r#type, options)?;
            let (name, out) = (caller.text("name", name)?, caller.out("pending", pending)?);
            call.name = Some(name.into());
            let group = body(&mut call)?;
            let results = group.iter().filter(|one| matches!(one, Buffers::Allocating(..))).count();
            let named = call.set.submit(name).priority(call.options.priority);
            let submitted = named.call(call.collective, group, |group| {
                Ok(group.iter_mut().map(Buffers::operand).collect())
            })?;
            out.put(pending::add(submitted, (kind, results), call.loans, &call.set.job));
            Ok(())
        })
    }
}

impl Arguments<'_> {
    /// The buffers of a group, each made by `form`.
    pub fn group<const WRITABLE: bool>(
        &mut self,
        name: &str,
        starts: *const *const c_void,
        counts: *const u64,
        size: u64,
        form: fn(Span<WRITABLE>) -> Buffers,
    ) -> Result<Vec<Buffers>> {
        if size > MAX_GROUP {
            return Err(invalid(format!("a group may have {MAX_GROUP} tensors; split this one")));
        }
        let starts = self.caller.array(name, starts, size)?;
        let members = starts.iter().zip(self.caller.array("counts", counts, size)?).enumerate();
        members
            .map(|(member, (&start, &count))| {
                let tensor = self.tensor("it", start, count, member).map(form);
                tensor.map_err(|failure| failure.about(format_args!("{name}[{member}]")))
            })
            .collect()
    }
}
