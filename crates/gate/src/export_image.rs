//! The gate's handler for `ExportImage`, which sends an image as an archive. `api/src/images.rs` calls it.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;
use serde_json::json;
use tokio::sync::mpsc;

use super::image_slots::unless_stalled;
use super::images::record_image_result;
use super::operation::{Operation, read_of_all_files};
use super::{Gate, RequestContext};
use sandboxd_config::DEFAULT_PROFILE;
use sandboxd_model::{Action, Result};

impl Gate {
    /// Admits an export, and returns the future that sends the pieces of the archive to `to`.
    pub async fn export_image(
        self: &Arc<Self>,
        context: &RequestContext,
        name: &str,
        tenant: &str,
        to: mpsc::Sender<Bytes>,
    ) -> Result<impl Future<Output = Result<()>> + use<>> {
        let image = self.get_image(context, name, tenant).await?;
        let profile = self.build_profile(context).filter(|_| !context.is_admin);
        let operation = Operation {
            implied: vec![read_of_all_files()],
            ..Operation::new(
                Action::ExportImage,
                &context.tenant,
                profile.as_deref().unwrap_or(DEFAULT_PROFILE),
            )
        };
        let (link, owner) = (&image.link, image.link.tenant.as_deref().unwrap_or_default());
        let arguments = json!({"name": link.name, "tenant": owner, "digest": link.digest.to_oci_string()});
        let permit = self.admission.authorize_and_admit(context, operation, arguments).await?;
        let (gate, tenant) = (self.clone(), context.tenant.clone());
        Ok(async move {
            let _slot = gate.image_slots.acquire(&tenant).await?;
            let send = async {
                let mut pieces = pin!(gate.ingester.export(image.clone()));
                while let Some(piece) = pieces.try_next().await? {
                    // A closed channel means that this future is about to be dropped.
                    if to.send(piece).await.is_err() {
                        std::future::pending::<()>().await;
                    }
                }
                Ok(())
            };
            let sent = unless_stalled(&to, send).await;
            record_image_result(permit, sent.map(|()| image)).map(drop)
        })
    }
}
