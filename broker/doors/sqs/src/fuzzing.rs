//! The way in for the fuzz target.

use serde_json::json;
use uuid::Uuid;

use crate::message::Attributes;
use crate::moves::Handle;
use crate::protocol::{Parameters, form, xml};
use crate::sending::SendBatch;
use crate::signature::Authorization;
use crate::{addresses, receiving, settling};

/// Gives `input` to each parser of the door, and checks that it stays text in XML.
pub fn parse(input: &[u8]) {
    let in_both =
        || [Some(Parameters::Json(input)), form::read([input]).ok().map(Parameters::Form)].into_iter().flatten();
    in_both().for_each(|it| drop(it.read::<receiving::Receive>()));
    in_both().for_each(|it| drop(it.read::<settling::HeldBatch>()));
    let batches = in_both().filter_map(|it| it.read::<SendBatch>().ok()?.entries.checked("", |it| it.id.take()).ok());
    for entry in batches.flat_map(|(entries, _)| entries) {
        drop(
            Attributes::sent(entry.message_attributes).map(|attributes| (attributes.digest(), attributes.into_value())),
        );
    }

    let text = String::from_utf8_lossy(input);
    _ = (
        Authorization::parse(&text),
        Handle::read(&text),
        addresses::name_in_arn(&text),
        addresses::name_in_path(&text),
    );
    let tags_in = |text: &str| xml::result("A", &json!({ "Tags": { text: text } }), Uuid::nil()).matches('<').count();
    assert_eq!(tags_in(&text), tags_in(""));
}
