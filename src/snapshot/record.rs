//! The conversion of in-memory state to and from the records that are serialised.

use std::collections::{BTreeMap, VecDeque};
use std::hash::Hash;
use std::time::Duration;

use compact_str::CompactString;
use serde::de::DeserializeOwned;
use serde::{Serialize, Serializer};
use smallvec::SmallVec;

use crate::rate_headers::Unit;
use crate::time::{Seconds, Timestamp};

/// State that a store can hold. `clock_offset` is the store's time minus the local time.
pub trait Stored: Sized {
    /// The form that is read, in which each timestamp is on the store's clock.
    type Record: DeserializeOwned;

    /// Writes `self` in the layout of its record. It builds none, since an account can be large.
    fn serialize_record<S: Serializer>(
        &self,
        clock_offset: Seconds,
        serializer: S,
    ) -> Result<S::Ok, S::Error>;

    /// Converts a record that was read.
    fn from_record(record: Self::Record, clock_offset: Seconds) -> Self;

    /// Returns a value that is serialised by [`Self::serialize_record`].
    fn as_record(&self, clock_offset: Seconds) -> RecordRef<'_, Self> {
        RecordRef { value: self, clock_offset }
    }
}

/// The result of [`Stored::as_record`].
pub struct RecordRef<'a, T> {
    value: &'a T,
    clock_offset: Seconds,
}

impl<T: Stored> Serialize for RecordRef<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.value.serialize_record(self.clock_offset, serializer)
    }
}

