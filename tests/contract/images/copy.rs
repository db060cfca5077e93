//! Tests of COPY and ADD that `tests/dockerfiles` cannot make: errors, limits, the cache, and the points in
//! which buildah differs from Docker.

use std::fs;

use sandboxd_tests::images::*;
use sandboxd_tests::*;

/// Prints a line for each file in the only layer of the archive `out.tar`.
const LIST: &str = "
outer = tarfile.open('out.tar')
read = lambda descriptor: outer.extractfile('blobs/' + descriptor['digest'].replace(':', '/'))
manifest = json.load(read(json.load(outer.extractfile('index.json'))['manifests'][0]))
for m in (inner := tarfile.open(fileobj=read(manifest['layers'][0]))):
    content = inner.extractfile(m).read().decode() if m.isreg() else m.linkname
    print(f'{m.name} {m.mode:o} {m.uid}:{m.gid} {content}'.strip())";

struct Builder {
    daemon: Daemon,
    workspace: ImageWorkspace,
}

impl Builder {
    /// Starts a daemon, and makes a context of `members`, which are Python expressions for tar members.
    fn new(config: &str, members: &str) -> Self {
        let workspace = ImageWorkspace::create();
        workspace.run_python(&format!("save(layer({members}))"));
        workspace.sh("mkdir context; tar -xpf image.tar -C context");
        Self { daemon: Daemon::with_config(config), workspace }
    }

    /// Builds `steps` from scratch, and returns whether that worked, and its progress or its error.
    fn build(&self, steps: &str) -> (bool, String) {
        fs::write(self.workspace.path("Dockerfile"), format!("FROM scratch AS first\n{steps}\n")).unwrap();
        let mut command = self.daemon.cli(&["image", "build", "-t", "built", "-f", "Dockerfile", "context"]);
        let output = command.current_dir(self.workspace.path("")).output().unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    }

    /// Builds `steps`, and returns a listing of the image's files.
    #[track_caller]
    fn files(&self, steps: &str) -> String {
        let (is_built, log) = self.build(steps);
        assert!(is_built, "{log}");
        let _ = fs::remove_file(self.workspace.path("out.tar"));
        self.daemon.image(&["export", "built", self.workspace.path("out.tar").to_str().unwrap()]);
        self.workspace.run_python(LIST)
    }

    #[track_caller]
    fn assert_fails(&self, steps: &str, expected: &str) {
        let (is_built, log) = self.build(steps);
        assert!(!is_built && log.contains(expected), "{steps}\n{log}");
    }
}

#[track_caller]
fn assert_has(listing: &str, lines: &[&str]) {
    for expected in lines {
        assert!(listing.lines().any(|line| line == *expected), "`{expected}` is not in:\n{listing}");
    }
}

