//! Helpers for tests of private networks. `server.py` is the server that members run, and `client.py` adds
//! its clients to those of the mock internet's `net.py`.

use crate::internet::NET_PY;
use crate::{Client, CreateRunRequest, NetworkMembership, TestRun, argv};

pub const SERVER_PY: &str = include_str!("server.py");
const CLIENT_PY: &str = include_str!("client.py");

/// Returns the source of `net.py` with `client.py` appended.
pub fn net_py() -> String {
    format!("{NET_PY}\n{CLIENT_PY}")
}

/// Returns a request for a Run that joins networks. Each item is a network's name, followed by the Run's
/// aliases on it, separated by spaces.
pub fn request_joining(networks: &[&str]) -> CreateRunRequest {
    let membership = |item: &&str| {
        let mut words = item.split(' ').map(String::from);
        NetworkMembership { name: words.next().unwrap(), aliases: words.collect(), ..Default::default() }
    };
    CreateRunRequest { networks: networks.iter().map(membership).collect(), ..Default::default() }
}

impl Client {
    /// Creates a Run, and copies [`net_py`] into it.
    pub async fn create_member(&self, request: CreateRunRequest) -> TestRun {
        let run = self.create(request).await.unwrap();
        run.write("net.py", net_py()).await.unwrap();
        run
    }
}

impl TestRun {
    /// Starts `server.py` with these arguments, and waits until it listens.
    pub async fn serve(&self, ports: &[&str]) {
        let call = self.start(argv(&[&["python3", "-c", SERVER_PY], ports].concat())).await;
        self.attach(&call, 0).await.read_until("listening").await;
    }

    /// Returns the Run's address on `network`.
    pub async fn address_on(&self, network: &str) -> String {
        let memberships = self.get().await.unwrap().networks;
        memberships.into_iter().find(|membership| membership.name == network).unwrap().address
    }

    /// Evaluates each Python expression in the Run, and returns its value or the network error that it raised.
    pub async fn evaluate(&self, expressions: &[&str]) -> Vec<String> {
        let lines = expressions.iter().map(|text| format!("print(result_or_error(lambda: {text}))\n"));
        let output = self.exec_net_program(&lines.collect::<String>()).await.success();
        output.lines().map(String::from).collect()
    }
}
