//! Who sends a request, as its proxy user name states: `GROUP[.JOB][+low|+high]`.

use std::fmt;
use std::str::FromStr;

use compact_str::{CompactString, format_compact};
use serde::{Deserialize, Serialize};

/// The maximum characters of a client group's name, and of a job's. Both are untrusted text that is
/// copied into queues, logs and pages.
const MAX_NAME_LENGTH: usize = 64;

const JOB_SEPARATOR: char = '.';
const PRIORITY_SEPARATOR: char = '+';

/// How much of a contended limit a client gets.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase", try_from = "String")]
pub enum Priority {
    /// For work that can wait, such as a crawler.
    Low,
    /// For a client that states no priority.
    #[default]
    Normal,
    /// For work that must not wait, such as a release.
    High,
}

impl Priority {
    /// Every priority, from the lowest.
    pub const ALL: [Self; 3] = [Self::Low, Self::Normal, Self::High];

    /// Returns the name that user names, flags and the config file use.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Low => "low",
            Self::Normal => "normal",
            Self::High => "high",
        }
    }

    /// Returns the relative part of a contended limit that a client group with this priority gets.
    pub fn get_weight(self) -> f64 {
        match self {
            Self::Low => 1.0,
            Self::Normal => 4.0,
            Self::High => 16.0,
        }
    }
}

impl fmt::Display for Priority {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

/// The error for text that names no [`Priority`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected the priority low, normal or high")]
pub struct InvalidPriority;

impl FromStr for Priority {
    type Err = InvalidPriority;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_named = |priority: &Self| priority.as_str().eq_ignore_ascii_case(text.trim());
        Self::ALL.into_iter().find(is_named).ok_or(InvalidPriority)
    }
}

impl TryFrom<String> for Priority {
    type Error = InvalidPriority;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

/// The name of the clients that share one part of each limit, such as the jobs of a CI matrix.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientGroup(CompactString);

impl ClientGroup {
    /// Derives a name from any `text`, by replacing each run of characters other than letters,
    /// digits and `_` with one `-`. Returns `None` if `text` has only such characters.
    pub fn from_text(text: &str) -> Option<Self> {
        let words = text.split(|character: char| !character.is_alphanumeric() && character != '_');
        let name = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
        (!name.is_empty()).then(|| Self(limit_name(&name)))
    }

    /// Returns the name.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the proxy user name of `job` in this client group.
    pub fn format_user_name(&self, job: &str, priority: Priority) -> String {
        match priority {
            Priority::Normal => format!("{self}{JOB_SEPARATOR}{job}"),
            _ => format!("{self}{JOB_SEPARATOR}{job}{PRIORITY_SEPARATOR}{priority}"),
        }
    }
}

impl fmt::Display for ClientGroup {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// A client, with its client group and the priority that it states. The names are bounded in length
/// and have no control characters, but are otherwise untrusted: escape them in every output.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClientIdentity {
    /// `GROUP` or `GROUP.JOB`.
    name: CompactString,
    /// The length in bytes of `GROUP`, which has dots if it is an address.
    group_length: u16,
    priority: Priority,
    is_named: bool,
}

impl ClientIdentity {
    /// Parses `user_name`. If that names no client group, `source_address` does.
    pub fn parse(user_name: &str, source_address: &str) -> Self {
        let (name, priority) = user_name
            .rsplit_once(PRIORITY_SEPARATOR)
            .and_then(|(name, suffix)| Some((name, suffix.parse().ok()?)))
            .unwrap_or((user_name, Priority::Normal));
        let (group, job) = name.split_once(JOB_SEPARATOR).unwrap_or((name, ""));
        let (group, job) = (strip_parentheses(limit_name(group)), limit_name(job));
        let is_named = !group.is_empty();
        let group = if is_named { group } else { limit_name(source_address) };
        let group_length = group.len() as u16;
        let name =
            if job.is_empty() { group } else { format_compact!("{group}{JOB_SEPARATOR}{job}") };
        Self { name, group_length, priority, is_named }
    }

    /// Returns the name under which the client's requests are queued: `GROUP` or `GROUP.JOB`.
    pub fn get_name(&self) -> &str {
        &self.name
    }

