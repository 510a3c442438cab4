//! Finds the leader by asking every known member at once, so that a frozen one delays nothing.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tidelog_env::backoff::Backoff;
use tidelog_proto::{Error, Release};
use tokio::time::Instant;
use tonic::transport::Channel;

use super::View;
use crate::timing;
use crate::wire::{MESSAGE_BYTES, Wire, channel, pb, within};

/// A connection to one member.
pub(super) type Stub = pb::metadata_client::MetadataClient<Channel>;

/// A member that misses it gets twice as long, since the question may take a name lookup and handshakes too.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

/// The longest pause adds to the time that a new leader takes to be found, which its grace period must cover.
const ASK_AGAIN: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(150));

/// A member that is being asked.
struct Asked {
    address: String,
    backoff: Backoff,
    patience: Duration,
    /// Kept only while it answers: one that was cut may look open for a long time. A new one for each question would
    /// have every node's TLS handshakes compete with the election that they are waiting for.
    connection: Option<Stub>,
}

/// Returns a fresh connection to a member that says it leads. `missed` hears why each other answer was no use.
pub(super) async fn leader(view: &View, mut missed: impl FnMut(String)) -> Stub {
    let (mut known, mut asking) = (BTreeSet::new(), FuturesUnordered::new());
    loop {
        for address in view.seeds.iter().chain(view.members.borrow().values()) {
            if known.insert(address.clone()) {
                let member =
                    Asked { address: address.clone(), backoff: ASK_AGAIN, patience: ANSWER_TIMEOUT, connection: None };
                asking.push(ask_after(view, Duration::ZERO, member));
            }
        }
        match asking.next().await.expect("there is a seed, and each address is asked again") {
            (Ok(leader), _) => return leader,
            (Err(error), mut member) => {
                missed(format!("{}: {error}", member.address));
                asking.push(ask_after(view, member.backoff.next_pause(&view.env), member));
            }
        }
    }
}

async fn ask_after(view: &View, pause: Duration, mut member: Asked) -> (Result<Stub, Error>, Asked) {
    if !pause.is_zero() {
        tokio::time::sleep(pause).await;
    }
    let (asked_at, answer) = (Instant::now(), ask(view, &mut member).await);
    if asked_at.elapsed() >= member.patience {
        member.patience = timing::VOTE_CALL.min(2 * member.patience);
    }
    (answer, member)
}

async fn ask(view: &View, member: &mut Asked) -> Result<Stub, Error> {
    let mut stub = match member.connection.take() {
        Some(stub) => stub,
        None => Stub::new(channel(&view.env, &member.address)?).max_decoding_message_size(MESSAGE_BYTES),
    };
    let (release, seen) = (Release::current().to_wire(), *view.seen.lock());
    let request = pb::LocateRequest { cluster: view.cluster(), release, seen };
    let pb::LocateResponse { leading, members, superseded, .. } =
        within(member.patience, stub.locate(request)).await?.into_inner();
    if !superseded.is_empty() {
        return Err(view.supersede(superseded));
    }
    if !members.is_empty() {
        view.members.send_replace(members);
    }
    if leading {
        return Ok(stub);
    }
    member.connection = Some(stub);
    Err(Error::unavailable("it is not the leader"))
}
