//! What a store holds for one account.

use super::write_history::{WriteHistory, WriteVersion};
use crate::ids::InstanceId;
use crate::pacing::account::AccountLimits;
use crate::pacing::charge::LimitId;
use crate::snapshot::{Stored, define_records};
use crate::time::{Seconds, Timestamp};

/// How long an entry is kept after its last write.
const ENTRY_TTL: Seconds = Seconds::new(3600.0);

/// The same if a limit of the account is active.
const LIMITED_ENTRY_TTL: Seconds = Seconds::new(86_400.0);

/// An entry that was written further in the future than this predates a backward clock step.
const MAX_CLOCK_ERROR: Seconds = Seconds::new(1.0);

/// One account's limits, and the instances that are using them.
#[derive(Clone, Debug)]
pub struct StoreEntry {
    pub(super) version: WriteVersion,
    pub(super) written_at: Timestamp,
    /// The write that created `limits`. The ids in them mean nothing in another generation.
    pub(super) generation: WriteVersion,
    pub(super) limits: AccountLimits,
    /// Sorted by id.
    pub(super) members: Vec<Member>,
    pub(super) provenance: Provenance,
}

/// What a sync finds in the store.
#[derive(Debug, Default)]
pub enum EntryContent {
    /// No entry, or one that is malformed or has expired.
    #[default]
    Missing,
    /// The entry that the instance has already merged, which is not decoded again.
    Unchanged,
    Decoded(Box<StoreEntry>),
}

impl EntryContent {
    /// Decodes `bytes`, unless they are the entry with `base_version`.
    pub fn decode(
        bytes: &[u8],
        base_version: Option<WriteVersion>,
        now: Timestamp,
        clock_offset: Seconds,
    ) -> Self {
        // The version is the first field, after the one byte that starts the array of fields.
        let record = bytes.get(1..).and_then(|fields| rmp_serde::from_slice(fields).ok());
        let version = record.map(|record| WriteVersion::from_record(record, clock_offset));
        if version.is_some() && version == base_version {
            return Self::Unchanged;
        }
        StoreEntry::decode_entry(bytes, now, clock_offset).into()
    }
}

impl From<Option<StoreEntry>> for EntryContent {
    fn from(entry: Option<StoreEntry>) -> Self {
        entry.map_or(Self::Missing, |entry| Self::Decoded(Box::new(entry)))
    }
}

/// What has gone into a copy of an account's limits.
#[derive(Clone, Debug, Default)]
pub struct Provenance {
    pub history: WriteHistory,
    pub last_response_at: Option<Timestamp>,
    /// The latest `paceline reset` that has been applied.
    pub reset_sequence: u64,
    /// The entries of format 1 that have been imported.
    pub imported_ids: Vec<u64>,
}

/// An instance that has recently had requests for the account.
#[derive(Clone, Debug)]
pub struct Member {
    pub id: InstanceId,
    /// When its attempts and its lease expire, unless it syncs again.
    pub expires_at: Timestamp,
    /// When it last admitted a request during a sync.
    pub last_admitted_at: Option<Timestamp>,
    pub demands: Vec<PendingDemand>,
    /// How much of each limit it may use without a sync.
    pub lease: Vec<(LimitId, f64)>,
}

/// The first request that an instance has queued for a limit.
#[derive(Clone, Copy, Debug)]
pub struct PendingDemand {
    pub limit_id: LimitId,
    pub client_digest: u32,
    pub arrived_at: Timestamp,
}

define_records! {
    struct StoreEntry {
        version: WriteVersion,
        written_at: Timestamp,
        generation: WriteVersion,
        limits: AccountLimits,
        members: Vec<Member>,
        provenance: Provenance,
    }
    struct Provenance {
        history: WriteHistory,
        last_response_at: Option<Timestamp>,
        reset_sequence: u64,
        imported_ids: Vec<u64>,
    }
    struct Member {
        id: InstanceId,
        expires_at: Timestamp,
        last_admitted_at: Option<Timestamp>,
        demands: Vec<PendingDemand>,
        lease: Vec<(LimitId, f64)>,
    }
    struct PendingDemand { limit_id: LimitId, client_digest: u32, arrived_at: Timestamp }
}

impl StoreEntry {
    /// Appends MessagePack, whose timestamps are `clock_offset` later than the local ones.
    pub fn encode_into(&self, buffer: &mut Vec<u8>, clock_offset: Seconds) {
        rmp_serde::encode::write(buffer, &self.as_record(clock_offset))
            .expect("plain data is always encodable");
    }

    #[cfg(test)]
    pub fn encode_entry(&self, clock_offset: Seconds) -> Vec<u8> {
        let mut buffer = Vec::new();
        self.encode_into(&mut buffer, clock_offset);
        buffer
    }

    /// Returns the entry in `bytes`, unless they are malformed or the entry has expired.
    pub fn decode_entry(bytes: &[u8], now: Timestamp, clock_offset: Seconds) -> Option<Self> {
        let decode_with =
            |offset| Some(Self::from_record(rmp_serde::from_slice(bytes).ok()?, offset));
        let entry = decode_with(clock_offset)?;
        if entry.written_at > now + MAX_CLOCK_ERROR {
            // Its age is unknown, and zero is the age at which it allows the least.
            return decode_with(clock_offset + (entry.written_at - now));
        }
        (now < entry.written_at + entry.compute_ttl()).then_some(entry)
    }

    /// Returns how long the store must keep the entry.
    pub fn compute_ttl(&self) -> Seconds {
        let now = self.written_at;
        let ttl = if self.limits.has_active_limit(now) { LIMITED_ENTRY_TTL } else { ENTRY_TTL };
        self.limits.configured.get_expiry().map_or(ttl, |expires_at| ttl.max(expires_at - now))
    }
}
