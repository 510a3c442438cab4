//! States once how a type maps to its protobuf form, for both directions.
//!
//! A mapping only pairs fields. How each is converted follows from the two types, and the compiler checks that no field or
//! variant is left out on either side.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tidelog_proto::access::{Digest, Token};
use tidelog_proto::wire::{bookie, v1};
use tidelog_proto::*;

/// A value that has the protobuf form `W`.
pub(crate) trait Wire<W>: Sized {
    fn to_wire(self) -> W;

    /// An error names the `field`.
    fn from_wire(wire: W, field: &str) -> Result<Self>;
}

/// Maps a type by a function for each direction.
macro_rules! by_functions {
    ($($(for<$($generic:ident $(: $bound:path)?),*>)? [$ours:ty] = [$theirs:ty]: |$it:pat_param| $to:expr, |$wire:pat_param, $field:pat_param| $from:expr;)*) => {$(
        impl<$($($generic $(: $bound)?),*)?> $crate::wire::Wire<$theirs> for $ours {
            fn to_wire(self) -> $theirs {
                let $it = self;
                $to
            }

            fn from_wire($wire: $theirs, $field: &str) -> tidelog_proto::Result<Self> {
                $from
            }
        }
    )*};
}

/// Lets a type stand in a field that must be present. In protobuf, any field that holds a message may be absent.
macro_rules! required_in_fields {
    ($($ours:ty = $theirs:ty),*) => {$($crate::wire::mapping::by_functions! {
        [$ours] = [Option<$theirs>]: |it| Some($crate::wire::Wire::<$theirs>::to_wire(it)),
            |wire, field| $crate::wire::Wire::<$theirs>::from_wire($crate::wire::required(field, wire)?, field);
    })*};
}

/// Maps types that have `From` and `TryFrom` already.
macro_rules! by_conversions {
    ($($ours:ty = $theirs:ty),* $(,)?) => {$(
        by_functions! { [$ours] = [$theirs]: |it| it.into(), |wire, _| wire.try_into(); }
        required_in_fields!($ours = $theirs);
    )*};
}

/// Maps a type case by case. A case lists its values, and then says where they stand in our type and in theirs. Each of the
/// two serves as a pattern in one direction, and as an expression in the other.
macro_rules! by_cases {
    ($ours:ty = $theirs:ty; $($($value:ident),*: [$($our:tt)*] [$($their:tt)*];)*) => {
        $crate::wire::mapping::by_functions! {
            [$ours] = [$theirs]:
            |it| match it {$(
                $($our)* => { $(let $value = $crate::wire::Wire::to_wire($value);)* $($their)* }
            )*},
            |wire, _| match wire {$(
                $($their)* => { $(let $value = $crate::wire::Wire::from_wire($value, stringify!($value))?;)* Ok($($our)*) }
            )*};
        }
        $crate::wire::mapping::required_in_fields!($ours = $theirs);
    };
}

/// Maps structs field by field. `ours as theirs` pairs two fields whose names differ.
macro_rules! by_fields {
    ($($ours:ident = $theirs:ident { $($our:ident $(as $their:ident)?),* $(,)? })*) => {$(
        $crate::wire::mapping::by_cases! {
            $ours = pb::$theirs; $($our),*: [$ours { $($our),* }] [pb::$theirs { $($($their:)? $our),* }];
        }
    )*};
}

/// Maps an enum to the `oneof` of a message: variants whose fields are those of a message, then variants with one value that
/// have the same name on both sides, and then any other cases.
macro_rules! by_variants {
    (
        $ours:ident = $message:ident.$field:ident: $kind:ident;
        messages { $($variant:ident { $($our:ident),* } = $case:ident($inner:ident);)* }
        values { $($value:ident),* }
        $($other:tt)*
    ) => {
        $crate::wire::mapping::by_cases! {
            $ours = $kind;
            $($($our),*: [$ours::$variant { $($our),* }] [$kind::$case(pb::$inner { $($our),* })];)*
            $(it: [$ours::$value(it)] [$kind::$value(it)];)*
            $($other)*
        }
        $crate::wire::mapping::by_functions! {
            [$ours] = [pb::$message]: |it| pb::$message { $field: it.to_wire() },
                |wire, _| Self::from_wire(wire.$field, stringify!($field));
        }
    };
}

