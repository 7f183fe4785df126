//! Reads TOML, and locates each error by line and key.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::placeholder::has_placeholder;

/// Enough for about ten thousand rules.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// The keys for which an empty list, like a missing one, matches everything.
const FILTER_KEYS: [&str; 4] = ["allow_hosts", "intercept", "rule.method", "rule.path"];

/// The only key whose value is arbitrary text, in which nothing is a placeholder.
const LITERAL_TEXT_KEY: &str = "rule.dialect.throttle_body";

/// Why a config file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum FileError {
    /// The file cannot be read as text.
    #[error("cannot read the config file {}: {cause}", path.display())]
    Unreadable {
        /// The file's path.
        path: PathBuf,
        /// The I/O or encoding error.
        cause: io::Error,
    },
    /// The file's contents are invalid.
    #[error("{}, {cause}", path.display())]
    Invalid {
        /// The file's path.
        path: PathBuf,
        /// The error and its location.
        cause: ParseError,
    },
}

/// An error and its location. The line's text is omitted, because it may contain a secret.
#[derive(Debug, thiserror::Error)]
#[error("line {line_number}{}: {message}", key.as_ref().map(|key| format!(", key `{key}`")).unwrap_or_default())]
pub struct ParseError {
    line_number: usize,
    key: Option<String>,
    message: String,
}

impl ParseError {
    fn new(text: &str, offset: usize, message: &str) -> Self {
        let line_index = find_line_index(text, offset);
        let key = match DeTable::parse(text) {
            Ok(table) => find_key_at(table.get_ref(), offset),
            Err(_) => text.lines().nth(line_index).and_then(parse_leading_key),
        };
        let replace_controls = |text: &str| text.replace(char::is_control, " ");
        Self {
            line_number: line_index + 1,
            key: key.as_deref().map(replace_controls),
            message: replace_controls(message),
        }
    }
}

/// A deserialised file.
pub(super) struct Document<T> {
    pub value: T,
    /// The members of `FILTER_KEYS` that are set to an empty list.
    pub empty_list_keys: Vec<String>,
}

pub(super) fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other("it is larger than 1 MiB"));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(io::Error::other("it is not UTF-8; save it as UTF-8")),
    }
}

pub(super) fn parse_document<T: DeserializeOwned>(text: &str) -> Result<Document<T>, ParseError> {
    let locate_error = |error: toml::de::Error, find_hint: fn(&str) -> Option<&'static str>| {
        let offset = error.span().map_or(0, |span| span.start);
        let line = text.lines().nth(find_line_index(text, offset));
        let hint = line.and_then(find_hint).map(|hint| format!("; {hint}")).unwrap_or_default();
        ParseError::new(text, offset, &format!("{}{hint}", error.message()))
    };
    let table = DeTable::parse(text).map_err(|error| locate_error(error, find_syntax_hint))?;
    let mut empty_list_keys = Vec::new();
    let mut placeholder = None;
    for (key, value) in table.get_ref() {
        visit_values(key.get_ref(), value, &mut |key, value| match value.get_ref() {
            DeValue::String(string) if key != LITERAL_TEXT_KEY && has_placeholder(string) => {
                placeholder.get_or_insert((value.span().start, get_placeholder_hint(key)));
            }
            DeValue::Array(items) if items.is_empty() && FILTER_KEYS.contains(&key) => {
                empty_list_keys.push(key.to_owned());
            }
            _ => {}
        });
    }
    if let Some((offset, hint)) = placeholder {
        let message = format!("variables are not expanded in the config file; {hint}");
        return Err(ParseError::new(text, offset, &message));
    }
    let value = T::deserialize(toml::de::Deserializer::from(table))
        .map_err(|error| locate_error(error, find_table_hint::<T>))?;
    Ok(Document { value, empty_list_keys })
}

fn find_line_index(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

/// Returns the likely fix for a `line` that is not valid TOML.
fn find_syntax_hint(line: &str) -> Option<&'static str> {
    if line.contains(['“', '”', '‘', '’', '\u{a0}']) {
        Some("replace the line's curly quotes and no-break spaces with plain ones")
    } else if line.contains('\\') {
        Some("write a value that has a backslash in 'single quotes'")
    } else {
        find_brackets_hint(line)
    }
}

/// Returns the likely fix for a `line` whose table or value a document of type `T` does not allow.
fn find_table_hint<T: DeserializeOwned>(line: &str) -> Option<&'static str> {
    let is_top_level_key = line.contains('=') && toml::from_str::<T>(line).is_ok();
    find_brackets_hint(line).or(is_top_level_key.then_some("move the key above the first [table]"))
}

fn find_brackets_hint(line: &str) -> Option<&'static str> {
    (["[rule]", "[client]"].iter().any(|header| line.trim_start().starts_with(header)))
        .then_some("write the table's name in double brackets, as in [[rule]]")
}

fn get_placeholder_hint(key: &str) -> &'static str {
    match key {
        "token" => "remove the key and set PACELINE_TOKEN",
        "client.token" => "write the token itself, and keep the file private",
        "store" => "remove the key and set PACELINE_STORE",
        "state_dir" => "start the path with ~/, or set PACELINE_STATE_DIR",
        "parent_proxy" => "remove the key and set HTTPS_PROXY",
        _ => "write the value itself",
    }
}

/// Calls `visit` with `value` and each value nested in it, and with their dotted keys.
fn visit_values(
    key: &str,
    value: &Spanned<DeValue<'_>>,
    visit: &mut impl FnMut(&str, &Spanned<DeValue<'_>>),
) {
    visit(key, value);
    match value.get_ref() {
        DeValue::Array(items) => items.iter().for_each(|item| visit_values(key, item, visit)),
        DeValue::Table(table) => {
            for (name, item) in table {
                visit_values(&format!("{key}.{}", name.get_ref()), item, visit);
            }
        }
        _ => {}
    }
}

/// Returns the dotted name of the innermost key whose name or value contains `offset`.
fn find_key_at(table: &DeTable<'_>, offset: usize) -> Option<String> {
    table.iter().find_map(|(key, value)| {
        let items = match value.get_ref() {
            DeValue::Array(items) => items,
            _ => std::slice::from_ref(value),
        };
        let inner = items.iter().find_map(|item| find_key_at(item.get_ref().as_table()?, offset));
        let mut spans = items.iter().map(|item| item.span()).chain([key.span(), value.span()]);
        match inner {
            Some(inner) => Some(format!("{}.{inner}", key.get_ref())),
            None => spans.any(|span| span.contains(&offset)).then(|| key.get_ref().to_string()),
        }
    })
}

/// Returns the key at the start of `line`, for a file that is not valid TOML.
fn parse_leading_key(line: &str) -> Option<String> {
    let key = line.split_once(['=', ':'])?.0.trim();
    let is_bare_key =
        !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    is_bare_key.then(|| key.to_owned())
}
