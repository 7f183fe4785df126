//! The interface, on the embedded store. `tests/e2e/store` covers Redis.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::embedded::{EmbeddedStore, MAX_BUCKET_ENTRY_COUNT};
use super::entry::EntryName;
use super::{Commit, Store, StoreError, StoreLocation, read_system_time};

const HOUR: Duration = Duration::from_hours(1);

fn compute_backoff(_attempt_count: u32) -> Duration {
    Duration::from_millis(1)
}

fn create_location(directory: &Path) -> StoreLocation {
    StoreLocation::Embedded { state_directory: directory.into(), namespace: 0 }
}

async fn open_store(directory: &Path) -> Store {
    let store = Store::new(create_location(directory), rand::random());
    store.connect(read_system_time).await.unwrap();
    store
}

async fn read_entry(store: &Store, account_id: u64) -> Option<Vec<u8>> {
    store.lock_entry(account_id, compute_backoff).await.unwrap().1
}

async fn write_entry(store: &Store, account_id: u64, content: &[u8]) {
    let (lock, _) = store.lock_entry(account_id, compute_backoff).await.unwrap();
    assert_eq!(store.commit_entry(lock, content.into(), HOUR).await.unwrap(), Commit::Written);
}

fn list_paths(directory: &Path) -> Vec<PathBuf> {
    let children = fs::read_dir(directory).into_iter().flatten().map(|file| file.unwrap().path());
    children.flat_map(|path| [list_paths(&path), vec![path]].concat()).collect()
}

#[tokio::test]
async fn instances_that_start_together_share_keys_and_lose_no_update() {
    let directory = tempfile::tempdir().unwrap();
    let stores = futures_util::future::join_all((0..8).map(|_| open_store(directory.path()))).await;
    futures_util::future::join_all(stores.iter().map(async |store| {
        assert_eq!(store.get_hash_key().hash(["x"]), stores[0].get_hash_key().hash(["x"]));
        let (lock, content) = store.lock_entry(1, compute_backoff).await.unwrap();
        let content = [content.unwrap_or_default(), vec![0]].concat();
        assert_eq!(store.commit_entry(lock, content, HOUR).await.unwrap(), Commit::Written);
    }))
    .await;
    assert_eq!(read_entry(&stores[0], 1).await, Some(vec![0; 8]));
}

#[cfg(unix)]
#[tokio::test]
async fn files_are_private_and_encrypted() {
    use std::os::unix::fs::PermissionsExt;
    let directory = tempfile::tempdir().unwrap();
    write_entry(&open_store(directory.path()).await, 1, b"plaintext").await;
    for path in list_paths(directory.path()) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
        let content = fs::read(&path).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&content).contains("plaintext"), "{path:?}");
    }
}

#[tokio::test]
async fn damaged_files_are_replaced() {
    let directory = tempfile::tempdir().unwrap();
    let first = open_store(directory.path()).await;
    write_entry(&first, 1, b"old").await;
    for path in list_paths(directory.path()).iter().filter(|path| path.is_file()) {
        fs::write(path, "damaged").unwrap();
    }
    assert_eq!(read_entry(&first, 1).await, None);
    let second = open_store(directory.path()).await;
    write_entry(&second, 1, b"new").await;
    assert_eq!(read_entry(&second, 1).await.unwrap(), b"new");
}

#[tokio::test]
async fn older_keys_are_restored_after_data_loss() {
    let directory = tempfile::tempdir().unwrap();
    let older = open_store(directory.path()).await;
    let expected_hash = older.get_hash_key().hash(["x"]);
    fs::remove_dir_all(directory.path()).unwrap();
    let newer = open_store(directory.path()).await;
    for store in [&newer, &older, &newer] {
        store.send_heartbeat(read_system_time).await.unwrap();
    }
    assert_eq!(newer.get_hash_key().hash(["x"]), expected_hash);
    write_entry(&older, 1, b"shared").await;
    assert_eq!(read_entry(&newer, 1).await.unwrap(), b"shared");
}

#[tokio::test]
async fn unusable_directory_is_a_transient_error() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let store = Store::new(create_location(file.path()), 1);
    assert!(!store.connect(read_system_time).await.unwrap_err().is_configuration_error());
}

#[tokio::test]
async fn lock_of_a_stopped_instance_times_out_and_is_released_with_its_file() {
    let directory = tempfile::tempdir().unwrap();
    let (holder, waiter) = (open_store(directory.path()).await, open_store(directory.path()).await);
    let lock = holder.lock_entry(1, compute_backoff).await.unwrap();
    let result = waiter.lock_entry(1, |_| Duration::from_millis(250)).await;
    assert!(matches!(result, Err(StoreError::Timeout(_))));
    drop(lock);
    write_entry(&waiter, 1, b"unlocked").await;
}

#[tokio::test]
async fn full_bucket_evicts_the_entry_that_expires_first() {
    let directory = tempfile::tempdir().unwrap();
    let store = EmbeddedStore::new(directory.path());
    // Small hashes are all in the first bucket.
    for hash in 0..2 * MAX_BUCKET_ENTRY_COUNT as u64 {
        let (lock, _) = store.try_lock_entry(EntryName::Account(hash)).await.unwrap().unwrap();
        let ttl = if hash == 0 { 24 * HOUR } else { HOUR };
        assert_eq!(lock.commit(vec![1], ttl).await.unwrap(), Commit::Written);
    }
    assert_eq!(list_paths(&store.get_directory().join("00")).len(), MAX_BUCKET_ENTRY_COUNT + 1);
    assert_eq!(store.try_lock_entry(EntryName::Account(0)).await.unwrap().unwrap().1, [1]);
}

#[tokio::test]
async fn expired_entries_are_deleted_before_their_bucket_doubles() {
    let directory = tempfile::tempdir().unwrap();
    let store = EmbeddedStore::new(directory.path());
    for hash in 0..100 {
        let (lock, _) = store.try_lock_entry(EntryName::Account(hash)).await.unwrap().unwrap();
        let ttl = if hash < 5 { HOUR } else { Duration::ZERO };
        assert_eq!(lock.commit(vec![1], ttl).await.unwrap(), Commit::Written);
        assert!(list_paths(&store.get_directory().join("00")).len() <= 2 * 5);
    }
}

#[tokio::test]
async fn reset_reaches_other_instances_for_the_named_host_only() {
    let directory = tempfile::tempdir().unwrap();
    let (sender, receiver) =
        (open_store(directory.path()).await, open_store(directory.path()).await);
    let get_sequences = async || {
        receiver.send_heartbeat(read_system_time).await.unwrap();
        ["a.example", "b.example"].map(|host| receiver.get_reset_sequence(host))
    };
    sender.request_reset(Some("a.example")).await.unwrap();
    let [first, second] = get_sequences().await;
    assert!(first > 0 && second == 0);
    sender.request_reset(None).await.unwrap();
    assert!(get_sequences().await.iter().all(|&sequence| sequence > first));
}
