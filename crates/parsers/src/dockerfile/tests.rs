//! Tests of the Dockerfile parser and of variable expansion.

use proptest::prelude::*;

use super::*;

fn kinds(text: &str) -> Vec<Kind> {
    let mut file = parse(format!("FROM a\n{text}").as_bytes()).unwrap();
    file.stages.remove(0).instructions.into_iter().map(|instruction| instruction.kind).collect()
}

fn shell(text: &str) -> Kind {
    let command = Command::Shell(text.into());
    Kind::Run(Run { command, is_script: false, mounts: Vec::new(), is_offline: false })
}

fn expand(text: &str) -> Result<String, String> {
    let values = [("a", "1"), ("empty", ""), ("path", "/usr/lib/é.tar.gz"), ("star", "x*y")];
    let lookup = |name: &str| values.iter().find(|(own, _)| *own == name).map(|(_, value)| value.to_string());
    Expander::new('\\', &lookup, &Budget::default()).word(text)
}

#[test]
fn continued_lines_are_joined_without_comments_and_blank_lines() {
    assert_eq!(
        kinds("run a \\ \n  # b \\\n\n  c\\\nd # e\nRUN f\\\\\nRUN g \\"),
        [shell("a   cd # e"), shell("f\\\\"), shell("g")]
    );
    let file = parse(b"# syntax=docker/dockerfile:1\n#Escape = `\nFROM a\nRUN b `\n c\\\n\nRUN d").unwrap();
    let instructions = &file.stages[0].instructions;
    assert_eq!((&instructions[0].kind, instructions[1].line), (&shell("b  c\\"), 7));
}

#[test]
fn crlf_and_a_byte_order_mark_change_nothing() {
    let text =
        "# escape=`\nFROM a AS b\nRUN c `\n d\nCOPY <<E /f\ng\nE\nRUN <<E\n#!/bin/sh\nE\nCMD [\"h\"]\n";
    let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(parse(saved.as_bytes()).unwrap(), parse(text.as_bytes()).unwrap());
}

#[test]
fn here_documents_are_found_where_a_shell_finds_them() {
    for command in [
        "cat <<A >a && cat 3<<-'B' >b\n# 1\\\n\nA\n\t2\nB",
        "cat << \"A\"\nFROM b\nA",
        "<<A cat\n1\nA",
        "echo '<<A' \"b <<A\" $((1 << 2)) $(( 1 <<2 ))",
        "<<<a cat",
    ] {
        assert_eq!(kinds(&format!("RUN {command}\nRUN next")), [shell(command), shell("next")]);
    }
    assert_eq!(kinds("RUN <<-A\n\tb\n\t\tc\n\tA"), [shell("b\nc\n")]);
    assert_eq!(kinds("onbuild RUN <<A\nb\nA"), [Kind::OnBuild("RUN <<A\nb\nA".into())]);
    assert_eq!(parse(b"FROM a\nRUN <<A\nb\nA").unwrap().stages[0].instructions[0].text, "RUN <<A");
    assert_eq!(parse_trigger("RUN <<A\nb\nA", 1).unwrap().kind, shell("b\n"));
}

#[test]
fn pairs_and_commands_have_two_forms() {
    let pair = |name: &str, value: &str| (name.to_string(), value.to_string());
    assert_eq!(
        kinds("ENV a b=c  d\nLABEL \"a b\"='c d' e=f\\ g h=\nENTRYPOINT []\nCMD [a]"),
        [
            Kind::Env(vec![pair("a", "b=c  d")]),
            Kind::Label(vec![pair("\"a b\"", "'c d'"), pair("e", "f\\ g"), pair("h", "")]),
            Kind::Entrypoint(Command::Exec(Vec::new())),
            Kind::Cmd(Command::Shell("[a]".into())),
        ]
    );
}

