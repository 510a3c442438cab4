//! See [`tidelog_fuzz::metadata`].

#![cfg_attr(fuzzing, no_main)]

tidelog_fuzz::target!(metadata);
