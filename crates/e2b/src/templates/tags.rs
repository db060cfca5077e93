//! Lists, tags and deletes the templates that a key has built.

use std::collections::{BTreeSet, HashSet};

use axum::Json;
use axum::extract::Path;
use axum::response::Response;
use http::StatusCode;
use sandboxd_proto::v1::build_image_request::Start;
use serde::Deserialize;
use serde_json::{Value, json};

use super::builds::build_image;
use super::catalog::{self, DEFAULT_TAG, TemplateName, UNVERIFIED_TAG, Version};
use super::{defaults, not_found};
use crate::control::request::{JsonBody, Paging, Params, format_time};
use crate::control::{RequestContext, snapshots};
use crate::error::{Error, Result};
use crate::key::Key;
use crate::sandbox::ENVD_VERSION;

const MAX_TAGS: usize = 32;

#[derive(Deserialize)]
pub struct Assignment {
    target: String,
    tags: Vec<String>,
}

#[derive(Deserialize)]
pub struct Removal {
    name: String,
    tags: Vec<String>,
}

pub fn parse<'a>(tags: impl IntoIterator<Item = &'a String>) -> Result<BTreeSet<String>> {
    let tags = tags.into_iter().map(|tag| catalog::parse_tag(tag)).collect::<Result<BTreeSet<_>>>()?;
    if tags.len() > MAX_TAGS {
        return Err(Error::invalid(format!("a request can have {MAX_TAGS} tags")));
    }
    Ok(tags)
}

/// Gives a build further tags, and takes them from the builds that had them.
pub async fn add(key: &Key, source: &Version, tags: &[String]) -> Result<()> {
    for tag in tags {
        // The label gives each tag a digest of its own, so that a sandbox keeps only its own tag in use.
        let dockerfile =
            format!("FROM {}\nLABEL e2b.tag={tag} e2b.build={}\n", source.image_name(key), source.build);
        let name = Version { tag: tag.clone(), ..source.clone() }.image_name(key);
        build_image(
            key,
            Start { name, dockerfile: dockerfile.into(), ..Default::default() },
            Vec::new(),
            drop,
        )
        .await?;
    }
    defaults::forget_templates(key).await;
    let mut seen = HashSet::new();
    for version in catalog::read(key).await? {
        let is_obsolete = match version.tag.as_str() {
            UNVERIFIED_TAG => {
                key.templates.builds.get(&version.build).is_none_or(|build| !build.is_running())
            }
            _ => !seen.insert((version.name.clone(), version.tag.clone())),
        };
        if is_obsolete {
            // An image that is in use stays until a later call.
            _ = version.delete(key).await;
        }
    }
    Ok(())
}

pub async fn assign(
    RequestContext { key, .. }: RequestContext,
    JsonBody(body): JsonBody<Assignment>,
) -> Result<(StatusCode, Json<Value>)> {
    let target = TemplateName::parse(&body.target)?;
    // A tag may be written with its template's name in front.
    let own_prefix = format!("{}:", target.name);
    let tags =
        Vec::from_iter(body.tags.iter().map(|tag| tag.strip_prefix(&own_prefix).unwrap_or(tag).to_owned()));
    let tags = Vec::from_iter(parse(&tags)?);
    let version = catalog::find(&key, &target).await?.ok_or_else(|| not_found(&target))?;
    add(&key, &version, &tags).await?;
    Ok((StatusCode::CREATED, Json(json!({"tags": tags, "buildID": version.build}))))
}

pub async fn remove(
    RequestContext { key, .. }: RequestContext,
    JsonBody(body): JsonBody<Removal>,
) -> Result<StatusCode> {
    let tags = parse(&body.tags)?;
    let mut versions = existing_versions(&key, &body.name).await?;
    versions.retain(|version| tags.contains(&version.tag));
    delete_all(&key, versions).await
}

