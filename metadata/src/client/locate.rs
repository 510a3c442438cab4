//! Finds the leader by asking every known member at once, so that a frozen one delays nothing.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tidelog_env::backoff::Backoff;
use tidelog_proto::{Error, Release};
use tonic::transport::Channel;

use super::View;
use crate::wire::{MESSAGE_BYTES, channel, pb, release_to_wire, within};

/// A connection to one member.
pub(super) type Stub = pb::metadata_client::MetadataClient<Channel>;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

/// The longest pause adds to the time that a new leader takes to be found, which its grace period must cover.
const ASK_AGAIN: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(150));

/// Returns a fresh connection to a member that says it leads. `missed` hears why each other answer was no use.
pub(super) async fn leader(view: &View, mut missed: impl FnMut(String)) -> Stub {
    let (mut known, mut asking) = (BTreeSet::new(), FuturesUnordered::new());
    loop {
        for address in view.seeds.iter().chain(view.members.borrow().values()) {
            if known.insert(address.clone()) {
                asking.push(ask_after(view, Duration::ZERO, address.clone(), ASK_AGAIN));
            }
        }
        match asking.next().await.expect("there is a seed, and each address is asked again") {
            (Ok(leader), ..) => return leader,
            (Err(error), address, mut backoff) => {
                missed(format!("{address}: {error}"));
                asking.push(ask_after(view, backoff.next_pause(&view.env), address, backoff));
            }
        }
    }
}

async fn ask_after(
    view: &View,
    pause: Duration,
    address: String,
    backoff: Backoff,
) -> (Result<Stub, Error>, String, Backoff) {
    if !pause.is_zero() {
        tokio::time::sleep(pause).await;
    }
    (ask(view, &address).await, address, backoff)
}

/// Each question gets its own connection: one that was cut may look open for a long time.
async fn ask(view: &View, address: &str) -> Result<Stub, Error> {
    let mut member = Stub::new(channel(&view.env, address)?).max_decoding_message_size(MESSAGE_BYTES);
    let request = pb::LocateRequest { cluster: view.cluster(), release: release_to_wire(Release::current()) };
    let pb::LocateResponse { leading, members, .. } =
        within(ANSWER_TIMEOUT, member.locate(request)).await?.into_inner();
    if !members.is_empty() {
        view.members.send_replace(members);
    }
    if leading { Ok(member) } else { Err(Error::unavailable("it is not the leader")) }
}
