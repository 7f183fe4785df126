//! The name and the token that a client presents.

use compact_str::ToCompactString;
use http::HeaderValue;
use secrecy::{ExposeSecret, SecretString};
use subtle::ConstantTimeEq;

use super::session::ClientPeer;
use crate::config::Config;
use crate::http_syntax::basic_auth::decode_basic_credentials;
use crate::pacing::ClientIdentity;

/// Whose token a password is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    Server,
    Group,
}

/// Basic credentials, compared with the configured tokens.
#[derive(Default)]
pub struct ClientCredentials {
    pub client: Option<ClientIdentity>,
    pub token: Option<TokenKind>,
    password: SecretString,
}

impl ClientCredentials {
    pub fn parse(config: &Config, peer: ClientPeer, header: Option<&HeaderValue>) -> Self {
        let Some((name, password)) = header.and_then(decode_basic_credentials) else {
            return Self::default();
        };
        // Names are displayed. If a token is required, a name with no password may be a token.
        let is_misplaced = config.token.is_some() && password.expose_secret().is_empty();
        let without_priority = name.rsplit_once('+').map_or(&*name, |(rest, _)| rest);
        let mut name_parts = [&*name, without_priority].into_iter().chain(name.split(['.', '+']));
        let is_secret = is_misplaced || name_parts.any(|part| find_token(config, part).is_some());
        let is_displayable = !name.is_empty() && !is_secret;
        Self {
            client: is_displayable
                .then(|| ClientIdentity::parse(&name, &peer.ip.to_compact_string())),
            token: find_token(config, password.expose_secret()),
            password,
        }
    }

    /// Returns whether `peer` may use the proxy under these credentials' name. A group with its own
    /// token needs that token, which is good for no other group.
    pub fn allows_client(&self, config: &Config, peer: ClientPeer) -> bool {
        match (self.get_group_token(config, peer), self.token) {
            (Some(token), _) => is_token(token, self.password.expose_secret()),
            (None, Some(kind)) => kind == TokenKind::Server,
            (None, None) => config.token.is_none() || peer.is_preauthorized,
        }
    }

    fn get_group_token<'a>(
        &self,
        config: &'a Config,
        peer: ClientPeer,
    ) -> Option<&'a SecretString> {
        if !config.clients.has_tokens() {
            return None;
        }
        match &self.client {
            Some(client) => config.clients.get_token(client),
            None => {
                config.clients.get_token(&ClientIdentity::parse("", &peer.ip.to_compact_string()))
            }
        }
    }
}

fn find_token(config: &Config, text: &str) -> Option<TokenKind> {
    if config.token.as_ref().is_some_and(|token| is_token(token, text)) {
        return Some(TokenKind::Server);
    }
    config.clients.is_token(text).then_some(TokenKind::Group)
}

fn is_token(token: &SecretString, text: &str) -> bool {
    token.expose_secret().as_bytes().ct_eq(text.as_bytes()).into()
}
