//! Makes, mounts and stacks read-only layers.
