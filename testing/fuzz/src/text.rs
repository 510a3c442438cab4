//! What users write in requests and flags.

use bytes::Bytes;
use tidelog_proto::access::{Pattern, Secret};
use tidelog_proto::trace::TraceParent;
use tidelog_proto::units::{format_duration, format_size, parse_duration, parse_size, quoted};
use tidelog_proto::wire::v1::Action;
use tidelog_proto::{
    Message, Offset, Position, Receipt, StoredMessage, SubscriptionSettings, Timestamp, TopicSettings, TransactionId,
    json,
};

const NOW: Timestamp = Timestamp(1_800_000_000_000);

/// The JSON of every request, durations, sizes, times, positions, receipts, tokens, patterns and trace contexts.
pub fn text(bytes: &[u8]) {
    documents(&Bytes::copy_from_slice(bytes));
    _ = TraceParent::parse(bytes);
    if let Ok(text) = str::from_utf8(bytes) {
        values(text);
    }
}

fn documents(body: &Bytes) {
    if let Ok(publish) = json::parse_publish(body, NOW) {
        publish.submission.messages().iter().for_each(|(message, _)| assert_exports_exactly(message));
    }
    if let Some((message, _)) = json::parse_exported(body).ok().filter(|(message, _)| message.check().is_ok()) {
        assert_exports_exactly(&message);
    }
    if let Ok(settings) = json::parse_settings(body).and_then(|change| TopicSettings::default().with(change)) {
        _ = (settings.roll_age(), settings.roll_bytes());
    }
    if let Ok(change) = json::parse_subscription(body) {
        _ = SubscriptionSettings::new("t", "s").with("t", change).map(|settings| settings.backoff_after(u32::MAX));
    }
    _ = json::parse_actions(body, NOW);
    for action in [Action::Ack, Action::Nack, Action::Reject, Action::Extend, Action::Release] {
        _ = json::parse_settlement(action, body);
    }
    _ = (json::parse_receive(body), json::parse_cancel(body), json::parse_purge(body), json::parse_commit(body));
    _ = (json::parse_subscription_seek(body), json::parse_group_seek("g".to_owned(), body));
    _ = (json::parse_token(body), json::parse_rotation(body), json::parse_replacement(body), json::parse_nothing(body));
}

fn assert_exports_exactly(message: &Message) {
    let stored = StoredMessage { partition: 0, offset: Offset(0), message: message.clone() };
    let line = serde_json::to_vec(&json::exported(&stored)).expect("a message can be written");
    assert_eq!(json::parse_exported(&line.into()).expect("what was written can be read").0, *message);
}

fn values(text: &str) {
    if let Ok(duration) = parse_duration(text) {
        // A count of milliseconds or less is limited to what fits 64 bits as nanoseconds.
        if let Ok(again) = parse_duration(&format_duration(duration)) {
            assert_eq!(again, duration);
        }
        _ = Message::default().schedule(NOW, Some(duration), Some(duration));
    }
    if let Ok(receipt) = text.parse::<Receipt>() {
        assert_eq!(receipt.to_string().parse::<Receipt>().ok(), Some(receipt));
    }
    _ = (parse_size(text).map(format_size), text.parse::<Timestamp>().map(|time| time.to_string()), quoted(text));
    _ = text.parse::<TransactionId>();
    _ = (text.parse::<Position>(), text.parse::<Secret>(), text.parse::<Pattern>(), json::parse_filter(text));
}
