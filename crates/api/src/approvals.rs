//! Implements `ApprovalService`, which lists, watches and decides approvals, by calling the gate.

use futures_util::{StreamExt, TryStreamExt, stream};
use sandboxd_proto::v1::approval_service_server::ApprovalService;
use sandboxd_proto::v1::*;
use tonic::{Request, Response};

use super::status::RpcError;
use super::{Api, Reply, Stream, to_wire};
use sandboxd_gate::{ApprovalWatch, Paging, login_name};
use sandboxd_model::{self as model, Error, variant_name};

fn approval(approval: model::Approval) -> Approval {
    let state = match approval.current_state() {
        model::ApprovalState::Pending => ApprovalState::Pending,
        model::ApprovalState::Approved => ApprovalState::Approved,
        model::ApprovalState::Denied => ApprovalState::Denied,
        model::ApprovalState::Used => ApprovalState::Used,
        model::ApprovalState::Expired => ApprovalState::Expired,
    };
    Approval {
        id: approval.id,
        state: state.into(),
        requester_login: login_name(&approval.requester),
        decider_login: login_name(&approval.decider),
        requester: approval.requester,
        tenant: approval.tenant,
        action: variant_name(approval.action),
        target: approval.target,
        run_id: approval.run_id,
        request_json: approval.request,
        reason: approval.reason,
        create_time: Some(approval.create_time.into()),
        expire_time: Some(approval.expire_time.into()),
        decider: approval.decider,
        comment: approval.comment,
    }
}

#[tonic::async_trait]
impl ApprovalService for Api {
    type WatchApprovalsStream = Stream<WatchApprovalsResponse>;

    async fn get_approval(&self, request: Request<GetApprovalRequest>) -> Reply<GetApprovalResponse> {
        self.handle(request, |context, request| async move {
            let found = self.gate.get_approval(&context, &request.approval_id).await?;
            let needs_password = self.gate.approval_needs_password(&context, &found);
            Ok(Response::new(GetApprovalResponse { approval: Some(approval(found)), needs_password }))
        })
        .await
    }

    async fn list_approvals(&self, request: Request<ListApprovalsRequest>) -> Reply<ListApprovalsResponse> {
        self.handle(request, |context, request| async move {
            let paging = Paging { size: request.page_size, token: request.page_token };
            let page = self.gate.list_approvals(&context, request.show_all, paging).await?;
            let approvals = page.items.into_iter().map(approval).collect();
            Ok(Response::new(ListApprovalsResponse {
                approvals,
                next_page_token: to_wire::page_token(page.next),
            }))
        })
        .await
    }

    async fn watch_approvals(
        &self,
        request: Request<WatchApprovalsRequest>,
    ) -> Reply<Self::WatchApprovalsStream> {
        self.handle(request, |context, _| async move {
            let next = async |mut watch: ApprovalWatch| {
                Ok::<_, RpcError>(Some((
                    WatchApprovalsResponse { approval: Some(approval(watch.next().await?)) },
                    watch,
                )))
            };
            Ok(Response::new(
                stream::try_unfold(self.gate.watch_approvals(&context), next).err_into().boxed(),
            ))
        })
        .await
    }

    async fn decide_approval(
        &self,
        request: Request<DecideApprovalRequest>,
    ) -> Reply<DecideApprovalResponse> {
        self.handle(request, |context, request| async move {
            let state = match request.state() {
                ApprovalState::Approved => model::ApprovalState::Approved,
                ApprovalState::Denied => model::ApprovalState::Denied,
                _ => {
                    return Err(Error::invalid(
                        "state",
                        "give APPROVAL_STATE_APPROVED or APPROVAL_STATE_DENIED",
                    )
                    .into());
                }
            };
            let DecideApprovalRequest { approval_id, comment, password, .. } = request;
            let decided = self.gate.decide_approval(&context, &approval_id, state, comment, password).await?;
            Ok(Response::new(DecideApprovalResponse { approval: Some(approval(decided)) }))
        })
        .await
    }
}
