//! Tests for the parsing of image references and for the matching of image rules.

use proptest::prelude::*;

use super::*;

fn digest(digit: char) -> String {
    format!("sha256:{}", String::from(digit).repeat(64))
}

fn covers(rule: &str, name: &str) -> bool {
    rule.parse::<ImageRule>().unwrap().covers(&name.parse().unwrap())
}

#[test]
fn dockers_defaults_are_filled_in() {
    for (text, registry, repository, tag) in [
        ("debian", "docker.io", "library/debian", "latest"),
        ("index.docker.io/debian:13", "docker.io", "library/debian", "13"),
        ("team/tools:V1.2_b", "docker.io", "team/tools", "V1.2_b"),
        ("Example.com:5000/a/b-c", "example.com:5000", "a/b-c", "latest"),
        ("localhost/a", "localhost", "a", "latest"),
        ("localhost:5000", "docker.io", "library/localhost", "5000"),
        ("[::1]:5000/a", "[::1]:5000", "a", "latest"),
    ] {
        let parsed: Reference = text.parse().unwrap();
        assert_eq!(
            (&*parsed.registry, &*parsed.repository, &*parsed.tag.unwrap()),
            (registry, repository, tag)
        );
    }
}

#[test]
fn nothing_that_could_change_a_url_is_a_reference() {
    for text in [
        "",
        "A",
        "a:",
        "a/",
        "/a",
        "a/../b",
        "a?b",
        "a#b",
        "a:b?c",
        "a%2fb",
        "a:..",
        "me@example.com/a",
        "example.com:99999/a",
        "example.com\\x/a",
        "https://example.com/a",
        "a@sha256:12",
        "a@md5:12",
    ] {
        assert!(text.parse::<Reference>().is_err(), "{text}");
    }
}

#[test]
fn a_rule_covers_what_it_names_and_no_neighbour() {
    let (one, two) = (digest('1'), digest('2'));
    assert!(covers("a:1", "docker.io/library/a:1") && !covers("a:1", "a:2"));
    assert!(!covers("a:1", &format!("a:1@{one}")), "a digest would override the tag");
    assert!(covers(&format!("a:1@{one}"), &format!("a@{one}")));
    assert!(!covers(&format!("a:1@{one}"), &format!("a:1@{two}")));
    assert!(covers("a:*", &format!("a@{two}")) && !covers("a:*", "ab:1"));
    assert!(covers("example.com/team/*", "example.com/team/a/b"));
    assert!(!covers("example.com/team/*", "example.com/teams/a"));
    assert!(!covers("example.com/*", "example.com:5000/a") && !covers("example.com/*", "example.com.test/a"));
    assert!(covers("base", "base") && !covers("docker.io/*", "base") && !covers("base", "base:latest"));
    for text in ["*", "*/*", "team/*", "example.com/te*", "example.com//*", "a:1*"] {
        assert!(text.parse::<ImageRule>().is_err(), "{text}");
    }
}

proptest! {
    #[test]
    fn a_name_reads_back_as_itself(
        text in r"((docker\.io|a\.test:1|localhost)/)?((library|localhost|a\.b|c)/){0,2}(a|a\.b|library)(:[1a])?(@sha256:1{64})?"
    ) {
        let name = ImageName::Reference(text.parse().unwrap());
        prop_assert_eq!(name.to_string().parse(), Ok(name));
    }
}
