//! Makes UTF-8 of input in another encoding, and drops a byte order mark. All other input passes through untouched,
//! whether it is UTF-8 or not.

use bytes::BytesMut;
use encoding_rs::{DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE};

const UTF_8_MARK: &[u8] = b"\xef\xbb\xbf";
const UTF_32_MARKS: [&[u8]; 2] = [b"\xff\xfe\0\0", b"\0\0\xfe\xff"];

pub(super) fn encoding_named(name: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(name.as_bytes()).ok_or("use a name such as utf-8, utf-16le or windows-1252")
}

pub(super) enum Decoder {
    /// The first bytes, while they are too few to tell, and the encoding that the user named.
    Undecided(Vec<u8>, Option<&'static Encoding>),
    Untouched,
    Converting(encoding_rs::Decoder),
}

impl Decoder {
    pub(super) fn new(encoding: Option<&'static Encoding>) -> Self {
        Self::Undecided(Vec::new(), encoding)
    }

    /// Appends the text of `bytes` to `output`, as far as it is sound.
    pub(super) fn decode(&mut self, bytes: &[u8], last: bool, output: &mut BytesMut) -> Result<(), String> {
        match self {
            Self::Untouched => output.extend_from_slice(bytes),
            Self::Converting(decoder) => return convert(decoder, bytes, last, output),
            Self::Undecided(start, named) => {
                start.extend_from_slice(bytes);
                if !last && is_too_short_to_tell(start) {
                    return Ok(());
                }
                let start = std::mem::take(start);
                let (encoding, mark_bytes) = recognise(&start, *named)?;
                *self = match encoding == UTF_8 {
                    true => Self::Untouched,
                    false => Self::Converting(encoding.new_decoder_without_bom_handling()),
                };
                return self.decode(&start[mark_bytes..], last, output);
            }
        }
        Ok(())
    }
}

/// A whole line is always enough, so that one that is typed is not held back.
fn is_too_short_to_tell(start: &[u8]) -> bool {
    start.len() < 4 && (start.contains(&0) || start.starts_with(b"\xff") || !start.contains(&b'\n'))
}

/// The encoding, and the size of its mark.
fn recognise(start: &[u8], named: Option<&'static Encoding>) -> Result<(&'static Encoding, usize), String> {
    if named.is_none() && UTF_32_MARKS.iter().any(|mark| start.starts_with(mark)) {
        return Err("the input is UTF-32 text; save it as UTF-8".to_owned());
    }
    Ok(match (Encoding::for_bom(start), named) {
        // The way to publish bytes that merely look like UTF-16.
        (_, Some(named)) if named == UTF_8 && !start.starts_with(UTF_8_MARK) => (UTF_8, 0),
        (Some(marked), _) => marked,
        (None, named) => (named.or_else(|| unmarked_utf_16(start)).unwrap_or(UTF_8), 0),
    })
}

/// Without a mark, UTF-16 shows in text that is mostly ASCII: every other byte is zero, and no others are.
fn unmarked_utf_16(start: &[u8]) -> Option<&'static Encoding> {
    let pairs = start[..start.len().min(512)].as_chunks::<2>().0;
    let is_text = |unit: u16| unit >= 0x20 || [b'\t', b'\n', b'\r'].map(u16::from).contains(&unit);
    let fits = |unit: fn([u8; 2]) -> u16| {
        let ascii = pairs.iter().filter(|pair| unit(**pair) < 0x80).count();
        ascii >= 2 && ascii * 3 >= pairs.len() * 2 && pairs.iter().all(|pair| is_text(unit(*pair)))
    };
    if fits(u16::from_le_bytes) { Some(UTF_16LE) } else { fits(u16::from_be_bytes).then_some(UTF_16BE) }
}

fn convert(decoder: &mut encoding_rs::Decoder, bytes: &[u8], last: bool, output: &mut BytesMut) -> Result<(), String> {
    let room = decoder.max_utf8_buffer_length_without_replacement(bytes.len()).expect("a read is far from overflow");
    let start = output.len();
    output.resize(start + room, 0);
    let (result, _, written) = decoder.decode_to_utf8_without_replacement(bytes, &mut output[start..], last);
    output.truncate(start + written);
    match result {
        DecoderResult::InputEmpty => Ok(()),
        _ => Err(format!("it is not valid {}; name the right encoding with --encoding", decoder.encoding().name())),
    }
}