#[test]
fn an_error_names_its_line_and_its_cause() {
    for (text, problem) in [
        ("FETCH\x1b a", "unknown instruction 'FETCH\\u{1b}'"),
        ("RUN --mount=type=secret,id=a b", "type=secret is not supported"),
        ("RUN --mount=target=\"/a b\" c", "cannot have a space"),
        ("RUN --mount=target=/a\\ b c", "cannot have a space"),
        ("RUN --mount=target=/a,mode=700 b", "type=bind has no option \"mode\""),
        ("RUN --mount=source=a b", "needs a target"),
        ("RUN --mount=type=cache,target=/a,from=b c", "type=cache has no option \"from\""),
        ("RUN --network=host a", "--network=host is not supported"),
        ("RUN --security=insecure a", "--security is not supported"),
        ("RUN", "needs a command"),
        ("RUN cat <<A\nb", "no line ends the here-document A"),
        ("RUN cat <<A\nb\nA ", "no space before or after"),
        ("COPY a", "at least two arguments"),
        ("COPY a <<A\nA", "can only be a source"),
        ("COPY --chown a b c", "--chown=VALUE"),
        ("COPY --from=a --from=b c d", "twice"),
        ("ADD --from=a b c", "--from is not supported"),
        ("ENV a", "a has no value"),
        ("ENV a=b c", "c has no value"),
        ("ENV --a=b", "--a=b is not supported"),
        ("SHELL bash -c", "JSON"),
        ("HEALTHCHECK --interval=5 CMD a", "--interval must be a duration"),
        ("ONBUILD FROM a", "cannot follow ONBUILD"),
        ("ONBUILD RUN --privileged a", "--privileged"),
        ("FROM b AS 1", "must start with a letter"),
        ("RUN \0", "NUL"),
    ] {
        let error = parse(format!("FROM a AS first\n\n{text}\n").as_bytes()).unwrap_err();
        assert!(error.line == 3 && error.problem.contains(problem), "{text}: {error:?}");
    }
    for (bytes, line, problem) in [
        (&b"# only a comment"[..], 1, "no FROM"),
        (b"FROM a\rRUN b\r", 1, "CR alone"),
        (b"ARG a\nRUN b", 2, "before the first FROM"),
        (b"FROM a\n# caf\xe9", 2, "not UTF-8"),
        (b"# escape=`\n# syntax=example.com/frontend\nFROM a", 2, "example.com/frontend is not supported"),
        ("FROM a\n".repeat(129).as_bytes(), 129, "128 stages"),
        ("ARG a\n".repeat(1001).as_bytes(), 1001, "1000 instructions"),
        (&vec![b' '; MAX_BYTES + 1], 1, "1MiB"),
    ] {
        let error = parse(bytes).unwrap_err();
        assert!(error.line == line && error.problem.contains(problem), "{problem}: {error:?}");
    }
}

#[test]
fn variables_expand_as_in_docker() {
    for (text, expanded) in [
        (r#"$a ${a}b $ab '$a' "$a'" \$a "\$a\n" $ $1a"#, r"1 1b  $a 1' $a $a\n $ a"),
        ("${a:-x} ${empty:-x} ${empty-x} ${no-x} ${no:-${a}'}'}", "1 x  x 1}"),
        ("${a:+x} ${empty:+x} ${empty+x} ${no+x} ${a:?x} ${empty?x}", "x  x  1 "),
        (
            "${path#*/} ${path##*/} ${path#x} ${path#/???}",
            "usr/lib/é.tar.gz é.tar.gz /usr/lib/é.tar.gz /lib/é.tar.gz",
        ),
        ("${path%.*} ${path%%.*} ${path%/?.*z}", "/usr/lib/é.tar /usr/lib/é /usr/lib"),
        (r"${path/\//-} ${path//\//} ${path/l*t/$a}", "-usr/lib/é.tar.gz usrlibé.tar.gz /usr/1ar.gz"),
        (r"${star#*\*} ${star/\*/-} ${no#a}", "y x-y "),
    ] {
        assert_eq!(expand(text).unwrap(), expanded, "{text}");
    }
    for (text, problem) in [
        ("${empty:?say why}", "empty: say why"),
        ("${no?}", "no needs a value"),
        ("${a", "closing }"),
        ("'a", "closing '"),
        ("${}", "name is missing"),
        ("${a:1:2}", "not supported"),
        (&"${a:-".repeat(100), "nested"),
    ] {
        assert!(expand(text).unwrap_err().contains(problem), "{text}");
    }
}

proptest! {
    #[test]
    fn no_text_causes_a_panic(
        text in r#"((RUN|COPY|ENV|ARG|ONBUILD|CMD|FROM|HEALTHCHECK) |<<|--|\$\{|[-aé=:#%/*}\["'\]\\ \t\r\n]){0,24}"#
    ) {
        let _ = (parse(format!("FROM a\n{text}").as_bytes()), parse_trigger(&text, 1), expand(&text));
    }
}
