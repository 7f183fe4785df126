//! Which credentials share one quota, such as the tokens of one user or all behind one address.
//!
//! An account joins a group, whose account then paces it, when a response names the quota's owner,
//! or when its remaining amount is lower than its own requests explain and continues another
//! account's. The second is a hypothesis: an inconsistent response removes the link, and a long
//! delay is probed.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::account::AccountLimits;
use super::primitives::rtt::RoundTrip;
use super::profile::RequestProfile;
use super::reported::SampleMatch;
use crate::ids::AccountId;
use crate::rate_headers::{RateLimitInfo, ThrottleStatus, Unit};
use crate::time::Seconds;

/// How long a new credential's first request waits for the first responses of those before it.
pub const FIRST_REQUEST_TIMEOUT: Seconds = Seconds::new(0.5);

/// How many recent accounts a response is compared with. More would match by chance.
const MAX_CANDIDATE_COUNT: usize = 4;

/// After this many consecutive accounts have joined a group, new ones are presumed to belong to it.
const MIN_PRESUMPTION_STREAK: u8 = 2;

/// After this many confirmations, an unexpectedly low amount is attributed to external usage.
const MIN_SETTLED_CONFIRMATION_COUNT: u8 = 3;

/// A delay is probed if it exceeds this many seconds, raised to the power of the link's
/// confirmation count plus one.
const PROBE_THRESHOLD_BASE: f64 = 4.0;

/// Read access to the accounts of one origin.
pub trait AccountDirectory {
    /// Calls `inspect` with an account's limits, and whether other instances use the account.
    fn inspect_account<R>(
        &self,
        account_id: AccountId,
        inspect: impl FnOnce(&AccountLimits, bool) -> R,
    ) -> Option<R>;
}

/// A response, as evidence about its credential's group.
#[derive(Clone, Copy)]
pub struct GroupingEvidence<'a> {
    pub profile: &'a RequestProfile,
    pub info: &'a RateLimitInfo,
    pub round_trip: RoundTrip,
    /// How many attempts on the same limits ended while this one was in flight.
    pub overtaking_count: u64,
    /// Whether the request was sent although its group's quota is exhausted.
    pub is_probe: bool,
    /// The account for the quota owner that the response names, if it names one.
    pub named_group_id: Option<AccountId>,
}

impl GroupingEvidence<'_> {
    fn match_limits(&self, limits: &AccountLimits, unknown_count: u64) -> Option<SampleMatch> {
        limits.match_response(
            self.profile,
            self.info,
            self.round_trip,
            self.overtaking_count + unknown_count,
        )
    }

    /// Returns whether more of a quota is used than `sent_count` requests explain.
    fn shows_other_usage(&self, sent_count: usize) -> bool {
        let request_quotas = self.info.quotas.iter().filter(|quota| quota.unit == Unit::Requests);
        let mut used_amounts =
            request_quotas.filter_map(|quota| quota.limit?.checked_sub(quota.remaining?));
        used_amounts.any(|used| used > sent_count as u64)
    }
}

/// What the caller must do after a response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupingAction {
    /// Nothing.
    Keep,
    /// Another account now paces this one, so the requests queued at `previous_id` must be requeued.
    Move { previous_id: AccountId },
    /// The account paced a group that no longer exists. Requeue its requests, and forget its
    /// observations, which mix several quotas.
    Dissolve,
}

