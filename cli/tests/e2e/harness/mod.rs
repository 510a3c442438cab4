//! The harness that runs real processes.

pub(crate) use tidelog_harness::*;
