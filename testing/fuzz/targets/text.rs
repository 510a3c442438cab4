//! See [`tidelog_fuzz::text`].

#![cfg_attr(fuzzing, no_main)]

tidelog_fuzz::target!(text);
