use sandboxd_proto::v1::run_service_server::RunService;
use sandboxd_proto::v1::*;
use tonic::{Request, Response};

use super::{Api, Reply, egress, from_wire, to_wire};
use crate::gate::{Created, Paging};

#[tonic::async_trait]
impl RunService for Api {
    async fn create_run(&self, request: Request<CreateRunRequest>) -> Reply<CreateRunResponse> {
        let (visit, request) = self.open(request)?;
        let terms = from_wire::run_terms(&request)?;
        let (request, secret_values) = from_wire::run_request(request)?;
        let (run, replayed) = match self.gate.create_run(&visit, request, secret_values, terms).await? {
            Created::New(record) => (to_wire::run(record, None), false),
            Created::Repeat(record) => (to_wire::run(record, None), true),
            Created::Gone(record) => {
                (Run { state: RunState::Gone.into(), ..to_wire::run(record, None) }, true)
            }
            Created::DryRun(spec) => (Run { owner: visit.name.clone(), ..to_wire::spec(spec) }, false),
        };
        Ok(Response::new(CreateRunResponse { run: Some(run), replayed }))
    }

    async fn get_run(&self, request: Request<GetRunRequest>) -> Reply<GetRunResponse> {
        let (visit, request) = self.open(request)?;
        let (record, usage) = self.gate.get_run(&visit, &request.run_id).await?;
        Ok(Response::new(GetRunResponse { run: Some(to_wire::run(record, usage)) }))
    }

    async fn list_runs(&self, request: Request<ListRunsRequest>) -> Reply<ListRunsResponse> {
        let (visit, request) = self.open(request)?;
        let paging = Paging { size: request.page_size, token: request.page_token };
        let page = self.gate.list_runs(&visit, request.labels, request.show_ended, paging).await?;
        let runs = page.items.into_iter().map(|record| to_wire::run(record, None)).collect();
        Ok(Response::new(ListRunsResponse { runs, next_page_token: to_wire::page_token(page.next) }))
    }

    async fn extend_run(&self, request: Request<ExtendRunRequest>) -> Reply<ExtendRunResponse> {
        let (visit, request) = self.open(request)?;
        let record =
            self.gate.extend_run(&visit, &request.run_id, from_wire::duration("ttl", request.ttl)?).await?;
        Ok(Response::new(ExtendRunResponse { run: Some(to_wire::run(record, None)) }))
    }

    async fn pause_run(&self, request: Request<PauseRunRequest>) -> Reply<PauseRunResponse> {
        let (visit, request) = self.open(request)?;
        let record = self.gate.set_paused(&visit, &request.run_id, true).await?;
        Ok(Response::new(PauseRunResponse { run: Some(to_wire::run(record, None)) }))
    }

    async fn resume_run(&self, request: Request<ResumeRunRequest>) -> Reply<ResumeRunResponse> {
        let (visit, request) = self.open(request)?;
        let record = self.gate.set_paused(&visit, &request.run_id, false).await?;
        Ok(Response::new(ResumeRunResponse { run: Some(to_wire::run(record, None)) }))
    }

    async fn update_egress(&self, request: Request<UpdateEgressRequest>) -> Reply<UpdateEgressResponse> {
        let (visit, request) = self.open(request)?;
        let record = self.gate.update_egress(&visit, &request.run_id, egress::change(&request)?).await?;
        Ok(Response::new(UpdateEgressResponse { run: Some(to_wire::run(record, None)) }))
    }

    async fn update_secret(&self, request: Request<UpdateSecretRequest>) -> Reply<UpdateSecretResponse> {
        let (visit, request) = self.open(request)?;
        let value = egress::secret_value("value", &request.value)?;
        self.gate.update_secret(&visit, &request.run_id, &request.name, value).await?;
        Ok(Response::new(UpdateSecretResponse {}))
    }

    async fn destroy_run(&self, request: Request<DestroyRunRequest>) -> Reply<DestroyRunResponse> {
        let (visit, request) = self.open(request)?;
        self.gate.destroy_run(&visit, &request.run_id).await?;
        Ok(Response::new(DestroyRunResponse {}))
    }
}
