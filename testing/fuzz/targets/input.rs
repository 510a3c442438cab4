//! See [`tidelog_fuzz::input`].

#![cfg_attr(fuzzing, no_main)]

tidelog_fuzz::target!(input);
