//! Walks every RPC in the descriptor as another tenant, who knows every id. Requests are built from the names of
//! their fields, so an RPC that is added later is walked too.

use std::collections::HashMap;

use bytes::{Buf, BufMut};
use futures_util::stream;
use prost::Message;
use prost::encoding::{bytes as bytes_field, int64};
use prost_types::{DescriptorProto, FileDescriptorSet, MethodDescriptorProto};
use sandboxd_tests::mcp::*;
use sandboxd_tests::remote::*;
use sandboxd_tests::*;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::{Code, Request, Status};

use super::*;

/// These act on nothing that exists, or list what the caller may see. Any other RPC must find nothing.
const NAMING_NOTHING: &str = "CreateRun GetHost ListApprovals ListMcpServers ListProfiles ListRuns ListSnapshots ReadAudit RelayMcp StartMcpSession WatchApprovals";
const FOR_ADMINS: &str = "DeleteImage GetImage ImportImage InstallMcpServer ListImages PinMcpServer PruneImages PullImage ReloadConfig SetDraining VerifyAudit";
const KEY: &str = "the-same-key";

#[derive(Clone)]
struct Raw;

impl Codec for Raw {
    type Encode = Vec<u8>;
    type Decode = Vec<u8>;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, buffer: &mut EncodeBuf) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf) -> Result<Option<Vec<u8>>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining()).into()))
    }
}

struct Walker {
    messages: HashMap<String, DescriptorProto>,
    /// By the name of the field that takes each.
    texts: HashMap<&'static str, String>,
}

impl Walker {
    fn learn(&mut self, scope: &str, messages: &[DescriptorProto]) {
        for message in messages {
            let name = format!("{scope}.{}", message.name());
            self.learn(&name, &message.nested_type);
            self.messages.insert(name, message.clone());
        }
    }

    fn build(&self, type_name: &str) -> Vec<u8> {
        let (mut message, mut chosen) = (Vec::new(), Vec::new());
        for field in &self.messages[type_name].field {
            let (name, tag, before) = (field.name(), field.number() as u32, message.len());
            assert!(
                !name.ends_with("_id") || name == "trace_id" || self.texts.contains_key(name),
                "teach this test {type_name}.{name}"
            );
            match (name, self.texts.get(name)) {
                _ if field.oneof_index.is_some_and(|oneof| chosen.contains(&oneof)) => {}
                (_, Some(text)) => bytes_field::encode(tag, &text.clone().into_bytes(), &mut message),
                ("command" | "launch" | "location" | "open" | "size" | "start", _)
                    if !field.type_name().is_empty() =>
                {
                    bytes_field::encode(tag, &self.build(field.type_name()), &mut message)
                }
                ("columns" | "port" | "rows" | "signal" | "state", _) => int64::encode(tag, &2, &mut message),
                ("show_all" | "show_ended", _) => int64::encode(tag, &1, &mut message),
                _ => {}
            }
            chosen.extend(field.oneof_index.filter(|_| message.len() > before));
        }
        message
    }

    /// All that comes back. A stream that has no end is read for a while.
    async fn call(
        &self,
        client: &Client,
        service: &str,
        method: &MethodDescriptorProto,
    ) -> Result<String, Status> {
        let mut grpc = tonic::client::Grpc::new(client.0.clone());
        grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
        let (request, path) =
            (stream::iter([self.build(method.input_type())]), format!("/{service}/{}", method.name()));
        let (mut responses, mut all) = (
            grpc.streaming(Request::new(request), path.parse().unwrap(), Raw).await?.into_inner(),
            Vec::new(),
        );
        let patience = ample(if method.name().starts_with("Watch") { 1 } else { 60 });
        while let Some(response) =
            tokio::time::timeout(patience, responses.message()).await.unwrap_or(Ok(None))?
        {
            all.extend(response);
        }
        Ok(String::from_utf8_lossy(&all).into())
    }
}

