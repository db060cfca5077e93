//! Runs the payloads in `volumes`, in a jail that shares a volume with another jail. The control gets an
//! ordinary folder of the host, with the same content.

use std::process;

use sandboxd_tests::images::assert_success;
use sandboxd_tests::*;

use crate::payload::Payload;

/// The script with which the other jail's root fills the volume.
const PLANT: &str =
    "cd $VOLUME; chmod 777 .; install -o 4242 -m 4755 /usr/bin/id setuid-id; test -u setuid-id";

pub async fn check(payload: &Payload) {
    let (daemon, header) = (Daemon::start(), &payload.header);
    let request = CreateRunRequest {
        backend: Backend::Jail.into(),
        volumes: vec![Volume { name: "shared".into(), target: "/shared".into(), ..Default::default() }],
        defaults: Some(CallDefaults {
            env: [("VOLUME".into(), "/shared".into())].into(),
            ..Default::default()
        }),
        ..Default::default()
    };
    daemon.client().create(request.clone()).await.unwrap().sh_as("root", PLANT).await;
    let run = daemon.client().create(request).await.unwrap();
    for user in ["sandbox", "root"] {
        let command = Command { user: user.into(), ..argv(&["python3", "-c", &payload.source]) };
        assert_eq!(run.exec(command).await.success(), header.confined, "as {user}");
    }

    let dir = scratch_dir();
    let mut control = process::Command::new("sh");
    control.args(["-ec", &format!("{PLANT}; python3 -c \"$0\""), &payload.source]).env("VOLUME", dir.path());
    assert_eq!(assert_success(control.output().unwrap()), header.unconfined, "unconfined");
}
