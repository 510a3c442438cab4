//! See [`tidelog_fuzz::schemas`].

#![cfg_attr(fuzzing, no_main)]

tidelog_fuzz::target!(schemas);
