//! Restarts, stop requests and elastic jobs.
