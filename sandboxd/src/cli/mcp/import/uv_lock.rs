//! Reads the versions in a project's `uv.lock`, so that `uvx` installs what `uv run` would have installed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::Deserialize;

#[derive(Deserialize)]
struct Lock {
    #[serde(default)]
    package: Vec<Package>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Package {
    name: String,
    version: Option<String>,
    source: toml::Table,
    #[serde(default)]
    dependencies: Vec<Dependency>,
    #[serde(default)]
    optional_dependencies: BTreeMap<String, Vec<Dependency>>,
}

#[derive(Deserialize)]
struct Dependency {
    name: String,
    /// The lock gives this only if it has several versions of the package.
    version: Option<String>,
    marker: Option<String>,
    #[serde(default)]
    extra: Vec<String>,
}

impl Package {
    fn is_project(&self) -> bool {
        ["virtual", "editable"].iter().any(|kind| self.source.get(*kind) == Some(&".".into()))
    }

    fn dependencies_with<'a>(&'a self, extras: &'a [String]) -> impl Iterator<Item = &'a Dependency> {
        let optional = extras.iter().filter_map(|extra| self.optional_dependencies.get(extra));
        self.dependencies.iter().chain(optional.flatten())
    }
}

/// Returns a requirement such as `anyio==4.1` for each package that the project needs with these `extras`.
/// A package that only some platforms need keeps its marker. Development dependencies are left out.
pub fn locked_requirements(text: &str, extras: &[String]) -> Result<BTreeSet<String>, String> {
    let Lock { package: packages } =
        toml::from_str(text).map_err(|error| format!("its uv.lock is not valid: {}", error.message()))?;
    let direct = packages.iter().filter(|package| package.is_project());
    let direct = direct.flat_map(|project| project.dependencies_with(extras));
    let mut queue: VecDeque<_> = direct.map(|dependency| (dependency, BTreeSet::new())).collect();
    let (mut seen, mut requirements) = (BTreeSet::new(), BTreeSet::new());
    while let Some((Dependency { name, version, marker, extra }, mut markers)) = queue.pop_front() {
        markers.extend(marker.iter().map(|marker| format!("({marker})")));
        // Following every combination of markers could take exponential time. A package that only a skipped
        // combination needs is still installed, in its newest version.
        if !seen.insert((name, version, extra, markers.is_empty())) {
            continue;
        }
        let is_wanted = |it: &&Package| it.name == *name && (version.is_none() || it.version == *version);
        let Some(package) = packages.iter().find(is_wanted).filter(|it| !it.is_project()) else { continue };
        let Some(version) = package.version.as_ref().filter(|_| package.source.contains_key("registry"))
        else {
            return Err(format!("{name} does not come from an index; run `uv sync` in its project first"));
        };
        requirements.insert(match markers.is_empty() {
            true => format!("{name}=={version}"),
            false => format!("{name}=={version}; {}", Vec::from_iter(markers.clone()).join(" and ")),
        });
        queue.extend(package.dependencies_with(extra).map(|dependency| (dependency, markers.clone())));
    }
    Ok(requirements)
}