#[tokio::test]
async fn no_rpc_shows_a_tenant_anything_of_anothers_and_none_answers_a_stranger() {
    let (authority, kit) = (Authority::start(), Kit::write());
    let daemon =
        Daemon::with_config(&[policy(&kit, EXAMPLE_POLICY), authority.config(), payments(&kit, "")].concat());
    let owner = authority.client_of("first-tenant", "alice", "");
    let (run, session) = (
        owner.create(Default::default()).await.unwrap(),
        owner.start_session(named("payments")).await.unwrap(),
    );
    let call_id = run.start(argv(&["sleep", "3000"])).await;
    let approval_id = held(session.call("refund", r#"{"amount":500}"#).await);
    let start = StartCallRequest {
        run_id: run.id.clone(),
        command: Some(argv(&["true"])),
        idempotency_key: KEY.into(),
        ..Default::default()
    };
    let keyed_call = owner.calls().start_call(start).await.unwrap().into_inner().call.unwrap().id;

    let small = Caps { memory_bytes: Some(64 * MIB), ..Default::default() };
    owner
        .create(CreateRunRequest { caps: Some(small), ..Default::default() })
        .await
        .unwrap()
        .snapshot("A")
        .await
        .unwrap();

    let ids = [
        ("run_id", run.id.clone()),
        ("call_id", call_id),
        ("session_id", session.session.id.clone()),
        ("approval_id", approval_id),
    ];
    let secrets: Vec<_> = ids.iter().map(|(_, id)| &id[..]).chain(["first-tenant", &keyed_call]).collect();
    let words = [
        ("argv", "true"),
        ("path", "."),
        ("server", "payments"),
        ("tool", "count"),
        ("name", "A"),
        ("value", "a"),
        ("idempotency_key", KEY),
        ("tenant", "first-tenant"),
        ("owner", "first-tenant/alice"),
    ];
    let mut walker = Walker {
        messages: HashMap::new(),
        texts: words.map(|(name, text)| (name, text.into())).into_iter().chain(ids.clone()).collect(),
    };
    let files = FileDescriptorSet::decode(sandboxd_proto::DESCRIPTORS).unwrap().file;
    files.iter().for_each(|file| walker.learn(&format!(".{}", file.package()), &file.message_type));

    let mut walked = 0;
    for (service, method) in files
        .iter()
        .flat_map(|file| &file.service)
        .flat_map(|service| service.method.iter().map(move |method| (service, method)))
    {
        let (service, name) = (format!("sandboxd.v1.{}", service.name()), method.name());
        refused(
            walker.call(&authority.client(None), &service, method).await,
            Code::Unauthenticated,
            "UNKNOWN_CALLER",
        );
        // The same user's name and the scope that would show it, in a tenant that has used no key.
        let other = authority.client_of(
            &format!("other-{walked}"),
            "alice",
            if service.contains("Audit") { "audit" } else { "approve" },
        );
        let is_in = |list: &str| list.split(' ').any(|listed| listed == name);
        match walker.call(&other, &service, method).await {
            Ok(answer) => assert!(
                is_in(NAMING_NOTHING) && !secrets.iter().any(|secret| answer.contains(secret)),
                "{name}: {answer}"
            ),
            Err(status) => {
                let expected = if is_in(FOR_ADMINS) { Code::PermissionDenied } else { Code::NotFound };
                assert!(
                    !is_in(NAMING_NOTHING)
                        && status.code() == expected
                        && !status.message().contains("first-tenant"),
                    "{name}: {status}"
                );
            }
        }
        walked += 1;
    }
    assert!(walked >= 57, "{walked}");

    assert!(run.calls().await[0].result.is_none() && session.text("count", "").await == "0");
    let [colleague, auditor] = ["", "audit"].map(|scope| authority.client_of("first-tenant", "bob", scope));
    assert!(colleague.records("").await.is_empty() && colleague.list().await.is_empty());
    assert_eq!(auditor.records("create_run").await, owner.records("create_run").await);
    assert_eq!(outcomes(&owner.records("create_run").await), ["started", "succeeded"].repeat(2));
    assert_chain_holds(&daemon);
}
