use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const PEOPLE: &str = "id,name,note\n007,Zoë,\"a, \"\"b\"\"\nc\"\n2,Li,\n";
const PEOPLE_JSON: [&str; 2] =
    [r#"{"id":"007","name":"Zoë","note":"a, \"b\"\nc"}"#, r#"{"id":"2","name":"Li","note":""}"#];

fn options(format: Format) -> InputOptions {
    InputOptions { format, ..InputOptions::default() }
}

fn keyed(format: Format, field: &str) -> InputOptions {
    InputOptions { key_field: Some(field.to_owned()), ..options(format) }
}

/// The messages up to the first error, and that error.
fn read_in_pieces(options: &InputOptions, bytes: &[u8], piece_bytes: usize) -> (Vec<Message>, Option<BadLine>) {
    let (mut input, mut messages) = (Input::new(options.clone()).unwrap(), Vec::new());
    for piece in bytes.chunks(piece_bytes).map(Some).chain([None]) {
        match piece {
            Some(piece) => input.feed(piece),
            None => input.end(),
        }
        loop {
            match input.next_message() {
                Ok(Some(item)) => messages.push(item.message),
                Ok(None) => break,
                Err(error) => return (messages, Some(error)),
            }
        }
    }
    (messages, None)
}

#[track_caller]
fn messages(options: &InputOptions, bytes: impl AsRef<[u8]>) -> Vec<Message> {
    let (messages, error) = read_in_pieces(options, bytes.as_ref(), 1 << 16);
    assert_eq!(error, None, "in {:?}", String::from_utf8_lossy(bytes.as_ref()));
    messages
}

#[track_caller]
fn bodies(options: &InputOptions, bytes: impl AsRef<[u8]>) -> Vec<Bytes> {
    messages(options, bytes).into_iter().map(|message| message.body.unwrap()).collect()
}

#[track_caller]
fn assert_refused(options: &InputOptions, bytes: impl AsRef<[u8]>, (before, line): (usize, u64), cause: &str) {
    let (messages, error) = read_in_pieces(options, bytes.as_ref(), 1 << 16);
    let error = error.expect("the input was accepted");
    assert!(error.cause.contains(cause), "{error}");
    assert_eq!((messages.len(), error.line), (before, line), "{error}");
}

fn utf_16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(unit).collect()
}

fn saved_forms(clean: &str) -> Vec<Vec<u8>> {
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let texts = [clean.replace('\n', "\r"), clean.trim_end_matches('\n').to_owned(), format!("\n \r\n{clean}\n\n")];
    let wide = [u16::to_le_bytes, u16::to_be_bytes].map(|unit| [utf_16(&windows, unit), utf_16(clean, unit)]);
    texts.into_iter().chain([windows]).map(String::into_bytes).chain(wide.into_iter().flatten()).collect()
}

#[test]
fn a_file_gives_the_same_messages_however_it_was_saved_and_however_it_arrives() {
    let samples = [
        (Format::Lines, " one\ntwo 🌊 and some more \n", [" one", "two 🌊 and some more "]),
        (Format::Jsonl, "{\"n\": 1.10}\n[\"é\"]\n", ["{\"n\": 1.10}", "[\"é\"]"]),
        (Format::Csv, PEOPLE, PEOPLE_JSON),
    ];
    for (format, clean, expected) in samples {
        let expected = expected.map(Message::new).to_vec();
        for form in saved_forms(clean) {
            for piece_bytes in [1, 3, 1000] {
                let read = read_in_pieces(&options(format), &form, piece_bytes);
                assert_eq!(read, (expected.clone(), None), "{:?}", String::from_utf8_lossy(&form));
            }
        }
    }
}

#[test]
fn bytes_that_are_not_utf_8_pass_through_as_lines() {
    assert_eq!(bodies(&options(Format::Lines), b"caf\xe9\n\0\xff\r\x01\n"), [&b"caf\xe9"[..], b"\0\xff\r\x01"]);
    let as_they_are = InputOptions { encoding: Some(encoding_rs::UTF_8), ..options(Format::Lines) };
    assert_eq!(bodies(&as_they_are, b"\xff\xfe!\n"), [&b"\xff\xfe!"[..]]);
}

