//! Parses a registry's `WWW-Authenticate` header, which tells the `ingest` crate how to log in.

use http_auth::{ChallengeParser, ChallengeRef};

/// The kind of authentication that a registry asks for.
#[derive(Debug, PartialEq)]
pub enum Challenge {
    Basic,
    /// The client must get a token from the URL `realm`.
    Bearer {
        realm: String,
        service: Option<String>,
    },
}

impl Challenge {
    /// Returns the first challenge in the header that sandboxd can answer. A syntax error ends the search.
    pub fn parse(header: &str) -> Option<Self> {
        ChallengeParser::new(header.trim()).map_while(Result::ok).find_map(Self::from_parsed)
    }

    fn from_parsed(challenge: ChallengeRef) -> Option<Self> {
        let parameter = |wanted: &str| {
            let found = challenge.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
            found.map(|(_, value)| value.to_unescaped())
        };
        match &challenge.scheme.to_ascii_lowercase()[..] {
            "basic" => Some(Self::Basic),
            "bearer" => Some(Self::Bearer { realm: parameter("realm")?, service: parameter("service") }),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_come_in_any_order_and_may_hold_commas() {
        let header =
            r#"bearer scope="repository:a:pull,push,realm=x", service=a.test,Realm="https://a.test/t?a=b""#;
        let expected =
            Challenge::Bearer { realm: "https://a.test/t?a=b".into(), service: Some("a.test".into()) };
        assert_eq!(Challenge::parse(header), Some(expected));
        assert_eq!(Challenge::parse(r#"Basic realm="a""#), Some(Challenge::Basic));
        for header in ["", "Bearer", "Bearer realm=\"open", "Negotiate a"] {
            assert_eq!(Challenge::parse(header), None, "{header}");
        }
    }

    #[test]
    fn an_unknown_scheme_is_skipped_and_each_challenge_keeps_its_own_parameters() {
        let header = r#"Negotiate, Bearer realm="a\"b", Basic realm="c", service="d""#;
        assert_eq!(Challenge::parse(header), Some(Challenge::Bearer { realm: "a\"b".into(), service: None }));
    }
}
