//! The production GPU code against the test double of the driver and NCCL. A rank is a process.

mod conformance;
mod faults;
mod job;
mod libraries;
