//! Implements `SnapshotService`, which creates, lists and deletes snapshots, by calling the gate.

use sandboxd_proto::v1::snapshot_service_server::SnapshotService;
use sandboxd_proto::v1::*;
use tonic::{Request, Response};

use super::{Api, Reply, from_wire, to_wire};
use crate::gate::{Paging, login_name};
use crate::model;

fn snapshot(model::Snapshot { metadata, spec, .. }: &model::Snapshot) -> Snapshot {
    let Run { profile, backend, image, caps, .. } = spec.clone().map(to_wire::spec).unwrap_or_default();
    Snapshot {
        name: metadata.name.clone(),
        owner: metadata.owner.clone(),
        owner_login: login_name(&metadata.owner),
        run_id: metadata.run_id.to_string(),
        create_time: Some(metadata.create_time.into()),
        expire_time: Some(metadata.expire_time.into()),
        size_bytes: to_wire::int(metadata.bytes),
        format: metadata.format as i32,
        profile,
        backend,
        image,
        caps,
    }
}

#[tonic::async_trait]
impl SnapshotService for Api {
    async fn create_snapshot(
        &self,
        request: Request<CreateSnapshotRequest>,
    ) -> Reply<CreateSnapshotResponse> {
        let (context, request) = self.split_request(request)?;
        let ttl = from_wire::duration("ttl", request.ttl)?;
        let saved = self.gate.create_snapshot(&context, &request.run_id, &request.name, ttl).await?;
        Ok(Response::new(CreateSnapshotResponse { snapshot: Some(snapshot(&saved)) }))
    }

    async fn get_snapshot(&self, request: Request<GetSnapshotRequest>) -> Reply<GetSnapshotResponse> {
        let (context, request) = self.split_request(request)?;
        let found = self.gate.get_snapshot(&context, &request.owner, &request.name)?;
        Ok(Response::new(GetSnapshotResponse { snapshot: Some(snapshot(&found)) }))
    }

    async fn list_snapshots(&self, request: Request<ListSnapshotsRequest>) -> Reply<ListSnapshotsResponse> {
        let (context, request) = self.split_request(request)?;
        let paging = Paging { size: request.page_size, token: request.page_token };
        let (page, next_page_token) = self.gate.list_snapshots(&context, paging)?;
        let snapshots = page.iter().map(|found| snapshot(found)).collect();
        Ok(Response::new(ListSnapshotsResponse { snapshots, next_page_token }))
    }

    async fn delete_snapshot(
        &self,
        request: Request<DeleteSnapshotRequest>,
    ) -> Reply<DeleteSnapshotResponse> {
        let (context, request) = self.split_request(request)?;
        self.gate.delete_snapshot(&context, &request.owner, &request.name).await?;
        Ok(Response::new(DeleteSnapshotResponse {}))
    }
}
