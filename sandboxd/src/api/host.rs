use sandboxd_proto::v1::host_service_server::HostService;
use sandboxd_proto::v1::*;
use tonic::{Request, Response};

use super::{Api, Reply, to_wire};
use crate::gate::Paging;

#[tonic::async_trait]
impl HostService for Api {
    async fn get_host(&self, request: Request<GetHostRequest>) -> Reply<GetHostResponse> {
        let (caller, _) = self.open(request)?;
        Ok(Response::new(GetHostResponse {
            node: self.gate.config.node.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            caller: caller.name,
            caller_is_admin: caller.is_admin,
        }))
    }

    async fn list_profiles(&self, request: Request<ListProfilesRequest>) -> Reply<ListProfilesResponse> {
        let (_, request) = self.open(request)?;
        let paging = Paging { size: request.page_size, token: request.page_token };
        let first = paging.bytes()?;
        let mut rest = self.gate.config.profiles.iter().skip_while(|(name, _)| name.as_bytes() < &first[..]);
        let profiles = rest
            .by_ref()
            .take(paging.size()?)
            .map(|(name, profile)| to_wire::profile(name, profile))
            .collect();
        let next_page_token =
            rest.next().map(|(name, _)| Paging::token_for(name.as_bytes())).unwrap_or_default();
        Ok(Response::new(ListProfilesResponse { profiles, next_page_token }))
    }
}