    /// Returns the name of the client group.
    pub fn get_group_name(&self) -> &str {
        &self.name[..self.group_length.into()]
    }

    /// Returns the name of the job, if the client states one.
    pub fn get_job_name(&self) -> Option<&str> {
        self.name[self.group_length.into()..].strip_prefix(JOB_SEPARATOR)
    }

    /// Returns the client group.
    pub fn to_group(&self) -> ClientGroup {
        ClientGroup(self.get_group_name().into())
    }

    /// Returns the priority that the client states, which the configuration may override.
    pub fn get_priority(&self) -> Priority {
        self.priority
    }

    /// Returns false if the client group is the source address.
    pub fn is_named(&self) -> bool {
        self.is_named
    }
}

/// Returns the form in which the names of client groups are compared: in lower case, and without
/// slashes, which the `*` of a glob would not match.
pub fn normalize_name(name: &str) -> CompactString {
    let characters = name.chars().flat_map(char::to_lowercase);
    characters.map(|character| if character == '/' { '-' } else { character }).collect()
}

/// A name in parentheses, such as `(other)`, is one of paceline's own labels.
fn strip_parentheses(name: CompactString) -> CompactString {
    if name.starts_with('(') && name.ends_with(')') {
        return name.trim_matches(['(', ')']).into();
    }
    name
}

fn limit_name(text: &str) -> CompactString {
    text.chars().filter(|character| !character.is_control()).take(MAX_NAME_LENGTH).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Priority::{High, Low, Normal};
    use super::*;
    use crate::test_support::create_seeded_config;

    #[test]
    fn a_user_name_states_a_group_a_job_and_a_priority() {
        for (user_name, expected) in [
            ("nightly", ("nightly", "nightly", Normal)),
            ("nightly.7+low", ("nightly", "nightly.7", Low)),
            ("release+HIGH", ("release", "release", High)),
            ("test.3.12+normal", ("test", "test.3.12", Normal)),
            ("c++.", ("c++", "c++", Normal)),
            ("a+urgent", ("a+urgent", "a+urgent", Normal)),
            ("a\n.\u{1b}b", ("a", "a.b", Normal)),
            ("(oth\ner).7", ("other", "other.7", Normal)),
            ("((other))", ("other", "other", Normal)),
            ("build (arm)", ("build (arm)", "build (arm)", Normal)),
            ("", ("10.0.0.1", "10.0.0.1", Normal)),
            (".7+low", ("10.0.0.1", "10.0.0.1.7", Low)),
        ] {
            let client = ClientIdentity::parse(user_name, "10.0.0.1");
            let actual = (client.get_group_name(), client.get_name(), client.get_priority());
            assert_eq!(actual, expected, "{user_name:?}");
            assert_eq!(client.is_named(), expected.0 != "10.0.0.1", "{user_name:?}");
        }
    }

    #[test]
    fn a_long_name_is_truncated_and_keeps_its_job_and_priority() {
        let client = ClientIdentity::parse(&format!("{0}.{0}+low", "é".repeat(5000)), "");
        assert_eq!(client.get_name(), format!("{0}.{0}", "é".repeat(MAX_NAME_LENGTH)));
        assert_eq!(client.get_priority(), Low);
    }

    #[test]
    fn any_text_becomes_a_group_name() {
        let convert_text = |text| ClientGroup::from_text(text).map(|group| group.to_string());
        assert_eq!(convert_text(" test (3.12, x86_64)").unwrap(), "test-3-12-x86_64");
        assert_eq!(convert_text("nightly-crawl").unwrap(), "nightly-crawl");
        assert_eq!(convert_text(".+:"), None);
    }

    proptest! {
        #![proptest_config(create_seeded_config())]

        #[test]
        fn a_formatted_user_name_parses_to_its_parts(text in ".{0,100}", index in 0..3usize) {
            let group = ClientGroup::from_text(&format!("a{text}")).unwrap();
            let priority = Priority::ALL[index];
            let client = ClientIdentity::parse(&group.format_user_name("7", priority), "");
            prop_assert_eq!((client.to_group(), client.get_priority()), (group, priority));
        }
    }
}
