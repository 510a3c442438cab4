//! The files that `tidelog produce` reads.

use std::sync::LazyLock;

use clap::{Args, Command, FromArgMatches};
use tidelog_input::{Input, InputOptions, Item};

const FLAGS: [&str; 7] = [
    "--format lines",
    "--format jsonl --key-field id",
    "--format messages",
    "--format csv",
    "--format csv --key-field id",
    "--format csv --header-line 2",
    "--format csv --delimiter ; --encoding shift_jis",
];

static OPTIONS: LazyLock<[InputOptions; FLAGS.len()]> = LazyLock::new(|| {
    FLAGS.map(|flags| {
        let command = InputOptions::augment_args(Command::new("produce").no_binary_name(true));
        InputOptions::from_arg_matches(&command.get_matches_from(flags.split(' '))).expect("the flags are sound")
    })
});

/// Lines, JSON lines, exported messages and CSV, in any encoding, all at once and in small pieces.
pub fn input(bytes: &[u8]) {
    for (flags, options) in FLAGS.iter().zip(&*OPTIONS) {
        for items in [bytes.len().max(1), 7].map(|piece_bytes| read(options, bytes, piece_bytes)) {
            assert!(items.is_sorted_by(|a, b| a.line < b.line));
            for Item { message, .. } in items.iter().filter(|_| flags.contains("csv")) {
                let row = serde_json::from_slice::<serde_json::Value>(message.body.as_deref().unwrap_or_default());
                assert!(row.is_ok_and(|row| row.is_object()));
            }
        }
    }
}

/// The messages up to the first error.
fn read(options: &InputOptions, bytes: &[u8], piece_bytes: usize) -> Vec<Item> {
    let (mut input, mut items) = (Input::new(options.clone()).expect("the flags go together"), Vec::new());
    for piece in bytes.chunks(piece_bytes).map(Some).chain([None]) {
        match piece {
            Some(piece) => input.feed(piece),
            None => input.end(),
        }
        loop {
            match input.next_message() {
                Ok(Some(item)) => items.push(item),
                Ok(None) => break,
                Err(_) => return items,
            }
        }
    }
    items
}
