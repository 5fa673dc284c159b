//! Letting links with a device of their own read and write a call's memory, with no copy.
//!
//! The memory is in the [`Registry`](crate::Registry) from the call's first pass to its last, or
//! until the executor closes. So no registration outlives the pages that it was made for.
#![allow(unsafe_code)]

use std::borrow::BorrowMut;

use halay_core::Region;

use super::Executor;
use super::transfer::Action;
use crate::Fault;
use crate::link::LEAST_DIRECT_BYTES;

impl Executor {
    /// Lists the call's memory if it is new, and tells the links where new copies will go.
    #[inline(never)]
    pub(super) fn prepare_direct<'a>(
        &mut self,
        regions: &mut [impl BorrowMut<Region<'a>>],
    ) -> Result<(), Fault> {
        if let (None, Some(registry)) = (&self.listings, self.channel.registry()) {
            let listings = regions.iter_mut().flat_map(|region| {
                let (output, input) = region.borrow_mut().split();
                [registry.list(output, true), input.and_then(|input| registry.list(input, false))]
            });
            self.listings = Some(listings.flatten().collect());
        }
        for place in self.window.in_flight() {
            let transfer = &self.window[place];
            if matches!(transfer.action, Action::Copy)
                && transfer.bytes >= LEAST_DIRECT_BYTES
                && transfer.is_advertised.is_none()
            {
                self.advertise(place, regions)?;
            }
        }
        Ok(())
    }

    fn advertise<'a>(
        &mut self,
        place: usize,
        regions: &mut [impl BorrowMut<Region<'a>>],
    ) -> Result<(), Fault> {
        let peer = self.window[place].peer;
        let Some(link) = self.channel.link(peer)? else { return Ok(()) };
        let earlier = self.window.in_flight().take_while(|&other| other != place);
        let receives = earlier.map(|other| &self.window[other]).filter(|other| !other.is_send());
        let mut ahead = self.greetings.unheard_bytes(peer)
            + receives.filter(|it| it.peer == peer).map(|it| it.unread_bytes()).sum::<usize>();
        let mut is_advertised = false;
        for piece in self.window[place].unfinished_pieces() {
            if piece.bytes >= LEAST_DIRECT_BYTES {
                let into = &mut regions[piece.tensor].borrow_mut().split().0[piece.outputs()];
                // SAFETY: the regions stay until the call is done or the links are closed. Every
                // schedule is proven to be through with a block before a copy into it can be sent.
                is_advertised |= unsafe { link.link.advertise(ahead, into) };
            }
            ahead += piece.bytes;
        }
        self.window[place].is_advertised = Some(is_advertised);
        Ok(())
    }
}
