//! Text that is fit to print.

/// A name that a program, a host or a device chose must not steer the terminal.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}
