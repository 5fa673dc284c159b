//! The library as its users meet it: one real process for each rank.

mod abandoned;
mod composed;
mod conformance;
mod disagreement;
mod durable;
mod failure;
mod faults;
mod footprint;
mod job;
mod join;
mod limits;
mod named;
mod negotiation;
mod numbers;
mod ordered;
mod reference;
mod sets;
mod shared;
mod stalls;
mod started;
mod startup;
mod tagged;
mod timeline;
mod training;
mod tuning;
mod urgent;
