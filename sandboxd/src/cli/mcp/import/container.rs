//! Parses a `docker run` or `podman run` command line, so that `convert` can run the same image in a Run.
//!
//! The errors are clauses that complete the message "not converted, because ...".

use std::path::Path;

use anyhow::Result;
use sandboxd_proto::v1;

use crate::cli::client::Client;
use crate::cli::errors::{describe_error, error_reason};
use crate::cli::{images, print_notice};
use sandboxd_model::{Environment, Reference};

/// The flags without a value that are ignored, because a Run either behaves that way already or has no use
/// for them.
const IGNORED_SWITCHES: [&str; 9] =
    ["-i", "-it", "-q", "-ti", "--init", "--interactive", "--quiet", "--read-only", "--rm"];
/// The flags with a value that are ignored for the same reasons.
const IGNORED_OPTIONS: [&str; 7] =
    ["--cap-drop", "--label", "--name", "--net", "--network", "--platform", "--pull"];

/// The settings from a `docker run` command line that have an equivalent in a Run.
#[derive(Debug, Default, PartialEq)]
pub struct Container {
    pub image: String,
    pub env: Environment,
    /// The bind mounts, as `(source, target)`.
    pub mounts: Vec<(String, String)>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    entrypoint: Option<String>,
    pub arguments: Vec<String>,
}

impl Container {
    /// Parses the `words` that follow `docker` or `podman`. `outer_env` is the environment that the client
    /// would give that program, from which `-e NAME` takes its value.
    pub fn parse(words: &[String], outer_env: &Environment) -> Result<Self, String> {
        let mut words = words.iter().map(String::as_str).skip_while(|word| *word == "container");
        if words.next() != Some("run") {
            return Err("it does something with containers other than `run`".into());
        }
        let mut container = Self::default();
        container.image = loop {
            let word = words.next().ok_or("it names no image")?;
            let (flag, attached) =
                word.split_once('=').map_or((word, None), |(flag, value)| (flag, Some(value)));
            let mut value = || attached.or_else(|| words.next()).ok_or(format!("its {flag} has no value"));
            match flag {
                _ if !word.starts_with('-') => break word.into(),
                _ if IGNORED_SWITCHES.contains(&flag) => {}
                _ if IGNORED_OPTIONS.contains(&flag) => _ = value()?,
                "-e" | "--env" => container.env.extend([parse_env(value()?, outer_env)?]),
                "-v" | "--volume" => container.mounts.push(parse_volume(value()?)?),
                "--mount" => container.mounts.push(parse_bind_mount(value()?)?),
                "-u" | "--user" => container.user = Some(value()?.into()),
                "-w" | "--workdir" => container.workdir = Some(value()?.into()),
                "--entrypoint" => container.entrypoint = Some(value()?.into()),
                // Name only the first letter of a short flag, because a secret value may be attached to it.
                _ => {
                    return Err(format!(
                        "a Run has no equivalent of its {}",
                        if flag.starts_with("--") { flag } else { flag.get(..2).unwrap_or("flag") }
                    ));
                }
            }
        };
        container.arguments = words.map(Into::into).collect();
        Ok(container)
    }

    /// Returns the command that Docker would run, from the entrypoint, the arguments and the image's
    /// defaults.
    pub fn command(&self, image: &v1::Image) -> Vec<String> {
        match &self.entrypoint {
            Some(program) => [program]
                .into_iter()
                .filter(|word| !word.is_empty())
                .chain(&self.arguments)
                .cloned()
                .collect(),
            None if self.arguments.is_empty() => [&image.entrypoint[..], &image.cmd].concat(),
            None => [&image.entrypoint[..], &self.arguments].concat(),
        }
    }

