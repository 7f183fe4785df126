//! The `[[client]]` tables, which override what a client states about itself.

use std::fmt;
use std::str::FromStr;

use compact_str::CompactString;
use foldhash::{HashMap, HashSet};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Deserializer};
use smallvec::SmallVec;

use super::values::{
    InvalidValue, deserialize_from_str, deserialize_scalar, deserialize_secret, parse_fraction,
};
use crate::pacing::client::normalize_name;
use crate::pacing::{ClientIdentity, ClientPolicy, Priority};

/// Several times the longest name of a group, and short enough to keep matching fast.
const MAX_PATTERN_BYTES: usize = 512;

/// The tables in the order of the file. For each key, the last table that matches and has it wins.
#[derive(Clone, Default, Deserialize)]
#[serde(from = "Vec<ClientRule>")]
pub struct Clients {
    pub(super) rules: Vec<ClientRule>,
    /// The indices of the rules for each literal name, so that a request is not compared with all.
    literal_indices: HashMap<CompactString, Vec<usize>>,
    glob_indices: Vec<usize>,
    has_high_priority: bool,
    /// Digests, so that the time of a lookup reveals nothing about a token.
    token_digests: HashSet<blake3::Hash>,
}

/// The client groups that a table matches, and the settings that it gives each of them.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[client]] table")]
pub(super) struct ClientRule {
    pub name: NamePattern,
    pub priority: Option<Priority>,
    #[serde(default, deserialize_with = "deserialize_max_share")]
    pub max_share: Option<f64>,
    #[serde(default, deserialize_with = "deserialize_secret")]
    pub token: Option<SecretString>,
}

impl Clients {
    /// Returns the settings for the requests of `client`.
    pub fn resolve_client(&self, client: &ClientIdentity) -> ClientPolicy {
        let (mut priority, mut max_share) = (client.get_priority(), None);
        if !self.rules.is_empty() {
            for rule in self.list_matches(client) {
                priority = rule.priority.unwrap_or(priority);
                max_share = rule.max_share.or(max_share);
            }
        }
        let has_group = client.is_named() || priority != Priority::Normal || max_share.is_some();
        ClientPolicy {
            group: has_group.then(|| client.to_group()),
            priority,
            max_share,
            is_high_priority_configured: self.has_high_priority,
        }
    }

    /// Returns the token of the group of `client`, if it has its own.
    pub fn get_token(&self, client: &ClientIdentity) -> Option<&SecretString> {
        self.list_matches(client).filter_map(|rule| rule.token.as_ref()).last()
    }

    /// Returns whether any group has its own token.
    pub fn has_tokens(&self) -> bool {
        !self.token_digests.is_empty()
    }

    /// Returns whether `text` is the token of any group.
    pub fn is_token(&self, text: &str) -> bool {
        self.has_tokens() && self.token_digests.contains(&blake3::hash(text.as_bytes()))
    }

    /// Removes the tokens, for a proxy that has its own secret.
    pub fn remove_tokens(&mut self) {
        self.rules.iter_mut().for_each(|rule| rule.token = None);
        self.token_digests.clear();
    }

    fn list_matches(&self, client: &ClientIdentity) -> impl Iterator<Item = &ClientRule> {
        let name = normalize_name(client.get_group_name());
        let is_match = |&&index: &&usize| self.rules[index].name.matches_name(&name);
        let literal_indices = self.literal_indices.get(&name).into_iter().flatten();
        let mut indices: SmallVec<_, 4> =
            self.glob_indices.iter().filter(is_match).chain(literal_indices).collect();
        indices.sort_unstable();
        indices.into_iter().map(|&index| &self.rules[index])
    }
}

/// Omits the digests, against which a token could be guessed.
impl fmt::Debug for Clients {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rules.fmt(formatter)
    }
}

impl From<Vec<ClientRule>> for Clients {
    fn from(rules: Vec<ClientRule>) -> Self {
        let has_high_priority = rules.iter().any(|rule| rule.priority == Some(Priority::High));
        let tokens = rules.iter().filter_map(|rule| rule.token.as_ref());
        let token_digests =
            tokens.map(|token| blake3::hash(token.expose_secret().as_bytes())).collect();
        let mut clients = Self { rules, has_high_priority, token_digests, ..Self::default() };
        for (index, ClientRule { name, .. }) in clients.rules.iter().enumerate() {
            if name.0.contains(['*', '?', '[', '{', '!', '\\']) {
                clients.glob_indices.push(index);
            } else {
                clients.literal_indices.entry(name.0.clone()).or_default().push(index);
            }
        }
        clients
    }
}

/// A glob over the names of client groups, in any letter case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct NamePattern(CompactString);

