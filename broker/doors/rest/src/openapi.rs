//! The OpenAPI description, made from the routes and the types of their JSON.

use std::collections::BTreeMap;

use http::StatusCode;
use serde_json::{Value, json};
use tidelog_broker_engine::access::rules::Rule;
use tidelog_proto::{ErrorCode, json, limits};

use super::route::Route;
use super::{Answer, ok, routes};

pub(super) async fn serve() -> Answer {
    ok(&description())
}

/// What `GET /v1/openapi.json` answers.
pub fn description() -> Value {
    let mut paths = BTreeMap::<_, BTreeMap<_, _>>::new();
    for route in routes::all() {
        paths.entry(route.path.clone()).or_default().insert(route.method.as_str().to_lowercase(), operation(&route));
    }
    let mut schemas = json!(json::schemas::all().schemas);
    schemas["Description"] = json!({ "type": "object", "description": "This document." });
    let codes: Vec<_> = ErrorCode::ALL.iter().map(|code| format!("`{}` {}", code.name(), code.http_status())).collect();
    let failure = response(&format!("A `code` and its status: {}", codes.join(", ")), Some("Failure"));
    let token = json!({ "type": "http", "scheme": "bearer", "description": "An open broker needs none." });
    json!({
        "openapi": "3.1.0",
        "info": { "title": "Tidelog", "version": env!("CARGO_PKG_VERSION") },
        "security": [{ "token": [] }],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "responses": { "Failure": failure },
            "securitySchemes": { "token": token },
        },
    })
}

fn operation(route: &Route) -> Value {
    let variables = route.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
    let in_path =
        variables.map(|name| json!({ "name": name, "in": "path", "required": true, "schema": variable(name) }));
    let in_query = route.query.iter().map(|(name, kind, meaning)| {
        json!({ "name": name, "in": "query", "description": meaning, "schema": { "type": kind } })
    });
    let answers = route.answers.iter().map(|(&status, &schema)| {
        let reason = StatusCode::from_u16(status).ok().and_then(|status| status.canonical_reason());
        (status.to_string(), response(reason.unwrap_or_default(), schema))
    });
    let failure = ("default".to_owned(), json!({ "$ref": "#/components/responses/Failure" }));
    let mut operation = json!({
        "operationId": route.summary.to_lowercase().replace(' ', "_"),
        "summary": route.summary,
        "description": needs(route.rule),
        "parameters": in_path.chain(in_query).collect::<Value>(),
        "responses": answers.chain([failure]).collect::<Value>(),
    });
    if let Some((schema, required)) = route.body {
        operation["requestBody"] = json!({ "required": required, "content": content(schema) });
    }
    operation
}

fn needs(rule: Rule) -> String {
    let on = match rule {
        Rule::Token => return "Any token may call this.".to_owned(),
        Rule::Transaction(_) => return "Needs a token that may use the transactional id.".to_owned(),
        Rule::Topic(_) | Rule::Subscription(_) => "the topic",
        Rule::Group(_) => "each topic of the group",
        Rule::Cluster(_) => "`*`",
    };
    format!("Needs the {} right on {on}.", rule.on("").purpose().map_or("", |done| done.right().name()))
}

fn variable(name: &str) -> Value {
    match name {
        "partition" => json!({ "type": "integer", "minimum": 0, "maximum": limits::PARTITIONS - 1 }),
        "offset" => json!({ "type": "integer", "minimum": 0 }),
        "broker" | "bookie" | "member" => json!({ "type": "string", "description": "An id or an address" }),
        _ => json!({ "type": "string", "pattern": format!("^[A-Za-z0-9._-]{{1,{}}}$", limits::NAME_BYTES) }),
    }
}

fn response(description: &str, schema: Option<&str>) -> Value {
    match schema {
        Some(schema) => json!({ "description": description, "content": content(schema) }),
        None => json!({ "description": description }),
    }
}

fn content(schema: &str) -> Value {
    json!({ "application/json": { "schema": { "$ref": format!("#/components/schemas/{schema}") } } })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reference_leads_somewhere() {
        let description = description();
        let text = description.to_string();
        let references: Vec<_> =
            text.split(r##""$ref":"#"##).skip(1).filter_map(|rest| rest.split('"').next()).collect();
        assert!(references.len() > routes::all().len());
        for reference in references {
            assert!(description.pointer(reference).is_some(), "{reference}");
        }
    }
}
