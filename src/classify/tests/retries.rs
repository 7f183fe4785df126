//! Which requests may be sent again, and GraphQL operations.

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::support::*;
use crate::pacing::RetrySafety::{
    self, Idempotent, Never, NotAfterServerError, OnlyAfter429, OnlyOnRequest,
};
use crate::test_support::create_seeded_config;

const CHAT_BODY: &str = r#"{"model":"m","messages":[]}"#;
const MIXED_DOCUMENT: &str = "query Read { a } mutation Write { b }";

fn get_safety(head: &str, body: &str) -> RetrySafety {
    classify_field(head, body, |info| info.retry_safety)
}

fn is_read_only(request: &Value) -> bool {
    get_safety("POST /graphql", &request.to_string()) == Idempotent
}

#[test]
fn the_method_path_and_body_decide_the_safety() {
    for method in ["GET", "HEAD", "PUT", "DELETE", "QUERY", "PROPFIND", "REPORT", "SEARCH"] {
        assert_eq!(get_safety(&format!("{method} /"), ""), Idempotent, "{method}");
    }
    for (head, body, expected) in [
        ("POST /\nIdempotency-Key: a", "", Idempotent),
        ("PATCH /\nPayPal-Request-Id: a", "", Idempotent),
        ("POST /a/b.git/git-upload-pack", "", Idempotent),
        ("POST /v2", r#"{"query":"{ a }"}"#, Idempotent),
        ("POST /api\ncontent-type: application/graphql; charset=utf-8", "{ a }", Idempotent),
        ("POST /v1/chat/completions", CHAT_BODY, OnlyAfter429),
        ("POST /v1/chat/completions", r#"{"messages":[]}"#, OnlyAfter429),
        ("POST /v1/messages", CHAT_BODY, OnlyAfter429),
        ("POST /v1/embeddings", r#"{"model":"m","input":"a"}"#, OnlyAfter429),
        ("POST /v1beta/models/m:generateContent", "{}", OnlyAfter429),
        ("POST /v1/search/", "", OnlyAfter429),
        ("POST /logs/_search?size=1", r#"{"query":{"match_all":{}}}"#, OnlyAfter429),
        ("POST /_msearch", "", OnlyAfter429),
        ("POST /", "", OnlyOnRequest),
        ("LOCK /", "", OnlyOnRequest),
        ("PATCH /\nidempotency-key:", "", OnlyOnRequest),
        ("PATCH /search", "", OnlyOnRequest),
        ("POST /research", "", OnlyOnRequest),
        ("POST /saved-search", "", OnlyOnRequest),
        ("POST /logs/_update_by_query", "", OnlyOnRequest),
        ("POST /a/b.git/git-receive-pack", "", OnlyOnRequest),
        ("POST /query", r#"{"query":"DELETE FROM a"}"#, OnlyOnRequest),
        ("POST /reports", r#"{"name":"a","query":"{ a }"}"#, OnlyOnRequest),
        ("POST /graphql?query=mutation%7Ba%7D", r#"{"query":"{ a }"}"#, OnlyOnRequest),
        ("POST /graphql", r#"{"query":"mutation { a }","query":"{ a }"}"#, OnlyOnRequest),
        ("POST /graphql\ncontent-type: application/graphql", "mutation { a }", OnlyOnRequest),
        ("POST /channels/1/messages", r#"{"content":"a"}"#, OnlyOnRequest),
        ("POST /v1/messages", r#"{"messages":[{"to":"a"}]}"#, OnlyOnRequest),
        ("POST /v1/videos", r#"{"model":"m","prompt":"a"}"#, OnlyOnRequest),
        ("POST /v1beta/models/m:batchGenerateContent", "{}", OnlyOnRequest),
    ] {
        assert_eq!(get_safety(head, body), expected, "{head} {body}");
    }
}

#[test]
fn a_single_use_proof_is_never_replayed() {
    let form = "POST /token\ncontent-type: application/x-www-form-urlencoded";
    let nonce_token = format!("GET /\nauthorization: Bearer {}", encode_jwt(r#"{"nonce":"a"}"#));
    let id_token =
        format!("GET /\nauthorization: Bearer {}", encode_jwt(r#"{"nonce":"a","sub":"b"}"#));
    for (head, body, expected) in [
        ("GET /\ndpop: a", "", Never),
        ("POST /\ndpop: a\nidempotency-key: b", "", Never),
        ("GET /\nauthorization: OAuth oauth_nonce=\"a\", oauth_signature=\"bb\"", "", Never),
        ("GET /?oauth_nonce=a&oauth_signature=b", "", Never),
        (form, "oauth_nonce=a&oauth_signature=b", Never),
        (form, "client_assertion=a", Never),
        ("GET /\nauthorization: Digest nonce=\"a\", cnonce=\"b\", response=\"cc\"", "", Never),
        ("GET /\nauthorization: Negotiate YWJj", "", Never),
        ("GET /\nsignature: s=:YQ==:\nsignature-input: s=(\"date\");nonce=\"a\"", "", Never),
        ("GET /\nx-auth-nonce: 1\nx-auth-signature: a", "", Never),
        (&nonce_token, "", Never),
        (&id_token, "", Idempotent),
        ("GET /?nonce=1\nx-wp-nonce: a", "", Idempotent),
        (form, "a=b", NotAfterServerError),
    ] {
        let head = parse_head(head);
        let view = RequestView { retries_posts: true, ..create_view(&head, body) };
        assert_eq!(classify_view(view).retry_safety, expected, "{head:?} {body}");
    }
}

#[test]
fn a_graphql_request_is_read_only_if_every_selected_operation_is_a_query() {
    let persisted = json!({ "persistedQuery": { "version": 1, "sha256Hash": "ab" } });
    for (request, expected) in [
        (json!({ "query": "# mutation\n{ a(text: \"mutation {\") }", "variables": null }), true),
        (
            json!({ "query": "\u{feff}query mutation { ...F } fragment F on Query { mutation }" }),
            true,
        ),
        (json!({ "query": MIXED_DOCUMENT, "operationName": "Read" }), true),
        (json!({ "query": "{ a }", "operationName": null, "extensions": persisted }), true),
        (json!([{ "query": "{ a }" }, { "query": "{ b }" }]), true),
        (json!({ "query": "# query\rmutation { a }" }), false),
        (json!({ "query": "fragment F on A { a } mutation { ...F }" }), false),
        (json!({ "query": "subscription { a }" }), false),
        (json!({ "query": MIXED_DOCUMENT }), false),
        (json!({ "query": MIXED_DOCUMENT, "operationName": "Write" }), false),
        (json!({ "query": MIXED_DOCUMENT, "operationName": "Other" }), false),
        (json!({ "query": "query A { a } mutation A { b }", "operationName": "A" }), false),
        (json!([{ "query": "{ a }" }, { "query": "mutation { b }" }]), false),
        (json!({ "extensions": persisted }), false),
        (json!({ "query": "{ a }", "documentId": "7" }), false),
        (json!({ "query": "{ a }", "Query": "mutation { a }" }), false),
        (json!({ "query": "{ a } type A { a: Int }" }), false),
        (json!({ "query": "fragment F on A { a }" }), false),
        (json!({ "query": "{ a " }), false),
        (json!([]), false),
    ] {
        assert_eq!(is_read_only(&request), expected, "{request}");
    }
}

#[test]
fn a_cached_result_applies_only_to_documents_with_the_same_syntax() {
    for (query, expected) in [
        (r#"{ cached(a: ["1" "2"], b: 3) }"#, true),
        (r#"{ cached(a: ["4""5"], b: -6.5) }"#, true),
        (r#"{ cached(a: ["1" "\q"], b: 3) }"#, false),
        (r#"{ cached(a: ["1" "2"], b: 03) }"#, false),
        (r#"{ cached(a: ["1" "2"], b: 3) } mutation { b }"#, false),
        (r#"{ cached(a: ["1" "2\"], b: 3) } mutation { b(c: ["], b: 3) }"#, true),
    ] {
        assert_eq!(is_read_only(&json!({ "query": query })), expected, "{query}");
    }
}

#[test]
fn a_document_beyond_the_bounds_is_not_read_only() {
    let nest_fields = |depth| format!("{}{}", "{ a ".repeat(depth), "}".repeat(depth));
    assert!(is_read_only(&json!({ "query": nest_fields(50) })));
    for query in [
        nest_fields(20_000),
        format!("{{ a(b: {}1{}) }}", "[".repeat(20_000), "]".repeat(20_000)),
        format!("{{ a(b: {}1{}) }}", "{c:".repeat(20_000), "}".repeat(20_000)),
        format!("query($a: {}A{}) {{ a }}", "[".repeat(20_000), "]".repeat(20_000)),
        format!("{{ a }} #{}", "x".repeat(200_000)),
    ] {
        assert!(!is_read_only(&json!({ "query": query })), "{}", &query[..20]);
    }
    let head = parse_head("POST /graphql");
    let body = BodyView::Prefix(br#"{"query":"{ a }"}"#);
    assert_eq!(
        classify_view(RequestView { body, ..create_view(&head, "") }).retry_safety,
        OnlyOnRequest
    );
}

#[test]
fn an_operation_is_identified_by_its_fields_and_not_its_arguments() {
    let hash_operation = |request: Value| {
        classify_field("POST /graphql", &request.to_string(), |info| info.operation).unwrap()
    };
    let original = hash_operation(json!({ "query": "{ user(id: 1) { name } }" }));
    let equivalent =
        json!({ "query": "query A { u: user(id: 2) {name} }", "variables": { "a": 1 } });
    assert_eq!(hash_operation(equivalent), original);
    for query in ["{ user(id: 1) { email } }", "mutation { user(id: 1) { name } }"] {
        assert_ne!(hash_operation(json!({ "query": query })), original);
    }
    assert_ne!(
        hash_operation(json!({ "documentId": "1" })),
        hash_operation(json!({ "documentId": "2" }))
    );
}

proptest! {
    #![proptest_config(create_seeded_config())]

    #[test]
    fn a_document_with_a_mutation_is_read_only_only_if_a_query_is_selected(
        kinds in prop::collection::vec(select(&["query", "mutation", "subscription"][..]), 1..4),
        selected_index in prop::option::of(0..4_usize),
        separator in r"( |,|\n|#[a-z {}]{0,12}\n){1,3}",
    ) {
        let definitions = kinds.iter().enumerate().map(|(index, kind)| {
            [kind, &*format!("Op{index}"), "{", r#"a(b: "} mutation {")"#, "}"].join(&separator)
        });
        let request = json!({
            "query": definitions.collect::<Vec<_>>().join(&separator),
            "operationName": selected_index.map(|index| format!("Op{index}")),
        });
        let expected = match selected_index.and_then(|index| kinds.get(index)) {
            Some(kind) => *kind == "query",
            None => kinds.iter().all(|kind| *kind == "query"),
        };
        prop_assert_eq!(is_read_only(&request), expected, "{}", request);
    }

    #[test]
    fn no_suffix_makes_a_mutation_read_only(
        suffix in r#"(query|fragment|on|\.\.\.|"""|\\u|[a{}()\[\]$:@!=#"\n é]){0,16}"#,
    ) {
        let request = json!({ "query": format!("mutation {{ a }} {suffix}") });
        prop_assert!(!is_read_only(&request));
    }
}
