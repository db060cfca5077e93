//! Parses a registry's `WWW-Authenticate` header, which tells `registry` how to log in.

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
    pub fn parse(header: &str) -> Option<Self> {
        let (scheme, parameters) = header.trim().split_once(' ').unwrap_or((header, ""));
        match &scheme.to_ascii_lowercase()[..] {
            "basic" => Some(Self::Basic),
            "bearer" => Some(Self::Bearer {
                realm: find_parameter(parameters, "realm")?,
                service: find_parameter(parameters, "service"),
            }),
            _ => None,
        }
    }
}

/// Returns the value of the parameter `wanted` in a list of the form `name=value, name="value"`.
fn find_parameter(mut rest: &str, wanted: &str) -> Option<String> {
    loop {
        let (name, after) = rest.split_once('=')?;
        let value;
        (value, rest) = match after.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => after.split_once(',').unwrap_or((after, "")),
        };
        if name.trim_matches([' ', ',']).eq_ignore_ascii_case(wanted) {
            return Some(value.into());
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
}