/// Implements [`Stored`] for each listed type, with a record that has the listed fields in order.
///
/// A list that lacks a field or variant, or gives it another type, does not compile. So no change
/// to the state can change the store format unnoticed. Fields after a semicolon may be missing from
/// a record, and then have their default value. Add new fields there, and new variants at the end.
/// A removed field is named in brackets after the field before it. It is written as nil and ignored.
///
/// ```ignore
/// define_records! {
///     struct Pause { ends_at: Option<Timestamp>; probe_count: u32 }
///     struct RouteId(value: u32)
///     enum Growth { None, PerSuccess(step: f64), Doubling { interval: Seconds } }
/// }
/// ```
macro_rules! define_records {
    ($($keyword:ident $type:ident $(<$parameter:ident>)? $({ $($fields:tt)* })? $(($($item:tt)*))?)*) => {
        $(#[allow(non_camel_case_types, reason = "a field that is written is its own type parameter")]
        const _: () = {
            use serde::{Deserialize, Serialize, Serializer};
            use $crate::snapshot::Stored;

            $crate::snapshot::define_records!(
                @$keyword $type $(<$parameter>)? $({ $($fields)* })? $(($($item)*))?
            );
        };)*
    };
    (@struct $type:ident $(<$parameter:ident>)? {
        $($field:ident: $field_type:ty $([$removed:ident])?),* $(,)?
        $(; $($optional:ident: $optional_type:ty $([$removed_optional:ident])?),* $(,)?)?
    }) => {
        #[allow(dead_code, reason = "a removed field is not read")]
        #[derive(Deserialize)]
        #[serde(bound = "")]
        pub struct Record $(<$parameter: Stored>)? {
            $($field: <$field_type as Stored>::Record, $($removed: serde::de::IgnoredAny,)?)*
            $($(
                #[serde(default)] $optional: Option<<$optional_type as Stored>::Record>,
                $(#[serde(default)] $removed_optional: serde::de::IgnoredAny,)?
            )*)?
        }

        #[allow(unused_variables, reason = "a struct may have no fields")]
        impl $(<$parameter: Stored>)? Stored for $type $(<$parameter>)? {
            type Record = Record $(<$parameter>)?;

            fn serialize_record<S: Serializer>(
                &self,
                clock_offset: $crate::time::Seconds,
                serializer: S,
            ) -> Result<S::Ok, S::Error> {
                #[derive(Serialize)]
                struct Fields<$($field,)* $($($optional,)*)?> {
                    $($field: $field, $($removed: (),)?)*
                    $($($optional: $optional, $($removed_optional: (),)?)*)?
                }
                let fields = Fields {
                    $($field: <$field_type>::as_record(&self.$field, clock_offset),)*
                    $($($optional: <$optional_type>::as_record(&self.$optional, clock_offset),)*)?
                    $($($removed: (),)?)*
                    $($($($removed_optional: (),)?)*)?
                };
                fields.serialize(serializer)
            }

            fn from_record(record: Self::Record, clock_offset: $crate::time::Seconds) -> Self {
                Self {
                    $($field: <$field_type>::from_record(record.$field, clock_offset),)*
                    $($($optional: record.$optional.map_or_default(|record| {
                        <$optional_type>::from_record(record, clock_offset)
                    }),)*)?
                }
            }
        }
    };
    (@struct $type:ident($field:ident: $field_type:ty)) => {
        #[derive(Deserialize)]
        pub struct Record(<$field_type as Stored>::Record);

        impl Stored for $type {
            type Record = Record;

            fn serialize_record<S: Serializer>(
                &self,
                clock_offset: $crate::time::Seconds,
                serializer: S,
            ) -> Result<S::Ok, S::Error> {
                <$field_type>::as_record(&self.0, clock_offset).serialize(serializer)
            }

            fn from_record(record: Record, clock_offset: $crate::time::Seconds) -> Self {
                Self(<$field_type>::from_record(record.0, clock_offset))
            }
        }
    };
    (@enum $type:ident { $(
        $variant:ident
        $(($($item:ident: $item_type:ty),*))?
        $({ $($field:ident: $field_type:ty),* $(,)? })?
    ),* $(,)? }) => {
        #[derive(Deserialize)]
        pub enum Record {$(
            $variant
            $(($(<$item_type as Stored>::Record),*))?
            $({ $($field: <$field_type as Stored>::Record),* })?
        ),*}

        impl Stored for $type {
            type Record = Record;

            fn serialize_record<S: Serializer>(
                &self,
                _clock_offset: $crate::time::Seconds,
                serializer: S,
            ) -> Result<S::Ok, S::Error> {
                match self {$(
                    Self::$variant $(($($item),*))? $({ $($field),* })? => {
                        // MessagePack has a variant by its name, so the others can be left out.
                        #[derive(Serialize)]
                        enum Variant<$($($item),*)? $($($field),*)?> {
                            $variant $(($($item),*))? $({ $($field: $field),* })?
                        }
                        let variant = Variant::$variant
                            $(($(<$item_type>::as_record($item, _clock_offset)),*))?
                            $({ $($field: <$field_type>::as_record($field, _clock_offset)),* })?;
                        variant.serialize(serializer)
                    }
                )*}
            }

            fn from_record(record: Record, _clock_offset: $crate::time::Seconds) -> Self {
                match record {$(
                    Record::$variant $(($($item),*))? $({ $($field),* })? => Self::$variant
                        $(($(<$item_type>::from_record($item, _clock_offset)),*))?
                        $({ $($field: <$field_type>::from_record($field, _clock_offset)),* })?
                ),*}
            }
        }
    };
}
pub(crate) use define_records;

impl Stored for Timestamp {
    type Record = f64;

    fn serialize_record<S: Serializer>(
        &self,
        clock_offset: Seconds,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64((*self + clock_offset).get())
    }

    fn from_record(record: f64, clock_offset: Seconds) -> Self {
        Self::new(record) - clock_offset
    }
}

impl Stored for Seconds {
    type Record = f64;

    fn serialize_record<S: Serializer>(
        &self,
        _: Seconds,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.get())
    }

    fn from_record(record: f64, _: Seconds) -> Self {
        Self::new(record)
    }
}

