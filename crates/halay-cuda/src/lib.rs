//! The CUDA driver and NCCL, loaded at run time.
