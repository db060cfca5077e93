//! Tests of what the library keeps, collects and evicts. The layers are plain files, which are never mounted.

use std::thread::sleep;
use std::time::{Duration, SystemTime};

use tempfile::TempDir;

use super::*;
use sandboxd_model::units::{KIB, MIB};
use sandboxd_model::{Error, ImageLink, Reason};

/// Returns a library with room for `layers` layers, each of which takes 1 MiB.
fn library_for(layers: u64) -> (TempDir, Library) {
    let state = tempfile::tempdir_in("/var/tmp").unwrap();
    let library = Library::new(state.path(), move || layers * MIB + 256 * KIB);
    (state, library)
}

fn new_work(library: &Library) -> WorkDir {
    library.try_claim(Digest(rand::random())).unwrap().unwrap()
}

fn key(letter: char) -> Digest {
    Digest::sha256(letter.to_string())
}

/// Adds a tree that has a layer for each letter.
fn add_tree(library: &Library, work: &WorkDir, letters: &str) -> Result<Tree> {
    // A file's ctime advances in clock ticks.
    sleep(Duration::from_millis(11));
    let tree = Tree { layers: letters.chars().map(key).collect(), ..Tree::default() };
    for &key in &tree.layers {
        let path = work.new_path();
        fs::write(&path, vec![1; MIB as usize])?;
        library.add_layer(work, key, &path)?;
    }
    library.add_tree(work, tree.id(), &tree).map(|()| tree)
}

/// Adds an image that is named after its layers.
fn add(library: &Library, letters: &str, was_pulled: bool, tenant: Option<&str>) -> Result<ImageLink> {
    let work = new_work(library);
    let tree = add_tree(library, &work, letters)?.id();
    let (name, tenant) = (letters.parse().unwrap(), tenant.map(Into::into));
    let link = ImageLink { name, tenant, digest: tree, tree, was_pulled, create_time: SystemTime::now() };
    Ok(library.link(&link)?.unwrap().link)
}

fn pull(library: &Library, letters: &str) -> Result<ImageLink> {
    add(library, letters, true, None)
}

fn add_step(library: &Library, letters: &str, tenant: Option<&str>) -> Tree {
    let work = new_work(library);
    let tree = add_tree(library, &work, letters).unwrap();
    library.cache(Digest::sha256(letters), tree.id(), tenant).map(|()| tree).unwrap()
}

fn layers(library: &Library) -> String {
    ('a'..='z').filter(|letter| library.item(LAYERS, key(*letter)).exists()).collect()
}

fn names(library: &Library) -> String {
    let names = library.list().unwrap().into_iter().map(|image| image.link.name.to_string());
    Vec::from_iter(names).join(" ").replace(":latest", "")
}

fn reason<T>(outcome: Result<T>) -> Reason {
    Error::from(outcome.err().unwrap()).reason
}

/// Fails if a change to the types or the file names would make users' stored images unreadable.
#[test]
fn a_library_of_format_1_still_opens() {
    let (_state, library) = library_for(1);
    let tree = "trees/30ff2fe5a75aa542b189e6095cb9174bcea14b7c72003096636c30f984b4bf1c";
    let name = "names/aeb2deb472c4271c8c1694b969042a4f97fe7d0fc52690ea4bb42e3ad4442313";
    let contents = include_str!("format_1_sample.jsonl").lines().chain(["the disk"]);
    for (path, content) in
        [name.into(), format!("{tree}/record"), format!("{tree}/disk")].iter().zip(contents)
    {
        let path = library.dir.join(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, content)).unwrap();
    }
    for _ in 0..2 {
        assert_eq!(library.collect_garbage().unwrap(), 0);
        let image = library.find(&"example.com/tools:1".parse().unwrap(), Some("a")).unwrap().unwrap();
        assert_eq!((&image.config.defaults.workdir[..], &image.config.cmd[0][..]), ("/app", "sh"));
        assert_eq!(fs::read(library.flat_path(&image.link).unwrap()).unwrap(), b"the disk");
    }
}

#[test]
fn a_layer_stays_for_as_long_as_a_name_a_step_a_run_or_a_job_needs_it() {
    let (state, library) = library_for(9);
    let (named, held) = (pull(&library, "ab").unwrap(), pull(&library, "ac").unwrap());
    library.hold(&held, state.path()).unwrap();
    library.remove_links(&[held]).unwrap();
    library.add_layer_note(key('b'), named.digest, &7).unwrap();
    add_step(&library, "ad", None);
    let work = new_work(&library);
    add_tree(&library, &work, "e").unwrap();
    add_tree(&library, &new_work(&library), "af").unwrap();
    library.collect_garbage().unwrap();
    assert_eq!(layers(&library), "abcde");
    assert_eq!([named.digest, key('z')].map(|name| library.layer_note(key('b'), name)), [Some(7), None]);

    assert!(library.keep_layer(&work, key('b')).unwrap() && !library.keep_layer(&work, key('f')).unwrap());
    // A lease stops only eviction.
    let _lease = library.find(&named.name, None).unwrap();
    assert_eq!(library.prune(|_| false).unwrap().1 / MIB, 1);
    assert_eq!(layers(&library), "abce");
    drop(work);
    fs::remove_file(state.path().join("image-hold")).unwrap();
    library.collect_garbage().unwrap();
    for folder in [NAMES, STEPS, TREES, LAYERS, NOTES, WORK] {
        assert_eq!(fs::read_dir(library.dir.join(folder)).unwrap().count(), 0, "{folder}");
    }
}

