//! Commits, and the cache that Python shares.

use std::fs;

use futures::future::join_all;

use crate::server::{Server, assert_fails, assert_holds, commit, etag, fetch};

#[tokio::test]
async fn a_file_is_cached_as_python_would_and_then_used_without_asking() {
    let server = Server::with(&[("sub/a #1.txt", b"one"), ("empty", b"")]).await;
    let path = server.fetch("sub/a #1.txt").await.unwrap();
    assert_eq!(path, server.cached(&format!("snapshots/{}/sub/a #1.txt", commit(1))));
    assert_eq!(fs::read_to_string(server.cached("refs/main")).unwrap(), commit(1));
    #[cfg(unix)]
    assert_eq!(fs::read_link(&path).unwrap(), format!("../../../blobs/{}", etag(b"one")));
    assert_holds(server.fetch("empty").await, b"");

    server.state().requests.clear();
    assert_holds(server.fetch("sub/a #1.txt").await, b"one");
    assert!(server.state().requests.is_empty());
}

#[tokio::test]
async fn offline_uses_the_cache_and_asks_nothing() {
    let server = Server::with(&[("a", b"one"), ("b", b"two")]).await;
    server.fetch("a").await.unwrap();
    server.state().requests.clear();
    let offline = server.hub().offline(true);
    assert_holds(fetch(&offline, "owner/repo", "a").await, b"one");
    let error = fetch(&offline, "owner/repo", "b").await.unwrap_err();
    assert!(error.starts_with("cannot download b from owner/repo"), "{error}");
    assert!(error.ends_with("downloads are off (HF_HUB_OFFLINE)"), "{error}");
    assert!(server.state().requests.is_empty());
}

#[tokio::test]
async fn a_revision_is_a_branch_or_a_commit() {
    let server = Server::with(&[("a", b"one")]).await;
    server.push("refs/pr/7", 2, &[("a", b"two")]);
    server.push("team/next", 3, &[("a", b"three")]);
    for (revision, content) in
        [("main", "one"), ("refs/pr/7", "two"), ("team%2Fnext", "three"), (&commit(2), "two")]
    {
        let name = format!("owner/repo@{revision}");
        assert_holds(fetch(&server.hub(), &name, "a").await, content.as_bytes());
    }
    assert_eq!(fs::read_to_string(server.cached("refs/refs/pr/7")).unwrap(), commit(2));
    assert_fails(fetch(&server.hub(), "owner/repo@v9", "a").await, r#"no revision "v9""#);
    assert_fails(fetch(&server.hub(), "owner/other", "a").await, "check the repository's name");
}

#[tokio::test]
async fn all_files_come_from_one_commit_though_the_branch_moves() {
    let server = Server::with(&[("a", b"old a"), ("b", b"old b")]).await;
    server.fetch("a").await.unwrap();
    server.push("main", 2, &[("a", b"new a"), ("b", b"new b"), ("c", b"new c")]);
    assert_holds(server.fetch("b").await, b"old b");

    let error = server.fetch("c").await.unwrap_err();
    let (_, advised) = error.split_once("to use the latest commit of main, delete ").unwrap();
    fs::remove_file(advised).unwrap();
    let mut repository = server.hub().repository("owner/repo").unwrap();
    assert_eq!(fs::read(repository.fetch("a").await.unwrap()).unwrap(), b"new a");
    assert_eq!(repository.commit(), Some(&*commit(2)));
}

#[tokio::test]
async fn fetches_at_the_same_time_share_one_download() {
    let server = Server::with(&[("a", b"one")]).await;
    for fetched in join_all([(); 4].map(|()| server.fetch("a"))).await {
        assert_holds(fetched, b"one");
    }
    assert_eq!(server.ranges(), ["all"]);
}

#[tokio::test]
async fn a_blob_that_python_is_writing_is_left_to_it() {
    let server = Server::with(&[("a", b"one")]).await;
    let locks = server.cache.path().join(".locks/models--owner--repo");
    fs::create_dir_all(&locks).unwrap();
    let lock = fs::File::create(locks.join(format!("{}.lock", etag(b"one")))).unwrap();
    lock.lock().unwrap();
    let python = async {
        while !server.cached("refs/main").exists() {
            tokio::task::yield_now().await;
        }
        fs::create_dir_all(server.cached("blobs")).unwrap();
        fs::write(server.cached(&format!("blobs/{}", etag(b"one"))), "one").unwrap();
        drop(lock);
    };
    assert_holds(tokio::join!(server.fetch("a"), python).0, b"one");
    assert!(server.ranges().is_empty());
}

#[tokio::test]
async fn what_others_left_broken_is_replaced() {
    let server = Server::with(&[("a", b"whole")]).await;
    for (path, content) in [("refs/main".into(), ""), (format!("blobs/{}", etag(b"whole")), "wh")] {
        fs::create_dir_all(server.cached(&path).parent().unwrap()).unwrap();
        fs::write(server.cached(&path), content).unwrap();
    }
    assert_holds(server.fetch("a").await, b"whole");
    fs::remove_dir_all(server.cached("blobs")).unwrap();
    assert_holds(server.fetch("a").await, b"whole");
}

#[tokio::test]
async fn no_name_can_leave_the_cache() {
    let server = Server::with(&[("a", b"one")]).await;
    for file in ["../a", "/a", "sub\\..\\..\\a"] {
        assert_fails(server.fetch(file).await, "a part of its name is empty, `.` or `..`");
    }
    for repository in ["../repo", "a--b/repo", "a/b/c", "owner/repo@", "owner/repo@..%2F..%2Fa"] {
        assert_fails(fetch(&server.hub(), repository, "a").await, "expected OWNER/REPO");
    }
    assert!(server.state().requests.is_empty());
    server.state().etag = Some("../../a");
    assert_fails(server.fetch("a").await, "no usable X-Repo-Commit and ETag");
}
