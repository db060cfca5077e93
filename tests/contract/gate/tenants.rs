//! Tests tenant isolation by calling every RPC in the proto descriptor as another tenant, who knows every id.
//!
//! Each request is built from the names of its fields, so a new RPC is tested automatically.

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

/// The RPCs that name no existing resource, because they create one or list what the caller may see. They
/// must succeed. Every other RPC must fail with `NotFound`, unless it is only for admins.
const RPCS_WITHOUT_TARGET: &str = "CreateRun GetHost ListApprovals ListMcpServers ListProfiles ListRuns ListSnapshots ReadAudit RelayMcp StartMcpSession WatchApprovals";
const ADMIN_RPCS: &str = "BuildImage DeleteImage ExportImage GetImage ImportImage InstallMcpServer ListImages PinMcpServer PruneImages PullImage PurgeMcpServer ReloadConfig SetDraining UnpinMcpServer VerifyAudit";
/// The RPCs that act on the caller's own login. They must refuse the test's server, which is not a remote
/// one.
const LOGIN_RPCS: &str = "LoginMcpServer LogoutMcpServer";
const KEY: &str = "the-same-key";

/// A gRPC codec that passes encoded messages through unchanged.
#[derive(Clone)]
struct RawCodec;

impl Codec for RawCodec {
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

impl Encoder for RawCodec {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, buffer: &mut EncodeBuf) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for RawCodec {
    type Item = Vec<u8>;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf) -> Result<Option<Vec<u8>>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining()).into()))
    }
}

/// Builds a request for any RPC from its descriptor, and sends it.
struct RpcCaller {
    /// The descriptor of each message type, by its full name.
    messages: HashMap<String, DescriptorProto>,
    /// The value to put in each string field, by the name of the field.
    string_values: HashMap<&'static str, String>,
}

impl RpcCaller {
    /// Registers these message types and the types that are nested in them.
    fn register_types(&mut self, scope: &str, messages: &[DescriptorProto]) {
        for message in messages {
            let name = format!("{scope}.{}", message.name());
            self.register_types(&name, &message.nested_type);
            self.messages.insert(name, message.clone());
        }
    }

    /// Encodes a message with a value in each field that this test knows. Only one field of a oneof is set.
    fn build(&self, type_name: &str) -> Vec<u8> {
        let (mut message, mut filled_oneofs) = (Vec::new(), Vec::new());
        for field in &self.messages[type_name].field {
            let (name, tag, before) = (field.name(), field.number() as u32, message.len());
            assert!(
                !name.ends_with("_id") || name == "trace_id" || self.string_values.contains_key(name),
                "teach this test {type_name}.{name}"
            );
            match (name, self.string_values.get(name)) {
                _ if field.oneof_index.is_some_and(|oneof| filled_oneofs.contains(&oneof)) => {}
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
            filled_oneofs.extend(field.oneof_index.filter(|_| message.len() > before));
        }
        message
    }

    /// Calls an RPC and returns all of its responses as text. A stream that never ends is read until it has
    /// been silent for a while.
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
            grpc.streaming(Request::new(request), path.parse().unwrap(), RawCodec).await?.into_inner(),
            Vec::new(),
        );
        let idle_timeout = scaled_secs(if method.name().starts_with("Watch") { 1 } else { 60 });
        while let Some(response) =
            tokio::time::timeout(idle_timeout, responses.message()).await.unwrap_or(Ok(None))?
        {
            all.extend(response);
        }
        Ok(String::from_utf8_lossy(&all).into())
    }
}

#[tokio::test]
async fn no_rpc_reveals_another_tenants_data_or_answers_an_unidentified_caller() {
    let (authority, kit) = (Authority::start(), McpKit::create());
    let daemon = Daemon::with_config(
        &[policy_config(&kit, EXAMPLE_POLICY), authority.config(), payments_config(&kit, "")].concat(),
    );
    let owner = authority.client_for("first-tenant", "alice", "");
    let (run, session) = (
        owner.create(Default::default()).await.unwrap(),
        owner.start_session(launch_by_name("payments")).await.unwrap(),
    );
    let call_id = run.start(argv(&["sleep", "3000"])).await;
    let approval_id = assert_needs_approval(session.call("refund", r#"{"amount":500}"#).await);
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
    let private_values: Vec<_> =
        ids.iter().map(|(_, id)| &id[..]).chain(["first-tenant", &keyed_call]).collect();
    let field_values = [
        ("argv", "true"),
        ("path", "."),
        ("new_path", "renamed"),
        ("context_id", "default-python"),
        ("server", "payments"),
        ("tool", "count"),
        ("name", "A"),
        ("value", "a"),
        ("idempotency_key", KEY),
        ("tenant", "first-tenant"),
        ("owner", "first-tenant/alice"),
    ];
    let mut rpc_caller = RpcCaller {
        messages: HashMap::new(),
        string_values: field_values
            .map(|(name, text)| (name, text.into()))
            .into_iter()
            .chain(ids.clone())
            .collect(),
    };
    let files = FileDescriptorSet::decode(sandboxd_proto::DESCRIPTORS).unwrap().file;
    files
        .iter()
        .for_each(|file| rpc_caller.register_types(&format!(".{}", file.package()), &file.message_type));

    let mut rpc_count = 0;
    for (service, method) in files
        .iter()
        .flat_map(|file| &file.service)
        .flat_map(|service| service.method.iter().map(move |method| (service, method)))
    {
        let (service, name) = (format!("sandboxd.v1.{}", service.name()), method.name());
        assert_refused(
            rpc_caller.call(&authority.client(None), &service, method).await,
            Code::Unauthenticated,
            "UNKNOWN_CALLER",
        );
        // The caller has the owner's user name, and a scope that would show the resource within one tenant.
        // Each RPC uses a new tenant, so that the idempotency key is still unused.
        let other = authority.client_for(
            &format!("other-{rpc_count}"),
            "alice",
            if service.contains("Audit") { "audit" } else { "approve" },
        );
        let is_in = |list: &str| list.split(' ').any(|listed| listed == name);
        match rpc_caller.call(&other, &service, method).await {
            Ok(answer) => assert!(
                is_in(RPCS_WITHOUT_TARGET) && !private_values.iter().any(|secret| answer.contains(secret)),
                "{name}: {answer}"
            ),
            Err(status) => {
                let expected = match (is_in(ADMIN_RPCS), is_in(LOGIN_RPCS)) {
                    (true, _) => Code::PermissionDenied,
                    (_, true) => Code::InvalidArgument,
                    _ => Code::NotFound,
                };
                assert!(
                    !is_in(RPCS_WITHOUT_TARGET)
                        && status.code() == expected
                        && !status.message().contains("first-tenant"),
                    "{name}: {status}"
                );
            }
        }
        rpc_count += 1;
    }
    assert!(rpc_count >= 73, "{rpc_count}");

    assert!(run.calls().await[0].result.is_none() && session.text("count", "").await == "0");
    let [colleague, auditor] = ["", "audit"].map(|scope| authority.client_for("first-tenant", "bob", scope));
    assert!(colleague.audit_records("").await.is_empty() && colleague.list().await.is_empty());
    assert_eq!(auditor.audit_records("create_run").await, owner.audit_records("create_run").await);
    assert_eq!(outcomes(&owner.audit_records("create_run").await), ["started", "succeeded"].repeat(2));
    assert_audit_chain_intact(&daemon);
}
