//! `doctor`: what this host can enforce, and how to mend the rest.
//!
//! A feature that is present may still not work, so the last checks run a command in a real jail and a real microVM.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use sandboxd_proto::v1;

use super::client::Client;
use super::{describe, say};
use crate::backend::microvm;
use crate::config::Live;
use crate::daemon::PrivateDaemon;
use crate::host::{cgroup, disk};
use crate::model::{BASE_IMAGE, BackendKind, Inert};

/// The first with Landlock ABI 2 and id-mapped layers in an overlay.
const OLDEST_KERNEL: (u32, u32) = (5, 19);

#[derive(Default)]
struct Report {
    failures: u32,
}

impl Report {
    fn check(&mut self, subject: &str, finding: Result<String>) -> Result<()> {
        self.failures += u32::from(finding.is_err());
        match finding {
            Ok(found) => line("ok", subject, &found),
            Err(error) => line("FAIL", subject, &describe(&error)),
        }
    }
}

fn line(verdict: &str, subject: &str, text: &str) -> Result<()> {
    Ok(say(format_args!("{verdict:5} {subject:16} {}", Inert(text)))?)
}

pub async fn examine(config: Result<Live>) -> Result<i32> {
    let mut report = Report::default();
    let profiles =
        config.as_ref().map(|config| config.get().profiles.keys().cloned().collect::<Vec<_>>().join(", "));
    report.check(
        "config",
        profiles.map(|names| format!("profiles: {names}")).map_err(|error| anyhow::anyhow!("{error:#}")),
    )?;
    report.check("root", root())?;
    report.check("kernel", kernel())?;
    report.check("cgroups", cgroup::describe_host().map(String::from))?;
    report.check("user namespaces", user_namespaces())?;
    report.check("loop devices", loop_devices())?;
    report.check("mke2fs", disk::find_mke2fs().map(|path| path.display().to_string()))?;

    match config.ok().filter(|_| report.failures == 0) {
        None => line("-", "trial Run", "not tried; mend the above first")?,
        Some(config) => try_backends(config, &mut report).await?,
    }
    Ok(i32::from(report.failures > 0))
}

fn root() -> Result<String> {
    ensure!(rustix::process::geteuid().is_root(), "the daemon needs it, and so does this check; use sudo");
    Ok("yes".into())
}

fn kernel() -> Result<String> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    let version = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
    ensure!(
        version >= OLDEST_KERNEL,
        "{release} is too old; upgrade to {}.{} or later",
        OLDEST_KERNEL.0,
        OLDEST_KERNEL.1
    );
    Ok(release)
}

fn user_namespaces() -> Result<String> {
    let limit = fs::read_to_string("/proc/sys/user/max_user_namespaces")
        .context("use a kernel with CONFIG_USER_NS")?;
    ensure!(limit.trim() != "0", "they are turned off; run `sysctl user.max_user_namespaces=16384`");
    Ok(format!("up to {}", limit.trim()))
}

fn loop_devices() -> Result<String> {
    ensure!(
        Path::new("/dev/loop-control").exists(),
        "missing; run `modprobe loop`, or give this container the host's /dev"
    );
    Ok("/dev/loop-control".into())
}

async fn try_backends(live: Live, report: &mut Report) -> Result<()> {
    let config = live.get();
    let installed = microvm::describe_installation(&config.microvm);
    let wanted = config.profiles.iter().find(|(_, profile)| profile.backend == BackendKind::Microvm);
    let microvm_request = match wanted {
        Some((name, _)) => v1::CreateRunRequest { profile: name.clone(), ..Default::default() },
        None => v1::CreateRunRequest {
            backend: v1::Backend::Microvm.into(),
            image: BASE_IMAGE.into(),
            ..Default::default()
        },
    };
    let is_wanted = wanted.is_some();
    let daemon = match PrivateDaemon::start(live.without_rules()?).await {
        Ok(daemon) => daemon,
        Err(error) => return report.check("trial Run", Err(error)),
    };
    let client = Client::at(&daemon.socket());
    let outcome = async {
        match trial(&client, v1::CreateRunRequest { backend: v1::Backend::Jail.into(), ..Default::default() })
            .await
        {
            Ok(enforced) => describe_enforcement(&enforced)?,
            Err(error) => report.check("trial Run", Err(error))?,
        }
        match installed {
            Err(error) if !is_wanted => {
                line("-", "microVM", &format!("not set up, and no profile asks for it ({error})"))
            }
            Err(error) => report.check("microVM", Err(error)),
            Ok(installed) => {
                line("ok", "Firecracker", &installed)?;
                describe_microvm(trial(&client, microvm_request).await, report)
            }
        }
    }
    .await;
    daemon.stop().await.and(outcome)
}

fn describe_microvm(enforced: Result<v1::Enforcement>, report: &mut Report) -> Result<()> {
    let enforced = match enforced {
        Ok(enforced) => enforced,
        Err(error) => return report.check("microVM", Err(error)),
    };
    let (kernel, abi) = (enforced.guest_kernel, enforced.landlock_abi);
    line("ok", "microVM", &format!("a guest ran a command, on Linux {kernel} with Landlock ABI {abi}"))?;
    enforced.caveats.iter().try_for_each(|caveat| line("note", "caveat", caveat))
}

async fn trial(client: &Client, request: v1::CreateRunRequest) -> Result<v1::Enforcement> {
    let run = client.runs().create_run(request).await?.into_inner().run.unwrap_or_default();
    let command = Some(v1::Command { argv: vec!["true".into()], ..Default::default() });
    let done = client.calls().exec(v1::ExecRequest { run_id: run.id, command, ..Default::default() }).await?;
    let result = done.into_inner().call.and_then(|call| call.result).unwrap_or_default();
    ensure!(result.exit_code == Some(0), "{}", result.message);
    Ok(run.enforcement.unwrap_or_default())
}

fn describe_enforcement(enforced: &v1::Enforcement) -> Result<()> {
    line("ok", "trial Run", "a jail was built and ran a command")?;
    line("ok", "caps", "CPU, memory, processes and disk")?;
    line("ok", "namespaces", &enforced.namespaces.join(", "))?;
    line("ok", "seccomp", "an allowlist is in force")?;
    line("ok", "Landlock", &format!("ABI {}", enforced.landlock_abi))?;
    if enforced.landlock_abi < 9 {
        let text = "before ABI 9, Runs can reach Unix sockets inside mounts; mount no folder that has one";
        line("note", "Landlock", text)?;
    }
    enforced.caveats.iter().try_for_each(|caveat| line("note", "caveat", caveat))
}
