//! Tokens' rights, shown as Kafka's ACLs. A token stands for the user of its name, and its rights never change.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_response::DeleteAclsFilterResult;
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse, DescribeAclsRequest,
    DescribeAclsResponse,
};
use tidelog_proto::access::{Right, TokenSettings};

use crate::operations::{ALL, ANY, DESCRIBE, DESCRIBE_CONFIGS, READ, WRITE};
use crate::refusal::{Refusal, Refused};
use crate::{Door, text};

/// Kinds of resource.
const TOPIC: i8 = 2;
const GROUP: i8 = 3;
const TRANSACTIONAL_ID: i8 = 5;

/// Kinds of pattern. A filter of the first kind finds all that apply to a name.
const MATCH: i8 = 2;
const LITERAL: i8 = 3;
const PREFIXED: i8 = 4;

const ALLOW: i8 = 3;
const EVERY: &str = "*";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Resource {
    kind: i8,
    name: String,
    pattern: i8,
}

impl Resource {
    fn new(kind: i8, pattern: &str) -> Self {
        match pattern.strip_suffix('*').filter(|prefix| !prefix.is_empty()) {
            Some(prefix) => Self { kind, name: prefix.to_owned(), pattern: PREFIXED },
            None => Self { kind, name: pattern.to_owned(), pattern: LITERAL },
        }
    }

    fn passes(&self, filter: &DescribeAclsRequest) -> bool {
        let is_named = |name: &str| match (filter.pattern_type_filter, self.pattern) {
            (MATCH, PREFIXED) => name.starts_with(&self.name),
            (MATCH, _) => self.name == name || self.name == EVERY,
            _ => self.name == name,
        };
        [ANY, self.kind].contains(&filter.resource_type_filter)
            && [ANY, MATCH, self.pattern].contains(&filter.pattern_type_filter)
            && filter.resource_name_filter.as_deref().is_none_or(is_named)
    }
}

/// Each resource and operation that a token is allowed.
fn allowed(token: &TokenSettings) -> BTreeSet<(Resource, i8)> {
    let mut groups = Vec::from_iter(token.consumers.iter().map(ToString::to_string));
    groups.extend(token.consumers.is_empty().then(|| EVERY.to_owned()));
    let transactional_ids =
        token.transactional_ids.iter().map(|it| (Resource::new(TRANSACTIONAL_ID, &it.to_string()), WRITE));
    let mut allowed = BTreeSet::from_iter(transactional_ids);
    for (right, topics) in &token.grants {
        let (on_topics, on_groups): (&[_], &[_]) = match right {
            Right::Produce => (&[WRITE, DESCRIBE_CONFIGS], &[DESCRIBE]),
            Right::Consume => (&[READ, DESCRIBE_CONFIGS], &[READ]),
            Right::Monitor => (&[DESCRIBE, DESCRIBE_CONFIGS], &[DESCRIBE]),
            Right::Admin => (&[ALL], &[ALL]),
            Right::Unspecified => continue,
        };
        allowed.extend(on_topics.iter().map(|operation| (Resource::new(TOPIC, &topics.to_string()), *operation)));
        allowed.extend(groups.iter().flat_map(|name| on_groups.iter().map(|it| (Resource::new(GROUP, name), *it))));
    }
    allowed
}

pub(crate) async fn describe(door: &Door, filter: &DescribeAclsRequest) -> DescribeAclsResponse {
    let tokens = match async {
        check_secured(door)?;
        super::tokens(door).await
    }
    .await
    {
        Ok(tokens) => tokens,
        Err(Refusal { error, message }) => {
            return DescribeAclsResponse::default().with_error_code(error.code()).with_error_message(Some(message));
        }
    };
    let may_pass =
        [ANY, ALLOW].contains(&filter.permission_type) && filter.host_filter.as_deref().is_none_or(|it| it == EVERY);
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for token in tokens.iter().filter(|_| may_pass) {
        let principal = format!("User:{}", token.name);
        if filter.principal_filter.as_deref().is_some_and(|wanted| wanted != principal) {
            continue;
        }
        let acl = AclDescription::default()
            .with_principal(text(principal))
            .with_host(EVERY.into())
            .with_permission_type(ALLOW);
        for (resource, operation) in allowed(&token.settings) {
            if resource.passes(filter) && [ANY, operation].contains(&filter.operation) {
                found.entry(resource).or_default().push(acl.clone().with_operation(operation));
            }
        }
    }
    let resources = found.into_iter().map(|(Resource { kind, name, pattern }, acls)| {
        DescribeAclsResource::default()
            .with_resource_type(kind)
            .with_resource_name(text(name))
            .with_pattern_type(pattern)
            .with_acls(acls)
    });
    DescribeAclsResponse::default().with_resources(resources.collect())
}

pub(crate) fn create(door: &Door, request: &CreateAclsRequest) -> CreateAclsResponse {
    let Refusal { error, message } = unchangeable(door);
    let result = AclCreationResult::default().with_error_code(error.code()).with_error_message(Some(message));
    CreateAclsResponse::default().with_results(vec![result; request.creations.len()])
}

pub(crate) fn delete(door: &Door, request: &DeleteAclsRequest) -> DeleteAclsResponse {
    let Refusal { error, message } = unchangeable(door);
    let result = DeleteAclsFilterResult::default().with_error_code(error.code()).with_error_message(Some(message));
    DeleteAclsResponse::default().with_filter_results(vec![result; request.filters.len()])
}

fn check_secured(door: &Door) -> Refused<()> {
    door.caller
        .token()
        .map(drop)
        .ok_or_else(|| Refusal::new(ResponseError::SecurityDisabled, "this broker checks no tokens"))
}

fn unchangeable(door: &Door) -> Refusal {
    let why = "rights come with a token; use `tidelog token create` and `tidelog token revoke`";
    check_secured(door).err().unwrap_or_else(|| Refusal::new(ResponseError::PolicyViolation, why))
}
