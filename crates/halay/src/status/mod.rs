//! What `halay status` asks of a rank.