/// Implements [`Stored`] for types that are their own record.
macro_rules! store_unchanged {
    ($($type:ty),*) => {$(
        impl Stored for $type {
            type Record = Self;

            fn serialize_record<S: Serializer>(
                &self,
                _: Seconds,
                serializer: S,
            ) -> Result<S::Ok, S::Error> {
                self.serialize(serializer)
            }

            fn from_record(record: Self, _: Seconds) -> Self {
                record
            }
        }
    )*};
}

store_unchanged!(bool, u8, u16, u32, u64, usize, i32, f64, Duration, CompactString, Unit);

/// Implements [`Stored`] for collections, whose record is a `Vec`.
macro_rules! store_as_sequence {
    ($(impl[$($generics:tt)*] for $type:ty;)*) => {$(
        impl<T: Stored, $($generics)*> Stored for $type {
            type Record = Vec<T::Record>;

            fn serialize_record<S: Serializer>(
                &self,
                clock_offset: Seconds,
                serializer: S,
            ) -> Result<S::Ok, S::Error> {
                serializer.collect_seq(self.iter().map(|item| item.as_record(clock_offset)))
            }

            fn from_record(record: Self::Record, clock_offset: Seconds) -> Self {
                record.into_iter().map(|item| T::from_record(item, clock_offset)).collect()
            }
        }
    )*};
}

store_as_sequence! {
    impl[] for Vec<T>;
    impl[] for VecDeque<T>;
    impl[const N: usize] for SmallVec<T, N>;
}

/// Implements [`Stored`] for maps, whose record is a `Vec` of pairs.
macro_rules! store_as_pairs {
    ($(impl[K: $($bound:path),*] for $type:ty;)*) => {$(
        impl<K: Stored $(+ $bound)*, V: Stored> Stored for $type {
            type Record = Vec<(K::Record, V::Record)>;

            fn serialize_record<S: Serializer>(
                &self,
                offset: Seconds,
                serializer: S,
            ) -> Result<S::Ok, S::Error> {
                let pairs = self.iter().map(|pair| (pair.0.as_record(offset), pair.1.as_record(offset)));
                serializer.collect_seq(pairs)
            }

            fn from_record(record: Self::Record, offset: Seconds) -> Self {
                record.into_iter().map(|pair| <(K, V)>::from_record(pair, offset)).collect()
            }
        }
    )*};
}

store_as_pairs! {
    impl[K: Ord] for BTreeMap<K, V>;
    impl[K: Eq, Hash] for foldhash::HashMap<K, V>;
}

impl<T: Stored, const N: usize> Stored for [T; N]
where
    [T::Record; N]: DeserializeOwned,
{
    type Record = [T::Record; N];

    fn serialize_record<S: Serializer>(
        &self,
        clock_offset: Seconds,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter().map(|item| item.as_record(clock_offset)))
    }

    fn from_record(record: Self::Record, clock_offset: Seconds) -> Self {
        record.map(|item| T::from_record(item, clock_offset))
    }
}

impl<T: Stored> Stored for Option<T> {
    /// The tuple keeps `Some` of an empty newtype apart from `None`, which are both nil otherwise.
    type Record = Option<(T::Record,)>;

    fn serialize_record<S: Serializer>(
        &self,
        clock_offset: Seconds,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        self.as_ref().map(|value| (value.as_record(clock_offset),)).serialize(serializer)
    }

    fn from_record(record: Self::Record, clock_offset: Seconds) -> Self {
        record.map(|(value,)| T::from_record(value, clock_offset))
    }
}

impl<A: Stored, B: Stored> Stored for (A, B) {
    type Record = (A::Record, B::Record);

    fn serialize_record<S: Serializer>(
        &self,
        clock_offset: Seconds,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        (self.0.as_record(clock_offset), self.1.as_record(clock_offset)).serialize(serializer)
    }

    fn from_record(record: Self::Record, clock_offset: Seconds) -> Self {
        (A::from_record(record.0, clock_offset), B::from_record(record.1, clock_offset))
    }
}