impl NamePattern {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns whether the pattern certainly matches every name that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        // Each other wildcard matches one character, and might match the `*` of `other`.
        self == other
            || !self.0.contains(['?', '[', '!'])
                && !other.0.contains('!')
                && self.matches_name(&other.0)
    }

    /// Returns why the pattern does not match the groups that its author intends, if it does not.
    pub fn find_defect(&self) -> Option<&'static str> {
        let glob = self.as_str();
        let is_address =
            glob.contains(':') || glob.starts_with(|first: char| first.is_ascii_digit());
        if ClientIdentity::parse(glob, "").get_priority() != Priority::Normal {
            Some("includes a priority; remove it, and set `priority`")
        } else if glob.contains('.') && !is_address {
            Some("has a dot, which ends a group's name; write only the part before it")
        } else if glob.contains([' ', '(', ')']) {
            Some("has a space or a parenthesis, which `run` and `env` replace; write - or *")
        } else {
            None
        }
    }

    fn matches_name(&self, normalized_name: &str) -> bool {
        fast_glob::glob_match(self.as_str(), normalized_name)
    }
}

impl FromStr for NamePattern {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let glob = normalize_name(text.trim());
        if glob.is_empty() || glob.len() > MAX_PATTERN_BYTES || fast_glob::validate(&*glob).is_err()
        {
            let expected = r#"the name of a client group, or a glob such as "nightly-*""#;
            return Err(InvalidValue::new(expected, text));
        }
        Ok(Self(glob))
    }
}

deserialize_from_str!(NamePattern);

fn deserialize_max_share<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    deserialize_scalar(input, |text| {
        let expected = r#"a fraction of the quota above 0% and up to 100%, such as "25%""#;
        let fraction = parse_fraction(text).filter(|&fraction| fraction > 0.0 && fraction <= 1.0);
        fraction.map(Some).ok_or_else(|| InvalidValue::new(expected, text))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Config, find_warnings};

    const TABLES: &str = r#"
        [[client]]
        name = "*"
        max_share = "50%"

        [[client]]
        name = "Nightly*"
        priority = "low"
        max_share = 0.25

        [[client]]
        name = "release"
        priority = "HIGH"
        max_share = "100%"
    "#;

    fn resolve_client(config_text: &str, user_name: &str) -> ClientPolicy {
        let config: Config = config_text.parse().unwrap();
        config.clients.resolve_client(&ClientIdentity::parse(user_name, "10.0.0.1"))
    }

    #[test]
    fn the_last_matching_table_overrides_the_client() {
        for (user_name, expected) in [
            ("nightly-crawl.7+high", (Priority::Low, 0.25)),
            ("NIGHTLY/crawl", (Priority::Low, 0.25)),
            ("release.7", (Priority::High, 1.0)),
            ("release-notes+low", (Priority::Low, 0.5)),
            ("", (Priority::Normal, 0.5)),
        ] {
            let policy = resolve_client(TABLES, user_name);
            assert_eq!((policy.priority, policy.max_share.unwrap()), expected, "{user_name}");
            assert!(policy.group.is_some() && policy.is_high_priority_configured);
        }
    }

    #[test]
    fn a_client_with_no_name_and_no_setting_has_no_group() {
        assert_eq!(resolve_client("", ""), ClientPolicy::default());
        assert_eq!(resolve_client("", "+low").group.unwrap().as_str(), "10.0.0.1");
    }

    #[test]
    fn tokens_are_recognised_until_they_are_removed() {
        let config: Config = "client = [{name = 'a', token = 'secret'}]".parse().unwrap();
        let mut clients = config.clients;
        assert!(clients.is_token("secret") && !clients.is_token("secre"));
        clients.remove_tokens();
        assert!(!clients.has_tokens() && !clients.is_token("secret"));
    }

    #[test]
    fn an_invalid_value_names_its_key() {
        for (setting, expected) in [
            ("name = 'a'\nmax_share = 25", "`client.max_share`: expected a fraction"),
            ("name = 'a'\nmax_share = '0%'", "`client.max_share`: expected a fraction"),
            ("name = 'a'\npriority = 'urgent'", "`client.priority`: expected the priority low"),
            ("name = '{a'", "`client.name`: expected the name of a client group"),
            ("priority = 'low'", "missing field `name`"),
        ] {
            let error = format!("[[client]]\n{setting}").parse::<Config>().unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn a_table_with_no_effect_is_reported() {
        assert_eq!(find_warnings(&TABLES.parse().unwrap()), []);
        for (tables, expected) in [
            ("{name = 'a'}", "client 1 (a): no setting is given"),
            ("{name = 'a.*', priority = 'low'}", "has a dot"),
            ("{name = 'a+low', max_share = 0.5}", "includes a priority"),
            ("{name = 'Build docs', max_share = 0.5}", "has a space"),
            ("{name = 'a', token = 'shared'}", "`token` is the server's token"),
            ("{name = 'a', priority = 'high'}, {name = '*', priority = 'low'}", "client 2 matches"),
        ] {
            let config = format!("token = 'shared'\nclient = [{tables}]").parse().unwrap();
            let warnings: Vec<_> = find_warnings(&config).iter().map(ToString::to_string).collect();
            assert!(matches!(&warnings[..], [text] if text.contains(expected)), "{warnings:?}");
        }
    }
}
