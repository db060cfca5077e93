//! Implements `CodeService`, which runs code on Jupyter kernels in a Run, by calling the gate.

use futures_util::{StreamExt, TryStreamExt, stream};
use sandboxd_proto::v1::code_service_server::CodeService;
use sandboxd_proto::v1::*;
use tonic::{Request, Response};

use super::status::RpcError;
use super::{Api, Reply, Stream, from_wire};
use sandboxd_gate::{CodeExecution, CodeRequest};

async fn next_event(
    mut execution: CodeExecution,
) -> Result<Option<(RunCodeResponse, CodeExecution)>, RpcError> {
    Ok(execution.next().await?.map(|event| (RunCodeResponse { event: Some(event) }, execution)))
}

#[tonic::async_trait]
impl CodeService for Api {
    type RunCodeStream = Stream<RunCodeResponse>;

    async fn run_code(&self, request: Request<RunCodeRequest>) -> Reply<Self::RunCodeStream> {
        self.handle(request, |context, request| async move {
            let RunCodeRequest { run_id, code, context_id, language, env, timeout, no_default_timeout } =
                request;
            let timeout = from_wire::duration("timeout", timeout)?;
            let request =
                CodeRequest { run_id, code, context_id, language, env, timeout, no_default_timeout };
            let execution = self.gate.run_code(&context, request).await?;
            Ok(Response::new(stream::try_unfold(execution, next_event).err_into().boxed()))
        })
        .await
    }

    async fn create_code_context(
        &self,
        request: Request<CreateCodeContextRequest>,
    ) -> Reply<CreateCodeContextResponse> {
        self.handle(request, |context, CreateCodeContextRequest { run_id, language, workdir }| async move {
            let created = self.gate.create_code_context(&context, &run_id, &language, workdir).await?;
            Ok(Response::new(CreateCodeContextResponse { context: Some(created) }))
        })
        .await
    }

    async fn list_code_contexts(
        &self,
        request: Request<ListCodeContextsRequest>,
    ) -> Reply<ListCodeContextsResponse> {
        self.handle(request, |context, request| async move {
            let contexts = self.gate.list_code_contexts(&context, &request.run_id).await?;
            Ok(Response::new(ListCodeContextsResponse { contexts }))
        })
        .await
    }

    async fn restart_code_context(
        &self,
        request: Request<RestartCodeContextRequest>,
    ) -> Reply<RestartCodeContextResponse> {
        self.handle(request, |context, request| async move {
            self.gate.restart_code_context(&context, &request.run_id, request.context_id).await?;
            Ok(Response::new(RestartCodeContextResponse {}))
        })
        .await
    }

    async fn delete_code_context(
        &self,
        request: Request<DeleteCodeContextRequest>,
    ) -> Reply<DeleteCodeContextResponse> {
        self.handle(request, |context, request| async move {
            self.gate.delete_code_context(&context, &request.run_id, request.context_id).await?;
            Ok(Response::new(DeleteCodeContextResponse {}))
        })
        .await
    }
}
