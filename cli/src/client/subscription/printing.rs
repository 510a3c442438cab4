//! Subscriptions, their workers and their messages as tables.

use anyhow::Context;
use serde_json::json;
use tidelog_client::{
    Bytes, Client, Counts, Explanation, HeldRun, StoredMessage, Subscription, SubscriptionSettings, SubscriptionWorker,
};
use tidelog_proto::dead_letter::{origin_offset, origin_partition};
use tidelog_proto::json::{self, Decoded, DecodedPart};
use tidelog_proto::units::quoted;
use tidelog_proto::wire::v1::PeekResponse;
use tidelog_schemas::Registry;

use super::settings;
use crate::client::{Common, describe_each};
use crate::exit::note;
use crate::output::{cell, duration_cell, facts, print, print_json, rate_cell, text_cell, titled_table};

/// Of what a worker holds.
const RUNS_SHOWN: usize = 6;

fn settings_of(subscription: &Subscription) -> anyhow::Result<SubscriptionSettings> {
    Ok(subscription.settings.clone().unwrap_or_default().try_into()?)
}

pub(super) async fn print_list(common: &Common, client: &Client, topic: &str) -> anyhow::Result<()> {
    let subscriptions = client.subscriptions(topic).await?;
    if common.json {
        return print_json(&json::subscriptions(&subscriptions));
    }
    let described = describe_each(&subscriptions, |it| async { client.queue(topic, &it.name)?.describe().await }).await;
    let rows = subscriptions.iter().zip(described).map(|(it, described)| {
        let (counts, acked_per_second) = described.and_then(|it| Some((it.counts?, it.acked_per_second))).unzip();
        let remark = if it.temporary { "temporary" } else { "" };
        anyhow::Ok([
            it.name.clone(),
            settings_of(it)?.mode.name().to_owned(),
            cell(counts.map(|it| it.backlog)),
            cell(counts.map(|it| it.in_flight)),
            duration_cell(counts.and_then(|it| it.oldest_age)),
            cell(counts.map(|it| it.dead_lettered)),
            rate_cell(acked_per_second),
            remark.to_owned(),
        ])
    });
    let titles = ["SUBSCRIPTION", "MODE", "BACKLOG", "IN FLIGHT", "OLDEST", "DEAD LETTERS", "ACKED/S", ""];
    print(titled_table(titles, rows.collect::<Result<Vec<_>, _>>()?))
}

pub(super) fn print_subscription(common: &Common, subscription: &Subscription) -> anyhow::Result<()> {
    if common.json {
        return print_json(&json::subscription(subscription));
    }
    let mut rows = vec![("subscription", subscription.name.clone()), ("topic", subscription.topic.clone())];
    rows.extend(settings::rows(&settings_of(subscription)?, &json!(json::subscription(subscription))["filter"]));
    rows.extend(subscription.counts.iter().flat_map(count_rows));
    let stuck = subscription.counts.map(|counts| counts.stuck).filter(|stuck| *stuck > 0);
    rows.extend(stuck.map(|stuck| ("stuck", format!("{stuck}: {}", subscription.stuck_reason))));
    rows.extend(subscription.counts.map(|_| ("acked a second", rate_cell(Some(subscription.acked_per_second)))));
    print(facts(rows))?;
    if subscription.workers.is_empty() {
        return Ok(());
    }
    let titles = ["WORKER", "LABEL", "BROKER", "CREDIT", "HOLDS", "PARTITION:OFFSETS"];
    print(format_args!("\n{}", titled_table(titles, subscription.workers.iter().map(worker_row))))
}

