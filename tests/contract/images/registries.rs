//! Tests of pulls from registries that are busy, have mirrors, or redirect. `faults.py` has the mock servers.

use std::fs;

use sandboxd_tests::images::*;
use sandboxd_tests::*;
use serde_json::{Value, json};
use tonic::Code;

const NAME: &str = "127.0.0.1:5000/team/tools:latest";
/// The `Authorization` headers for the logins `alice:x` and `mirror:x`.
const REGISTRY_LOGIN: &str = "Basic YWxpY2U6eA==";
const MIRROR_LOGIN: &str = "Basic bWlycm9yOng=";

/// Starts the mock servers, which give each of the answers in `faults` once.
fn serve(faults: Value) -> (ImageWorkspace, RegistryProcess) {
    let workspace = ImageWorkspace::create();
    fs::write(workspace.path("faults.py"), include_str!("faults.py")).unwrap();
    fs::write(workspace.path("faults"), faults.to_string()).unwrap();
    fs::write(workspace.path("password"), "x").unwrap();
    let (registry, _) = workspace.mock_registry("__import__('faults').install(image(layer(file('a'))))");
    (workspace, registry)
}

/// Returns the requests whose port and path contain `text`.
fn requests_to(workspace: &ImageWorkspace, text: &str) -> Vec<Value> {
    let log = fs::read_to_string(workspace.path("details")).unwrap();
    let requests = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    requests.filter(|request| request["at"].as_str().unwrap().contains(text)).collect()
}

fn login_table(workspace: &ImageWorkspace, port: u16, user: &str) -> String {
    format!(
        "[registries.'127.0.0.1:{port}']\nusername = '{user}'\npassword_file = {:?}\n",
        workspace.path("password")
    )
}

#[test]
fn a_token_service_that_refuses_the_types_of_manifests_gives_its_token() {
    let (workspace, _registry) = serve(json!([]));
    Daemon::start().image(&["pull", NAME]);
    assert_eq!(requests_to(&workspace, "5001/").len(), 1);
}

#[test]
fn each_request_is_repeated_when_the_registry_is_busy_and_no_sooner_than_it_asks() {
    let (workspace, _registry) = serve(json!([
        {"at": "/manifests/", "status": 429, "headers": {"Retry-After": 1}},
        {"at": "5001/", "status": 503},
        {"at": "5002/", "status": 429, "headers": {"Retry-After": "soon"}},
        {"at": "/blobs/", "status": 502},
    ]));
    Daemon::start().image(&["pull", NAME]);
    assert_eq!(fs::read_to_string(workspace.path("faults")).unwrap(), "[]");
    let requests = requests_to(&workspace, "/manifests/");
    assert!(requests[1]["time"].as_f64().unwrap() - requests[0]["time"].as_f64().unwrap() >= 1.0);
}

#[tokio::test]
async fn a_delay_beyond_the_time_limit_is_passed_on_to_the_caller() {
    let (workspace, _registry) =
        serve(json!([{"at": "5000/", "status": 429, "headers": {"Retry-After": 21600}}]));
    let daemon = Daemon::start();
    let created = daemon.client().create(request_for_image(NAME)).await;
    let status = assert_refused(created, Code::Unavailable, "REGISTRY_UNAVAILABLE");
    assert!(status.message().contains("429"), "{status}");
    assert_eq!((retry_delay(&status).unwrap().as_secs(), requests_to(&workspace, "").len()), (21600, 1));
}

#[test]
fn mirrors_are_asked_in_order_before_the_registry_and_get_only_their_own_logins() {
    let (workspace, _registry) = serve(json!([{"at": "5004/v2/cache/team/tools/blobs/", "status": 404}]));
    // Nothing listens on port 5009, and the mirror on port 5003 has no login.
    let mirrors = "mirrors = ['127.0.0.1:5009', '127.0.0.1:5003', '127.0.0.1:5004/cache']\n";
    let tables =
        [login_table(&workspace, 5000, "alice"), mirrors.into(), login_table(&workspace, 5004, "mirror")];
    let daemon = Daemon::with_config(&tables.concat());
    daemon.image(&["pull", NAME]);
    assert_eq!(daemon.image(&["ls", "-q"]), NAME);

    let first = &requests_to(&workspace, "")[0];
    assert_eq!(first["at"], "5003/v2/team/tools/manifests/latest?ns=127.0.0.1%3A5000");
    // The registry has served only the one blob that the mirror lacked.
    assert!(requests_to(&workspace, "5000/v2/team/tools/manifests").is_empty());
    assert_eq!(requests_to(&workspace, "5002/").len(), 1);
    for (port, login) in
        [("5001/", json!(REGISTRY_LOGIN)), ("5003/", Value::Null), ("5004/", json!(MIRROR_LOGIN))]
    {
        let requests = requests_to(&workspace, port);
        assert!(requests.iter().all(|request| request["login"].is_null() || request["login"] == login));
        assert_eq!(requests.last().unwrap()["login"], login);
    }
}

#[test]
fn a_server_to_which_the_registry_redirects_cannot_ask_for_the_login() {
    for challenge in [r#"Bearer realm="http://127.0.0.1:5004/""#, r#"Basic realm="a""#] {
        let (workspace, _registry) = serve(json!([
            {"at": "/blobs/", "status": 307, "headers": {"Location": "http://127.0.0.1:5003/"}},
            {"at": "5003/", "status": 401, "headers": {"WWW-Authenticate": challenge}},
        ]));
        let daemon = Daemon::with_config(&login_table(&workspace, 5000, "alice"));
        let error = daemon.image_error(&["pull", NAME]);
        assert!(error.contains("another server, which gets no login"), "{error}");
        let logins =
            Vec::from_iter(requests_to(&workspace, "5003/").into_iter().map(|one| one["login"].clone()));
        assert_eq!((logins, requests_to(&workspace, "5004/")), (vec![Value::Null], vec![]));
    }
}
