//! Sets of hosts and of IP addresses.

use std::borrow::Cow;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer};

use super::values::{InvalidValue, deserialize_from_str, deserialize_list};
use crate::http_syntax::authority::split_host_port;
use crate::http_syntax::values::convert_to_lowercase;

/// The maximum length of a DNS name (RFC 1035 section 2.3.4).
const MAX_NAME_BYTES: usize = 255;
const HTTPS_PORT: u16 = 443;

/// A list of host patterns.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Hosts(#[serde(deserialize_with = "deserialize_list")] pub Vec<HostPattern>);

impl Hosts {
    /// Returns whether no pattern is listed.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns whether any pattern matches `host` and `port`.
    pub fn matches(&self, host: &str, port: u16) -> bool {
        if self.is_empty() {
            return false;
        }
        let host = normalize_host(host);
        self.0.iter().any(|pattern| pattern.matches_normalized(&host, port))
    }

    /// Returns whether one of the patterns matches every host that `other` matches.
    pub(super) fn covers(&self, other: &HostPattern) -> bool {
        self.0.iter().any(|pattern| {
            (pattern.port.is_none() || pattern.port == other.port)
                && pattern.host.covers(&other.host)
        })
    }

    /// Returns whether the list, used as an allow list, certainly excludes the host `other`.
    pub(super) fn excludes(&self, other: &HostPattern) -> bool {
        !self.is_empty()
            && matches!(other.host, Host::Name(_))
            && !self.0.iter().any(|pattern| pattern.host.covers(&other.host))
    }
}

/// A name, glob, address or network, with an optional port: `*.example.com`, `[::1]:8080`.
#[derive(Clone, Debug)]
pub struct HostPattern {
    host: Host,
    port: Option<u16>,
}

impl HostPattern {
    pub(super) fn matches(&self, host: &str, port: u16) -> bool {
        self.matches_normalized(&normalize_host(host), port)
    }

    /// Returns whether the pattern names hosts that clients are expected to reach only by HTTPS.
    pub(super) fn is_public_https(&self) -> bool {
        matches!(&self.host, Host::Name(name) | Host::Glob(name) if name.contains('.'))
            && self.port.is_none_or(|port| port == HTTPS_PORT)
    }

    /// Returns the same text for all spellings of a pattern. Rule ids depend on this text.
    pub(super) fn to_canonical(&self) -> String {
        format!("{}:{}", self.host, self.port.unwrap_or(0))
    }

    fn matches_normalized(&self, host: &str, port: u16) -> bool {
        self.port.is_none_or(|expected| expected == port) && self.host.matches_name(host)
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) => write!(formatter, "{}:{port}", self.host),
            None => self.host.fmt(formatter),
        }
    }
}

impl FromStr for HostPattern {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let expected =
            r#"a host with no scheme or path, such as "api.github.com" or "*.slack.com""#;
        split_host_port(text.trim())
            .filter(|(_, port)| *port != Some(0))
            .and_then(|(host, port)| Some(Self { host: Host::parse(&normalize_host(host))?, port }))
            .ok_or_else(|| InvalidValue::new(expected, text))
    }
}

/// The host part of a pattern, in lower case.
#[derive(Clone, Debug)]
enum Host {
    Name(Box<str>),
    Glob(Box<str>),
    Network(Network),
}

impl Host {
    fn parse(name: &str) -> Option<Self> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.*?".contains(c);
        if let Ok(network) = name.parse() {
            Some(Self::Network(network))
        } else if name.len() > MAX_NAME_BYTES
            || name.split('.').any(str::is_empty)
            || !name.chars().all(is_allowed)
        {
            None
        } else if name.contains(['*', '?']) {
            Some(Self::Glob(name.into()))
        } else {
            Some(Self::Name(name.into()))
        }
    }

    fn matches_name(&self, host: &str) -> bool {
        match self {
            Self::Name(name) => **name == *host,
            Self::Glob(glob) => {
                // The suffix comparison rejects most entries of a long list without backtracking.
                let suffix = glob.rsplit(['*', '?']).next().unwrap_or_default();
                host.ends_with(suffix) && fast_glob::glob_match(&**glob, host)
            }
            Self::Network(network) => host.parse().is_ok_and(|ip| network.contains(ip)),
        }
    }

    fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Network(outer), Self::Network(inner)) => outer.0.contains(&inner.0),
            (Self::Glob(glob), Self::Network(_)) => &**glob == "*",
            // A glob that matches the text of another glob also matches the hosts of that glob.
            (_, Self::Name(name) | Self::Glob(name)) => self.matches_name(name),
            (Self::Name(_), Self::Network(_)) => false,
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) | Self::Glob(name) => name.fmt(formatter),
            Self::Network(network) => network.0.fmt(formatter),
        }
    }
}

/// Removes brackets and a final dot, and converts to lower case.
fn normalize_host(host: &str) -> Cow<'_, str> {
    convert_to_lowercase(host.trim_start_matches('[').trim_end_matches([']', '.']))
}

/// Hosts in the syntax of `NO_PROXY`, in which a name also matches its subdomains.
#[derive(Clone, Debug, Default)]
pub struct NoProxy(Vec<HostPattern>);

impl NoProxy {
    /// Parses a variable's value. Invalid entries are skipped, as other programs skip them.
    pub fn from_variable(value: &str) -> Self {
        Self(split_entries(value).filter_map(|entry| parse_no_proxy_entry(entry).ok()).collect())
    }

    /// Returns whether `host` is to be reached directly.
    pub fn matches(&self, host: &str, port: u16) -> bool {
        let parents = host.match_indices('.').map(|(dot, _)| &host[dot + 1..]);
        let mut names = std::iter::once(host).chain(parents);
        !self.0.is_empty() && names.any(|name| self.0.iter().any(|entry| entry.matches(name, port)))
    }
}

impl<'de> Deserialize<'de> for NoProxy {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let values: Vec<String> = deserialize_list(input)?;
        let patterns =
            values.iter().flat_map(|value| split_entries(value)).map(parse_no_proxy_entry);
        patterns.collect::<Result<_, _>>().map(Self).map_err(serde::de::Error::custom)
    }
}

fn split_entries(value: &str) -> impl Iterator<Item = &str> {
    value.split([',', ' ']).filter(|entry| !entry.is_empty())
}

fn parse_no_proxy_entry(entry: &str) -> Result<HostPattern, InvalidValue> {
    entry.trim_start_matches("*.").trim_start_matches('.').parse()
}

/// IP networks.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Networks(#[serde(deserialize_with = "deserialize_list")] pub Vec<Network>);

impl Networks {
    /// Returns whether no network is listed.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns whether any network contains `address`.
    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.iter().any(|network| network.contains(address))
    }
}

/// A network such as `10.0.0.0/8`, or one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Network(IpNet);

impl Network {
    /// Dual-stack sockets report IPv4 peers as IPv4-mapped IPv6 addresses.
    fn contains(&self, address: IpAddr) -> bool {
        self.0.contains(&address.to_canonical())
    }
}

impl FromStr for Network {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let to_network = |address: IpAddr| address.to_canonical().into();
        (text.trim().parse().or_else(|_| text.trim().parse().map(to_network)).map(Self))
            .map_err(|_| InvalidValue::new(r#"a network such as "10.0.0.0/8""#, text))
    }
}

deserialize_from_str!(HostPattern, Network);
