//! The three clocks, forks, strangers and leaks.
