//! Runs a future with no thread of its own: whichever thread wakes it polls it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use parking_lot::Mutex;

struct Task(Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>);

/// Polls `future` for the first time. It must never wake itself.
pub fn spawn(future: impl Future<Output = ()> + Send + 'static) {
    Arc::new(Task(Mutex::new(Some(Box::pin(future))))).wake();
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        let waker = Waker::from(self.clone());
        let mut context = Context::from_waker(&waker);
        self.0.lock().take_if(|future| future.as_mut().poll(&mut context).is_ready());
    }
}
