//! The example's one command, in both of the relay's modes. It needs the binary that `cargo test --workspace` builds.

use std::path::Path;
use std::process::Command;

use tidelog_harness::{Sandbox, in_repository, run};

#[test]
fn the_example_prints_what_its_readme_shows() {
    let readme = std::fs::read_to_string(in_repository("examples/orders/README.md")).unwrap();
    let shown = readme.split_once("$ examples/orders/run\n").and_then(|(_, rest)| rest.split_once("```")).unwrap().0;
    for mode in ["poll", "cdc"] {
        let (sandbox, mut example) = (Sandbox::new(), Command::new(in_repository("examples/orders/run")));
        example.env("BIN", Path::new(env!("CARGO_BIN_EXE_orders")).parent().unwrap());
        example.envs([("MODE", mode), ("HOST", &sandbox.host()), ("TMPDIR", &sandbox.path(""))]);
        assert_eq!(run(&mut example).success().text(), shown);
        assert_eq!((sandbox.processes(), std::fs::read_dir(sandbox.path("")).unwrap().count()), (0, 0));
    }
}
