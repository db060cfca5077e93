//! Plans the mounts of a RUN instruction.
//!
//! A Run cannot mount anything, so each of these is a folder or a file in the Run's own filesystem. One script
//! puts it in place before the command, and another removes it before the commit. A cache is always empty,
//! which Docker allows. The files of a bind mount are brought in by a copy that comes before the step.

use crate::plan_run::DEFAULT_PATH;
use crate::steps::{Change, Input, Sources};
use crate::values::absolute_path;
use crate::variables::Scope;
use sandboxd_parsers::dockerfile::{Mount, MountContent};
use sandboxd_worker::{CopySource, CopySpec};

const MAX_MOUNTS: usize = 32;

/// Moves what is at the target ($1) into the folder $2. The target then gets the file `source` from that
/// folder, or else becomes an empty folder with mode $3 and owner $4. Two links in $2 record the real target,
/// and its nearest ancestor that was already there. A file there records the target's inode number.
const MOUNT: &str = r#"mkdir -p "$2"; chmod 700 "$2"
target=$1; if [ -e "$1" ]; then target=$(readlink -f "$1"); fi
if [ -f "$2/source" ] && [ -d "$1" ]; then echo "a file cannot be mounted on the folder $1" >&2; exit 1; fi
if [ -e "$1" ] || [ -L "$1" ]; then mv "$target" "$2/original"; fi
parent=$target; until [ -e "$parent/" ]; do parent=${parent%/*}; done
mkdir -p "${target%/*}/"
if [ $# = 2 ]; then mv "$2/source" "$target"; else mkdir "$target"; chown "$4" "$target"; chmod "$3" "$target"; fi
ln -s "$target" "$2/target"; ln -s "$parent/" "$2/parent"; stat -c %i "$target" >"$2/inode""#;

/// Undoes [`MOUNT`]. It fails if the files of a bind mount are gone, or if any mount has moved with a folder
/// above it, because its files would stay in the image. A step may remove a cache, and a new file may then get
/// the same inode number. So a moved mount is recognized by that number together with its name.
const UNMOUNT: &str = r#"target=$(readlink "$2/target"); parent=$(readlink "$2/parent"); read inode <"$2/inode"
if [ $# = 2 ] && [ ! -e "$target" ]; then echo "the step must not move or remove its mount at $1" >&2; exit 1; fi
if [ "$(stat -c %i "$target" 2>/dev/null)" != "$inode" ]; then
  moved=$(find / -xdev -inum "$inode")
  if [ "${moved##*/}" = "${target##*/}" ]; then echo "the step must not move its mount at $1" >&2; exit 1; fi
fi
rm -rf "$target"
if [ -e "$2/original" ] || [ -L "$2/original" ]; then mkdir -p "${target%/*}/"; mv "$2/original" "$target"; fi
while target=${target%/*}; [ "$target/" != "$parent" ] && rmdir "$target" 2>/dev/null; do :; done
rm -rf "$2""#;

/// What a step's mounts add to it.
pub struct Mounts {
    pub copies: Vec<Change>,
    /// The commands that come before the step's own command, and those that come after it.
    pub before: Vec<Vec<String>>,
    pub after: Vec<Vec<String>>,
}

pub fn plan(mounts: &[Mount], sources: &Sources, scope: &Scope, workdir: &str) -> Result<Mounts, String> {
    if mounts.len() > MAX_MOUNTS {
        return Err(format!("a step can have at most {MAX_MOUNTS} mounts"));
    }
    let (mut copies, mut all_arguments) = (Vec::new(), Vec::new());
    for (index, Mount { target, content }) in mounts.iter().enumerate() {
        let (target, folder) =
            (absolute_path(workdir, &scope.word(target)?)?, format!("/.run-mount-{index}"));
        if target == "/" {
            return Err("the target of --mount cannot be /; name a folder, or set WORKDIR first".into());
        }
        let mut arguments = vec![target, folder.clone()];
        match content {
            MountContent::Empty { mode, uid, gid } => {
                arguments.extend(mode_and_owner(&scope.word(mode)?, &scope.word(uid)?, &scope.word(gid)?)?);
            }
            MountContent::Files { from, source } => {
                let input = from.as_ref().map_or(Input::Context, |name| Input::Tree(sources[name].clone()));
                let spec = CopySpec {
                    sources: vec![CopySource::Path(scope.word(source)?)],
                    destination: format!("{folder}/source"),
                    keep_owners: from.is_some(),
                    keep_top_folder: true,
                    ..CopySpec::default()
                };
                copies.push(Change::Copy(input, spec));
            }
        }
        all_arguments.push(arguments);
    }
    // A mount inside another one must come after it.
    all_arguments.sort();
    let before = all_arguments.iter().map(|arguments| command(MOUNT, arguments)).collect();
    let after = all_arguments.iter().rev().map(|arguments| command(UNMOUNT, arguments)).collect();
    Ok(Mounts { copies, before, after })
}

fn command(script: &str, arguments: &[String]) -> Vec<String> {
    let script = format!("set -e; PATH={DEFAULT_PATH}:$PATH\n{script}");
    [&["/bin/sh".into(), "-c".into(), script, "mount".into()], arguments].concat()
}

fn mode_and_owner(mode: &str, uid: &str, gid: &str) -> Result<[String; 2], String> {
    let mode = u32::from_str_radix(mode, 8).ok().filter(|mode| *mode <= 0o7777);
    match (mode, uid.parse::<u32>(), gid.parse::<u32>()) {
        (Some(mode), Ok(uid), Ok(gid)) => Ok([format!("{mode:o}"), format!("{uid}:{gid}")]),
        _ => Err("--mount needs an octal mode, and numbers as uid and gid".into()),
    }
}
