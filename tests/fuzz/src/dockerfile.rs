//! The check for the Dockerfile parser, its variable expansion, and the patterns of `.dockerignore`.

use sandboxd_parsers::dockerfile::{Budget, Expander, parse, parse_trigger};
use sandboxd_parsers::dockerignore::IgnoreRules;

/// Parses the input as a Dockerfile, an ONBUILD trigger and a `.dockerignore`, and expands it as a word.
pub fn check_dockerfile(input: &[u8]) {
    check_dockerignore(input);
    let line_count = input.split(|byte| *byte == b'\n').count();
    let check_shown = |line: u32, text: &str| {
        assert!((1..=line_count).contains(&(line as usize)), "there is no line {line}");
        assert!(!text.contains(char::is_control), "{text:?} is not escaped");
    };
    let parsed = parse(input);
    match &parsed {
        Ok(file) => {
            let instructions = file.stages.iter().flat_map(|stage| &stage.instructions);
            instructions.for_each(|instruction| check_shown(instruction.line, &instruction.text));
        }
        Err(error) => check_shown(error.line, &error.problem),
    }
    let Ok(text) = str::from_utf8(input) else { return };
    if !text.contains(['\r', '\u{feff}']) {
        assert_eq!(parse(format!("\u{feff}{}", text.replace('\n', "\r\n")).as_bytes()), parsed);
    }
    let lookup = |name: &str| (name.len() == 1).then(|| format!("/é.{name}*"));
    let budget = Budget::default();
    let expander = Expander::new('\\', &lookup, &budget);
    for result in [
        parse_trigger(text, 1).map(|trigger| trigger.text),
        expander.word(text),
        expander.here_document(text),
    ] {
        check_shown(1, &result.err().unwrap_or_default());
    }
    if !text.contains('\'') {
        assert_eq!(
            Expander::new('\\', &lookup, &Budget::default()).word(&format!("'{text}'")).unwrap(),
            text
        );
    }
}

/// Matches the input's own lines as paths. A folder that can be skipped must have only ignored files.
fn check_dockerignore(input: &[u8]) {
    let Ok(rules) = IgnoreRules::parse(input) else { return };
    for path in String::from_utf8_lossy(input).lines().take(8) {
        let folder = rules.advance(rules.start(), &format!("{path}/"));
        assert!(!rules.ignores_all_in(&folder) || rules.ignores(&rules.advance(&folder, "file")), "{path:?}");
    }
}
