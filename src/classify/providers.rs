//! What is known about the requests of particular APIs. The comment on each entry is its source.
//!
//! An entry matches by content, so it also applies to compatible APIs on other hosts. A source
//! written `owner/repository:path` or `owner/repository#number` is on GitHub.

use std::time::Duration;

/// Headers by which a server recognises a request that it has already processed.
pub const IDEMPOTENCY_KEY_HEADERS: &[&str] = &[
    // The draft at ietf-wg-httpapi/idempotency, and the implementations that it lists
    "idempotency-key",
    "chargebee-idempotency-key",
    "paypal-request-id",
    // A common variant, and Azure's equivalent (unverified)
    "x-idempotency-key",
    "repeatability-request-id",
];

/// Headers that select one of the accounts that a credential can access.
pub const ACCOUNT_SELECTOR_HEADERS: &[&str] = &[
    // openai/openai-python:src/openai/_client.py
    "openai-organization",
    "openai-project",
    // stripe/stripe-python:stripe/_api_requestor.py
    "stripe-account",
    "stripe-context",
    // Google and Xero (unverified)
    "x-goog-user-project",
    "xero-tenant-id",
];

/// Headers that select the operation on an API with a single path.
pub const OPERATION_HEADERS: &[&str] = &[
    // boto/botocore:botocore/serialize.py
    "x-amz-target",
    // SOAP 1.1 section 6.1.1
    "soapaction",
];

/// Headers that hold a proof that the server accepts only once.
pub const SINGLE_USE_HEADERS: &[&str] = &[
    "dpop",   // RFC 9449 section 11.1; okta/terraform-provider-okta#2392
    "x-wsse", // A WS-Security token, which has a nonce (unverified)
];
/// Form and query parameters that hold a proof that the server accepts only once.
// RFC 7523 section 3
pub const SINGLE_USE_PARAMETERS: &[&str] = &["client_assertion"];
/// `Authorization` schemes whose tokens the server accepts only once.
// RFC 4559; RFC 4120 section 3.2.3
pub const SINGLE_USE_SCHEMES: &[&str] = &["negotiate", "ntlm"];

/// How long a signature that states no expiry is accepted.
// SigV4: boto/botocore#149
pub const DEFAULT_SIGNATURE_LIFETIME: Duration = Duration::from_mins(5);
/// Headers that imply a shorter lifetime for a signature that states no expiry.
pub const SIGNATURE_LIFETIMES: &[(&str, Duration)] = &[
    // binance/binance-spot-api-docs:rest-api.md
    ("x-mbx-apikey", Duration::from_secs(5)),
    // Bybit, KuCoin, OKX and Coinbase (unverified)
    ("x-bapi-sign", Duration::from_secs(5)),
    ("kc-api-sign", Duration::from_secs(5)),
    ("ok-access-sign", Duration::from_secs(30)),
    ("cb-access-sign", Duration::from_secs(30)),
    // RFC 9449 section 11.1 recommends "seconds or minutes"
    ("dpop", Duration::from_mins(1)),
];

/// The last path segments of inference calls, which have no effect other than their charge.
pub const INFERENCE_ACTIONS: &[&str] = &[
    // openai/openai-python:api.md
    "completions",
    "embeddings",
    "moderations",
    "responses",
    // anthropics/anthropic-sdk-python:api.md
    "complete",
    "count_tokens",
    "messages",
    // Ollama and Cohere (unverified)
    "chat",
    "embed",
    "generate",
    "rerank",
    // Gemini and Vertex AI, after a colon (unverified)
    "batchEmbedContents",
    "countTokens",
    "embedContent",
    "generateContent",
    "predict",
    "rawPredict",
    "streamGenerateContent",
    "streamRawPredict",
    // Amazon Bedrock (unverified)
    "converse",
    "converse-stream",
    "invoke",
    "invoke-with-response-stream",
];

/// The path prefix that the name of a model always follows.
// openai/openai-python:src/openai/lib/azure.py
pub const DEPLOYMENT_PATH_PREFIX: &str = "/openai/deployments/";
/// The path prefix that the name of a model follows in an inference call.
// Amazon Bedrock (unverified)
pub const MODEL_PATH_PREFIX: &str = "/model/";

/// The top-level keys of a prompt, in the APIs of [`INFERENCE_ACTIONS`].
pub const PROMPT_KEYS: &[&str] = &["messages", "prompt", "input", "contents", "texts", "documents"];
/// The top-level keys of the maximum number of output tokens, in the same APIs.
pub const MAX_OUTPUT_KEYS: &[&str] = &["max_tokens", "max_completion_tokens", "max_output_tokens"];
/// The keys of that maximum inside a top-level configuration object, in Gemini and Bedrock.
pub const NESTED_MAX_OUTPUT_KEYS: &[&str] = &["maxOutputTokens", "max_output_tokens", "maxTokens"];
/// The keys of base64 data that is not a `data:` URL, in the same APIs.
pub const ENCODED_DATA_KEYS: &[&str] = &[
    "audio",
    "bytes",
    "bytesBase64Encoded",
    "data",
    "encrypted_content",
    "file_data",
    "image",
    "images",
    "signature",
    "thoughtSignature",
];
