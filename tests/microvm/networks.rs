//! Tests of a private network whose members have different backends.

use sandboxd_tests::members::*;
use sandboxd_tests::*;

#[tokio::test]
async fn a_jail_and_a_microvm_reach_each_other() {
    isolate_network();
    let daemon = crate::daemon("");
    let request = CreateRunRequest { backend: Backend::Jail.into(), ..request_joining(&["app jail"]) };
    let jail = daemon.client().create_member(request).await;
    let microvm = daemon.client().create_member(request_joining(&["app microvm"])).await;
    for (client, server, name) in [(&jail, &microvm, "microvm"), (&microvm, &jail, "jail")] {
        server.serve(&["7000"]).await;
        let answer = format!("{} {}", server.id, client.address_on("app").await);
        let requests = ["tcp(HOST)", "udp(HOST, message=bytes(60000))", "tcp(HOST, 7001)", "udp(HOST, 7001)"]
            .map(|request| request.replace("HOST", &format!("'{name}'")));
        let answers = client.evaluate(&requests.each_ref().map(String::as_str)).await;
        assert_eq!(answers, [&answer, &answer, "ECONNREFUSED", "ECONNREFUSED"], "to the {name}");
    }
}
