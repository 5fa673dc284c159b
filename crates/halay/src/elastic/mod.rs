//! Training on while hosts come and go.