pub(super) use {by_cases, by_fields, by_functions, by_variants, required_in_fields};

macro_rules! scalars {
    (same: $($same:ty),*; wrapped: $($wrapper:ident($inner:ty)),*) => {
        by_functions! {
            $([$same] = [$same]: |it| it, |wire, _| Ok(wire);)*
            $([$wrapper] = [$inner]: |it| it.0, |wire, _| Ok(Self(wire));)*
        }
    };
}

scalars! {
    same: bool, i32, u32, u64, Bytes, String, v1::Filter;
    wrapped: ClaimId(u64), ClusterId(u64), EntryId(u64), Epoch(u64), GroupId(u64), MemberId(u64), NodeId(u64), Offset(u64),
        PartitionId(u64), ProducerId(u64), SubscriptionId(u64), Timestamp(i64), TopicId(u64)
}

by_functions! {
    [usize] = [u32]: |it| it as u32, |wire, _| Ok(wire as usize);
    [Duration] = [u64]: |it| it.as_millis() as u64, |millis, _| Ok(Self::from_millis(millis));
    [Digest] = [Bytes]: |it| Bytes::copy_from_slice(&it.0),
        |wire, _| wire[..].try_into().map(Self).map_err(|_| Error::invalid("a token's digest must have 32 bytes"));
    for<T: Wire<W>, W> [Box<T>] = [W]: |it| T::to_wire(*it), |wire, field| T::from_wire(wire, field).map(Self::new);
    for<T: Wire<W>, W> [Option<T>] = [Option<W>]: |it| it.map(T::to_wire),
        |wire, field| wire.map(|it| T::from_wire(it, field)).transpose();
    for<T: Wire<W>, W> [Vec<T>] = [Vec<W>]: |all| all.into_iter().map(T::to_wire).collect(),
        |wire, field| wire.into_iter().map(|it| T::from_wire(it, field)).collect();
}

impl<T: Wire<W> + Clone, W> Wire<W> for Arc<T> {
    fn to_wire(self) -> W {
        Self::unwrap_or_clone(self).to_wire()
    }

    fn from_wire(wire: W, field: &str) -> Result<Self> {
        T::from_wire(wire, field).map(Self::new)
    }
}

impl<T: Wire<u64> + Ord> Wire<Vec<u64>> for BTreeSet<T> {
    fn to_wire(self) -> Vec<u64> {
        self.into_iter().map(T::to_wire).collect()
    }

    fn from_wire(wire: Vec<u64>, field: &str) -> Result<Self> {
        wire.into_iter().map(|it| T::from_wire(it, field)).collect()
    }
}

impl<K: Wire<u64> + Ord, V: Wire<W>, W> Wire<BTreeMap<u64, W>> for BTreeMap<K, V> {
    fn to_wire(self) -> BTreeMap<u64, W> {
        self.into_iter().map(|(key, value)| (key.to_wire(), value.to_wire())).collect()
    }

    fn from_wire(wire: BTreeMap<u64, W>, field: &str) -> Result<Self> {
        wire.into_iter().map(|(key, value)| Ok((K::from_wire(key, field)?, V::from_wire(value, field)?))).collect()
    }
}

by_functions! { [TopicSettings] = [v1::TopicSettings]: |it| it.to_stored(), |wire, _| wire.try_into(); }
required_in_fields!(TopicSettings = v1::TopicSettings, v1::Filter = v1::Filter);

by_conversions! {
    SegmentId = bookie::v1::Segment,
    SettingsChange = v1::TopicSettings,
    subscription::SubscriptionChange = v1::SubscriptionSettings,
    SubscriptionSettings = v1::SubscriptionSettings,
    Token = v1::Token,
}
