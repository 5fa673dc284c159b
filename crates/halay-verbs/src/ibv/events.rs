//! A device's asynchronous events. Some tell of a failure that no completion ever will.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::os::fd::BorrowedFd;

use super::Device;
use super::sys::*;

impl Device {
    /// It is readable while there are events.
    pub fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the context, and so its descriptor, lives as long as `self`.
        unsafe { BorrowedFd::borrow_raw(self.context.as_ref().async_fd) }
    }

    /// Reads the events that have come, and keeps the fatal ones. A port that goes down is not
    /// among those, since it may be back before a queue pair gives up.
    pub fn take_events(&self) {
        let (library, mut event) = (self.library, ibv_async_event::default());
        // SAFETY: the context is open, and its descriptor does not block.
        while unsafe { (library.ibv_get_async_event)(self.context.as_ptr(), &mut event) } == 0 {
            let object = match event.event_type {
                IBV_EVENT_DEVICE_FATAL => Some(None),
                IBV_EVENT_CQ_ERR
                | IBV_EVENT_QP_FATAL
                | IBV_EVENT_QP_REQ_ERR
                | IBV_EVENT_QP_ACCESS_ERR => Some(Some(event.element)),
                _ => None,
            };
            // SAFETY: it returns a static string for any number.
            let text = unsafe { CStr::from_ptr((library.ibv_event_type_str)(event.event_type)) };
            self.failures.lock().extend(object.map(|object| (object, text)));
            // SAFETY: it was just read. Its object cannot be destroyed before this.
            unsafe { (library.ibv_ack_async_event)(&mut event) };
        }
    }

    /// A fatal event of the device, or of one of the `objects` at these addresses.
    pub(super) fn failure(&self, objects: [usize; 2]) -> Option<&'static CStr> {
        let concerns = |object: Option<usize>| object.is_none_or(|it| objects.contains(&it));
        self.failures.lock().iter().find(|(object, _)| concerns(*object)).map(|(_, text)| *text)
    }

    /// Once `objects` are destroyed, their addresses may come to mean others.
    pub(super) fn forget_failures(&self, objects: [usize; 2]) {
        self.failures.lock().retain(|(object, _)| object.is_none_or(|it| !objects.contains(&it)));
    }
}
