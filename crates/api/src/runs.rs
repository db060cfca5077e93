//! Implements `RunService`, which creates, changes and destroys Runs, by calling the gate.

use std::future::ready;

use futures_util::{StreamExt, stream};
use prost::Message;
use sandboxd_proto::v1::run_service_server::RunService;
use sandboxd_proto::v1::*;
use tonic::{Request, Response};

use super::{Api, Reply, Stream, from_wire, to_wire};
use sandboxd_gate::{Created, Paging, RequestContext};
use sandboxd_model::{CallMode, Error, Result, RunSpec};

impl Api {
    /// Checks whether the gate would allow `call` in a Run that a dry run has described.
    async fn check_dry_run_call(
        &self,
        context: &RequestContext,
        run: &RunSpec,
        call: DryRunCall,
    ) -> Result<()> {
        let command = from_wire::required("dry_run_call.command", call.command)?;
        let fingerprint =
            from_wire::call_options("", &command.encode_to_vec(), Default::default())?.fingerprint;
        let mode = if call.detached { CallMode::Detached } else { CallMode::Streaming };
        self.gate
            .check_first_command(context, run, from_wire::call_request(command)?, mode, fingerprint)
            .await
    }
}

#[tonic::async_trait]
impl RunService for Api {
    type HoldRunStream = Stream<HoldRunResponse>;

    async fn create_run(&self, request: Request<CreateRunRequest>) -> Reply<CreateRunResponse> {
        self.handle(request, |context, mut request| async move {
            let options = from_wire::run_options(&request)?;
            let (needs_hold, dry_run_call) = (request.needs_hold, request.dry_run_call.take());
            if dry_run_call.is_some() && !request.dry_run {
                return Err(Error::invalid(
                    "dry_run_call",
                    "the call is checked but never run, so it needs `dry_run`",
                )
                .into());
            }
            let (request, secret_values) = from_wire::run_request(request)?;
            let created = self.gate.create_run(&context, request, secret_values, options, needs_hold).await?;
            if let (Created::DryRun(spec), Some(call)) = (&created, dry_run_call) {
                self.check_dry_run_call(&context, spec, call).await?;
            }
            let (run, replayed) = match created {
                Created::New(record) => (to_wire::run(record, None), false),
                Created::Replay(record) => (to_wire::run(record, None), true),
                Created::Gone(record) => {
                    (Run { state: RunState::Gone.into(), ..to_wire::run(record, None) }, true)
                }
                Created::DryRun(spec) => (Run { owner: context.name.clone(), ..to_wire::spec(spec) }, false),
            };
            Ok(Response::new(CreateRunResponse { run: Some(run), replayed }))
        })
        .await
    }

    async fn get_run(&self, request: Request<GetRunRequest>) -> Reply<GetRunResponse> {
        self.handle(request, |context, request| async move {
            let (record, usage) = self.gate.get_run(&context, &request.run_id).await?;
            Ok(Response::new(GetRunResponse { run: Some(to_wire::run(record, usage)) }))
        })
        .await
    }

    async fn list_runs(&self, request: Request<ListRunsRequest>) -> Reply<ListRunsResponse> {
        self.handle(request, |context, request| async move {
            let paging = Paging { size: request.page_size, token: request.page_token };
            let page = self.gate.list_runs(&context, request.labels, request.show_ended, paging).await?;
            let runs = page.items.into_iter().map(|record| to_wire::run(record, None)).collect();
            Ok(Response::new(ListRunsResponse { runs, next_page_token: to_wire::page_token(page.next) }))
        })
        .await
    }

    async fn extend_run(&self, request: Request<ExtendRunRequest>) -> Reply<ExtendRunResponse> {
        self.handle(request, |context, request| async move {
            let record = self
                .gate
                .extend_run(&context, &request.run_id, from_wire::duration("ttl", request.ttl)?)
                .await?;
            Ok(Response::new(ExtendRunResponse { run: Some(to_wire::run(record, None)) }))
        })
        .await
    }

    async fn hold_run(&self, request: Request<HoldRunRequest>) -> Reply<Self::HoldRunStream> {
        self.handle(request, |context, request| async move {
            let hold = self.gate.hold_run(&context, &request.run_id).await?;
            // The stream owns the hold, so the hold ends when the client disconnects.
            let end = stream::once(async move { hold.run_has_ended().await }).filter_map(|()| ready(None));
            Ok(Response::new(stream::once(ready(Ok(HoldRunResponse {}))).chain(end).boxed()))
        })
        .await
    }

    async fn pause_run(&self, request: Request<PauseRunRequest>) -> Reply<PauseRunResponse> {
        self.handle(request, |context, request| async move {
            let record = self.gate.pause_run(&context, &request.run_id, request.stop_deadline).await?;
            Ok(Response::new(PauseRunResponse { run: Some(to_wire::run(record, None)) }))
        })
        .await
    }

    async fn resume_run(&self, request: Request<ResumeRunRequest>) -> Reply<ResumeRunResponse> {
        self.handle(request, |context, request| async move {
            let record = self.gate.resume_run(&context, &request.run_id).await?;
            Ok(Response::new(ResumeRunResponse { run: Some(to_wire::run(record, None)) }))
        })
        .await
    }

    async fn update_egress(&self, request: Request<UpdateEgressRequest>) -> Reply<UpdateEgressResponse> {
        self.handle(request, |context, request| async move {
            let record = self
                .gate
                .update_egress(&context, &request.run_id, from_wire::egress_change(&request)?)
                .await?;
            Ok(Response::new(UpdateEgressResponse { run: Some(to_wire::run(record, None)) }))
        })
        .await
    }

    async fn update_secret(&self, request: Request<UpdateSecretRequest>) -> Reply<UpdateSecretResponse> {
        self.handle(request, |context, request| async move {
            let value = from_wire::secret_value("value", &request.value)?;
            self.gate.update_secret(&context, &request.run_id, &request.name, value).await?;
            Ok(Response::new(UpdateSecretResponse {}))
        })
        .await
    }

    async fn destroy_run(&self, request: Request<DestroyRunRequest>) -> Reply<DestroyRunResponse> {
        self.handle(request, |context, request| async move {
            self.gate.destroy_run(&context, &request.run_id).await?;
            Ok(Response::new(DestroyRunResponse {}))
        })
        .await
    }
}
