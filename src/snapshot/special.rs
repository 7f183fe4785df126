//! The stored types whose record is not simply a list of their fields.

use foldhash::HashMap;
use serde::{Serialize, Serializer};

use super::record::{Stored, define_records};
use crate::ids::{AttemptId, InstanceId, LimiterId, QuotaId, RequestId, RouteId, StaticLimitId};
use crate::pacing::account::attempts::{Attempt, AttemptTable};
use crate::pacing::account::quota::ReportedQuota;
use crate::pacing::account::reported_limits::ReportedLimits;
use crate::pacing::id_table::IdTable;
use crate::pacing::primitives::server_clock::ServerClock;
use crate::pacing::routes::RouteTable;
use crate::pacing::routes::route::Route;
use crate::time::{Seconds, Timestamp};

define_records! {
    struct InstanceId(value: u32)
    struct RequestId(value: u64)
    struct StaticLimitId(value: u64)
    struct RouteId(value: u32)
    struct QuotaId(value: u32)
    struct LimiterId(value: u32)
}

impl<Value: Stored> Stored for Box<Value> {
    type Record = Value::Record;

    fn serialize_record<S: Serializer>(
        &self,
        clock_offset: Seconds,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        Value::as_record(self, clock_offset).serialize(serializer)
    }

    fn from_record(record: Self::Record, clock_offset: Seconds) -> Self {
        Self::new(Value::from_record(record, clock_offset))
    }
}

impl<Id: Stored, Value: Stored> Stored for IdTable<Id, Value> {
    type Record = (Vec<(Id::Record, Value::Record)>, u32);

    fn serialize_record<S: Serializer>(
        &self,
        clock_offset: Seconds,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        (self.rows.as_record(clock_offset), self.last_id).serialize(serializer)
    }

    fn from_record((rows, last_id): Self::Record, clock_offset: Seconds) -> Self {
        Self { rows: Vec::from_record(rows, clock_offset), last_id }
    }
}

impl Stored for ReportedLimits {
    /// The last field is unused.
    type Record = (
        <RouteTable as Stored>::Record,
        <IdTable<QuotaId, ReportedQuota> as Stored>::Record,
        <Option<(u8, Timestamp)> as Stored>::Record,
    );

    fn serialize_record<S: Serializer>(
        &self,
        clock_offset: Seconds,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        let Self { routes, quotas } = self;
        (routes.as_record(clock_offset), quotas.as_record(clock_offset), None::<()>)
            .serialize(serializer)
    }

    fn from_record((routes, quotas, _): Self::Record, clock_offset: Seconds) -> Self {
        Self {
            routes: RouteTable::from_record(routes, clock_offset),
            quotas: IdTable::from_record(quotas, clock_offset),
        }
    }
}

/// The indexes are not stored.
impl Stored for RouteTable {
    type Record = (<IdTable<RouteId, Route> as Stored>::Record, u32);

    fn serialize_record<S: Serializer>(
        &self,
        clock_offset: Seconds,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        (self.get_routes().as_record(clock_offset), self.get_revision()).serialize(serializer)
    }

    fn from_record((routes, revision): Self::Record, clock_offset: Seconds) -> Self {
        Self::from_routes(IdTable::from_record(routes, clock_offset), revision)
    }
}

/// The index is not stored.
impl Stored for AttemptTable {
    type Record = (<HashMap<AttemptId, Attempt> as Stored>::Record, u64);

    fn serialize_record<S: Serializer>(
        &self,
        clock_offset: Seconds,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        (self.attempts.as_record(clock_offset), self.started_count).serialize(serializer)
    }

    fn from_record((attempts, started_count): Self::Record, clock_offset: Seconds) -> Self {
        Self { attempts: HashMap::from_record(attempts, clock_offset), started_count, index: None }
    }
}

/// The bounds are offsets from the local clock, so the record has offsets from the store's.
impl Stored for ServerClock {
    type Record = Option<(f64, f64)>;

    fn serialize_record<S: Serializer>(
        &self,
        clock_offset: Seconds,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        self.offset_bounds
            .map(|(min, max)| ((min - clock_offset).get(), (max - clock_offset).get()))
            .serialize(serializer)
    }

    fn from_record(record: Self::Record, clock_offset: Seconds) -> Self {
        let convert_offset = |offset| Seconds::new(offset) + clock_offset;
        Self { offset_bounds: record.map(|(min, max)| (convert_offset(min), convert_offset(max))) }
    }
}
