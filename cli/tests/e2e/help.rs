//! Help and completions.

use std::process::Command;

use crate::harness::{run, run_with_input, tidelog};

#[test]
fn every_command_shows_examples_and_bash_completes_it() {
    let help = run(&mut tidelog(["--help"])).success();
    let listed =
        help.text().lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let commands: Vec<_> =
        listed.filter(|line| !line.starts_with("   ")).filter_map(|line| line.split_whitespace().next()).collect();
    assert!(commands.len() > 15);
    for command in commands.into_iter().filter(|command| *command != "help") {
        let help = run(&mut tidelog([command, "--help"])).success();
        assert!(
            help.text().split_once("Examples:").is_some_and(|(_, all)| all.contains(&format!("tidelog {command}"))),
            "{command}"
        );
    }
    let script = run(&mut tidelog(["completions", "bash"])).success();
    let complete = r#"COMP_WORDS=(tidelog token rev) COMP_CWORD=2; _tidelog tidelog rev token; echo "${COMPREPLY[@]}""#;
    let completed = run_with_input(&mut Command::new("bash"), format!("{}\n{complete}", script.text()).as_bytes());
    assert_eq!(completed.success().text(), "revoke\n");
}
