//! Members come, change streams, give partitions up, and go.

use std::sync::Arc;

use tidelog_proto::{Error, MemberId};

use super::assignor::waits_for_offset;
use super::conflict;
use crate::{Attachment, Catalog, Change, GroupMember, MemberKey, Refusal, Terms};

const CLUSTER_MEMBERS: usize = 100_000;

/// Each change of a group's members costs a pass over all of them.
const GROUP_MEMBERS: usize = 10_000;

pub(super) fn join(
    draft: &mut Catalog,
    key: MemberKey,
    replaces: Option<MemberId>,
    terms: Terms,
    attachment: Attachment,
) -> Result<(), Refusal> {
    if draft.member(key).is_some() {
        return Ok(());
    }
    let mut member = GroupMember { key, terms, attachment: Some(attachment), assignment: 1, ..GroupMember::default() };
    if let Some(former) = draft.member_as(key.0, &member.terms.instance).cloned() {
        if replaces != Some(former.key.1) {
            let instance = &member.terms.instance;
            return Err(Error::unavailable(format!("instance {instance:?} has just joined on another stream")).into());
        }
        let is_wanted = |id: &_| draft.partition(*id).is_some_and(|found| member.terms.topics.contains(&found.topic));
        let inherited = former.assigned.iter().copied().filter(is_wanted);
        member.assigned = inherited.filter(|id| !waits_for_offset(draft, &member, *id)).collect();
        member.assigned.iter().for_each(|given| super::offsets::announce(draft, key.0, *given));
        draft.apply(Change::MemberRemoved(former.key));
    } else if draft.members().len() >= GROUP_MEMBERS && draft.members_of(key.0).count() >= GROUP_MEMBERS {
        return Err(conflict(format!("a group has at most {GROUP_MEMBERS} members")));
    }
    check_room(draft, 1)?;
    if key.1 == MemberId(0) {
        return Err(Error::invalid("a member's id must not be zero").into());
    }
    draft.apply(Change::Member(Arc::new(member)));
    Ok(())
}

pub(super) fn check_room(catalog: &Catalog, added: usize) -> Result<(), Refusal> {
    if catalog.members().len() + added > CLUSTER_MEMBERS {
        return Err(conflict(format!("the groups of a cluster have at most {CLUSTER_MEMBERS} members")));
    }
    Ok(())
}

pub(super) fn attach(draft: &mut Catalog, key: MemberKey, attachment: Attachment) -> Result<(), Refusal> {
    edit(draft, key, |member| member.attachment = Some(attachment))
}

pub(super) fn detach(draft: &mut Catalog, key: MemberKey, attachment: Attachment) {
    if let Some(member) = on_stream(draft, key, attachment) {
        draft.apply(Change::Member(Arc::new(GroupMember { attachment: None, ..member.clone() })));
    }
}

pub(super) fn leave(draft: &mut Catalog, key: MemberKey, attachment: Attachment) {
    if on_stream(draft, key, attachment).is_some() {
        draft.apply(Change::MemberRemoved(key));
    }
}

pub(super) fn accept(draft: &mut Catalog, key: MemberKey, assignment: u64) -> Result<(), Refusal> {
    edit(draft, key, |member| member.revoked.retain(|_, revoked_by| *revoked_by > assignment))
}

fn on_stream(catalog: &Catalog, key: MemberKey, attachment: Attachment) -> Option<&GroupMember> {
    catalog.member(key).map(Arc::as_ref).filter(|member| member.attachment == Some(attachment))
}

fn edit(draft: &mut Catalog, key: MemberKey, edit: impl FnOnce(&mut GroupMember)) -> Result<(), Refusal> {
    let mut member = GroupMember::clone(draft.member(key).ok_or_else(Error::member_lost)?);
    edit(&mut member);
    draft.apply(Change::Member(Arc::new(member)));
    Ok(())
}
