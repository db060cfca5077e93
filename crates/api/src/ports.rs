//! Implements `PortService`. Its one RPC, `Forward`, relays bytes between a gRPC stream and a TCP port in a
//! Run.

use futures_util::StreamExt;
use sandboxd_proto::v1::port_service_server::PortService;
use sandboxd_proto::v1::{ForwardRequest, ForwardResponse, HalfClose, forward_request, forward_response};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::first_message::first_message;
use super::status::RpcError;
use super::{Api, Reply, Stream, from_wire};
use sandboxd_model::Error;
use sandboxd_run::{PortReader, PortWriter};

type Responses = mpsc::Sender<Result<ForwardResponse, Status>>;

fn out_of_order() -> RpcError {
    Error::invalid("part", "send `open` once and first, then `data`").into()
}

#[tonic::async_trait]
impl PortService for Api {
    type ForwardStream = Stream<ForwardResponse>;

    async fn forward(&self, request: Request<Streaming<ForwardRequest>>) -> Reply<Self::ForwardStream> {
        self.handle(request, |context, mut requests| async move {
            let Some(forward_request::Part::Open(open)) =
                first_message(&mut requests).await?.and_then(|first| first.part)
            else {
                return Err(out_of_order());
            };
            let port = from_wire::in_range("open.port", open.port, 1, u16::MAX.into())?;
            let (reader, mut writer) = self.gate.connect_port(&context, &open.run_id, port).await?;

            let (responses, stream) = mpsc::channel(1);
            tokio::spawn(async move {
                let relay =
                    async { tokio::try_join!(inbound(requests, &mut writer), outbound(reader, &responses)) };
                tokio::select! {
                    () = responses.closed() => {}
                    outcome = relay => if let Err(error) = outcome {
                        let _ = responses.send(Err(error.into())).await;
                    },
                }
            });
            Ok(Response::new(ReceiverStream::new(stream).boxed()))
        })
        .await
    }
}

async fn inbound(mut requests: Streaming<ForwardRequest>, writer: &mut PortWriter) -> Result<(), RpcError> {
    while let Some(request) = requests.message().await? {
        match request.part {
            Some(forward_request::Part::Data(data)) => writer.send(data).await?,
            Some(forward_request::Part::HalfClose(_)) => break,
            _ => return Err(out_of_order()),
        }
    }
    Ok(writer.half_close().await?)
}

async fn outbound(mut reader: PortReader, responses: &Responses) -> Result<(), RpcError> {
    // A send fails only if the client has disconnected, and that ends the whole relay anyway.
    let send = async |part| drop(responses.send(Ok(ForwardResponse { part: Some(part) })).await);
    while let Some(data) = reader.next().await? {
        send(forward_response::Part::Data(data)).await;
    }
    send(forward_response::Part::HalfClose(HalfClose {})).await;
    Ok(())
}
