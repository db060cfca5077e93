//! Tests for the parsing, matching and comparison of egress rules.

use proptest::prelude::*;
use proptest::sample::select;

use super::*;

fn rule(text: &str) -> Rule {
    text.parse().unwrap()
}

fn host(text: &str) -> Host {
    text.parse().map(Host::Address).unwrap_or_else(|_| Host::Name(HostName::from_ascii(text).unwrap()))
}

#[test]
fn forms_that_people_type_have_one_meaning() {
    for (typed, meant) in [
        (" API.Example.COM. ", "api.example.com"),
        ("bücher.example:8443", "xn--bcher-kva.example:8443"),
        ("*.BÜCHER.example.", "*.xn--bcher-kva.example"),
        ("https://example.com/", "example.com:443"),
        ("HTTP://example.com", "example.com:80"),
        ("https://example.com:8443/", "example.com:8443"),
        ("https://[2001:DB8::1]/", "[2001:db8::1]:443"),
        ("[2001:db8::/32]:*", "[2001:db8::/32]:*"),
        ("[2001:db8::1]", "2001:db8::1"),
        ("::ffff:192.0.2.1", "192.0.2.1"),
        ("192.0.2.0/24:5432", "192.0.2.0/24:5432"),
        ("_srv.my_host", "_srv.my_host"),
    ] {
        assert_eq!(rule(typed).to_string(), meant);
    }
}

#[test]
fn a_malformed_rule_is_named_with_the_right_form() {
    for (typed, advice) in [
        ("", "write example.com"),
        ("*example.com", "*.example.com"),
        ("a.*.example.com", "*.example.com"),
        (".example.com", "*.example.com"),
        ("a.test b.test", "write example.com"),
        ("a.test,b.test", "write example.com"),
        ("127.1", "192.0.2.1"),
        ("192.0.2.256", "192.0.2.1"),
        ("example.com:0", "1 to 65535"),
        ("example.com:65536", "1 to 65535"),
        ("example.com:", "1 to 65535"),
        ("https://example.com/v1", "no path"),
        ("ssh://example.com", "example.com:22"),
        ("192.0.2.1/24", "write 192.0.2.0/24"),
        ("192.0.2.0/33", "write a range"),
        ("localhost:5432", "host_ports"),
        ("[::1]:5432", "host_ports"),
    ] {
        let error = typed.parse::<Rule>().unwrap_err();
        assert!(error.starts_with(&format!("\"{typed}\"")) && error.contains(advice), "{error}");
    }
    assert!(!"https://me:hunter2@example.com/".parse::<Rule>().unwrap_err().contains("hunter2"));
}

#[test]
fn only_a_rule_for_an_internal_range_reaches_into_one() {
    for wide in ["*", "0.0.0.0/0", "128.0.0.0/1", "::/0"].map(rule) {
        for internal in ["169.254.169.254", "::ffff:169.254.169.254", "64:ff9b::a9fe:a9fe", "fd00:ec2::254"] {
            assert!(!wide.matches_host(&host(internal)), "{wide} {internal}");
        }
        assert!(!rule("169.254.169.254").is_within(&[wide]));
    }
    assert!(rule("10.0.0.0/8").permits(&host("64:ff9b::a00:1"), 443));
    assert!(!rule("0.0.0.0/8").matches_host(&host("0.0.0.0")));
}

/// Generates names from only a few labels, so that two names often overlap.
fn names() -> impl Strategy<Value = String> {
    proptest::collection::vec(select(vec!["a", "xa", "test"]), 1..4).prop_map(|labels| labels.join("."))
}

fn addresses() -> impl Strategy<Value = IpAddr> {
    let known = [
        "10.0.0.1",
        "10.1.0.1",
        "11.0.0.1",
        "169.254.169.254",
        "::ffff:10.0.0.1",
        "64:ff9b::b00:1",
        "2600::1",
        "fd00::1",
    ];
    prop_oneof![4 => select(known.map(|text| text.parse::<IpAddr>().unwrap()).to_vec()), 1 => any::<IpAddr>()]
}

fn rules() -> impl Strategy<Value = Rule> {
    let range = (addresses(), select(vec![0, 7, 8, 16, 32])).prop_map(|(address, length)| {
        format!("[{}]", IpNet::new(unwrap_ipv4(address), length).unwrap().trunc())
    });
    let hosts = prop_oneof![Just("*".into()), names(), names().prop_map(|name| format!("*.{name}")), range];
    (hosts, select(vec!["", ":80", ":443", ":22", ":*"]))
        .prop_filter_map("loopback", |(hosts, port)| format!("{hosts}{port}").parse().ok())
}

fn hosts() -> impl Strategy<Value = Host> {
    prop_oneof![names().prop_map(|name| host(&name)), addresses().prop_map(Host::Address)]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4096))]

    #[test]
    fn a_wildcard_matches_whole_labels_below_its_name(parent in names(), name in names()) {
        let (parent_labels, labels): (Vec<_>, Vec<_>) = (parent.split('.').collect(), name.split('.').collect());
        let expected = labels.len() > parent_labels.len() && labels.ends_with(&parent_labels);
        prop_assert_eq!(rule(&format!("*.{parent}")).permits(&host(&name), 443), expected);
    }

    #[test]
    fn a_rule_within_others_permits_nothing_that_they_do_not(
        narrow in rules(), wider in proptest::collection::vec(rules(), 0..4), host in hosts(), port in select(vec![22, 80, 443, 8080]),
    ) {
        prop_assert!(narrow.is_within(std::slice::from_ref(&narrow)));
        if narrow.is_within(&wider) && narrow.permits(&host, port) {
            prop_assert!(wider.iter().any(|rule| rule.permits(&host, port)));
        }
    }

    #[test]
    fn the_rule_that_a_denial_suggests_permits_it(host in hosts(), port in 1..=u16::MAX) {
        prop_assume!(!matches!(host, Host::Address(address) if is_loopback(address)));
        prop_assert!(Rule::for_destination(&host, Some(port)).unwrap().permits(&host, port));
    }

    #[test]
    fn what_is_shown_reads_back_the_same(valid in rules(), any in "[ *.:/\\[\\]0-9a-fx]{0,12}|\\PC{0,8}") {
        for rule in [valid].into_iter().chain(any.parse()) {
            prop_assert_eq!(rule.to_string().parse(), Ok(rule));
        }
    }
}