/// The account that paces a credential's requests.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Assignment {
    pub account_id: AccountId,
    /// If that account's quota delays a request for longer than this, the request is sent as a probe.
    pub probe_threshold: Option<Seconds>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Membership {
    NoQuotaSeen,
    Independent,
    Grouped(GroupLink),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct GroupLink {
    /// The account that paces the group, which may be the member itself.
    group_id: AccountId,
    basis: LinkBasis,
    confirmation_count: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LinkBasis {
    /// Only other credentials' responses suggest the link.
    Presumed,
    /// The member's remaining amount continued the group's.
    Observed,
    /// The upstream named the quota's owner.
    Named,
}

impl GroupLink {
    fn new(group_id: AccountId, basis: LinkBasis) -> Self {
        Self { group_id, basis, confirmation_count: 1 }
    }
}

/// How an account's remaining amount compares with its own requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum UsageEvidence {
    Explained,
    BelowExpected,
    /// The amount has been falling too fast for some time. Any two falling amounts cross, so this
    /// counts only against an account that has external usage too.
    ExternalUsage,
}

/// The groups among the accounts of one origin.
#[derive(Debug, Default)]
pub struct AccountGrouper {
    memberships: HashMap<AccountId, Membership>,
    /// For each group, the member whose response it saw last.
    last_responder_ids: HashMap<AccountId, AccountId>,
    /// The accounts or groups that a response is compared with, most recent first.
    candidate_ids: SmallVec<AccountId, MAX_CANDIDATE_COUNT>,
    /// The group that the last accounts joined. Its `confirmation_count` is how many did.
    streak: Option<GroupLink>,
    /// Whether credentials have been seen to have separate quotas, or none.
    are_accounts_independent: bool,
    /// How many accounts' first requests are in flight.
    first_request_count: usize,
}

impl AccountGrouper {
    /// Returns whether new credentials may share a quota, so that they should start one at a time.
    pub fn is_undecided(&self) -> bool {
        !self.are_accounts_independent && self.get_presumed_link().is_none()
    }

    /// Returns whether `account_id` is the origin's only account, and is known to pace itself. Only
    /// a response that names a quota's owner can then change anything.
    pub fn is_sole_account(&self, account_id: AccountId) -> bool {
        self.memberships.len() == 1
            && self.memberships.get(&account_id) == Some(&Membership::Independent)
    }

    /// Returns which account paces `account_id`, or `None` if it is not registered.
    pub fn get_assignment(&self, account_id: AccountId) -> Option<Assignment> {
        let Membership::Grouped(link) = *self.memberships.get(&account_id)? else {
            return Some(Assignment { account_id, probe_threshold: None });
        };
        let threshold =
            Seconds::new(PROBE_THRESHOLD_BASE.powi(i32::from(link.confirmation_count) + 1));
        Some(Assignment {
            account_id: link.group_id,
            probe_threshold: (link.basis != LinkBasis::Named).then_some(threshold),
        })
    }

    /// Registers an account. Returns whether it is new and paces itself, in which case the caller
    /// must call [`Self::finish_first_request`].
    pub fn register_account(&mut self, account_id: AccountId, has_credential: bool) -> bool {
        if self.memberships.contains_key(&account_id) {
            return false;
        }
        let link = self.get_presumed_link().filter(|_| has_credential);
        self.memberships
            .insert(account_id, link.map_or(Membership::NoQuotaSeen, Membership::Grouped));
        self.first_request_count += usize::from(link.is_none());
        link.is_none()
    }

    /// Records the end of an account's first request. `has_no_quota` is true if the request had a
    /// credential, and succeeded without reporting a quota.
    pub fn finish_first_request(&mut self, has_no_quota: bool) {
        self.first_request_count = self.first_request_count.saturating_sub(1);
        self.are_accounts_independent |=
            has_no_quota && self.candidate_ids.is_empty() && self.streak.is_none();
    }

    /// Records that the account's link is being probed, which happens once for each link.
    pub fn record_probe(&mut self, account_id: AccountId) {
        if let Some(Membership::Grouped(link)) = self.memberships.get_mut(&account_id) {
            link.confirmation_count = u8::MAX;
        }
    }

    /// Forgets an account, and its group if it paces one.
    pub fn remove_account(&mut self, account_id: AccountId) {
        self.memberships.remove(&account_id);
        self.candidate_ids.retain(|&id| id != account_id);
        self.dissolve_group(account_id);
    }

    /// Revises the membership of `account_id` by one of its responses.
    pub fn observe_response(
        &mut self,
        account_id: AccountId,
        evidence: &GroupingEvidence<'_>,
        directory: &impl AccountDirectory,
    ) -> GroupingAction {
        let Some(&membership) = self.memberships.get(&account_id) else {
            return GroupingAction::Keep;
        };
        let link = match (evidence.named_group_id, membership) {
            (Some(group_id), _) => Some(self.link_named_group(group_id)),
            (None, Membership::Grouped(link)) => {
                self.validate_link(account_id, link, evidence, directory)
            }
            (None, _) if self.is_sole_account(account_id) => None,
            (None, _) => self.find_group(account_id, membership, evidence, directory),
        };
        self.memberships
            .insert(account_id, link.map_or(Membership::Independent, Membership::Grouped));

        let previous_id = match membership {
            Membership::Grouped(previous) if previous.group_id == account_id && link.is_none() => {
                self.dissolve_group(account_id);
                return GroupingAction::Dissolve;
            }
            Membership::Grouped(previous) => previous.group_id,
            Membership::NoQuotaSeen | Membership::Independent => account_id,
        };
        if link.map_or(account_id, |link| link.group_id) == previous_id {
            GroupingAction::Keep
        } else {
            GroupingAction::Move { previous_id }
        }
    }

    fn get_presumed_link(&self) -> Option<GroupLink> {
        let streak =
            self.streak.filter(|streak| streak.confirmation_count >= MIN_PRESUMPTION_STREAK)?;
        let basis =
            if streak.basis == LinkBasis::Named { LinkBasis::Named } else { LinkBasis::Presumed };
        Some(GroupLink { basis, ..streak })
    }

    fn link_named_group(&mut self, group_id: AccountId) -> GroupLink {
        let link = GroupLink::new(group_id, LinkBasis::Named);
        let is_same_group = self.streak.is_none_or(|streak| streak.group_id == group_id);
        let confirmation_count = if is_same_group { MIN_PRESUMPTION_STREAK } else { 1 };
        self.streak = Some(GroupLink { confirmation_count, ..link });
        self.are_accounts_independent = !is_same_group;
        self.last_responder_ids.entry(group_id).or_default();
        link
    }

    /// Looks for a recent account whose remaining amount the response continues.
    fn find_group(
        &mut self,
        account_id: AccountId,
        membership: Membership,
        evidence: &GroupingEvidence<'_>,
        directory: &impl AccountDirectory,
    ) -> Option<GroupLink> {
        let (usage, sent_count) = directory.inspect_account(account_id, |limits, is_shared| {
            (classify_usage(membership, evidence, limits, is_shared), limits.attempts.len())
        })?;
        if membership == Membership::Independent && usage == UsageEvidence::Explained {
            return None;
        }
        let is_first_candidate = self.candidate_ids.is_empty();
        self.candidate_ids.retain(|&id| id != account_id);
        let unknown_count = sent_count.max(self.first_request_count).saturating_sub(1) as u64;
        let comparisons = self.candidate_ids.iter().filter_map(|&candidate_id| {
            directory.inspect_account(candidate_id, |limits, _| {
                let is_consistent =
                    evidence.match_limits(limits, unknown_count)? == SampleMatch::Consistent;
                let is_suspected = usage == UsageEvidence::BelowExpected
                    || usage == UsageEvidence::ExternalUsage && limits.has_external_usage();
                Some((candidate_id, is_consistent && is_suspected))
            })?
        });
        let comparisons: SmallVec<_, MAX_CANDIDATE_COUNT> = comparisons.collect();
        let group_id = comparisons.iter().find(|&&(_, is_match)| is_match).map(|&(id, _)| id);

        let latest_id = group_id.unwrap_or(account_id);
        self.candidate_ids.retain(|&id| id != latest_id);
        self.candidate_ids.truncate(MAX_CANDIDATE_COUNT - 1);
        self.candidate_ids.insert(0, latest_id);
        let Some(group_id) = group_id else {
            if comparisons.is_empty() {
                self.are_accounts_independent &= !is_first_candidate;
            } else {
                self.record_mismatch();
            }
            return None;
        };
        let link = GroupLink::new(group_id, LinkBasis::Observed);
        self.extend_streak(group_id);
        self.last_responder_ids.insert(group_id, account_id);
        if let Some(leader @ Membership::Independent) = self.memberships.get_mut(&group_id) {
            *leader = Membership::Grouped(link);
        }
        Some(link)
    }

    /// Returns `link`, updated by the response, unless the response refutes it.
    fn validate_link(
        &mut self,
        account_id: AccountId,
        mut link: GroupLink,
        evidence: &GroupingEvidence<'_>,
        directory: &impl AccountDirectory,
    ) -> Option<GroupLink> {
        if link.basis == LinkBasis::Named {
            return Some(link);
        }
        let sample_match =
            if evidence.is_probe && evidence.info.throttle == ThrottleStatus::NotThrottled {
                Some(SampleMatch::Inconsistent)
            } else {
                directory
                    .inspect_account(link.group_id, |limits, _| evidence.match_limits(limits, 0))
                    .flatten()
            };
        // Consecutive responses of one credential are consistent whether or not it shares a quota.
        let follows_other_member =
            self.last_responder_ids.insert(link.group_id, account_id) != Some(account_id);
        let is_settled = link.basis == LinkBasis::Observed
            && link.confirmation_count >= MIN_SETTLED_CONFIRMATION_COUNT;
        match sample_match {
            Some(SampleMatch::Consistent) if follows_other_member => {
                link.confirmation_count = link.confirmation_count.saturating_add(1);
                if link.basis == LinkBasis::Presumed {
                    link.basis = LinkBasis::Observed;
                    self.extend_streak(link.group_id);
                }
            }
            Some(SampleMatch::BelowExpected) if is_settled => {}
            Some(SampleMatch::BelowExpected | SampleMatch::Inconsistent) => {
                self.record_mismatch();
                return None;
            }
            Some(SampleMatch::Consistent | SampleMatch::Inconclusive) | None => {}
        }
        Some(link)
    }

    fn extend_streak(&mut self, group_id: AccountId) {
        let streak = self.streak.filter(|streak| streak.group_id == group_id);
        let confirmation_count =
            streak.map_or(1, |streak| streak.confirmation_count.saturating_add(1));
        self.streak =
            Some(GroupLink { confirmation_count, ..GroupLink::new(group_id, LinkBasis::Observed) });
    }

    fn record_mismatch(&mut self) {
        self.streak = None;
        self.are_accounts_independent = true;
    }

    fn dissolve_group(&mut self, group_id: AccountId) {
        if self.last_responder_ids.remove(&group_id).is_none() {
            return;
        }
        self.streak.take_if(|streak| streak.group_id == group_id);
        for membership in self.memberships.values_mut() {
            if matches!(membership, Membership::Grouped(link) if link.group_id == group_id) {
                *membership = Membership::Independent;
            }
        }
    }
}

fn classify_usage(
    membership: Membership,
    evidence: &GroupingEvidence<'_>,
    limits: &AccountLimits,
    is_shared: bool,
) -> UsageEvidence {
    // Other instances use the same credential, so a low amount says nothing about other credentials.
    if is_shared {
        return UsageEvidence::Explained;
    }
    let sample_match = evidence.match_limits(limits, 0);
    let is_below_expected = match membership {
        Membership::Independent => sample_match == Some(SampleMatch::BelowExpected),
        // A consistent first sample continues one that the store had for this credential.
        _ => {
            sample_match != Some(SampleMatch::Consistent)
                && evidence.shows_other_usage(limits.attempts.len())
        }
    };
    if is_below_expected {
        UsageEvidence::BelowExpected
    } else if membership == Membership::Independent && limits.has_external_usage() {
        UsageEvidence::ExternalUsage
    } else {
        UsageEvidence::Explained
    }
}
