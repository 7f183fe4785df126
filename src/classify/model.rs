//! Recognises calls to language models, which have quotas for each model and are charged by size.

use compact_str::CompactString;
use memchr::memmem;

use super::parameters::get_path_action;
use super::providers::{
    DEPLOYMENT_PATH_PREFIX, ENCODED_DATA_KEYS, INFERENCE_ACTIONS, MAX_OUTPUT_KEYS,
    MODEL_PATH_PREFIX, NESTED_MAX_OUTPUT_KEYS, PROMPT_KEYS,
};
use crate::http_syntax::BodyView;
use crate::http_syntax::json::{JsonField, JsonScanner, JsonValue};
use crate::http_syntax::values::{parse_count, sanitize_label};

/// More output tokens than any model generates.
const MAX_OUTPUT_TOKENS: u64 = 10_000_000;
/// The number of bytes at the start of a string that show whether it is base64. A shorter string
/// costs too few tokens to matter.
const ENCODING_SAMPLE_BYTES: usize = 128;
/// A body of more bytes than this, about 250,000 tokens, is far more likely media than text.
const MAX_LIKELY_TEXT_BYTES: u64 = 1 << 20;

/// A POST to a language model.
#[derive(Default)]
pub struct ModelCall {
    /// `None` if the endpoint serves one model, or if the name is beyond the prefix of the body.
    pub model: Option<CompactString>,
    /// The maximum number of tokens in the response, or 0.
    pub max_output_tokens: u64,
    /// How many bytes of the body are images or other encoded data.
    pub encoded_bytes: u64,
    /// Whether the call only computes a result, unlike one that starts a job.
    pub is_inference: bool,
}

/// Returns `None` unless a POST to `path` is a call to a model. `body_bytes` is the whole length.
pub fn detect_model_call(path: &str, body: BodyView, body_bytes: u64) -> Option<ModelCall> {
    let action = get_path_action(path);
    let has_inference_path = INFERENCE_ACTIONS.contains(&action);
    let path_model = find_path_model(path, has_inference_path);
    let bytes = body.as_bytes();
    // A search is many times faster than a scan, and most uploads fail it.
    let may_be_call = bytes.trim_ascii_start().starts_with(b"{")
        && (has_inference_path
            || path_model.is_some()
            || memmem::find(bytes, br#""model""#).is_some());
    let mut fields = BodyFields::default();
    if may_be_call {
        JsonScanner::new(bytes).for_each(|field| fields.add_field(field));
    }

    // Other resources also have a `model`, but no prompt.
    let may_have_prompt = fields.has_prompt || has_inference_path && !body.is_complete();
    let body_model = if may_have_prompt { fields.model.and_then(decode_model) } else { None };
    let model = path_model.map(sanitize_label).or(body_model);
    let is_unnamed_call = fields.has_prompt && (action == "completions" || !body.is_complete());
    if model.is_none() && !(has_inference_path && is_unnamed_call) {
        return None;
    }

    if fields.ends_in_encoded_data || body_bytes > MAX_LIKELY_TEXT_BYTES {
        fields.encoded_bytes += body_bytes.saturating_sub(bytes.len() as u64);
    }
    Some(ModelCall {
        is_inference: has_inference_path && (model.is_some() || action == "completions"),
        model,
        max_output_tokens: fields.max_output_tokens.min(MAX_OUTPUT_TOKENS),
        encoded_bytes: fields.encoded_bytes,
    })
}

/// Returns the name in `PREFIX/NAME/…` or in `…/models/NAME:ACTION`.
fn find_path_model(path: &str, has_inference_path: bool) -> Option<&str> {
    let get_name_after = |prefix| Some(path.strip_prefix(prefix)?.split_once('/')?.0);
    if !has_inference_path {
        return get_name_after(DEPLOYMENT_PATH_PREFIX);
    }
    if let Some(name) =
        [DEPLOYMENT_PATH_PREFIX, MODEL_PATH_PREFIX].into_iter().find_map(get_name_after)
    {
        return Some(name);
    }
    let (resource, _) = path.rsplit_once(':')?;
    resource.rsplit_once("/models/").map(|(_, name)| name)
}

/// Decodes the contents of a JSON string.
fn decode_model(escaped: &[u8]) -> Option<CompactString> {
    if !escaped.contains(&b'\\') {
        return str::from_utf8(escaped).ok().map(sanitize_label);
    }
    let name: String = serde_json::from_slice(&[b"\"", escaped, b"\""].concat()).ok()?;
    Some(sanitize_label(&name))
}

/// The relevant fields of a JSON body.
#[derive(Default)]
struct BodyFields<'a> {
    model: Option<&'a [u8]>,
    has_prompt: bool,
    max_output_tokens: u64,
    encoded_bytes: u64,
    ends_in_encoded_data: bool,
}

impl<'a> BodyFields<'a> {
    fn add_field(&mut self, JsonField { depth, key, value }: JsonField<'a>) {
        let has_key = |keys: &[&str]| keys.iter().any(|candidate| candidate.as_bytes() == key);
        self.has_prompt |= depth == 1 && has_key(PROMPT_KEYS);
        match value {
            JsonValue::String(name) if depth == 1 && key == b"model" => self.model = Some(name),
            JsonValue::String(text) | JsonValue::TruncatedString(text) => {
                if let Some(sample) = text.get(..ENCODING_SAMPLE_BYTES)
                    && (is_data_url(sample) || has_key(ENCODED_DATA_KEYS) && is_base64(sample))
                {
                    self.encoded_bytes += text.len() as u64;
                    self.ends_in_encoded_data = matches!(value, JsonValue::TruncatedString(_));
                }
            }
            JsonValue::Literal(_) => {
                if depth == 1 && has_key(MAX_OUTPUT_KEYS)
                    || depth == 2 && has_key(NESTED_MAX_OUTPUT_KEYS)
                {
                    let count = value.as_text().and_then(parse_count).unwrap_or_default();
                    self.max_output_tokens = self.max_output_tokens.max(count);
                }
            }
            JsonValue::Container => {}
        }
    }
}

fn is_data_url(sample: &[u8]) -> bool {
    sample.starts_with(b"data:") && memmem::find(sample, b";base64,").is_some()
}

fn is_base64(sample: &[u8]) -> bool {
    // A backslash starts the `\/` and `\n` that some encoders write.
    sample.iter().all(|byte| byte.is_ascii_alphanumeric() || b"+/-_=\\".contains(byte))
}
