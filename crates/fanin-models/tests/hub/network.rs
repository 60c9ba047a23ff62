//! Redirects, tokens, and connections that fail.

use std::fs;

use fanin_models::hub::Hub;

use crate::server::{Fault, Redirect, Server, assert_fails, assert_holds, etag, fetch};

const FILES: &[(&str, &[u8])] = &[("a", DIGITS)];
const DIGITS: &[u8] = b"0123456789";

fn tokens(server: &Server) -> Vec<Option<String>> {
    let mut tokens: Vec<_> =
        server.state().requests.iter().map(|it| it.headers.get("authorization").cloned()).collect();
    tokens.dedup();
    tokens
}

#[tokio::test]
async fn a_redirect_on_the_same_server_keeps_the_token() {
    for is_absolute in [false, true] {
        let server = Server::with(FILES).await;
        let base = if is_absolute { &*server.url } else { "" };
        server.state().redirect = Some(Redirect::Bare(format!("{base}/moved")));
        assert_holds(fetch(&server.hub().token("secret\n"), "owner/repo", "a").await, DIGITS);
        assert_eq!(tokens(&server), [Some("Bearer secret".into())]);
    }
}

#[tokio::test]
async fn another_server_never_gets_the_token() {
    for redirect in [Redirect::Bare, Redirect::Described] {
        let (hub, storage) = (Server::with(FILES).await, Server::with(FILES).await);
        hub.state().redirect = Some(redirect(storage.url.clone()));
        storage.state().faults.push_back(Fault::DropAfter(4));
        assert_holds(fetch(&hub.hub().token("secret"), "owner/repo", "a").await, DIGITS);
        assert_eq!(tokens(&hub), [Some("Bearer secret".into())]);
        assert_eq!(tokens(&storage), [None]);
        assert_eq!(storage.ranges(), ["all", "bytes=4-"]);
    }
}

#[tokio::test]
async fn a_mirror_may_live_under_a_path() {
    let server = Server::with(FILES).await;
    let hub = server.hub().endpoint(format!("{}/mirror/", server.url));
    assert_holds(fetch(&hub, "owner/repo", "a").await, DIGITS);
    assert_eq!(server.state().requests[0].path, "/mirror/owner/repo/resolve/main/a");
}

#[tokio::test]
async fn bad_options_and_endless_redirects_are_named() {
    let server = Server::with(FILES).await;
    let fetch = async |hub: Hub| fetch(&hub, "owner/repo", "a").await;
    assert_fails(fetch(server.hub().endpoint("mirror:8080")).await, "not an http or https URL");
    assert_fails(fetch(server.hub().token("two\nlines")).await, "check HF_TOKEN");
    server.state().redirect = Some(Redirect::Bare(String::new()));
    assert_fails(server.fetch("a").await, "redirects more than 20 times");
}

#[tokio::test]
async fn a_download_resumes_for_as_long_as_it_advances() {
    let server = Server::with(FILES).await;
    server.state().faults.extend([Fault::DropAfter(3), Fault::Resize(3), Fault::DropAfter(3)]);
    assert_holds(server.fetch("a").await, DIGITS);
    assert_eq!(server.ranges(), ["all", "bytes=3-", "bytes=6-", "bytes=9-"]);
}

#[tokio::test]
async fn a_short_body_never_enters_the_cache_and_a_later_fetch_completes_it() {
    for fault in [Fault::DropAfter, Fault::Resize] {
        let server = Server::with(FILES).await;
        server.state().faults.extend([fault(4), fault(0)]);
        assert_fails(server.fetch("a").await, "cannot download a from owner/repo");
        let blobs = fs::read_dir(server.cached("blobs")).unwrap();
        let blobs: Vec<_> = blobs.map(|blob| blob.unwrap().file_name()).collect();
        assert_eq!(blobs, [format!("{}.fanin.incomplete", etag(DIGITS)).as_str()]);
        assert!(!server.cached("snapshots").exists());

        assert_holds(server.fetch("a").await, DIGITS);
        assert_eq!(server.ranges(), ["all", "bytes=4-", "bytes=4-"]);
    }
}

#[tokio::test]
async fn a_long_body_is_refused_and_forgotten() {
    let server = Server::with(FILES).await;
    server.state().faults.push_back(Fault::Resize(11));
    assert_fails(server.fetch("a").await, "more than the file's 10 bytes");
    assert_holds(server.fetch("a").await, DIGITS);
}

#[tokio::test]
async fn a_server_that_ignores_ranges_starts_over_but_not_for_ever() {
    let server = Server::with(FILES).await;
    server.state().ignores_ranges = true;
    server.state().faults.extend([Fault::DropAfter(4); 3]);
    assert_fails(server.fetch("a").await, "the connection to http://127.0.0.1");
    assert_eq!(server.ranges().len(), 2);
    assert_holds(server.fetch("a").await, DIGITS);
}

#[tokio::test]
async fn only_passing_refusals_are_tried_again() {
    let server = Server::with(FILES).await;
    let hub = server.hub().retries(2);
    server.state().faults.extend([403, 503, 429].map(Fault::Status));
    assert_fails(fetch(&hub, "owner/repo", "a").await, "answers 403 Forbidden");
    assert_holds(fetch(&hub, "owner/repo", "a").await, DIGITS);
}

#[tokio::test(start_paused = true)]
async fn a_server_that_never_answers_is_an_error() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let cache = tempfile::tempdir().unwrap();
    let hub = Hub::new(cache.path()).endpoint(format!("http://{}", silent.local_addr().unwrap()));
    assert_fails(fetch(&hub, "owner/repo", "a").await, "nothing arrived for 30s");
}

#[tokio::test]
async fn a_partial_download_with_a_hole_is_fetched_again() {
    const SHA256: &str = "84d89877f0d4041efb6bf91a16f0248f2fd573e6af05c19f96bedb9f882f7882";
    for (left, ranges) in [(b"0123", &["bytes=4-"][..]), (b"0..3", &["bytes=4-", "all"])] {
        let server = Server::with(&[("a", b"0123456789")]).await;
        server.state().etag = Some(SHA256);
        fs::create_dir_all(server.cached("blobs")).unwrap();
        fs::write(server.cached(&format!("blobs/{SHA256}.fanin.incomplete")), left).unwrap();
        assert_holds(server.fetch("a").await, b"0123456789");
        assert_eq!(server.ranges(), ranges);
    }
}
