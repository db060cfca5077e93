//! Limits the wait for the first message of a request stream. That message says what the request is for, so
//! until it arrives no Run's deadline or other limit applies to the request.

use std::time::Duration;

use tonic::{Status, Streaming};

use super::status::RpcError;
use sandboxd_model::units::format_duration;
use sandboxd_model::{Error, Reason};

const TIMEOUT: Duration = Duration::from_secs(60);

/// Receives the stream's first message. Returns `None` if the stream ends without one.
pub async fn first_message<T>(stream: &mut Streaming<T>) -> Result<Option<T>, RpcError> {
    receive_within(TIMEOUT, stream.message()).await
}

async fn receive_within<T>(
    limit: Duration,
    message: impl Future<Output = Result<T, Status>>,
) -> Result<T, RpcError> {
    let too_late = |_| {
        let problem = format!(
            "the stream's first message did not arrive within {}; send it at once on a new stream",
            format_duration(limit)
        );
        Error::new(Reason::UploadIncomplete, problem)
    };
    Ok(tokio::time::timeout(limit, message).await.map_err(too_late)??)
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use tonic::Code;

    use super::*;

    #[tokio::test]
    async fn only_a_silent_stream_is_refused() {
        assert!(matches!(receive_within(Duration::ZERO, ready(Ok(7))).await, Ok(7)));
        let status = Status::from(receive_within::<()>(Duration::ZERO, pending()).await.unwrap_err());
        assert_eq!(status.code(), Code::Aborted);
        assert!(status.message().contains("first message did not arrive"), "{status}");
    }
}
