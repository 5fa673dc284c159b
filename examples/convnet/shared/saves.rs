//! A directory with one save for each epoch, named like `epoch-3`.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use super::Outcome;

/// Each save is a directory of the framework's own files, and appears whole or not at all.
pub struct Saves<'a>(pub &'a Path);

impl Saves<'_> {
    /// Has `read` load the newest save, and returns the epochs that it had finished, or 0.
    pub fn load(&self, read: impl FnOnce(&Path) -> Outcome) -> Outcome<usize> {
        let entries = match fs::read_dir(self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(0),
            entries => entries.map_err(|error| format!("{}: {error}", self.0.display()))?,
        };
        let saves = entries.flatten().filter_map(|entry| {
            let epochs = entry.file_name().to_str()?.strip_prefix("epoch-")?.parse().ok()?;
            Some((epochs, entry.path()))
        });
        let Some((epochs, save)) = saves.max() else { return Ok(0) };
        read(&save).map_err(|error| {
            format!("{}: {error}; move it away to resume from the one before", save.display())
        })?;
        Ok(epochs)
    }

    /// Has `write` fill a draft, which then becomes the save after so many `epochs`.
    pub fn save(&self, epochs: usize, write: impl FnOnce(&Path) -> Outcome) -> Outcome {
        let draft = self.0.join("draft");
        let attempt = || -> Outcome {
            fs::create_dir_all(&draft)?;
            write(&draft)?;
            fs::read_dir(&draft)?.try_for_each(|file| File::open(file?.path())?.sync_all())?;
            Ok(fs::rename(&draft, self.0.join(format!("epoch-{epochs}")))?)
        };
        attempt().map_err(|error| format!("cannot save in {}: {error}", self.0.display()).into())
    }
}
