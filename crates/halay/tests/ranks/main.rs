//! The library as its users meet it: one real process for each rank.

mod disagreement;
mod failure;
mod footprint;
mod job;
mod named;
mod ordered;
mod reference;
mod startup;
