//! Tests of admission with a real policy, store and audit log.

use std::fs;

use serde_json::json;

use super::*;
use crate::fixture::Fixture;
use sandboxd_model::{ApprovalState, Reason};

const ALLOW_ALL: &str = "permit(principal, action, resource);";

struct Setup {
    admission: Arc<Admission>,
    fixture: Fixture,
}

impl Setup {
    /// `rule` is added to a policy that allows everything.
    async fn new(settings: &str, rule: &str) -> Self {
        let fixture = Fixture::new(settings, Some(&format!("{ALLOW_ALL}{rule}")));
        let (config, store, dir) = (fixture.config.clone(), fixture.store.clone(), fixture.dir.join("audit"));
        fs::create_dir(&dir).unwrap();
        let audit = Audit::open(&dir, false).unwrap();
        let approvals = Approvals::open(config.clone(), store.clone(), audit.clone(), false).await.unwrap();
        let admission = Admission {
            accounts: Accounts::open(config.clone(), store.clone(), audit.clone()).await.unwrap(),
            approvals: Arc::new(approvals),
            rate_limited_audit: Arc::new(RateLimitedAudit::new(audit.clone())),
            config,
            store,
            audit,
        };
        Self { admission: Arc::new(admission), fixture }
    }

    fn authorize(&self, program: &str) -> Result<(RequestContext, Authorized)> {
        let context = self.fixture.request_from(1001);
        let operation = Operation {
            run_or_session_id: "run".into(),
            ..Operation::new(Action::Exec, &context.tenant, "default")
        };
        let authorized =
            self.admission.authorize(&context, operation, || json!({"program": program}).to_string())?;
        Ok((context, authorized))
    }

    async fn admit(&self, program: &str) -> Result<Permit> {
        let (context, authorized) = self.authorize(program)?;
        self.admission.admit(&context, authorized, async {}).await
    }

    async fn dry_run(&self, program: &str) -> Result<()> {
        let (context, authorized) = self.authorize(program)?;
        self.admission.finish_dry_run(&context, authorized).await
    }

    /// Returns the outcome of each audit record of a command, in order.
    async fn outcomes(&self) -> Vec<String> {
        self.admission.audit.sync().await;
        let log = fs::read_to_string(self.fixture.dir.join("audit/00000000000000000001.jsonl")).unwrap();
        let records = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        records
            .filter(|record| record["action"] == "exec")
            .map(|record| record["outcome"].as_str().unwrap().into())
            .collect()
    }
}

fn reason<T>(outcome: Result<T>) -> Option<Reason> {
    outcome.err().map(|error| error.reason)
}

fn start_failure() -> Error {
    Error::new(Reason::RunBusy, "a test")
}

#[tokio::test]
async fn every_permit_is_audited_once_at_its_start_and_once_at_its_end() {
    let setup = Setup::new("", "").await;
    setup.admit("ls").await.unwrap().record_result(Ok(())).unwrap();
    setup.admit("ls").await.unwrap().roll_back(start_failure()).await;
    drop(setup.admit("ls").await.unwrap());
    assert_eq!(setup.outcomes().await, ["started", "succeeded", "started", "failed", "started", "abandoned"]);
}

#[tokio::test]
async fn only_work_that_starts_uses_up_a_budget() {
    let rule = r#"forbid(principal, action == Action::"exec", resource) when { context.arguments.program == "rm" };"#;
    let setup = Setup::new("limits.per_day.calls = 1", rule).await;
    assert_eq!(reason(setup.admit("rm").await), Some(Reason::PolicyDenied));
    setup.dry_run("ls").await.unwrap();
    setup.admit("ls").await.unwrap().roll_back(start_failure()).await;
    setup.admit("ls").await.unwrap().hand_over();
    assert_eq!(setup.outcomes().await, ["dry_run", "started", "failed", "started"]);
}

#[tokio::test]
async fn a_refused_operation_prepares_nothing_and_has_no_start_record() {
    let setup = Setup::new("limits.rates.exec = '1/h'", "").await;
    setup.admit("ls").await.unwrap().hand_over();
    let ((context, authorized), mut was_prepared) = (setup.authorize("ls").unwrap(), false);
    let refused = setup.admission.admit(&context, authorized, async { was_prepared = true }).await;
    assert_eq!((reason(refused), was_prepared), (Some(Reason::RateLimited), false));
    assert_eq!(reason(setup.dry_run("ls").await), Some(Reason::RateLimited));
    assert_eq!(setup.outcomes().await, ["started"]);
}

#[tokio::test]
async fn an_approval_admits_one_start_of_the_request_that_was_shown() {
    let setup = Setup::new("", r#"@ask forbid(principal, action == Action::"exec", resource);"#).await;
    let held = setup.admit("ls").await.err().unwrap();
    let (_, id) = held.metadata.iter().find(|(name, _)| *name == "approval_id").unwrap();
    let pending = setup.fixture.store.approval(id).await.unwrap().unwrap();
    setup.admission.approvals.restore_approval(Approval { state: ApprovalState::Approved, ..pending }).await;

    assert_eq!(reason(setup.admit("rm").await), Some(Reason::ApprovalRequired));
    setup.dry_run("ls").await.unwrap();
    let failed = setup.admit("ls").await.unwrap().roll_back_on_error::<()>(Err(start_failure())).await;
    assert_eq!(reason(failed), Some(Reason::RunBusy));
    setup.admit("ls").await.unwrap().hand_over();
    assert_eq!(reason(setup.admit("ls").await), Some(Reason::ApprovalRequired));
}
