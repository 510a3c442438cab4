//! See [`tidelog_fuzz::kafka`].

#![cfg_attr(fuzzing, no_main)]

tidelog_fuzz::target!(kafka);