#[test]
fn a_record_that_cannot_be_read_stops_the_sweep_until_its_image_is_removed() {
    let (_state, library) = library_for(1);
    let link = pull(&library, "a").unwrap();
    fs::write(library.record_path(link.tree), "{").unwrap();
    assert!(library.collect_garbage().is_err() && layers(&library) == "a");
    library.remove(&link.name, None).and_then(|()| library.collect_garbage()).unwrap();
    assert_eq!(layers(&library), "");
}

#[test]
fn the_least_recently_used_goes_first_and_only_if_that_frees_something() {
    let (_state, library) = library_for(5);
    pull(&library, "a").unwrap();
    let used_later = pull(&library, "b").unwrap();
    add_step(&library, "c", None);
    pull(&library, "d").and_then(|_| pull(&library, "ae")).unwrap();
    fs::write(library.item(TREES, used_later.tree).join(FLAT), "a copy").unwrap();
    library.keep_tree(&new_work(&library), used_later.tree).unwrap();
    pull(&library, "f").unwrap();
    assert_eq!((&*layers(&library), &*names(&library)), ("abdef", "a ae b d f"));
    pull(&library, "g").unwrap();
    assert_eq!((&*layers(&library), &*names(&library)), ("abefg", "a ae b f g"));
    assert!(library.cached(&new_work(&library), Digest::sha256("c")).unwrap().is_none());
}

#[test]
fn nothing_that_is_in_use_or_cannot_be_pulled_again_is_evicted() {
    let (state, library) = library_for(5);
    add(&library, "a", false, None).unwrap();
    let [held, kept, leased, _idle] = ["b", "c", "d", "e"].map(|letters| pull(&library, letters).unwrap());
    library.hold(&held, state.path()).unwrap();
    let work = new_work(&library);
    library.keep_tree(&work, kept.tree).unwrap();
    let image = library.find(&leased.name, None).unwrap();
    assert_eq!(reason(library.make_room(2 * MIB, 5 * MIB)), Reason::ImageTooLarge);
    assert_eq!(layers(&library), "abcde");
    add(&library, "f", false, None).unwrap();
    assert_eq!((reason(pull(&library, "g")), &*layers(&library)), (Reason::ImageTooLarge, "abcdf"));
    drop(image);
    pull(&library, "g").unwrap();
    assert_eq!(names(&library), "a b c f g");
}

#[test]
fn a_tenant_finds_its_own_name_first_and_never_that_of_another() {
    let (_state, library) = library_for(2);
    let (shared, own) = (pull(&library, "a").unwrap(), add(&library, "b", false, Some("one")).unwrap());
    library.link(&ImageLink { name: shared.name.clone(), ..own.clone() }).unwrap();
    let find = |name: &str, tenant| {
        library.find(&name.parse().unwrap(), tenant).unwrap().map(|image| image.link.tree)
    };
    let by_digest = format!("b@{}", own.digest.to_oci_string());
    assert_eq!([find("a", Some("one")), find(&by_digest, Some("one"))], [Some(own.tree); 2]);
    for tenant in [None, Some("two")] {
        assert_eq!(
            [find("a", tenant), find("b", tenant), find(&by_digest, tenant)],
            [Some(shared.tree), None, None]
        );
        assert_eq!(reason(library.remove(&own.name, tenant)), Reason::ImageNotFound);
    }
}

#[test]
fn a_tenant_at_its_limit_loses_its_oldest_steps_and_pays_for_no_shared_layer() {
    let (_state, library) = library_for(9);
    pull(&library, "a").and_then(|_| add(&library, "ab", false, Some("one"))).unwrap();
    add_step(&library, "c", Some("two"));
    let max = 3 * MIB + 512 * KIB;
    for letters in ["ad", "ae", "af"] {
        library.make_room_for_tenant("one", &add_step(&library, letters, Some("one")), max).unwrap();
    }
    assert_eq!(layers(&library), "abcef");
    let work = new_work(&library);
    let large = add_tree(&library, &work, "ghi").unwrap();
    assert_eq!(reason(library.make_room_for_tenant("one", &large, max)), Reason::QuotaExceeded);
}
