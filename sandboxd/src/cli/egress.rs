//! The flags for a Run's network access and secrets, and the messages that report denied connections.
//!
//! `flags` and `update` include these flags. The doc comments on the clap fields are the `--help` text.

use std::fmt::Write;

use anyhow::{Context, Result, bail};
use clap::Args;
use sandboxd_proto::v1;

use super::print_notice;
use sandboxd_model::parse_secret_name;
use sandboxd_model::units::parse_size;

// The flags that add to what a Run may connect to. `update` shares them with the commands that create a Run.
#[derive(Args, Default)]
pub struct DestinationFlags {
    /// Allow connections to a host; repeatable. HOST is a name such as example.com, a wildcard such as
    /// *.example.com or *, an IP address, or an address range. Without a port, ports 80 and 443 are allowed
    #[arg(long, value_name = "HOST[:PORT]")]
    pub allow: Vec<String>,
    /// Make this port of the host's loopback address reachable as localhost:PORT in the Run; repeatable
    #[arg(long, value_name = "PORT")]
    pub host_port: Vec<i32>,
}

// The flags for a new Run's network access and secrets.
#[derive(Args, Default)]
pub struct EgressFlags {
    #[command(flatten)]
    destinations: DestinationFlags,
    /// The cap on the number of open connections
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    connections: Option<i64>,
    /// The cap on the total data that the Run may send and receive, such as 10G
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    transfer: Option<u64>,
    /// Let the Run use a secret without being able to read it; repeatable. NAME is a secret in the operator's
    /// config. With NAME@HOST, the value comes from your environment variable NAME, and is sent only to HOST
    #[arg(long, value_name = "NAME[@HOST]")]
    secret: Vec<String>,
    /// Also allow a secret given as `--secret NAME@HOST` to be sent in this header, such as X-Service-Key or
    /// 'Cookie: session={}'; repeatable
    #[arg(long, value_name = "NAME=HEADER")]
    secret_header: Vec<String>,
}

impl EgressFlags {
    pub fn into_proto(self) -> Result<(v1::Egress, Vec<v1::Secret>)> {
        let egress = v1::Egress {
            allow: self.destinations.allow,
            host_ports: self.destinations.host_port,
            max_connections: self.connections,
            max_transfer_bytes: self.transfer.map(|bytes| bytes as i64),
        };
        let mut secrets = parse_secrets(&self.secret)?;
        self.secret_header.iter().try_for_each(|flag| add_header(&mut secrets, flag))?;
        Ok((egress, secrets))
    }
}

/// Parses the `--secret` flags. Flags that repeat a name with different hosts become one secret that may be
/// sent to all of those hosts.
fn parse_secrets(flags: &[String]) -> Result<Vec<v1::Secret>> {
    let mut secrets: Vec<v1::Secret> = Vec::new();
    for flag in flags {
        let (name, host) = flag.split_once('@').map_or((&flag[..], None), |(name, host)| (name, Some(host)));
        if name.split(',').any(|option| option.starts_with("id=")) {
            bail!(
                "--secret: Docker's id=NAME,src=FILE is not supported, because a Run never sees a secret's \
                 value; export the value as NAME, and pass --secret NAME@HOST"
            );
        }
        let value = host.map(|_| read_secret_value(name)).transpose()?;
        let hosts = host.into_iter().map(String::from);
        match secrets.iter_mut().find(|secret| secret.name == name && secret.value == value) {
            Some(secret) => secret.hosts.extend(hosts),
            None => secrets.push(v1::Secret {
                name: name.into(),
                value,
                hosts: hosts.collect(),
                ..Default::default()
            }),
        }
    }
    Ok(secrets)
}

fn add_header(secrets: &mut [v1::Secret], flag: &str) -> Result<()> {
    let (name, header) =
        flag.split_once('=').with_context(|| format!("--secret-header: {flag:?} is not NAME=HEADER"))?;
    let callers_secret = secrets.iter_mut().find(|secret| secret.name == name && secret.value.is_some());
    let problem = format!(
        "--secret-header: {name:?} must be given with --secret NAME@HOST; an operator's secret has its `headers` in \
         the config"
    );
    callers_secret.context(problem)?.headers.push(header.into());
    Ok(())
}

/// Reads a secret's value from the environment variable `name`. Values are not accepted on the command line,
/// because any user of the host can read that.
pub fn read_secret_value(name: &str) -> Result<String> {
    if name.contains('@') {
        bail!("--secret: {name:?} names a host, but a secret's hosts cannot be changed; give its name alone");
    } else if let Err(problem) = parse_secret_name(name) {
        bail!("--secret: {problem}");
    }
    std::env::var(name).ok().with_context(|| {
        format!("--secret: {name} is not set here; export it (sudo needs --preserve-env={name})")
    })
}

/// Prints a call's hint and its denied connections, each with the `--allow` flag that would permit it.
pub fn report_denials(result: &v1::CallResult) {
    // For any other ending the caller prints the result's message, which includes the hint.
    if !result.hint.is_empty() && result.ending() == v1::Ending::Exited {
        print_notice(&result.hint);
    }
    for denial in &result.denials {
        let mut line = denial.message.clone();
        if denial.count > 1 && denial.port != 0 {
            let _ = write!(line, " ({} times)", denial.count);
        }
        // Quote an IPv6 rule, because brackets are special to a shell. No other suggested rule needs quoting.
        let _ = match &denial.missing_rule[..] {
            "" => Ok(()),
            rule if rule.starts_with('[') => write!(line, "; --allow '{rule}' would permit it"),
            rule if denial.port == 0 => write!(line, "; --allow {rule} would permit it on ports 80 and 443"),
            rule => write!(line, "; --allow {rule} would permit it"),
        };
        print_notice(&line);
    }
    if result.unlisted_denials > 0 {
        print_notice(&format!("there were {} earlier denials too", result.unlisted_denials));
    }
}