#[test]
fn a_named_encoding_is_converted_and_an_unnamed_one_is_asked_for() {
    let named = InputOptions { encoding: Some(encoding_rs::WINDOWS_1252), ..options(Format::Csv) };
    assert_eq!(bodies(&named, b"a\ncaf\xe9\n"), [r#"{"a":"café"}"#]);
    assert_refused(&options(Format::Csv), b"a,b\n1,2\ncaf\xe9,3\n", (1, 3), "--encoding");
    assert_refused(&options(Format::Lines), b"\xff\xfea\0\n\0\0\xd8b\0", (1, 2), "UTF-16LE");
    assert_refused(&options(Format::Lines), b"\xff\xfe\0\0a\0\0\0", (0, 1), "UTF-32");
    assert_refused(&options(Format::Jsonl), b"\x1f\x8b\x08\0", (0, 1), "gzip");
    assert_refused(&options(Format::Csv), "```csv\na,b\n1,2\n```\n", (0, 1), "Markdown");
}

#[test]
fn blank_lines_are_counted_or_kept() {
    let mut input = Input::new(options(Format::Lines)).unwrap();
    input.feed(b"\n \na\n");
    assert_eq!(input.next_message(), Ok(Some(Item { line: 3, message: Message::new("a"), partition: None })));
    assert_eq!(input.skipped().blank_lines, 2);
    let keeping = InputOptions { keep_blank_lines: true, ..options(Format::Lines) };
    assert_eq!(bodies(&keeping, "\n \na\n"), ["", " ", "a"]);
}

#[test]
fn a_typed_line_or_row_does_not_wait_for_the_next() {
    for (format, typed) in [(Format::Lines, "a\n"), (Format::Jsonl, "1\n"), (Format::Csv, "a,b\n1,2\n")] {
        let mut input = Input::new(options(format)).unwrap();
        input.feed(typed.as_bytes());
        assert!(input.next_message().unwrap().is_some(), "{typed}");
    }
}

#[test]
fn an_endless_line_is_refused_at_the_limit() {
    let mut input = Input::new(options(Format::Lines)).unwrap();
    input.feed(&vec![b'x'; limits::MESSAGE_BYTES]);
    assert_eq!(input.next_message(), Ok(None));
    input.feed(b"x");
    assert_eq!(input.next_message().unwrap_err().to_string(), "line 1: it is longer than a message's limit of 8 MiB");
}

#[test]
fn a_json_key_is_a_strings_contents_or_a_number_as_written() {
    let read = messages(&keyed(Format::Jsonl, "k"), "{\"k\":\"a\\u0062\"}\n{\"k\":12345678901234567890.0}\n");
    assert_eq!(
        read.into_iter().map(|message| message.key.unwrap()).collect::<Vec<_>>(),
        ["ab", "12345678901234567890.0"]
    );
}

#[test]
fn bad_json_names_its_line() {
    let nested = "[".repeat(1_000_000);
    let cases = [
        ("{\"k\":1,}", "not valid JSON"),
        ("{\"é\": NaN}", "near \"NaN}\""),
        ("{", "jq -c ."),
        ("[", "jq -c '.[]'"),
        (&nested, "not valid JSON"),
        ("{\"other\":1}", "no field \"k\""),
        ("[1]", "not a JSON object"),
        ("{\"k\":null}", "a string or a number"),
    ];
    for (line, cause) in cases {
        assert_refused(&keyed(Format::Jsonl, "k"), format!("{{\"k\":1}}\n\n{line}\n{{\"k\":2}}\n"), (1, 3), cause);
    }
}

#[test]
fn a_table_is_found_however_a_spreadsheet_laid_it_out() {
    let forms = [
        "id;price;to\n1;2,5;x\n2;3,5;y\n",
        "id\tprice\tto\n1\t2,5\tx\n2\t3,5\ty\n",
        "sep=:\nid:price:to\n1:2,5:x\n2:3,5:y\n",
        "Prices\nid;price;to\n1;2,5;x\n\n;;\n2;3,5;y\n",
        "Prices, all of them;;\n;;\nid;price;to\n1;2,5;x\n2;3,5;y\n",
        "Shop;North\nDay;Monday\n\nid;price;to\n1;2,5;x\n2;3,5;y\n",
        "id;price;to\n\n1;2,5;x\n\n2;3,5;y\n",
        ";id;price;to;\n;1;2,5;x;\n;2;3,5;y\n",
        "id, price, to\n1, \"2,5\", x\n2, \"3,5\" , y\n",
        "\"id\",\"price\",\"to\"\n\"1\",\"2,5\",\"x\"\n\"2\",\"3,5\",\"y\"\n",
    ];
    let expected = [("1", r#"{"id":"1","price":"2,5","to":"x"}"#), ("2", r#"{"id":"2","price":"3,5","to":"y"}"#)];
    for form in forms {
        let expected = expected.map(|(key, body)| Message::new(body).with_key(key));
        assert_eq!(messages(&keyed(Format::Csv, "id"), form), expected, "{form}");
    }
}

#[test]
fn a_single_column_is_not_taken_for_titles() {
    assert_eq!(bodies(&options(Format::Csv), "name\nLi\n\"Wu, A\"\n"), [r#"{"name":"Li"}"#, r#"{"name":"Wu, A"}"#]);
}

#[test]
fn what_cannot_be_recognised_can_be_named() {
    let csv = options(Format::Csv);
    assert_refused(&csv, "a,b;c\n1,2;3\n", (0, 1), "--delimiter");
    let semicolons = InputOptions { delimiter: Some(';'), ..csv.clone() };
    assert_eq!(bodies(&semicolons, "a,b;c\n1,2;3\n"), [r#"{"a,b":"1,2","c":"3"}"#]);
    assert_refused(&csv, "Shop,North\na,b,c\n1,2,3\n", (0, 2), "--header-line");
    let second = InputOptions { header_line: Some(2), ..csv };
    assert_eq!(bodies(&second, "Shop,North\na,b,c\n1,2,3\n"), [r#"{"a":"1","b":"2","c":"3"}"#]);
}

fn headed(line: u64) -> InputOptions {
    InputOptions { header_line: Some(line), ..options(Format::Csv) }
}

#[test]
fn the_unnamed_index_of_a_data_frame_is_a_column_like_any_other() {
    let cases = [
        (",amount\n0,5\n1,7\n", [r#"{"":"0","amount":"5"}"#, r#"{"":"1","amount":"7"}"#]),
        (",amount\n\n0,\n\n1,7\n", [r#"{"":"0","amount":""}"#, r#"{"":"1","amount":"7"}"#]),
        ("\"\";\"to\"\nx;Li\ny;Wu\n", [r#"{"":"x","to":"Li"}"#, r#"{"":"y","to":"Wu"}"#]),
        (",n,\n0,5,\n1,7,\n", [r#"{"":"0","n":"5"}"#, r#"{"":"1","n":"7"}"#]),
        (",0\n0,5\n1,7\n", [r#"{"":"0","0":"5"}"#, r#"{"":"1","0":"7"}"#]),
        ("0,1\n5,6\n7,8\n", [r#"{"0":"5","1":"6"}"#, r#"{"0":"7","1":"8"}"#]),
        ("Sums\n\n,a,b\n0,5,x\n1,7,y\n", [r#"{"":"0","a":"5","b":"x"}"#, r#"{"":"1","a":"7","b":"y"}"#]),
        (",,n\nx,0,5\nx,1,7\n", [r#"{"":"x","_2":"0","n":"5"}"#, r#"{"":"x","_2":"1","n":"7"}"#]),
    ];
    for (text, expected) in cases {
        assert_eq!(bodies(&options(Format::Csv), text), expected, "{text}");
        assert_eq!(read_in_pieces(&options(Format::Csv), text.as_bytes(), 1).0, expected.map(Message::new), "{text}");
    }
    assert_eq!(messages(&keyed(Format::Csv, ""), ",amount\nx,5\n")[0].key.as_deref(), Some(&b"x"[..]));
}

#[test]
fn a_first_row_that_could_be_a_title_or_the_header_is_never_guessed_at() {
    let ambiguous = [
        "name\nLee, Ann\nKim, Bo\n",
        "name\nWu\nLee, Ann\nKim, Bo\n",
        "name\n\nLee, Ann\nKim, Bo\n",
        "tags\n\nred;green\n\nblue;pink\n",
        "amount\n1,5\n2,5\n",
        "street\nMain St, 5\nHigh St, 7\n",
        "city\nParis, France\n10, Downing St\n",
        "name,\nLee,5\nKim,7\n",
        ",price\napple,unknown\npear,5\nfig,7\n",
        "a,b\n1,2\n\n3,4,5\n6,7,8\n9,1,2\n",
    ];
    for text in ambiguous {
        assert_refused(&options(Format::Csv), text, (0, 1), "choose with --header-line 1 or --header-line");
    }
    assert_refused(&keyed(Format::Csv, "name"), ambiguous[0], (0, 1), "--header-line 1");
    assert_refused(&options(Format::Csv), "name\nWu\nLee, Ann\n", (1, 3), "--header-line 1 takes each line whole");
    assert_eq!(bodies(&headed(1), ambiguous[0]), [r#"{"name":"Lee, Ann"}"#, r#"{"name":"Kim, Bo"}"#]);
    assert_eq!(bodies(&headed(2), ambiguous[0]), [r#"{"Lee":"Kim","Ann":"Bo"}"#]);
}

#[test]
fn a_title_above_text_alone_is_known_by_a_blank_row_by_its_cells_or_by_the_key() {
    let (table, expected) = ("to,city,land\nLi,Rome,IT\n", [r#"{"to":"Li","city":"Rome","land":"IT"}"#]);
    assert_eq!(bodies(&options(Format::Csv), format!("People\n\n{table}")), expected);
    assert_eq!(bodies(&options(Format::Csv), format!("People,,\n{table}")), expected);
    assert_eq!(bodies(&keyed(Format::Csv, "to"), format!("People\n{table}")), expected);
}

#[test]
fn a_file_without_a_header_does_not_lose_its_first_row() {
    for text in ["Ann,5\nBo,7\n", "0,Ann\n1,Bo\n", "2026-01-31,paid\n2026-02-01,due\n", "5\n7\n", "0\n1\n"] {
        assert_refused(&options(Format::Csv), text, (0, 1), "add a header, or confirm with --header-line 1");
        assert_eq!(bodies(&headed(1), text).len(), 1);
    }
    assert_eq!(bodies(&options(Format::Csv), "shop,2026\nNorth,5\n"), [r#"{"shop":"North","2026":"5"}"#]);
}

#[test]
fn the_key_field_is_found_in_another_spelling_if_there_is_no_other() {
    let key = |format, field, text: &str| messages(&keyed(format, field), text)[0].key.clone().unwrap();
    assert_eq!(key(Format::Csv, "id", "to,ID\nLi,7\n"), "7");
    assert_eq!(key(Format::Csv, "id", "ID,id\n6,7\n"), "7");
    assert_eq!(key(Format::Csv, "order_nº", "Order Nº,to\n7,Li\n"), "7");
    assert_eq!(key(Format::Jsonl, "id", r#"{"_id": 6, "ID": 7}"#), "7");
    assert_refused(&keyed(Format::Csv, "id"), "ID,Id\n6,7\n", (0, 1), r#""id" could mean "ID" or "Id""#);
    assert_refused(&keyed(Format::Jsonl, "id"), r#"{"ID": 6, "Id": 7}"#, (0, 1), "could mean");
}

#[test]
fn a_line_that_is_no_exported_message_says_what_it_lacks() {
    let kept = InputOptions { keep_partitions: true, ..options(Format::Messages) };
    let cases = [
        (r#"{"partition": 0, "amount": 5}"#, "unknown field \"amount\""),
        (r#"{"partition": 0}"#, "`body` is missing"),
        (r#"{"body": "paid"}"#, "no `partition`"),
        ("paid", "not valid JSON"),
    ];
    for (line, cause) in cases {
        assert_refused(&kept, format!("{{\"partition\":1,\"body\":null}}\n{line}\n"), (1, 2), cause);
    }
}

#[test]
fn a_bad_row_names_its_line() {
    let cases = [
        ("a,b\n1,2\n3\n", (1, 3), "1 cell, and the header on line 1 has 2"),
        ("a,b\n1,2\n3,4,5\n", (1, 3), "3 cells"),
        ("a,b\n1,2\n3,\"4\n5,6\n", (1, 3), "not closed"),
        ("a,b\n1,2\n3,\"4\n5,\"6\"\n", (1, 3), "closing quote"),
        ("a,b\n1,2\n,4\n", (1, 3), "key is empty"),
        ("a,,b\n1,2,3\n", (0, 2), "no name"),
        ("a,a\n1,2\n", (0, 1), "two columns"),
        ("x,y\n1,2\n", (0, 1), "no column \"a\""),
    ];
    for (text, place, cause) in cases {
        assert_refused(&keyed(Format::Csv, "a"), text, place, cause);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_bytes_give_json_objects_or_an_error(
        bytes in prop::collection::vec(prop::sample::select(&b"ab1,,;\t\"\" \n\n\r\0\xff\xfe"[..]), 0..40),
        piece_bytes in 1..50usize,
    ) {
        for message in read_in_pieces(&options(Format::Csv), &bytes, piece_bytes).0 {
            prop_assert!(serde_json::from_slice::<serde_json::Value>(&message.body.unwrap()).unwrap().is_object());
        }
    }

    #[test]
    fn quoted_cells_come_back_exactly(cells in prop::collection::vec("x[a,;\" \n\té]{0,6}", 2)) {
        let quoted: Vec<_> = cells.iter().map(|cell| format!("\"{}\"", cell.replace('"', "\"\""))).collect();
        let expected = serde_json::json!({ "a": cells[0], "b": cells[1] }).to_string();
        prop_assert_eq!(bodies(&options(Format::Csv), format!("a,b\n{}\n", quoted.join(","))), [expected]);
    }
}
