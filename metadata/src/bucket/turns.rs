//! Turns: the chain of small objects that lets only one history of a cluster change its object store.
//!
//! A cluster's id does not tell it from a copy of itself: a copied data directory, a restored snapshot, or a second
//! cluster that forms from one recovered catalog. So before anything is written or deleted, the metadata leader records
//! the next turn in its catalog, with a fresh random token, and then creates `turns/<number>` with that token on the
//! condition that no such object exists. Of two histories that have parted, only one can take the next turn. The other
//! finds a turn in the store that its catalog does not know, and stops.
//!
//! Creating is the one conditional write that S3 and folders both have, which is why this is a chain of objects and not
//! one object that is swapped.

use futures::TryStreamExt;
use object_store::PutMode;
use object_store::path::Path;
use tidelog_env::Env;
use tidelog_node::bucket::{Bucket, BucketError};

use crate::Turn;
use crate::store::frame;
use crate::wire::pb;

const FOLDER: &str = "turns";

/// A folder is not listed in one instant. With several kept, a listing cannot miss both the old turns and the new.
const KEPT: usize = 4;

/// A turn as the store has it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TakenTurn {
    /// Its number and token.
    pub turn: Turn,
    /// How often the cluster that took it had been recovered.
    pub recoveries: u32,
}

impl Turn {
    /// The turn after this one, with a token that no copy of the cluster can have.
    pub fn next(self, env: &Env) -> Self {
        Self { number: self.number + 1, token: env.random.next_u64() }
    }
}

impl TakenTurn {
    /// The store's newest turn. It has the number zero if there is none.
    pub async fn newest(bucket: &dyn Bucket) -> Result<Self, BucketError> {
        match list(bucket).await?.pop() {
            Some(number) => read(bucket, number).await,
            None => Ok(Self::default()),
        }
    }

    /// Takes this turn, and returns false if another history has it or a later one. Safe to repeat, and to race.
    pub async fn take(self, bucket: &dyn Bucket) -> Result<bool, BucketError> {
        let (Turn { number, token }, mut bytes) = (self.turn, Vec::new());
        frame::put(&mut bytes, &pb::TakenTurn { token, recoveries: self.recoveries });
        match bucket.objects().put_opts(&path(number), bytes.into(), PutMode::Create.into()).await {
            Ok(_) => {}
            Err(object_store::Error::AlreadyExists { .. }) if read(bucket, number).await? == self => {}
            Err(object_store::Error::AlreadyExists { .. }) => return Ok(false),
            Err(error) => return Err(bucket.explain(error)),
        }
        // Old turns are deleted, so a history that is far behind finds the name of its next one free.
        let numbers = list(bucket).await?;
        if numbers.last() > Some(&number) {
            return Ok(false);
        }
        for old in numbers.into_iter().rev().skip(KEPT) {
            bucket.delete(&path(old)).await?;
        }
        Ok(true)
    }
}

fn path(number: u64) -> Path {
    format!("{FOLDER}/{number:016}").into()
}

async fn read(bucket: &dyn Bucket, number: u64) -> Result<TakenTurn, BucketError> {
    let path = path(number);
    let bytes = match super::read(bucket, &path).await {
        // It has been deleted since it was seen, or its writer has not finished.
        Err(BucketError::NotFound(cause)) => return Err(BucketError::Unavailable(cause)),
        read => read?,
    };
    let (pb::TakenTurn { token, recoveries }, _) = super::unframe(bucket, &path, &bytes, 0)?;
    Ok(TakenTurn { turn: Turn { number, token }, recoveries })
}

/// Oldest first.
async fn list(bucket: &dyn Bucket) -> Result<Vec<u64>, BucketError> {
    let parse = |found: &Path| found.filename()?.parse().ok().filter(|number| path(*number) == *found);
    let listed = bucket.objects().list(Some(&FOLDER.into())).try_filter_map(async |found| Ok(parse(&found.location)));
    let mut numbers: Vec<_> = listed.try_collect().await.map_err(|error| bucket.explain(error))?;
    numbers.sort_unstable();
    Ok(numbers)
}

#[cfg(test)]
mod tests {
    use object_store::ObjectStoreExt;
    use tidelog_node::bucket::MemoryBucket;

    use super::*;

    fn turn(number: u64, token: u64) -> TakenTurn {
        TakenTurn { turn: Turn { number, token }, recoveries: 2 }
    }

    #[tokio::test]
    async fn a_turn_goes_to_one_history_however_often_each_asks() {
        let bucket = MemoryBucket::default();
        for _ in 0..2 {
            assert_eq!((turn(1, 7).take(&bucket).await, turn(1, 8).take(&bucket).await), (Ok(true), Ok(false)));
        }
        assert_eq!(TakenTurn::newest(&bucket).await, Ok(turn(1, 7)));
    }

    #[tokio::test]
    async fn a_history_that_is_far_behind_cannot_take_a_turn_that_has_been_deleted() {
        let bucket = MemoryBucket::default();
        for number in 1..=10 {
            assert_eq!(turn(number, 7).take(&bucket).await, Ok(true));
        }
        assert_eq!(list(&bucket).await, Ok(vec![7, 8, 9, 10]));
        assert_eq!(turn(2, 8).take(&bucket).await, Ok(false));
        assert_eq!(turn(11, 7).take(&bucket).await, Ok(true));
    }

    #[tokio::test]
    async fn a_stored_turn_keeps_opening() {
        let (bucket, stored) = (MemoryBucket::default(), include_bytes!("../../fixtures/bucket-turn-v2"));
        bucket.objects().put(&"turns/0000000000000017".into(), stored.to_vec().into()).await.unwrap();
        assert_eq!(TakenTurn::newest(&bucket).await, Ok(turn(17, 0x54)));
    }
}
