use bytes::BufMut;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::*;

/// Writes a field as its layout has it, with the lengths and bytes that `dice` gives.
fn write(field: &Field, version: i16, dice: &mut dyn Iterator<Item = u8>, output: &mut Vec<u8>) {
    let length = dice.next().unwrap() % 4;
    let size_bytes = match *field {
        Fixed(size_bytes) => size_bytes,
        Text | Blob => {
            output.put_int(length.into(), if matches!(field, Text) { 2 } else { 4 });
            length.into()
        }
        List(fields) => {
            output.put_i32(length.into());
            return (0..length).flat_map(|_| fields).for_each(|field| write(field, version, dice, output));
        }
        Since(first, field) if version >= first => return write(field, version, dice, output),
        Until(last, field) if version <= last => return write(field, version, dice, output),
        Since(..) | Until(..) => 0,
    };
    output.extend(dice.take(size_bytes).map(|byte| byte & 0x7f));
}

/// A header and a body for every version of every API.
fn samples(dice: &[u8]) -> impl Iterator<Item = (Header, Vec<u8>)> {
    let versions = APIS.iter().flat_map(|api| api.versions.clone().map(move |version| (api, version)));
    versions.map(|(api, version)| {
        let (mut dice, mut body) = (dice.iter().copied().cycle(), Vec::new());
        api.layout.iter().for_each(|field| write(field, version, &mut dice, &mut body));
        (Header { api, version, correlation_id: 0 }, body)
    })
}

fn check(header: Header, body: &[u8]) -> Result<Checked, String> {
    header.check([&[0xff, 0xff], body].concat().into())
}

fn any_dice() -> impl Strategy<Value = Vec<u8>> {
    proptest::collection::vec(any::<u8>(), 1..40)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// If they disagreed, the decoder could take unchecked bytes for a count.
    #[test]
    fn the_decoder_reads_exactly_what_the_layout_describes(dice in any_dice()) {
        for (header, body) in samples(&dice) {
            prop_assert!(check(header, &body).is_ok());
            let mut body = Bytes::from(body);
            let decoded = (header.api.decode)(&mut body, header.version);
            prop_assert!(decoded.is_ok() && body.is_empty(), "{:?} {}: {decoded:?}", header.api.key, header.version);
        }
    }

    #[test]
    fn a_request_that_is_cut_short_is_refused(dice in any_dice(), kept in any::<Index>()) {
        for (header, body) in samples(&dice).filter(|(_, body)| !body.is_empty()) {
            prop_assert!(check(header, &body[..kept.index(body.len())]).is_err());
        }
    }

    #[test]
    fn a_damaged_request_never_has_more_elements_than_bytes(
        dice in any_dice(),
        changes in proptest::collection::vec(any::<(Index, u8)>(), 1..4),
    ) {
        for (header, mut body) in samples(&dice).filter(|(_, body)| !body.is_empty()) {
            changes.iter().for_each(|(at, byte)| *at.get_mut(&mut body) = *byte);
            if let Ok(checked) = check(header, &body) {
                prop_assert!(checked.elements < body.len());
                drop(checked.decode());
            }
        }
    }
}

#[test]
fn a_true_count_has_a_limit_too() {
    let header = Header::parse([0, ApiKey::Metadata as u8, 0, 1, 0, 0, 0, 0], 0).unwrap();
    let empty_names = |count: usize| [&(count as i32).to_be_bytes()[..], &vec![0; 2 * count]].concat();
    assert!(check(header, &empty_names(MANY)).unwrap().cost_bytes() > MANY * ELEMENT_BYTES);
    assert!(check(header, &empty_names(MANY + 1)).err().unwrap().contains("more than 100000 elements"));
}

#[test]
fn no_version_is_offered_that_has_a_flexible_encoding() {
    for api in APIS.iter().filter(|api| api.key != ApiKey::ApiVersions) {
        assert_eq!(api.key.request_header_version(*api.versions.end()), 1, "{:?}", api.key);
    }
}
