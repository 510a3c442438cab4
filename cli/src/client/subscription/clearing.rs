//! A purge and a seek. After a yes they do what was shown, and leave alone what has come while the question was open.

use serde_json::json;
use tidelog_client::{Clearing, Offset, Position, Queue};

use crate::client::Common;
use crate::client::caution::Caution;
use crate::output::{counted, print, print_json};

pub(super) async fn purge(common: &Common, caution: &Caution, queue: &Queue, dead_letters: bool) -> anyhow::Result<()> {
    let (what, noun) =
        if dead_letters { (Clearing::PurgeDeadLetters, "dead letter") } else { (Clearing::PurgeBacklog, "message") };
    let mut shown = None;
    let effect =
        async { Ok(format!("drop {} for good", counted(shown.insert(queue.preview(what).await?).count, noun))) };
    if !caution.allows(common, effect).await? {
        return Ok(());
    }
    let count = match shown {
        Some(preview) => queue.carry_out(&preview).await?,
        None if dead_letters => queue.purge_dead_letters().await?,
        None => queue.purge().await?,
    };
    if common.json {
        print_json(&json!({ "purged": count }))
    } else {
        print(format_args!("dropped {}", counted(count, noun)))
    }
}

/// Tells whether it has sought: `to` in every partition, or `only` in one.
pub(super) async fn seek(
    common: &Common,
    caution: &Caution,
    queue: &Queue,
    to: Position,
    only: Option<(u32, Offset)>,
) -> anyhow::Result<bool> {
    let mut offsets = only.map(|only| vec![only]);
    let effect = async {
        if let Some((partition, offset)) = only {
            queue.describe().await?;
            return Ok(format!(
                "settle all before offset {offset} of partition {partition}, and deliver all from it on as new"
            ));
        }
        let preview = queue.preview_seek(to).await?;
        let repeated = preview.repeated.map_or("many".to_owned(), |count| count.to_string());
        offsets = Some(preview.offsets);
        Ok(format!(
            "pass over {}, and deliver {repeated} settled ones again",
            counted(preview.skipped, "unsettled message")
        ))
    };
    if !caution.allows(common, effect).await? {
        return Ok(false);
    }
    match offsets {
        Some(offsets) => queue.seek_offsets(offsets).await?,
        None => queue.seek(to).await?,
    }
    Ok(true)
}