    /// Returns the image's metadata, and has the daemon pull the image first if necessary. If no daemon is
    /// running, a private daemon is started with the config file `config`.
    pub fn get_or_pull_image(&self, config: &Path) -> Result<v1::Image, String> {
        let name = self.image.parse::<Reference>()?.to_string();
        let find = async |client: &Client| match client
            .images()
            .get_image(v1::GetImageRequest { name: name.clone(), ..Default::default() })
            .await
        {
            Err(status) if error_reason(&status).as_deref() == Some("IMAGE_NOT_FOUND") => {
                print_notice(&format!("pulling {name}, to see what it runs"));
                images::pull(client, v1::PullImageRequest { name: name.clone(), ..Default::default() }).await
            }
            found => Ok(found?.into_inner().image.unwrap_or_default()),
        };
        let lookup = async {
            match Client::connect_if_running().await? {
                Some(client) => find(&client).await,
                None => {
                    Client::with_running_or_private_daemon(Some(config).filter(|file| file.exists()), find)
                        .await
                }
            }
        };
        let found: Result<_> =
            tokio::task::block_in_place(|| tokio::runtime::Handle::current().block_on(lookup));
        found.map_err(|error| format!("its image is not available: {}", describe_error(&error)))
    }
}

fn parse_env(text: &str, outer_env: &Environment) -> Result<(String, String), String> {
    let given = text.split_once('=').or_else(|| Some((text, outer_env.get(text)?)));
    let (name, value) = given.ok_or(format!("it passes on {text}, which its env does not set"))?;
    Ok((name.into(), value.into()))
}

fn parse_volume(text: &str) -> Result<(String, String), String> {
    // Split at ":/", because the target is absolute, and a reference such as `${env:X}` in the source has a
    // colon.
    let (source, rest) = text.split_once(":/").ok_or("it has a volume with no source")?;
    Ok((source.into(), format!("/{}", rest.split(':').next().unwrap_or_default())))
}

fn parse_bind_mount(text: &str) -> Result<(String, String), String> {
    let pairs: Vec<_> = text.split(',').filter_map(|pair| pair.split_once('=')).collect();
    let find =
        |keys: &[&str]| pairs.iter().find(|(key, _)| keys.contains(key)).map(|(_, value)| value.to_string());
    let paths = find(&["src", "source"]).zip(find(&["dst", "destination", "target"]));
    let (source, target) = paths
        .filter(|_| pairs.contains(&("type", "bind")))
        .ok_or("it has a mount that is not a bind mount of a host folder")?;
    // In an entry's `mounts`, a target such as `/a:rw` would give write access.
    if !target.starts_with('/') || target.contains(':') {
        return Err("it has a mount whose target is not an absolute path without `:`".into());
    }
    Ok((source, target))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Container, String> {
        let words: Vec<_> = line.split(' ').map(Into::into).collect();
        Container::parse(&words, &[("A".into(), "1".into()), ("UNUSED".into(), "2".into())].into())
    }

    #[test]
    fn flags_end_at_the_image() {
        let line = "run -i --rm --name n -e A --env=B=2=3 -v ${env:X}:/b:ro --mount type=bind,src=/c,dst=/d,ro a:1 -v x";
        let container = parse(line).unwrap();
        assert_eq!(container.env, [("A".into(), "1".into()), ("B".into(), "2=3".into())].into());
        assert_eq!(container.mounts, [("${env:X}".into(), "/b".into()), ("/c".into(), "/d".into())]);
        assert_eq!((&container.image[..], container.arguments.join(" ")), ("a:1", "-v x".into()));
    }

    #[test]
    fn arguments_replace_the_images_cmd_and_an_entrypoint_replaces_both() {
        let image = v1::Image { entrypoint: vec!["e".into()], cmd: vec!["c".into()], ..Default::default() };
        let command = |line| parse(line).unwrap().command(&image).join(" ");
        let lines = ["run a", "run a x", "run --entrypoint p a", "run --entrypoint= a x"];
        assert_eq!(lines.map(command), ["e c", "e x", "p", "x"]);
    }

    #[test]
    fn an_unsupported_option_is_named_without_its_value() {
        for (line, reason) in [
            ("run --privileged a", "its --privileged"),
            ("run -eTOKEN=hunter2 a", "its -e"),
            ("run -e B a", "does not set"),
            ("run --mount type=volume,src=a,dst=/b a", "folder"),
            ("exec -i a b", "`run`"),
            ("run -i", "no image"),
        ] {
            assert!(parse(line).unwrap_err().ends_with(reason), "{line}");
        }
    }
}
