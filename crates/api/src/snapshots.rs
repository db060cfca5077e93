//! Implements `SnapshotService`, which creates, lists and deletes snapshots, by calling the gate.

use sandboxd_proto::v1::snapshot_service_server::SnapshotService;
use sandboxd_proto::v1::*;
use tonic::{Request, Response};

use super::{Api, Reply, from_wire, to_wire};
use sandboxd_gate::{Paging, login_name};
use sandboxd_model as model;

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
        self.handle(request, |context, request| async move {
            let ttl = from_wire::duration("ttl", request.ttl)?;
            let saved = self.gate.create_snapshot(&context, &request.run_id, &request.name, ttl).await?;
            Ok(Response::new(CreateSnapshotResponse { snapshot: Some(snapshot(&saved)) }))
        })
        .await
    }

    async fn get_snapshot(&self, request: Request<GetSnapshotRequest>) -> Reply<GetSnapshotResponse> {
        self.handle(request, |context, request| async move {
            let found = self.gate.get_snapshot(&context, &request.owner, &request.name)?;
            Ok(Response::new(GetSnapshotResponse { snapshot: Some(snapshot(&found)) }))
        })
        .await
    }

    async fn list_snapshots(&self, request: Request<ListSnapshotsRequest>) -> Reply<ListSnapshotsResponse> {
        self.handle(request, |context, request| async move {
            let paging = Paging { size: request.page_size, token: request.page_token };
            let (page, next_page_token) = self.gate.list_snapshots(&context, paging)?;
            let snapshots = page.iter().map(|found| snapshot(found)).collect();
            Ok(Response::new(ListSnapshotsResponse { snapshots, next_page_token }))
        })
        .await
    }

    async fn delete_snapshot(
        &self,
        request: Request<DeleteSnapshotRequest>,
    ) -> Reply<DeleteSnapshotResponse> {
        self.handle(request, |context, request| async move {
            self.gate.delete_snapshot(&context, &request.owner, &request.name).await?;
            Ok(Response::new(DeleteSnapshotResponse {}))
        })
        .await
    }
}
