//! What every `Store` promises. The executable's tests include it too, for the store that needs a sandbox.

mod cases;
mod manual;
mod natures;

use std::io::Write as _;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::TryStreamExt;
use sandmount_store::*;

pub(crate) use self::cases::*;
pub(crate) use self::manual::check_row;
pub(crate) use self::natures::*;

pub(crate) const MIB: usize = 1 << 20;
/// With parts of 5 MiB, this is written and copied in three parts.
pub(crate) const LARGE: usize = 10 * MIB + 7;

/// Makes a test of every case for each store. It needs `BEYOND` and `cannot_hold` in scope.
macro_rules! suites {
    ($($(#[$mark:meta])? $name:ident: $store:expr,)*) => {
        $(suites!(@one [$(#[$mark])?] $name $store; [
            bytes_and_ranges_come_back_exactly,
            keys_are_used_exactly_as_given(cannot_hold),
            a_listing_is_complete_at_any_page_size,
            a_page_is_no_larger_than_was_asked,
            an_empty_directory_is_a_marker,
            a_directory_ends_with_its_last_key,
            a_write_needs_its_condition,
            one_of_many_racing_creators_wins,
            a_repeated_write_or_copy_is_no_conflict,
            a_read_never_gets_another_version,
            a_copy_needs_both_its_conditions,
            a_delete_spares_another_version,
            attributes_are_stored_and_replaced,
            large_objects_keep_the_same_promises,
            a_body_that_is_too_short_stores_nothing,
            a_key_past_the_limit_is_refused,
            no_version_of_a_key_stands_for_two_contents,
            a_real_directory_outlives_its_keys_and_spares_them,
            a_rename_needs_both_its_conditions,
            a_directory_is_renamed_whole,
            modes_times_and_symlinks_are_real,
        ]);)*
    };
    (@one $marks:tt $name:ident $store:expr; [$($case:ident $(($argument:ident))?,)*]) => {
        mod $name {
            use super::*;
            $(suites!(@case $marks $name $store; $case $($argument)?);)*
        }
    };
    (@case [$(#[$mark:meta])?] $name:ident $store:expr; $case:ident $($argument:ident)?) => {
        #[tokio::test]
        $(#[$mark])?
        async fn $case() {
            if !BEYOND.contains(&(stringify!($name), stringify!($case))) && let Some(store) = $store {
                // A store may learn its nature from its first listing.
                store.list(&List::default()).await.unwrap();
                super::$case(&*store $(, $argument(stringify!($name)))?).await;
            }
        }
    };
}
pub(crate) use suites;

/// A write with an upload id of its own.
pub(crate) fn when(condition: Condition) -> Write {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let upload_id = Some(format!("id-{}", COUNT.fetch_add(1, Ordering::Relaxed)));
    Write { condition, attributes: Attributes { upload_id, ..Attributes::default() }, parts_started: None }
}

pub(crate) fn absent() -> Write {
    when(Condition::Absent)
}

pub(crate) fn over(object: &Object) -> Write {
    when(Condition::Is(object.version.clone()))
}

pub(crate) fn bytes(content: impl AsRef<[u8]>) -> Body {
    Body::Bytes(content.as_ref().to_vec().into())
}

/// A file that goes on past the body's end.
pub(crate) fn file(content: &[u8]) -> Body {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&[content, b"beyond"].concat()).unwrap();
    Body::File { file: Arc::new(file), size: content.len() as u64 }
}

pub(crate) async fn put(store: &dyn Store, key: &str, content: impl AsRef<[u8]>, write: Write) -> Object {
    let version = store.write(key, bytes(content), &write).await.unwrap();
    let (object, _) = store.stat(key).await.unwrap();
    assert_eq!(object.version, version);
    object
}

pub(crate) async fn read_range(
    store: &dyn Store,
    object: &Object,
    range: std::ops::Range<u64>,
) -> Result<Vec<u8>> {
    let pieces: Vec<_> = store.read(&object.key, &object.version, range).await?.bytes.try_collect().await?;
    Ok(pieces.concat())
}

pub(crate) async fn content(store: &dyn Store, key: &str) -> Vec<u8> {
    let (object, _) = store.stat(key).await.unwrap();
    read_range(store, &object, 0..object.size).await.unwrap()
}

#[track_caller]
pub(crate) fn kind<T>(result: Result<T>) -> ErrorKind {
    result.err().expect("it should have failed").kind
}
