//! Recognises GraphQL requests, as the GraphQL over HTTP specification and its extensions define.

use std::borrow::Cow;

use http::request::Parts;
use memchr::memchr2;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::graphql_document::{Operation, parse_document};
use super::parameters::{decode_percent, is_any_of, list_query_parameters};
use crate::hash::HashKey;
use crate::http_syntax::json::JsonScanner;

/// The maximum total size of the documents of one request, in bytes, which bounds the parse time.
const MAX_DOCUMENT_BYTES: usize = 128 * 1024;
/// The maximum number of requests in a batch that is parsed.
const MAX_BATCH_LENGTH: usize = 100;
/// The keys of a [`StandardRequest`], as they appear in JSON.
const STANDARD_KEYS: &[&str] =
    &[r#""query""#, r#""operationName""#, r#""variables""#, r#""extensions""#];
/// The keys that identify a persisted document, whose text is unknown.
const DOCUMENT_ID_KEYS: &[&str] = &["id", "documentId", "doc_id", "queryId", "sha256Hash"];
/// Query parameters that some servers prefer to the fields of the body.
const OVERRIDING_PARAMETERS: &[&str] = &["query", "operationName", "extensions"];

/// A request with only the standard fields. Any other field may change what the server does.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct StandardRequest<'a> {
    #[serde(borrow)]
    query: Cow<'a, str>,
    operation_name: Option<String>,
    #[serde(rename = "variables")]
    _variables: Option<IgnoredAny>,
    #[serde(rename = "extensions")]
    _extensions: Option<IgnoredAny>,
}

/// Returns whether `path` names a GraphQL endpoint.
pub fn is_graphql_path(path: &str) -> bool {
    // Nearly every path fails the first test.
    memchr2(b'q', b'Q', path.as_bytes()).is_some()
        && path.split(['/', '.', '-', '_']).any(|word| is_any_of(word, &["graphql", "gql"]))
}

/// Returns the operation of a POST with the complete `body`, if that is a GraphQL request.
pub fn parse_graphql_request(
    head: &Parts,
    media_type: &str,
    body: &[u8],
    key: &HashKey,
) -> Option<Operation> {
    let operation = if media_type == "application/graphql" {
        parse_documents(&[(str::from_utf8(body).ok()?, None)], key)
    } else {
        parse_json(body, key)
    };
    let Some(mut operation) = operation else {
        return is_graphql_path(head.uri.path()).then(|| identify_persisted(body, key))?;
    };
    operation.is_read_only &= !list_query_parameters(head).any(|(name, _)| {
        let name = decode_percent(name);
        is_any_of(&name, OVERRIDING_PARAMETERS) || is_any_of(&name, DOCUMENT_ID_KEYS)
    });
    Some(operation)
}

fn parse_json(body: &[u8], key: &HashKey) -> Option<Operation> {
    let (is_batch, first_request) = match body.trim_ascii_start() {
        [b'[', rest @ ..] => (true, rest),
        request => (false, request),
    };
    // Most other bodies fail this test, which is cheaper than a deserialization error.
    let first_field = first_request.trim_ascii_start().strip_prefix(b"{")?.trim_ascii_start();
    if !STANDARD_KEYS.iter().any(|key| first_field.starts_with(key.as_bytes())) {
        return None;
    }
    let requests: Vec<StandardRequest> = if is_batch {
        serde_json::from_slice(body).ok()?
    } else {
        vec![serde_json::from_slice(body).ok()?]
    };
    let documents: Vec<_> = requests
        .iter()
        .map(|request| (&*request.query, request.operation_name.as_deref()))
        .collect();
    parse_documents(&documents, key)
}

/// Combines the operations of `documents`, each of which has an optional operation name.
fn parse_documents(documents: &[(&str, Option<&str>)], key: &HashKey) -> Option<Operation> {
    let total_bytes: usize = documents.iter().map(|(document, _)| document.len()).sum();
    if documents.len() > MAX_BATCH_LENGTH || total_bytes > MAX_DOCUMENT_BYTES {
        return None;
    }
    let mut batch = Operation { hash: 0, is_read_only: true };
    for &(document, operation_name) in documents {
        // Every document has a selection set, unlike most search strings.
        document.find('{')?;
        let operation = parse_document(document, operation_name, key)?;
        batch.hash = batch.hash.wrapping_add(operation.hash);
        batch.is_read_only &= operation.is_read_only;
    }
    Some(batch)
}

/// Identifies a persisted operation by its id. It may be a mutation, so it is not read-only.
fn identify_persisted(body: &[u8], key: &HashKey) -> Option<Operation> {
    let id = JsonScanner::new(body).find_map(|field| {
        let name = str::from_utf8(field.key).ok()?;
        // An `id` at a greater depth is a variable.
        let is_id = DOCUMENT_ID_KEYS.contains(&name) && (field.depth == 1 || name == "sha256Hash");
        is_id.then(|| field.value.as_text())?
    })?;
    Some(Operation { hash: key.hash([id]), is_read_only: false })
}
