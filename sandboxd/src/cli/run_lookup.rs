//! Finds the Run that the user has named by its name or by the start of its id. The daemon decides which Run
//! that is.
//!
//! A command that sends several requests looks the Run up once, and then uses its whole id. Otherwise a later
//! request could reach another Run that has taken the name meanwhile.

use sandboxd_proto::v1;
use tonic::Status;

use super::client::Client;
use sandboxd_model::RunId;

/// Returns the Run that `reference` names.
pub async fn find(client: &Client, reference: &str) -> Result<v1::Run, Status> {
    let request = v1::GetRunRequest { run_id: reference.into() };
    Ok(client.runs().get_run(request).await?.into_inner().run.unwrap_or_default())
}

/// Returns the whole id of the Run that `reference` names. A whole id is returned without a request, so that
/// a repeat with an idempotency key still gets its result after the Run is gone.
pub async fn whole_id(client: &Client, reference: String) -> Result<String, Status> {
    if RunId::parse(&reference).is_some() { Ok(reference) } else { Ok(find(client, &reference).await?.id) }
}