/// Deletes a template or a snapshot, which E2B treats as a kind of template.
pub async fn delete_template(
    RequestContext { key, .. }: RequestContext,
    Path(text): Path<String>,
) -> Result<StatusCode> {
    let name = TemplateName::parse(&text)?;
    if !name.has_default_tag() {
        return Err(Error::invalid("this deletes a whole template; remove a single tag with remove_tags"));
    }
    let stored_snapshots = snapshots::find(&key, &name.name).await?;
    if stored_snapshots.is_empty() {
        return delete_all(&key, existing_versions(&key, &text).await?).await;
    }
    for snapshot in stored_snapshots.into_iter().rev() {
        snapshots::delete(&key, snapshot).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Deletes all of the versions, or none if one is in use.
async fn delete_all(key: &Key, versions: Vec<Version>) -> Result<StatusCode> {
    for version in &versions {
        if version.image(key).await?.users > 0 {
            let problem = format!("a sandbox or a snapshot still uses {}:{}", version.name, version.tag);
            return Err(Error::new(StatusCode::CONFLICT, problem));
        }
    }
    // The oldest goes first, so that a failure never brings back a build that was replaced.
    for version in versions.iter().rev() {
        version.delete(key).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

async fn existing_versions(key: &Key, text: &str) -> Result<Vec<Version>> {
    let name = TemplateName::parse(text)?;
    Some(catalog::versions_of(key, &name.name).await?)
        .filter(|all| !all.is_empty())
        .ok_or_else(|| not_found(&name))
}

pub async fn list(
    RequestContext { key, .. }: RequestContext,
    Path(name): Path<String>,
) -> Result<Json<Vec<Value>>> {
    let mut seen = HashSet::new();
    let versions = existing_versions(&key, &name).await?.into_iter().filter(|it| seen.insert(it.tag.clone()));
    let to_json =
        |it: Version| json!({"tag": it.tag, "buildID": it.build, "createdAt": format_time(it.create_time)});
    Ok(Json(versions.map(to_json).collect()))
}

pub async fn find_alias(
    RequestContext { key, .. }: RequestContext,
    Path(text): Path<String>,
) -> Result<Json<Value>> {
    let name = TemplateName::parse(&text)?;
    let exists = if name.has_default_tag() && !snapshots::find(&key, &name.name).await?.is_empty() {
        true
    } else if name.tag.is_some() {
        name.is_built_in() || catalog::find(&key, &name).await?.is_some()
    } else {
        super::exists(&key, &name.name).await?
    };
    exists.then(|| Json(json!({"templateID": name.name, "public": false}))).ok_or_else(|| not_found(&name))
}

pub async fn describe_template(
    RequestContext { key, .. }: RequestContext,
    Path(name): Path<String>,
) -> Result<Json<Value>> {
    Ok(Json(to_json(&key, &existing_versions(&key, &name).await?).await?))
}

pub async fn list_templates(
    RequestContext { key, .. }: RequestContext,
    Params(page): Params<Paging>,
) -> Result<Response> {
    let mut versions = catalog::versions(&key).await?;
    versions.sort_by(|a, b| a.name.cmp(&b.name));
    let mut templates = Vec::new();
    for versions in Vec::from_iter(versions.chunk_by(|a, b| a.name == b.name)) {
        templates.push((versions[0].create_time, versions[0].name.clone(), to_json(&key, versions).await?));
    }
    Ok(page.respond(templates))
}

/// Describes a template. `versions` has at least one item, and starts with the newest.
async fn to_json(key: &Key, versions: &[Version]) -> Result<Value> {
    let default = versions.iter().find(|version| version.tag == DEFAULT_TAG);
    let shown = default.unwrap_or(&versions[0]);
    let own = catalog::launch(&shown.image(key).await?).request.caps.unwrap_or_default();
    let profile = key.read_profile().await?.defaults.and_then(|defaults| defaults.caps).unwrap_or_default();
    let build = json!({
        "buildID": shown.build,
        "status": "ready",
        "createdAt": format_time(shown.create_time),
        "updatedAt": format_time(shown.create_time),
        "cpuCount": own.cpus.unwrap_or(profile.cpus()).ceil() as u32,
        "memoryMB": own.memory_bytes.unwrap_or(profile.memory_bytes()) >> 20,
        "diskSizeMB": profile.disk_bytes() >> 20,
        "envdVersion": ENVD_VERSION,
    });
    let mut template = json!({
        "templateID": shown.name,
        "names": [shown.name],
        "aliases": [shown.name],
        "public": false,
        "isDefault": false,
        "buildStatus": "ready",
        "buildCount": BTreeSet::from_iter(versions.iter().map(|version| &version.build)).len(),
        // The SDKs require these three fields, which nothing records.
        "createdBy": null,
        "lastSpawnedAt": null,
        "spawnCount": 0,
    });
    for (field, value) in build.as_object().into_iter().flatten() {
        template[field] = value.clone();
    }
    if default.is_some() {
        template["defaultBuild"] = build;
    }
    Ok(template)
}
