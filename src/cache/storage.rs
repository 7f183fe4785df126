//! The entries of the cache, within `limits.cache`.
//!
//! A record has the headers of a response, and names its body, which is a separate entry. So any
//! number of credentials share one copy, and removing an outdated body invalidates all of its records.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::SystemTime;

use bytes::Bytes;
use http::HeaderMap;
use parking_lot::Mutex;
use quick_cache::Weighter;
use quick_cache::unsync::Cache;

use super::flights::FlightTable;
use super::key::Key;
use super::origin::OriginState;
use super::pagination::Pagination;
use super::validator::Validator;
use crate::body::{MemoryBudget, MemoryReservation};

/// The largest body that is stored. A registry's manifests are at most half as large.
const MAX_BODY_BYTES: usize = 8 << 20;
/// No body may use more of `limits.cache` than one part in this many.
const MAX_BODY_DIVISOR: usize = 8;
/// One part in this many of `limits.cache` is left for bodies that are arriving, and for those
/// that have been evicted while a client reads them.
const TRANSIT_DIVISOR: usize = 4;
/// The memory of an entry, apart from its headers or body.
const ENTRY_OVERHEAD_BYTES: usize = 384;
/// The memory of a header, apart from its text.
const HEADER_OVERHEAD_BYTES: usize = 192;
/// How many origins' states are kept. An evicted one is learned again.
const MAX_ORIGIN_COUNT: usize = 256;

/// A stored response without its body.
pub struct Record {
    pub headers: HeaderMap,
    pub body_key: Key,
    pub validator: Option<Validator>,
    pub pagination: Pagination,
    /// When the origin last sent or confirmed the response.
    pub received_at: SystemTime,
    /// The origin's generation when that request was made.
    pub generation: u64,
}

/// What a key leads to.
#[derive(Clone)]
pub enum Entry {
    Record(Arc<Record>),
    Body(Bytes),
    /// The last response served only its own credential.
    Private,
    /// The last response could not be stored.
    Unstorable,
}

/// An entry, with the reservation of all its memory but a body's bytes.
struct ReservedEntry {
    entry: Entry,
    weight: usize,
    _reservation: MemoryReservation,
}

#[derive(Clone)]
struct EntryWeighter;

impl Weighter<Key, ReservedEntry> for EntryWeighter {
    fn weight(&self, _: &Key, entry: &ReservedEntry) -> u64 {
        entry.weight as u64
    }
}

/// The response cache of one proxy. It allocates next to nothing until it is used.
pub struct ResponseCache {
    pub(super) secret: [u8; 32],
    pub(super) budget: Arc<MemoryBudget>,
    pub(super) flights: FlightTable,
    entries: Mutex<Cache<Key, ReservedEntry, EntryWeighter>>,
    origins: Mutex<Cache<String, Arc<Mutex<OriginState>>>>,
    max_body_bytes: AtomicUsize,
    next_generation: AtomicU64,
}

impl ResponseCache {
    /// Creates an empty cache of at most `limit_bytes`.
    pub fn new(limit_bytes: usize) -> Arc<Self> {
        let cache = Self {
            secret: rand::random(),
            budget: MemoryBudget::new(0),
            flights: FlightTable::default(),
            entries: Mutex::new(Cache::with_weighter(0, EntryWeighter)),
            origins: Mutex::new(Cache::new(MAX_ORIGIN_COUNT)),
            max_body_bytes: AtomicUsize::new(0),
            next_generation: AtomicU64::new(0),
        };
        cache.reconfigure(limit_bytes);
        Arc::new(cache)
    }

    /// Applies the limit of new settings. They may deny what the old ones allowed, so no response
    /// remains fresh.
    pub fn reconfigure(&self, limit_bytes: usize) {
        self.budget.set_limit(limit_bytes);
        self.max_body_bytes.store(MAX_BODY_BYTES.min(limit_bytes / MAX_BODY_DIVISOR), Relaxed);
        self.entries.lock().set_capacity((limit_bytes - limit_bytes / TRANSIT_DIVISOR) as u64);
        for (_, origin) in self.origins.lock().iter() {
            origin.lock().generation = self.create_generation();
        }
    }

    /// Returns the memory that counts towards `limits.cache`.
    pub fn get_used_bytes(&self) -> usize {
        self.budget.get_used_bytes()
    }

    /// Ends the freshness of every response of `origin`, including those that are in flight.
    pub fn record_write(&self, origin: &str) {
        self.get_origin(origin).lock().generation = self.create_generation();
    }

    pub(super) fn get_max_body_bytes(&self) -> usize {
        self.max_body_bytes.load(Relaxed)
    }

    pub(super) fn get_origin(&self, name: &str) -> Arc<Mutex<OriginState>> {
        let mut origins = self.origins.lock();
        origins.get(name).cloned().unwrap_or_else(|| {
            let origin = Arc::new(Mutex::new(OriginState::new(self.create_generation())));
            origins.insert(name.to_owned(), origin.clone());
            origin
        })
    }

    pub(super) fn get_entry(&self, key: Key) -> Option<Entry> {
        self.entries.lock().get(&key).map(|reserved| reserved.entry.clone())
    }

    /// Returns the record under `key` with its body, if both are stored.
    pub(super) fn get_response(&self, key: Key) -> Option<(Arc<Record>, Bytes)> {
        let Entry::Record(record) = self.get_entry(key)? else { return None };
        let Entry::Body(body) = self.get_entry(record.body_key)? else { return None };
        Some((record, body))
    }

    /// Stores `entry`, if it fits. The bytes of a body must have their own reservation.
    pub(super) fn insert_entry(&self, key: Key, entry: Entry) {
        let (header_bytes, body_bytes) = match &entry {
            Entry::Record(record) => (measure_headers(&record.headers), 0),
            Entry::Body(body) => (0, body.len()),
            Entry::Private | Entry::Unstorable => (0, 0),
        };
        let mut reservation = self.budget.create_reservation();
        if !reservation.try_grow_to(ENTRY_OVERHEAD_BYTES + header_bytes) {
            return self.remove_entry(key);
        }
        let weight = ENTRY_OVERHEAD_BYTES + header_bytes + body_bytes;
        self.entries.lock().insert(key, ReservedEntry { entry, weight, _reservation: reservation });
    }

    pub(super) fn remove_entry(&self, key: Key) {
        self.entries.lock().remove(&key);
    }

    fn create_generation(&self) -> u64 {
        self.next_generation.fetch_add(1, Relaxed)
    }
}

fn measure_headers(headers: &HeaderMap) -> usize {
    let sizes = headers.iter().map(|(name, value)| name.as_str().len() + value.len());
    sizes.sum::<usize>() + headers.len() * HEADER_OVERHEAD_BYTES
}
