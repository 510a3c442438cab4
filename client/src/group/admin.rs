//! Calls about groups. Any broker answers them, and each is tried for up to 15 seconds.

use tidelog_proto::wire::v1;
use tidelog_proto::{Offset, Position, Result, check_group_name};

use crate::call::{call, present};
use crate::{Client, Group, Move};

/// Where [`Client::seek_group`] moves a group.
#[derive(Clone, Debug)]
#[must_use]
pub struct Seek(v1::SeekGroupRequest);

impl Seek {
    /// To `position`, in every partition in which the group has an offset.
    pub fn to(position: Position) -> Self {
        Self(v1::SeekGroupRequest { to: Some(position.into()), ..Default::default() })
    }

    /// Exactly as a dry run has shown, whatever has been published since. The seek fails with
    /// [`ErrorCode::Conflict`](crate::ErrorCode::Conflict) if the group has moved in one of these partitions meanwhile.
    pub fn exactly(moves: impl IntoIterator<Item = Move>) -> Self {
        Self(v1::SeekGroupRequest { moves: moves.into_iter().collect(), ..Default::default() })
    }

    /// In this topic only, also if the group has never read it or does not exist.
    pub fn topic(self, topic: impl Into<String>) -> Self {
        Self(v1::SeekGroupRequest { topic: topic.into(), ..self.0 })
    }

    /// In these partitions of [`Seek::topic`] only.
    pub fn partitions(self, partitions: impl IntoIterator<Item = u32>) -> Self {
        Self(v1::SeekGroupRequest { partitions: partitions.into_iter().collect(), ..self.0 })
    }

    /// Whether only to tell what would change.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self(v1::SeekGroupRequest { dry_run, ..self.0 })
    }
}

impl Client {
    /// All groups in order of name, without their members and partitions.
    pub async fn groups(&self) -> Result<Vec<Group>> {
        let (mut groups, mut page_token) = (Vec::new(), String::new());
        loop {
            let request = v1::ListGroupsRequest { page_token };
            let page = call!(self, read, groups.list_groups(request))?;
            groups.extend(page.groups);
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return Ok(groups);
            }
        }
    }

    /// Describes a group's members, offsets and lag.
    pub async fn group(&self, name: &str) -> Result<Group> {
        check_group_name(name)?;
        let request = v1::GetGroupRequest { name: name.to_owned(), topic: String::new() };
        present(call!(self, read, groups.get_group(request))?.group)
    }

    /// Sets a group's next offsets to read, by partition of `topic`, for a [`Consumer`](crate::Consumer) that picks its
    /// own partitions. Fails with [`ErrorCode::Conflict`](crate::ErrorCode::Conflict) while a member holds one of them.
    pub async fn commit_offsets(
        &self,
        group: &str,
        topic: &str,
        offsets: impl IntoIterator<Item = (u32, Offset)>,
    ) -> Result<()> {
        let named = |(partition, offset): (u32, Offset)| v1::PartitionOffset {
            topic: topic.to_owned(),
            partition,
            offset: offset.0,
        };
        let request =
            v1::CommitOffsetsRequest { group: group.to_owned(), offsets: offsets.into_iter().map(named).collect() };
        call!(self, repeatable_write, groups.commit_offsets(request)).map(drop)
    }

    /// Moves a group. Fails with [`ErrorCode::Conflict`](crate::ErrorCode::Conflict) while a member holds a partition
    /// that would move.
    pub async fn seek_group(&self, group: &str, seek: Seek) -> Result<Vec<Move>> {
        let request = v1::SeekGroupRequest { group: group.to_owned(), ..seek.0 };
        Ok(call!(self, repeatable_write, groups.seek_group(request))?.moves)
    }

    /// Gives a group the dead letters that it has now once more, and returns how many. No other reader sees them.
    pub async fn redrive_group(&self, group: &str) -> Result<u64> {
        self.redrive_until(group, Vec::new()).await
    }

    /// The same for the dead letters that a [description](Client::group) has counted, and no later ones.
    pub async fn redrive_counted(&self, described: &Group) -> Result<u64> {
        match described.dead_letter_ends.as_slice() {
            [] => Ok(0),
            ends => self.redrive_until(&described.name, ends.to_vec()).await,
        }
    }

    async fn redrive_until(&self, group: &str, mut until: Vec<v1::PartitionOffset>) -> Result<u64> {
        let mut redriven = 0;
        loop {
            let request = v1::RedriveGroupRequest { group: group.to_owned(), until };
            let step = call!(self, repeatable_write, groups.redrive_group(request))?;
            (redriven, until) = (redriven + step.redriven, step.until);
            if until.is_empty() {
                return Ok(redriven);
            }
        }
    }

    /// Forgets a group and its offsets. Its dead-letter topics stay.
    pub async fn delete_group(&self, name: &str) -> Result<()> {
        let request = v1::DeleteGroupRequest { name: name.to_owned() };
        call!(self, write, groups.delete_group(request)).map(drop)
    }
}
