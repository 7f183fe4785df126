//! The proxy's resource limits.

use std::time::Duration;

use serde::Deserialize;

use super::values::{
    deserialize_count, deserialize_duration, deserialize_header_size, deserialize_size,
    deserialize_timeout,
};

/// The proxy's resource limits. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [limits] table")]
pub struct Limits {
    /// Client connections open at once.
    #[serde(deserialize_with = "deserialize_count")]
    pub connections: usize,
    /// Requests queued at once. One client may use half of the capacity that the others leave.
    #[serde(deserialize_with = "deserialize_count")]
    pub queue: usize,
    /// Accounts tracked at once.
    #[serde(deserialize_with = "deserialize_count")]
    pub accounts: usize,
    /// Host certificates in the cache.
    #[serde(deserialize_with = "deserialize_count")]
    pub certificates: usize,
    /// The largest request body that is buffered for a retry.
    #[serde(deserialize_with = "deserialize_size")]
    pub retry_body: usize,
    /// The memory budget for all buffered bodies.
    #[serde(deserialize_with = "deserialize_size")]
    pub buffered: usize,
    /// The memory budget of the response cache.
    #[serde(deserialize_with = "deserialize_size")]
    pub cache: usize,
    /// The largest request or response head, at least 8 KiB.
    #[serde(deserialize_with = "deserialize_header_size")]
    pub header_size: usize,
    /// How long a client may stall in a handshake, a request head or a body being buffered.
    #[serde(deserialize_with = "deserialize_timeout")]
    pub client_timeout: Duration,
    /// The time limit for name resolution, connecting and the TLS handshake with an upstream.
    #[serde(deserialize_with = "deserialize_timeout")]
    pub connect_timeout: Duration,
    /// How long a connection with no active request stays open.
    #[serde(deserialize_with = "deserialize_timeout")]
    pub idle_timeout: Duration,
    /// How long requests in flight may take to finish at shutdown.
    #[serde(deserialize_with = "deserialize_duration")]
    pub drain_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 50_000,
            queue: 100_000,
            accounts: 20_000,
            certificates: 4096,
            retry_body: 8 << 20,
            buffered: 256 << 20,
            cache: 256 << 20,
            header_size: 64 << 10,
            client_timeout: Duration::from_secs(30),
            connect_timeout: Duration::from_secs(30),
            idle_timeout: Duration::from_mins(5),
            // Kubernetes kills a pod 30 s after SIGTERM.
            drain_timeout: Duration::from_secs(25),
        }
    }
}
