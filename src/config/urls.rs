//! Settings that are URLs. They may contain passwords, so no error quotes them.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use http::uri::{Authority, Scheme};
use http::{HeaderValue, Uri};
use percent_encoding::percent_decode_str;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Deserializer};

use super::values::{InvalidValue, deserialize_from_str};
use crate::http_syntax::authority::{get_default_port, join_host_port, split_host_port};
use crate::http_syntax::basic_auth::{decode_basic_credentials, encode_basic_credentials};

/// Another proxy: `http://NAME:PASSWORD@host:port`. It is displayed without its credentials.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProxyUrl {
    /// Whether the connection to the proxy uses TLS.
    pub tls: bool,
    /// The proxy's name or address, without brackets.
    pub host: String,
    /// The proxy's port.
    pub port: u16,
    /// The value for `Proxy-Authorization`, marked sensitive.
    pub authorization: Option<HeaderValue>,
}

impl ProxyUrl {
    /// Replaces the credentials.
    pub fn set_credentials(&mut self, name: &str, password: &str) {
        self.authorization = encode_basic_credentials(format!("{name}:{password}").as_bytes());
    }

    /// Replaces the user name, and keeps the password.
    pub fn set_user_name(&mut self, name: &str) {
        let (_, password) = self.get_credentials().unwrap_or_default();
        self.set_credentials(name, password.expose_secret());
    }

    /// Returns whether the credentials have a password.
    pub fn has_password(&self) -> bool {
        self.get_credentials().is_some_and(|(_, password)| !password.expose_secret().is_empty())
    }

    /// Returns whether the proxy is on this machine.
    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    /// Returns the user name and password, if any.
    pub fn get_credentials(&self) -> Option<(String, SecretString)> {
        decode_basic_credentials(self.authorization.as_ref()?)
    }

    /// Returns the host and port in URL syntax.
    pub fn format_authority(&self) -> String {
        join_host_port(&self.host, self.port)
    }
}

impl FromStr for ProxyUrl {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let expected = "an http or https proxy, such as http://NAME:PASSWORD@proxy:3128";
        parse_proxy_url(text.trim()).ok_or_else(|| InvalidValue::new_redacted(expected))
    }
}

fn parse_proxy_url(text: &str) -> Option<ProxyUrl> {
    let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
    let tls = match &*scheme.to_ascii_lowercase() {
        "http" => false,
        "https" => true,
        _ => return None,
    };
    let (user_info, address) = rest.rsplit_once('@').unwrap_or(("", rest));
    let authority: Authority = address.trim_end_matches('/').parse().ok()?;
    let host = authority.host().trim_matches(['[', ']']).to_ascii_lowercase();
    let port = parse_port(&authority, tls)?;
    let mut user_pass: Vec<u8> = percent_decode_str(user_info).collect();
    if !user_info.contains(':') {
        user_pass.push(b':');
    }
    let authorization = encode_basic_credentials(&user_pass).filter(|_| !user_info.is_empty());
    (!host.is_empty()).then_some(ProxyUrl { tls, host, port, authorization })
}

impl fmt::Display for ProxyUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.tls { "https" } else { "http" };
        write!(formatter, "{scheme}://{}", self.format_authority())
    }
}

deserialize_from_str!(ProxyUrl);

/// `Authority::port` returns `None` for both a missing port and an invalid one.
fn parse_port(authority: &Authority, tls: bool) -> Option<u16> {
    let (_, port) = split_host_port(authority.as_str())?;
    Some(port.unwrap_or(get_default_port(tls)))
}

/// Base URLs served under the proxy's own port.
#[derive(Clone, Debug, Default)]
pub struct Mounts(BTreeMap<String, Mount>);

impl Mounts {
    /// Returns the mount that `/name/…` belongs to.
    pub fn get(&self, name: &str) -> Option<&Mount> {
        self.0.get(name)
    }

    /// Iterates over the mounts in order of name.
    pub fn iter(&self) -> impl Iterator<Item = &Mount> {
        self.0.values()
    }

    /// Adds a mount, replacing any with the same name.
    pub fn insert(&mut self, mount: Mount) {
        self.0.insert(mount.name.clone(), mount);
    }
}

impl<'de> Deserialize<'de> for Mounts {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let mut mounts = Self::default();
        for (MountName(name), UnnamedMount(mount)) in BTreeMap::deserialize(input)? {
            mounts.insert(Mount { name, ..mount });
        }
        Ok(mounts)
    }
}

/// `/NAME/rest` on the proxy's port goes to `SCHEME://AUTHORITY/PREFIX/rest`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    /// One path segment, which is none of the proxy's own pages.
    pub name: String,
    /// `http` or `https`.
    pub scheme: Scheme,
    /// The upstream's host and any port, with no credentials.
    pub authority: Authority,
    /// Empty, or a path that starts with a slash and does not end with one.
    pub prefix: String,
}

impl Mount {
    pub(super) fn get_port(&self) -> u16 {
        parse_port(&self.authority, self.scheme == Scheme::HTTPS).unwrap_or_default()
    }
}

impl FromStr for Mount {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let expected = "NAME=URL, such as github=https://api.github.com";
        let (name, url) =
            text.split_once('=').ok_or_else(|| InvalidValue::new_redacted(expected))?;
        Ok(Self { name: name.trim().parse::<MountName>()?.0, ..url.parse::<UnnamedMount>()?.0 })
    }
}

/// A mount's name. It is parsed separately from the URL so that an error has the right line.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct MountName(String);

impl FromStr for MountName {
    type Err = InvalidValue;

    fn from_str(name: &str) -> Result<Self, InvalidValue> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if ["status.json", "metrics", "healthz", "ca.pem"].contains(&name) {
            Err(InvalidValue::new("a mount name that is not one of the proxy's own pages", name))
        } else if name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(is_allowed)
        {
            Ok(Self(name.into()))
        } else {
            Err(InvalidValue::new_redacted("a mount name of letters, digits, '-', '_' and '.'"))
        }
    }
}

/// A mount that has no name yet.
struct UnnamedMount(Mount);

impl FromStr for UnnamedMount {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let parse = || {
            let uri: Uri = text.trim().parse().ok()?;
            let scheme =
                uri.scheme().filter(|s| [Scheme::HTTP, Scheme::HTTPS].contains(s))?.clone();
            let authority: Authority = uri.authority()?.as_str().to_lowercase().parse().ok()?;
            parse_port(&authority, false)?;
            let is_host_only = !authority.host().is_empty() && !authority.as_str().contains('@');
            let prefix = uri.path().trim_end_matches('/').to_owned();
            let mount = Mount { name: String::new(), scheme, authority, prefix };
            (is_host_only && !text.contains(['?', '#'])).then_some(Self(mount))
        };
        let expected = "a URL such as https://api.github.com, with no credentials or query";
        parse().ok_or_else(|| InvalidValue::new_redacted(expected))
    }
}

deserialize_from_str!(MountName, UnnamedMount);