fn worker_row(worker: &SubscriptionWorker) -> [String; 6] {
    let shown = &worker.runs[..worker.runs.len().min(RUNS_SHOWN)];
    let run = |&HeldRun { partition, offset, count }: &HeldRun| match count {
        1 => format!("{partition}:{offset}"),
        _ => format!("{partition}:{offset}-{}", offset + count - 1),
    };
    let rest = worker.holds - shown.iter().map(|run| run.count).sum::<u64>();
    let held = Vec::from_iter(shown.iter().map(run).chain((rest > 0).then(|| format!("and {rest} more"))));
    let id = if worker.id.is_empty() { "single requests" } else { &worker.id };
    [
        id.to_owned(),
        text_cell(&worker.label),
        text_cell(&worker.broker),
        cell(worker.credit),
        worker.holds.to_string(),
        held.join(" "),
    ]
}

fn count_rows(counts: &Counts) -> [(&'static str, String); 4] {
    // The first count is always named, and the others unless they are zero.
    let list = |parts: &[(u64, &str)]| {
        let named = parts.iter().enumerate().filter(|(place, (count, _))| *place == 0 || *count > 0);
        named.map(|(_, (count, name))| format!("{count} {name}")).collect::<Vec<_>>().join(", ")
    };
    let Counts { ready, in_flight, delayed, blocked, moving, acked, expired, overflowed, dropped, removed, .. } =
        *counts;
    let open = list(&[
        (ready, "ready"),
        (counts.behind, "behind their key"),
        (in_flight, "in flight"),
        (delayed, "delayed"),
        (blocked, "blocked"),
        (moving, "moving"),
    ]);
    let doubt =
        if counts.scanning { "; some are not read yet, and may be delayed, behind or filtered out" } else { "" };
    [
        ("backlog", format!("{}: {open}{doubt}", counts.backlog)),
        ("oldest", duration_cell(counts.oldest_age)),
        ("dead letters", counts.dead_lettered.to_string()),
        (
            "settled",
            list(&[
                (acked, "acked"),
                (expired, "expired"),
                (overflowed, "overflowed"),
                (dropped, "dropped"),
                (counts.purged, "purged"),
                (removed, "removed from their topic"),
            ]),
        ),
    ]
}

/// A dead letter is listed under the place that it has come from.
pub(super) async fn print_peeked(
    common: &Common,
    mut answer: PeekResponse,
    are_letters: bool,
    registry: Option<&Registry>,
) -> anyhow::Result<()> {
    let mut messages = Vec::new();
    for peeked in &mut answer.messages {
        let stored = StoredMessage::from(peeked.message.take().context("a message is missing")?);
        let decoded = match registry {
            Some(registry) => registry.prepare(&stored.message).await.decode(),
            None => Decoded::default(),
        };
        messages.push((stored, decoded));
    }
    if common.json {
        let shown = messages.iter().map(|(stored, decoded)| decoded.beside(json::message(stored)));
        return print_json(&json::peeked(&answer, shown.collect()));
    }
    if let Some(why) = messages.iter().find_map(|(_, decoded)| decoded.failure()) {
        note(format_args!("warning: some are shown as they are: {why}"));
    }
    let text = |bytes: &Option<Bytes>, decoded: &Option<DecodedPart>| {
        let shown = decoded.as_ref().and_then(|it| it.text().ok()).map(str::as_bytes).or(bytes.as_deref());
        cell(shown.map(|bytes| quoted(&String::from_utf8_lossy(bytes))))
    };
    let rows =
        messages.iter().zip(answer.messages).map(|((StoredMessage { partition, offset, message }, decoded), it)| {
            let Explanation { state, text: reason, attempts, .. } = it.explanation.unwrap_or_default();
            let [partition, offset, stands] = match are_letters {
                true => [cell(origin_partition(message)), cell(origin_offset(message)), quoted(&reason)],
                false => [partition.to_string(), offset.to_string(), state],
            };
            [
                partition,
                offset,
                stands,
                attempts.to_string(),
                text(&message.key, &decoded.key),
                text(&message.body, &decoded.body),
            ]
        });
    print(titled_table(
        ["PARTITION", "OFFSET", if are_letters { "REASON" } else { "STATE" }, "ATTEMPTS", "KEY", "BODY"],
        rows,
    ))
}
