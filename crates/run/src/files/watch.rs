//! Streams the changes in a folder of a Run. A watch keeps its file helper and its connection to the agent,
//! and may be silent for as long as the Run lives.

use sandboxd_proto::agent::file_operation::{self, Action};
use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::v1::{FileEvent, FileEventType};

use super::{FileConnection, FileTarget, PROGRESS_TIMEOUT};
use crate::agent::unexpected_reply;
use sandboxd_model::{Error, Reason, Result};

/// A watch that has begun. Dropping it closes the connection, which ends the helper.
pub struct Watch {
    helper: FileConnection,
    /// The save tracker's generation just before the connection was opened.
    save_generation: u64,
}

impl FileTarget {
    /// Returns once the helper is watching, so every later change is reported.
    pub async fn watch(self, recursive: bool) -> Result<Watch> {
        self.require_agent_support("watch a folder")?;
        let save_generation = self.run.snapshotting.wait_until_done().await;
        let helper = self.begin(Action::Watch(file_operation::Watch { recursive })).await?;
        let mut watch = Watch { helper, save_generation };
        match watch.helper.connection.receive_within(PROGRESS_TIMEOUT).await {
            Ok(Kind::FileEvents(_)) => Ok(watch),
            Ok(_) => Err(unexpected_reply()),
            Err(error) => Err(watch.explain(error)),
        }
    }
}

impl Watch {
    /// Returns the next changes, or `None` once the folder has been removed or moved.
    pub async fn next(&mut self) -> Result<Option<Vec<FileEvent>>> {
        let reply = tokio::select! {
            biased;
            reply = self.helper.connection.receive() => reply,
            _ = self.helper.run.wait_until_dead() => Err(unexpected_reply()),
        };
        match reply.map_err(|error| self.explain(error))? {
            Kind::FileEvents(batch) if !batch.events.is_empty() && batch.events.iter().all(is_valid) => {
                Ok(Some(batch.events))
            }
            Kind::Done(_) => Ok(None),
            _ => Err(unexpected_reply()),
        }
    }

    /// Names the end of the Run or a snapshot, if one of them is what ended the watch.
    fn explain(&self, error: Error) -> Error {
        let run = &self.helper.run;
        if let Err(ended) = run.ensure_not_ended() {
            ended
        } else if error.reason == Reason::RunUnresponsive
            && run.snapshotting.has_changed_since(self.save_generation)
        {
            let message = "saving the microVM ended the watch; list the folder and watch it again";
            Error::new(Reason::RunUnresponsive, message)
        } else {
            error
        }
    }
}

/// A client may join the path to a folder of its own, so a hostile agent must not make it lead elsewhere.
fn is_valid(event: &FileEvent) -> bool {
    event.r#type() != FileEventType::Unspecified
        && !event.path.contains('\0')
        && event.path.split('/').all(|name| !matches!(name, "" | "." | ".."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_must_have_a_type_and_a_path_beneath_the_folder() {
        let created = |path: &str| FileEvent { r#type: FileEventType::Created.into(), path: path.into() };
        assert!(is_valid(&created("a/..b")));
        assert!(!is_valid(&FileEvent { r#type: 99, ..created("a") }));
        for path in ["", "/etc/passwd", "../a", "a/../../b", "a\0"] {
            assert!(!is_valid(&created(path)), "{path:?}");
        }
    }
}
