//! See [`tidelog_fuzz::batch`].

#![cfg_attr(fuzzing, no_main)]

tidelog_fuzz::target!(batch);
