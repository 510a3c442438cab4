//! See [`tidelog_fuzz::bookie`].

#![cfg_attr(fuzzing, no_main)]

tidelog_fuzz::target!(bookie);
