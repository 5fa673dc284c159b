//! Submitting a named call, or starting an ordered one.

use std::ffi::{c_char, c_void};

use halay_runtime::call::Kind;
use halay_runtime::{Matching, Naming};

use crate::call::{Arguments, note_refusal};
use crate::caller::Caller;
use crate::options::{HALAY_IN_ORDER, halay_options, halay_type};
use crate::pending::{self, halay_pending};
use crate::span::{Buffers, Span};
use crate::status::{Result, halay_status, invalid};
use crate::world::halay_set;

/// The library has the same limit, but would meet it only after the copy.
const MAX_GROUP: u64 = 16_384;

impl<'call> Caller<'call> {
    /// Submits a collective by its `name`, or starts it.
    pub fn named(
        self,
        (kind, name): (Kind, *const c_char),
        set: halay_set,
        r#type: halay_type,
        options: *const halay_options,
        pending: *mut halay_pending,
        body: impl FnOnce(&mut Arguments<'call>) -> Result<Vec<Buffers>>,
    ) -> halay_status {
        let submit = |caller: Caller<'call>| {
            let call = Arguments::new(caller, kind, set, r#type, options)?;
            let matching = match (call.options.flags & HALAY_IN_ORDER != 0, name.is_null()) {
                (false, _) => Matching::Name(Naming {
                    priority: call.options.priority,
                    ..Naming::new(caller.text("name", name)?.into())
                }),
                (true, true) => Matching::Order,
                (true, false) => return Err(invalid("with HALAY_IN_ORDER, name must be null")),
            };
            call.submit(matching, pending, body)
        };
        self.run(|caller| match submit(caller) {
            Err(failure) if is_ordered(caller, name, options) => {
                note_refusal(set, kind, &failure);
                Err(failure)
            }
            outcome => outcome,
        })
    }
}

/// Where the options cannot be read, only the lack of a name shows it.
fn is_ordered(caller: Caller, name: *const c_char, options: *const halay_options) -> bool {
    let flags = halay_options::read(caller, options).map(|options| options.flags);
    flags.map_or(name.is_null(), |flags| flags & HALAY_IN_ORDER != 0)
}

impl Arguments<'_> {
    /// Submits the buffers that `body` finds, and puts the handle in `pending`.
    pub fn submit(
        mut self,
        matching: Matching,
        pending: *mut halay_pending,
        body: impl FnOnce(&mut Self) -> Result<Vec<Buffers>>,
    ) -> Result {
        let out = self.caller.out("pending", pending)?;
        self.name =
            Some(if let Matching::Name(naming) = &matching { &naming.name } else { "" }.into());
        let group = body(&mut self)?;
        let results = group.iter().filter(|one| matches!(one, Buffers::Allocating(..))).count();
        let submitted =
            self.set.untyped().submission(matching).call(self.collective, group, |group| {
                group.iter_mut().map(Buffers::operand).collect()
            })?;
        out.put(pending::add(
            submitted,
            (self.collective.kind, results),
            self.loans,
            &self.set.job,
        ));
        Ok(())
    }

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
