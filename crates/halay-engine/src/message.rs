//! What coordinators send each other, and what they decide.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::cache::Token;
use crate::{Claim, Entry, Name};

/// A message stops growing at this weight, which keeps it far below what a link accepts.
pub const MESSAGE_BYTES: usize = 1 << 20;

/// What neighbours in the tree send each other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message(pub(crate) Body);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Body {
    /// From a child, whose cache was at `epoch`: calls that its whole subtree is ready for.
    Ready { epoch: u64, needs_stamps: bool, reports: Vec<(Subject<Token>, Arrival)> },
    /// From a child: its whole subtree has joined.
    Joined { last: Arrival, scope: usize },
    /// From the parent.
    Decided(Decision<Token>),
    /// From the parent: a batch that does not wait for earlier decisions.
    Urgent(Vec<(Token, Arrival)>),
}

/// What a subtree has asked for under one name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Subject<T> {
    /// Every rank submitted this.
    Unanimous(T),
    /// The ranks disagree, or some have joined.
    Mixed(Name, Vec<Claim>),
}

/// The last rank to make a call, and when it did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Arrival {
    /// In nanoseconds, on a clock that the ranks share.
    pub time_ns: u64,
    /// The rank.
    pub rank: usize,
}

/// What every rank does next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Decision<T = Arc<Entry>> {
    /// Run calls together.
    Batch {
        /// The calls, in order. They have one operation.
        calls: Vec<(T, Arrival)>,
        /// Whether a rank that has joined lacks one of them.
        has_absentees: bool,
        /// Whether any rank [required stamps](crate::Coordinator::require_stamps) before it
        /// submitted one of them.
        needs_stamp: bool,
    },
    /// Fail the call of this name, for which the ranks made these claims.
    Refusal(Name, Vec<Claim>),
    /// Every rank has joined.
    Joined {
        /// The rank that did last.
        last: usize,
        /// The least scope of their joins. One of a greater scope is not over, and is made again.
        scope: usize,
    },
}

/// Who a message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The parent in [`tree`](crate::tree).
    Up,
    /// Every child.
    Down,
}

impl Subject<Token> {
    /// A bound on the bytes that it takes in a message.
    pub fn weight(&self) -> usize {
        match self {
            Subject::Unanimous(Token::Cached(_)) => 32,
            Subject::Unanimous(Token::Spelled(entry)) => entry.name.len() + entry.request.weight(),
            // It can list every rank.
            Subject::Mixed(..) => MESSAGE_BYTES / 16,
        }
    }
}
