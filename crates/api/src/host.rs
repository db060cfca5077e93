//! Implements `HostService`, which describes the daemon and its profiles, and lets an admin drain the host or
//! reload the config.

use std::path::Path;

use sandboxd_proto::v1::host_service_server::HostService;
use sandboxd_proto::v1::*;
use tonic::{Request, Response};

use super::{Api, Reply, from_wire, to_wire};
use sandboxd_gate::Paging;

#[tonic::async_trait]
impl HostService for Api {
    async fn get_host(&self, request: Request<GetHostRequest>) -> Reply<GetHostResponse> {
        self.handle(request, |context, _| async move {
            let config = self.gate.config.get();
            let for_admin = |path: &Path| {
                let path = std::path::absolute(path).ok().filter(|_| context.is_admin);
                path.unwrap_or_default().to_string_lossy().into_owned()
            };
            Ok(Response::new(GetHostResponse {
                config_file: config.file.as_deref().map(for_admin).unwrap_or_default(),
                state_dir: for_admin(&config.state_dir),
                node: config.node.clone(),
                version: env!("CARGO_PKG_VERSION").into(),
                caller: context.name.clone(),
                caller_is_admin: context.is_admin,
                caller_tenant: context.tenant.clone(),
                caller_scopes: context.scopes.iter().cloned().collect(),
                draining: self.gate.is_draining(),
            }))
        })
        .await
    }

    async fn set_draining(&self, request: Request<SetDrainingRequest>) -> Reply<SetDrainingResponse> {
        self.handle(request, |context, request| async move {
            let notice = from_wire::duration("notice", request.notice)?.unwrap_or_default();
            self.gate.set_draining(&context, request.draining, notice).await?;
            Ok(Response::new(SetDrainingResponse {}))
        })
        .await
    }

    async fn reload_config(&self, request: Request<ReloadConfigRequest>) -> Reply<ReloadConfigResponse> {
        self.handle(request, |context, _| async move {
            Ok(Response::new(ReloadConfigResponse { warnings: self.gate.reload_for_caller(&context).await? }))
        })
        .await
    }

    async fn list_profiles(&self, request: Request<ListProfilesRequest>) -> Reply<ListProfilesResponse> {
        self.handle(request, |context, request| async move {
            let paging = Paging { size: request.page_size, token: request.page_token };
            let (first, config) = (paging.decode_token()?, self.gate.config.get());
            let usable = config.profiles.iter().filter(|(_, profile)| config.may_use(profile, &context));
            let mut rest = usable.skip_while(|(name, _)| name.as_bytes() < &first[..]);
            let profiles = rest
                .by_ref()
                .take(paging.size()?)
                .map(|(name, profile)| to_wire::profile(name, profile))
                .collect();
            let next_page_token =
                rest.next().map(|(name, _)| Paging::token_for(name.as_bytes())).unwrap_or_default();
            Ok(Response::new(ListProfilesResponse { profiles, next_page_token }))
        })
        .await
    }
}