#[test]
fn copy_gives_the_modes_and_owners_that_docker_gives() {
    let builder = Builder::new(
        "",
        "file('etc/passwd', b'app:x:12:34::/:'), file('setuid', b'1', mode=0o6755, uid=5), \
         file('src/plain', b'2', mode=0o600), file('src/tool', b'3', mode=0o700), folder('src/sub', mode=0o700)",
    );
    let listing = builder.files(
        "COPY etc /etc\nCOPY setuid /\nCOPY --chown=app setuid /owned\nCOPY --chown=root:7 setuid /of-root
         COPY --chmod=770 src/plain /octal/below/\nCOPY --chmod=u=rwX,go=rX src /symbolic
         COPY --exclude=tool src/* /excluded/\nUSER app\nWORKDIR /etc/work",
    );
    assert_has(
        &listing,
        &[
            "setuid 6755 0:0 1",
            "owned 6755 12:34 1",
            "of-root 6755 0:7 1",
            "octal 770 0:0",
            "octal/below/plain 770 0:0 2",
            "symbolic 755 0:0",
            "symbolic/plain 644 0:0 2",
            "symbolic/sub 755 0:0",
            "symbolic/tool 755 0:0 3",
            "excluded/plain 600 0:0 2",
            "etc 755 0:0",
            "etc/work 755 12:34",
        ],
    );
    assert!(!listing.contains("excluded/tool"), "{listing}");
}

#[test]
fn symlinks_stay_inside_the_source_the_image_and_an_archives_destination() {
    let canary = scratch_dir();
    fs::write(canary.path().join("canary"), "outside").unwrap();
    let outside = canary.path().to_str().unwrap();
    let builder = Builder::new(
        "",
        &format!(
            "file('real', b'inside'), symlink('absolute', '/real'), symlink('climbing', '../../../../real'), \
             symlink('leaving', '{outside}/canary'), symlink('links/out', '{outside}'), \
             symlink('links/lib', 'usr/lib'), folder('links/usr/lib'), symlink('links/alias', 'target'), \
             file('overlay/lib/added', b'added'), \
             file('a.tar', layer(symlink('up', '/'), file('up/kept', b'kept'), file('.wh.real', b'plain')))"
        ),
    );
    let listing = builder.files(
        "COPY real /a/\nADD a.tar /a
         FROM scratch\nCOPY absolute climbing ../../real /\nCOPY links /\nCOPY real /out/canary
         COPY real /alias\nCOPY overlay /\nCOPY --from=first /a/kept /a/real /a/\nCOPY --from=first /a/.wh.real /wh",
    );
    let in_image = format!("{}/canary 755 0:0 inside", &outside[1..]);
    assert_has(
        &listing,
        &["absolute 755 0:0 inside", "climbing 755 0:0 inside", "real 755 0:0 inside", &in_image],
    );
    assert_has(&listing, &["target 755 0:0 inside", "lib 777 0:0 usr/lib", "usr/lib/added 755 0:0 added"]);
    assert_has(&listing, &["a/kept 755 0:0 kept", "a/real 755 0:0 inside", "wh 755 0:0 plain"]);
    builder.assert_fails("COPY leaving /", "the source \"leaving\" does not exist: a symlink leads to");
    builder.assert_fails(&format!("COPY ../../../..{outside}/canary /"), "does not exist");
    assert_eq!(fs::read_to_string(canary.path().join("canary")).unwrap(), "outside");
}

#[test]
fn a_copy_that_cannot_be_made_names_the_cause() {
    let builder = Builder::new(
        "images = { max_size = '1M', max_entries = 100 }",
        "file('a'), file('b'), file('tree/a/inner'), symlink('loop', 'loop'), file('third', bytes(400_000)), \
         file('cut.tar', layer(file('a', bytes(5000)))[:2000]), file('climbs.tar', layer(file('../a'))), \
         file('large.tgz', gzip.compress(layer(file('a', bytes(2 << 20))))), \
         file('many.tgz', gzip.compress(layer(*(file(str(n)) for n in range(101)))))",
    );
    for (steps, expected) in [
        ("COPY a missing /to/", "the source \"missing\" does not exist"),
        ("COPY --parents tree/missing /to/", "the source \"tree/missing\" does not exist"),
        ("COPY loop /", "Too many levels of symbolic links"),
        ("COPY [ab /to/", "the pattern \"[ab\" is invalid"),
        ("COPY ? /to", "the destination \"/to\" cannot hold several files"),
        ("COPY a /\nCOPY b /a/", "the destination \"/a\" cannot be a folder"),
        ("COPY a /\nWORKDIR /a/below", "the destination \"/a/below\" cannot be a folder"),
        ("COPY a /\nCOPY tree /", "the destination \"/a\" is not a folder"),
        ("COPY tree /\nCOPY a /", "the destination \"/a\" is a folder"),
        ("COPY --chown=nobody a /", "\"nobody\" is not in the image's /etc/passwd"),
        ("COPY --chown=0:staff a /", "\"staff\" is not in the image's /etc/group"),
        ("COPY --chmod=999 a /", "--chmod=999 is neither"),
        ("ADD cut.tar /", "it is cut short"),
        ("ADD climbs.tar /to/", "may not have `..`"),
        ("ADD large.tgz /", "images.max_size"),
        ("COPY third third third /to/", "images.max_size"),
        ("ADD many.tgz /", "images.max_entries"),
    ] {
        builder.assert_fails(steps, expected);
    }
}

#[test]
fn a_cached_copy_is_redone_for_any_change_but_a_time_an_owner_or_another_file() {
    let builder = Builder::new("", "file('src/a', b'1'), symlink('src/link', 'a'), file('src/skipped')");
    let is_cached_after = |change: &str| {
        builder.workspace.sh(&format!("cd context; {change}"));
        let (is_built, log) = builder.build("COPY --exclude=skipped src /");
        assert!(is_built, "{log}");
        log.to_lowercase().contains("cached")
    };
    assert!(!is_cached_after(":"));
    assert!(is_cached_after("touch -d 2001-01-01 src/a; chown 5:5 src/a; echo >other; echo >src/skipped"));
    for change in
        ["printf 2 >src/a", "chmod 600 src/a", "mv src/a src/b", "ln -sf b src/link", "mkdir src/new"]
    {
        assert!(!is_cached_after(change), "{change}");
    }
}
