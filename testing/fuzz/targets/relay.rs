//! See [`tidelog_fuzz::relay`].

#![cfg_attr(fuzzing, no_main)]

tidelog_fuzz::target!(relay);
