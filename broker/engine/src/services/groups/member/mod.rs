//! A member's stream: it joins with a [`hello`], then has a [`session`], and may have its partitions read by a [`feed`].

mod feed;
mod hello;
mod session;
mod unchecked;

use futures::stream::BoxStream;
use tidelog_proto::Result;
use tidelog_proto::wire::v1;
use tokio::sync::mpsc;

use crate::access::Caller;
use crate::services::groups::Groups;

type Requests = BoxStream<'static, Result<v1::JoinRequest>>;

impl Groups {
    /// Serves a member for as long as the stream of answers lives.
    pub async fn join(
        &self,
        caller: Caller,
        mut requests: Requests,
    ) -> Result<BoxStream<'static, Result<v1::JoinResponse>>> {
        let session = self.greet(&caller, &mut requests).await?;
        let (events, mut outbox) = mpsc::channel(1);
        let task = tidelog_env::spawn(session.run(requests, events));
        Ok(caller.stream_until_revoked(futures::stream::poll_fn(move |context| {
            let _lives_as_long_as_the_call = &task;
            outbox.poll_recv(context)
        })))
    }
}
