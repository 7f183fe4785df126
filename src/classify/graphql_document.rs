//! Decides whether a GraphQL document only reads.

use apollo_parser::cst::{self, CstNode};
use apollo_parser::{Lexer, Parser, SyntaxKind, TokenKind};

use super::parse_cache::ParseCache;
use crate::hash::HashKey;

/// The maximum nesting of a document that is parsed, which bounds the stack. Real queries have
/// fewer than 30 levels.
const MAX_DEPTH: usize = 100;

/// What a request executes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operation {
    /// A keyed hash of the selected fields, without arguments, aliases, comments or whitespace.
    pub hash: u64,
    /// Whether every operation that a server could select is a query.
    pub is_read_only: bool,
}

/// Parses `document`, of which `operation_name` selects one operation.
///
/// Returns `None` unless the document is executable and within [`MAX_DEPTH`].
pub fn parse_document(
    document: &str,
    operation_name: Option<&str>,
    key: &HashKey,
) -> Option<Operation> {
    static CACHE: ParseCache<Option<Operation>> = ParseCache::new();
    let name = operation_name.unwrap_or_default();
    // The length separates the parts, which may contain the hash's own separator.
    let hash_text =
        |text: &str| key.hash([&text.len().to_le_bytes(), text.as_bytes(), name.as_bytes()]);
    CACHE.get_or_parse(hash_text(document), || {
        // A new document usually differs from an earlier one only in a cursor or an id.
        let template = replace_literals(document)?;
        CACHE.get_or_parse(hash_text(&template), || find_operation(document, operation_name, key))
    })
}

/// Returns `document` with all strings equal and all numbers equal, which keeps its syntax tree.
fn replace_literals(document: &str) -> Option<String> {
    let mut template = String::with_capacity(document.len());
    for token in Lexer::new(document) {
        let token = token.ok()?;
        // The spaces keep adjacent literals from forming another token, such as `"""`.
        template.push_str(match token.kind() {
            TokenKind::StringValue => r#" "" "#,
            TokenKind::Int | TokenKind::Float => " 0 ",
            TokenKind::Eof => "",
            _ => token.data(),
        });
    }
    Some(template)
}

fn find_operation(
    document: &str,
    operation_name: Option<&str>,
    key: &HashKey,
) -> Option<Operation> {
    let tree = Parser::new(document).recursion_limit(MAX_DEPTH).parse();
    if tree.errors().next().is_some() {
        return None;
    }
    let mut operations = Vec::new();
    for definition in tree.document().definitions() {
        match definition {
            cst::Definition::OperationDefinition(operation) => operations.push(operation),
            cst::Definition::FragmentDefinition(_) => {}
            _ => return None,
        }
    }
    let is_selected = |operation: &cst::OperationDefinition| {
        operation.name().is_some_and(|name| Some(name.text().as_str()) == operation_name)
    };
    // If the name selects nothing, a lenient server may execute any operation.
    if operations.iter().any(is_selected) {
        operations.retain(is_selected);
    }
    let is_query = |operation: &cst::OperationDefinition| {
        operation.operation_type().is_none_or(|kind| kind.query_token().is_some())
    };
    let is_read_only = operations.iter().all(is_query);

    let first_operation = operations.first()?;
    let selections = first_operation.syntax().descendants().filter(|node| {
        let parent_kind = node.parent().map(|parent| parent.kind());
        node.kind() == SyntaxKind::NAME
            && matches!(parent_kind, Some(SyntaxKind::FIELD | SyntaxKind::FRAGMENT_NAME))
    });
    let names = selections.filter_map(cst::Name::cast).map(|name| name.text().as_str().to_owned());
    Some(Operation { hash: key.hash(names) ^ u64::from(is_read_only), is_read_only })
}
