//! Tokens' rates, shown as Kafka's quotas for users.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::describe_client_quotas_response::{EntityData, EntryData, ValueData};
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, DescribeClientQuotasRequest, DescribeClientQuotasResponse,
    alter_client_quotas_response as altered,
};
use tidelog_proto::access::Token;

use crate::{Door, refusal, text};

const USER: &str = "user";

/// How a filter chooses among the entities of a type.
const BY_NAME: i8 = 0;
const ANY_NAME: i8 = 2;

pub(crate) async fn describe(door: &Door, request: &DescribeClientQuotasRequest) -> DescribeClientQuotasResponse {
    let tokens = super::tokens(door).await;
    let passes = |token: &Token, part: &ComponentData| {
        let is_named = part.match_type == BY_NAME && part._match.as_deref() == Some(&token.name);
        part.entity_type.as_str() == USER && (is_named || part.match_type == ANY_NAME)
    };
    // A strict filter takes only entities that have no part beside those that it names.
    let chosen = tokens.iter().flatten().filter(|token| {
        request.components.iter().all(|part| passes(token, part)) && !(request.strict && request.components.is_empty())
    });
    let entries = chosen.filter(|token| token.settings.max_bytes > 0).map(|token| {
        let rate =
            |key: &'static str| ValueData::default().with_key(key.into()).with_value(token.settings.max_bytes as f64);
        let user = EntityData::default().with_entity_type(USER.into()).with_entity_name(Some(text(&token.name)));
        EntryData::default()
            .with_entity(vec![user])
            .with_values(["consumer_byte_rate", "producer_byte_rate"].map(rate).into())
    });
    let response = DescribeClientQuotasResponse::default().with_error_code(refusal::code(&tokens));
    response.with_error_message(refusal::message(&tokens)).with_entries(Some(entries.collect()))
}

pub(crate) fn alter(request: AlterClientQuotasRequest) -> AlterClientQuotasResponse {
    let entries = request.entries.into_iter().map(|entry| {
        let parts = entry.entity.into_iter();
        let parts = parts
            .map(|it| altered::EntityData::default().with_entity_type(it.entity_type).with_entity_name(it.entity_name));
        altered::EntryData::default()
            .with_entity(parts.collect())
            .with_error_code(ResponseError::PolicyViolation.code())
            .with_error_message(Some("rates come with a token; use `tidelog token create`".into()))
    });
    AlterClientQuotasResponse::default().with_entries(entries.collect())
}
