//! `sandboxd e2b serve`, which runs the endpoint for E2B's SDKs. The endpoint itself is `sandboxd_e2b`.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sandboxd_e2b::{Client, Key, KeyEntry, Server, TlsFiles, read_key_file, read_or_generate_key};
use tonic::transport::Identity;
use tonic::{Request, Status};

use super::client::{is_daemon_remote, lazy_channel};
use super::environment::{HeaderInterceptor, variable};
use super::{print_line, print_notice};

const KEY_VARIABLE: &str = "E2B_API_KEY";

#[derive(Subcommand)]
pub enum E2bCommand {
    /// Serve E2B's API, and print the variables that a client must set
    ///
    /// The endpoint accepts the key in E2B_API_KEY. Without that variable or --keys, it makes a key and
    /// keeps it in ~/.local/state/sandboxd/e2b-key. It is a client of the daemon, and needs no privileges.
    Serve(ServeArgs),
}

#[derive(Args)]
pub struct ServeArgs {
    /// The address to listen on. Any address other than loopback needs TLS
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:3980")]
    listen: SocketAddr,
    /// Serve the API at api.DOMAIN, and each port of a sandbox at PORT-ID.DOMAIN [default: localhost]
    #[arg(long)]
    domain: Option<String>,
    /// The server's certificate chain in PEM format, for *.DOMAIN
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_certificate: Option<PathBuf>,
    /// The certificate's private key in PEM format
    #[arg(long, value_name = "FILE", requires = "tls_certificate")]
    tls_key: Option<PathBuf>,
    /// The profile of the sandboxes [default: default]
    #[arg(long, value_name = "NAME", conflicts_with = "keys")]
    profile: Option<String>,
    /// A file that maps each of several keys to a caller and a profile
    #[arg(long, value_name = "FILE")]
    keys: Option<PathBuf>,
}

pub async fn dispatch(E2bCommand::Serve(args): E2bCommand) -> Result<()> {
    raise_file_limit()?;
    let tls = args.tls_certificate.zip(args.tls_key).map(|(certificate, key)| TlsFiles { certificate, key });
    let server = Server::bind(args.listen, args.domain.as_deref(), tls)?;

    let mut variables = server.client_variables()?;
    let only_key = |key| vec![KeyEntry { key, profile: args.profile, ..Default::default() }];
    let (entries, source) = match (args.keys, variable(KEY_VARIABLE)) {
        (Some(path), _) => (read_key_file(&path)?, format!("a key from {}", path.display())),
        (None, Some(key)) => (only_key(key.trim().into()), "the key from this process's environment".into()),
        (None, None) => {
            let path = state_folder()
                .with_context(|| format!("there is no folder for a new key; set HOME or {KEY_VARIABLE}"))?
                .join("e2b-key");
            let key = read_or_generate_key(&path)?;
            // Under systemd, the output is a log.
            if variable("STATE_DIRECTORY").is_none() {
                variables.insert(0, (KEY_VARIABLE, key.clone()));
            }
            (only_key(key), format!("the key in {}", path.display()))
        }
    };
    let mut keys = Vec::new();
    for entry in entries {
        let name = entry.name.as_ref().map_or("set up the key".into(), |name| format!("the key {name}"));
        keys.push(connect(entry).await.with_context(|| name)?);
    }

    print_notes(&keys).await?;
    print_notice(&format!(
        "serving E2B's API; in a client, set {KEY_VARIABLE} to {source}, and set these variables"
    ));
    variables.iter().try_for_each(|(name, value)| print_line(format!("export {name}={value}")))?;
    server.serve(keys).await;
    Ok(())
}

/// Each connection takes a file descriptor, and the usual soft limit is 1,024.
pub fn raise_file_limit() -> Result<()> {
    let hard = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard })?)
}

/// Returns the folder for a key that this process generates.
pub fn state_folder() -> Option<PathBuf> {
    let beneath = |name, path| variable(name).map(|folder| Path::new(&folder).join(path));
    let folder = variable("STATE_DIRECTORY").map(PathBuf::from);
    folder.or(beneath("XDG_STATE_HOME", "sandboxd")).or(beneath("HOME", ".local/state/sandboxd"))
}

/// Connects to the daemon as the key's own caller, or else as this process.
async fn connect(entry: KeyEntry) -> Result<Key> {
    let read = |path: &Path| fs::read(path).with_context(|| format!("read {}", path.display()));
    let identity = match entry.certificate.as_ref().zip(entry.private_key.as_ref()) {
        Some((certificate, key)) => Some(Identity::from_pem(read(certificate)?, read(key)?)),
        None => None,
    };
    if identity.is_none() && entry.token_file.is_none() {
        // This explains a missing daemon better than the first request would.
        super::client::Client::connect().await?;
        let client = Client::new(|| lazy_channel(None), HeaderInterceptor { is_remote: is_daemon_remote() })?;
        return Key::connect(entry, client).await;
    }
    ensure!(is_daemon_remote(), "a token or a certificate needs an https:// URL in SANDBOXD_ADDRESS");
    let token_file = entry.token_file.clone();
    // The file is read for each request, so that a token can be renewed.
    let add_token = move |mut request: Request<()>| {
        if let Some(path) = &token_file {
            let token =
                fs::read_to_string(path).ok().and_then(|it| format!("Bearer {}", it.trim()).parse().ok());
            let unreadable =
                || Status::unauthenticated(format!("cannot read a token from {}", path.display()));
            request.metadata_mut().insert("authorization", token.ok_or_else(unreadable)?);
        }
        Ok(request)
    };
    Key::connect(entry, Client::new(move || lazy_channel(identity.clone()), add_token)?).await
}

/// Says what the sandboxes of each profile can reach, because E2B's have the internet by default.
async fn print_notes(keys: &[Key]) -> Result<()> {
    for (index, key) in keys.iter().enumerate() {
        let earlier = &keys[..index];
        if key.is_admin && earlier.iter().all(|other| other.caller != key.caller) {
            print_notice(&format!(
                "{} is an admin, so a request with its key can exceed the profile's `max`; run the endpoint \
                 as an ordinary user",
                key.caller
            ));
        }
        if earlier.iter().all(|other| other.profile != key.profile) {
            let egress = key.read_profile().await?.defaults.and_then(|defaults| defaults.egress);
            let rules = egress.unwrap_or_default().allow;
            print_notice(&format!(
                "unlike E2B's, these sandboxes reach only what their profile allows, which for `{0}` is {1}; \
                 the daemon's setting for the whole internet is profiles.{0}.allow = [\"*\"]",
                key.profile,
                if rules.is_empty() { "no network".into() } else { rules.join(", ") }
            ));
        }
    }
    Ok(())
}
