//! The checkpoints in one rank's directory, and the choice among those of all ranks.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use halay_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::file::Header;
use super::history::{History, Origin};
use halay_runtime::context::Context;

/// The places that one error names.
const MAX_NAMED: usize = 8;

/// A checkpoint whose header can be read.
#[derive(Clone, Serialize, Deserialize)]
pub struct ListedCheckpoint {
    pub number: u64,
    pub name: String,
    pub origin: Origin,
    digest: u64,
    /// For messages.
    path: String,
    /// Its inode and that one's time, which hosts that share the file see alike.
    inode: (u64, i64, i64),
}

/// What is in a directory.
#[derive(Default, Serialize, Deserialize)]
pub struct Listing {
    /// Oldest first.
    pub found: Vec<ListedCheckpoint>,
    /// The file with the highest number, if its header cannot be read.
    pub unreadable: Option<(u64, Error)>,
}

/// The checkpoint to load.
#[derive(Default, Serialize, Deserialize)]
pub struct Choice {
    /// A rank for each copy of it, and the name that it has there. None if there is no checkpoint.
    pub copies: Vec<(usize, String)>,
    /// The highest number on any host.
    pub number: u64,
    pub history: History,
    /// What is wrong with the files that are passed over.
    pub flaws: Vec<Error>,
}

pub fn path_of(directory: &Path, number: u64) -> PathBuf {
    directory.join(format!("checkpoint-{number:06}.halay"))
}

impl Listing {
    pub fn of(directory: &Path) -> Result<Self> {
        let names = numbered_names(directory).map_err(|cause| {
            refusal(format!("cannot look for checkpoints in {directory:?}: {cause}"))
        })?;
        let (mut listing, mut without_origin) = (Listing::default(), History::default());
        for (number, name) in names {
            let path = directory.join(&name);
            let (header, file) = match (Header::read(&path), fs::symlink_metadata(&path)) {
                (Ok(header), Ok(file)) => (header, file),
                // The job that writes here has just removed it.
                (_, Err(cause)) if cause.kind() == io::ErrorKind::NotFound => continue,
                (header, _) => {
                    let vague = || refusal(format!("cannot read the checkpoint {path:?}"));
                    listing.unreadable = Some((number, header.err().unwrap_or_else(vague)));
                    continue;
                }
            };
            // Such a file counts as a job of its own, which descends from the others before it.
            let (digest, inode) = (header.digest, (file.ino(), file.ctime(), file.ctime_nsec()));
            let origin = header.origin.unwrap_or_else(|| {
                without_origin.0.insert(digest, 1);
                Origin { job: digest, first_job: digest, history: without_origin.clone() }
            });
            let path = path.to_string_lossy().into();
            listing.found.push(ListedCheckpoint { number, name, origin, digest, path, inode });
            listing.unreadable = None;
        }
        Ok(listing)
    }

    /// Leaves only the newest, which must descend from all the others.
    pub fn newest(mut self) -> Result<Self> {
        let Some(newest) = self.found.pop() else { return Ok(self) };
        match self.found.iter().find(|older| !newest.descends_from(older)) {
            None => Ok(Listing { found: vec![newest], ..self }),
            Some(other) => Err(refusal(format!(
                "{:?} and {:?} {}; move away the files that you do not want",
                other.path,
                newest.path,
                newest.relation_to(other),
            ))),
        }
    }

    pub fn highest_number(&self) -> u64 {
        let unreadable = self.unreadable.as_ref().map(|&(number, _)| number);
        unreadable.or(self.found.last().map(|found| found.number)).unwrap_or(0)
    }
}

impl ListedCheckpoint {
    fn descends_from(&self, other: &ListedCheckpoint) -> bool {
        self.origin.history.includes(&other.origin)
    }

    fn relation_to(&self, other: &ListedCheckpoint) -> &'static str {
        let lacks_origin = |found: &ListedCheckpoint| found.origin.job == found.digest;
        if lacks_origin(self) || lacks_origin(other) {
            "may be of different runs, since a file of version 1 or of Snapshot::write names none"
        } else if self.origin.history.overlaps(&other.origin.history) {
            "are of runs that went on separately from one checkpoint"
        } else {
            "are of different runs"
        }
    }
}

/// Takes each rank's [newest](Listing::newest), and picks the one that descends from all.
pub fn choose(context: &Context, listings: &[Listing]) -> Result<Choice> {
    let ranked = listings.iter().enumerate();
    let all = Vec::from_iter(ranked.filter_map(|(rank, own)| Some((rank, own.found.last()?))));
    let is_later = |next: &ListedCheckpoint, last: &ListedCheckpoint| {
        next.descends_from(last) && (!last.descends_from(next) || next.number > last.number)
    };
    let newest = all.iter().reduce(|last, next| if is_later(next.1, last.1) { next } else { last });

    let mut choice = Choice::default();
    for (rank, listing) in listings.iter().enumerate() {
        choice.number = choice.number.max(listing.highest_number());
        let Some((number, flaw)) = &listing.unreadable else { continue };
        let global = context.global(rank);
        let flaw = flaw.clone().during(context.label(global)).blaming(global);
        if newest.is_none_or(|(_, newest)| newest.number < *number) {
            return Err(flaw);
        }
        choice.flaws.extend((choice.flaws.len() < MAX_NAMED).then_some(flaw));
    }
    let Some(&(holder, newest)) = newest else { return Ok(choice) };

    let (mut places, mut files, mut strays) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
    for &(rank, found) in &all {
        if !newest.descends_from(found) && places.insert((context.hosts[rank], &found.path)) {
            strays.push((rank, found));
        } else if found.digest == newest.digest && files.insert(found.inode) {
            choice.copies.push((rank, found.name.clone()));
        }
        choice.history.merge(&found.origin.history);
    }
    let Some((_, stray)) = strays.first() else { return Ok(choice) };
    let place = |&(rank, found): &(usize, &ListedCheckpoint)| {
        format!("{:?} on {}", found.path, context.label(context.global(rank)))
    };
    let mut others = Vec::from_iter(strays.iter().take(MAX_NAMED).map(place));
    others.extend((strays.len() > MAX_NAMED).then(|| format!("{} more", strays.len() - MAX_NAMED)));
    Err(refusal(format!(
        "the checkpoints {} and {} {}; move the directory away on the hosts whose run you do not \
         want",
        place(&(holder, newest)),
        others.join(" and "),
        newest.relation_to(stray),
    )))
}

pub fn refusal(message: String) -> Error {
    Error::new(ErrorKind::Checkpoint, message)
}

/// Each checkpoint's number and name, oldest first.
fn numbered_names(directory: &Path) -> io::Result<BTreeSet<(u64, String)>> {
    let numbered = |name: String| {
        Some((name.strip_prefix("checkpoint-")?.strip_suffix(".halay")?.parse().ok()?, name))
    };
    match fs::read_dir(directory) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(BTreeSet::new()),
        entries => entries?
            .map(|entry| Ok(numbered(entry?.file_name().to_string_lossy().into_owned())))
            .filter_map(Result::transpose)
            .collect(),
    }
}
