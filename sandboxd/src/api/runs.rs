use sandboxd_proto::v1::run_service_server::RunService;
use sandboxd_proto::v1::*;
use tonic::{Request, Response};

use super::{Api, Reply, egress, from_wire, to_wire};
use crate::gate::Paging;

#[tonic::async_trait]
impl RunService for Api {
    async fn create_run(&self, request: Request<CreateRunRequest>) -> Reply<CreateRunResponse> {
        let (caller, request) = self.open(request)?;
        let (request, secret_values) = from_wire::run_request(request)?;
        let record = self.gate.create_run(&caller, request, secret_values).await?;
        Ok(Response::new(CreateRunResponse { run: Some(to_wire::run(record, None)) }))
    }

    async fn get_run(&self, request: Request<GetRunRequest>) -> Reply<GetRunResponse> {
        let (caller, request) = self.open(request)?;
        let (record, usage) = self.gate.get_run(&caller, &request.run_id).await?;
        Ok(Response::new(GetRunResponse { run: Some(to_wire::run(record, usage)) }))
    }

    async fn list_runs(&self, request: Request<ListRunsRequest>) -> Reply<ListRunsResponse> {
        let (caller, request) = self.open(request)?;
        let paging = Paging { size: request.page_size, token: request.page_token };
        let page = self.gate.list_runs(&caller, request.labels, request.show_ended, paging).await?;
        let runs = page.items.into_iter().map(|record| to_wire::run(record, None)).collect();
        Ok(Response::new(ListRunsResponse { runs, next_page_token: to_wire::page_token(page.next) }))
    }

    async fn extend_run(&self, request: Request<ExtendRunRequest>) -> Reply<ExtendRunResponse> {
        let (caller, request) = self.open(request)?;
        let record =
            self.gate.extend_run(&caller, &request.run_id, from_wire::duration("ttl", request.ttl)?).await?;
        Ok(Response::new(ExtendRunResponse { run: Some(to_wire::run(record, None)) }))
    }

    async fn update_egress(&self, request: Request<UpdateEgressRequest>) -> Reply<UpdateEgressResponse> {
        let (caller, request) = self.open(request)?;
        let record = self.gate.update_egress(&caller, &request.run_id, egress::change(&request)?).await?;
        Ok(Response::new(UpdateEgressResponse { run: Some(to_wire::run(record, None)) }))
    }

    async fn update_secret(&self, request: Request<UpdateSecretRequest>) -> Reply<UpdateSecretResponse> {
        let (caller, request) = self.open(request)?;
        let value = egress::secret_value("value", &request.value)?;
        self.gate.update_secret(&caller, &request.run_id, &request.name, value).await?;
        Ok(Response::new(UpdateSecretResponse {}))
    }

    async fn destroy_run(&self, request: Request<DestroyRunRequest>) -> Reply<DestroyRunResponse> {
        let (caller, request) = self.open(request)?;
        self.gate.destroy_run(&caller, &request.run_id).await?;
        Ok(Response::new(DestroyRunResponse {}))
    }
}
