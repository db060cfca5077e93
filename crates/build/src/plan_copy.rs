//! Plans a COPY or an ADD instruction.

use percent_encoding::percent_decode_str;

use crate::steps::{Change, Download, Input, Origin, Sources};
use crate::values::absolute_path;
use crate::variables::Scope;
use sandboxd_model::{Digest, clip};
use sandboxd_parsers::dockerfile::{Source, Transfer};
use sandboxd_worker::{CopySource, CopySpec};

/// Returns one change for each URL, and one for each series of other sources.
pub fn plan(
    transfer: &Transfer,
    sources: &Sources,
    scope: &Scope,
    workdir: &str,
) -> Result<Vec<Change>, String> {
    let from = transfer.from.as_ref().map(|name| &sources[name]);
    let template = CopySpec {
        destination: destination(workdir, &scope.word(&transfer.destination)?)?,
        chown: scope.flag(&transfer.chown)?,
        chmod: scope.flag(&transfer.chmod)?,
        keep_owners: from.is_some(),
        unpack_archives: transfer.unpack.unwrap_or(transfer.is_add),
        parents: transfer.parents,
        exclude: scope.words(&transfer.exclude)?,
        ..Default::default()
    };
    let parse_checksum = |text: String| {
        Digest::parse_oci(&text.to_ascii_lowercase()).ok_or("--checksum must be sha256: and 64 hex digits")
    };
    let checksum = scope.flag(&transfer.checksum)?.map(parse_checksum).transpose()?;

    let mut copies: Vec<(Option<Download>, Vec<CopySource>)> = Vec::new();
    for source in &transfer.sources {
        let source = match source {
            Source::HereDocument { name, content, expands } => {
                let content = if *expands { scope.here_document(content)? } else { content.clone() };
                CopySource::Inline { name: name.clone(), content }
            }
            Source::Path(path) => match scope.word(path)? {
                url if is_url(&url) => {
                    let download = download(transfer.is_add, url, checksum)?;
                    let sources = vec![CopySource::Path(download.file_name.clone())];
                    copies.push((Some(download), sources));
                    continue;
                }
                pattern => CopySource::Pattern(pattern),
            },
        };
        match copies.last_mut() {
            Some((None, sources)) => sources.push(source),
            _ => copies.push((None, vec![source])),
        }
    }
    if checksum.is_some() && !matches!(copies[..], [(Some(_), _)]) {
        return Err("--checksum needs exactly one source, which must be a URL".into());
    } else if copies.len() > 1 && !template.destination.ends_with('/') {
        return Err("with several sources, the destination must end with a slash".into());
    }

    let template_bytes = serde_json::to_vec(&template).map_or(0, |json| json.len());
    let change = |(download, sources): (Option<Download>, Vec<CopySource>)| {
        scope.globals.budget.spend(template_bytes)?;
        let mut spec = CopySpec { sources, ..template.clone() };
        let input = match (download, from) {
            (Some(download), _) => {
                spec.unpack_archives = transfer.unpack == Some(true);
                Input::Url(download)
            }
            (None, Some(origin)) => Input::Tree(origin.clone()),
            _ if spec.sources.iter().all(|source| matches!(source, CopySource::Inline { .. })) => {
                Input::Tree(Origin::Scratch)
            }
            (None, None) => Input::Context,
        };
        spec.validate().map(|()| Change::Copy(input, spec))
    };
    copies.into_iter().map(change).collect()
}

/// Makes a destination absolute. The result ends with a slash if the text names a folder.
fn destination(workdir: &str, text: &str) -> Result<String, String> {
    let path = absolute_path(workdir, text)?;
    let is_folder = matches!(text.rsplit('/').next(), Some("" | "." | ".."));
    Ok(if is_folder && path != "/" { path + "/" } else { path })
}

fn is_url(text: &str) -> bool {
    let is_scheme = |scheme: &str| scheme.chars().all(|c| c.is_ascii_alphanumeric() || c == '+');
    text.split_once("://").is_some_and(|(scheme, _)| is_scheme(scheme))
        || text.starts_with("git@") && text.contains(':')
}

fn download(is_add: bool, url: String, checksum: Option<Digest>) -> Result<Download, String> {
    let (scheme, rest) = url.split_once("://").unwrap_or(("git", ""));
    let location = rest.split(['?', '#']).next().unwrap_or_default();
    let path = percent_decode_str(location.split_once('/').map_or("", |(_, path)| path)).decode_utf8_lossy();
    if !is_add {
        return Err("COPY cannot download a URL; use ADD".into());
    } else if matches!(scheme, "git" | "ssh") || path.ends_with(".git") {
        return Err("a git URL is not supported; use `RUN git clone`".into());
    } else if path.contains('\0') {
        return Err("the URL's path has a NUL in it".into());
    } else if !matches!(&scheme.to_ascii_lowercase()[..], "http" | "https") {
        return Err(format!("a URL with {}:// is not supported; use http or https", clip(scheme, 30)));
    }
    let name = path.rsplit('/').find(|name| !name.is_empty()).filter(|name| !matches!(*name, "." | ".."));
    Ok(Download { file_name: name.unwrap_or("__unnamed__").into(), url, checksum })
}
