//! Parses Dockerfiles, with the meaning that Docker's BuildKit gives them. The `build` crate plans a build
//! from the result, and uses [`Expander`] for the variables.
//!
//! `lines` splits a file into statements, `instruction` parses one statement into the types of `syntax`, and
//! `flags` reads its flags. `expand` substitutes variables, with the wildcards of `pattern`.

mod budget;
mod expand;
mod flags;
mod instruction;
mod lines;
mod pattern;
mod syntax;
#[cfg(test)]
mod tests;

pub use self::budget::Budget;
pub use self::expand::Expander;
pub use self::syntax::*;
use sandboxd_model::clip;

const MAX_BYTES: usize = 1 << 20;
pub const MAX_INSTRUCTIONS: usize = 1000;
const MAX_STAGES: usize = 128;

/// Parses a whole Dockerfile, and refuses everything in it that sandboxd does not support.
pub fn parse(bytes: &[u8]) -> Result<Dockerfile, SyntaxError> {
    let text = decode(bytes)?;
    if text.trim().contains('\r') && !text.trim().contains('\n') {
        let problem = "the lines end with CR alone; save the file with LF or CRLF line ends".into();
        return Err(SyntaxError { line: 1, problem });
    }
    let escape = read_directives(&text)?;
    let mut file = Dockerfile { escape, global_args: Vec::new(), stages: Vec::new() };
    for (count, statement) in lines::statements(&text, escape).enumerate() {
        let statement = statement?;
        let (line, text) = (statement.line, statement.summary());
        let refuse = |problem| SyntaxError { line, problem };
        if count == MAX_INSTRUCTIONS {
            return Err(refuse(format!("a Dockerfile can have at most {MAX_INSTRUCTIONS} instructions")));
        }
        match (instruction::parse(&statement, escape).map_err(refuse)?, file.stages.last_mut()) {
            (Kind::From(from), _) => {
                if file.stages.len() == MAX_STAGES {
                    return Err(refuse(format!("a Dockerfile can have at most {MAX_STAGES} stages")));
                }
                file.stages.push(Stage { line, text, from, instructions: Vec::new() });
            }
            (kind, Some(stage)) => stage.instructions.push(Instruction { line, text, kind }),
            (kind @ Kind::Arg(_), None) => file.global_args.push(Instruction { line, text, kind }),
            (_, None) => return Err(refuse("only ARG can come before the first FROM".into())),
        }
    }
    match file.stages.is_empty() {
        true => Err(SyntaxError { line: 1, problem: "the Dockerfile has no FROM instruction".into() }),
        false => Ok(file),
    }
}

/// Parses an ONBUILD trigger from the config of an image. It counts as part of the FROM on `line`.
pub fn parse_trigger(trigger: &str, line: u32) -> Result<Instruction, String> {
    let text = decode(trigger.as_bytes()).map_err(|error| error.problem)?;
    let mut statements = lines::statements(&text, '\\');
    let (Some(statement), None) = (statements.next(), statements.next()) else {
        return Err("it must be exactly one instruction".into());
    };
    let statement = statement.map_err(|error| error.problem)?;
    let kind = instruction::parse_trigger(&statement, '\\')?;
    Ok(Instruction { line, text: format!("ONBUILD {}", statement.summary()), kind })
}

/// Returns the text without a byte order mark, and with Unix line ends.
fn decode(bytes: &[u8]) -> Result<String, SyntaxError> {
    let refuse_at = |offset: usize, problem: &str| SyntaxError {
        line: 1 + memchr::memchr_iter(b'\n', &bytes[..offset]).count() as u32,
        problem: problem.into(),
    };
    if bytes.len() > MAX_BYTES {
        return Err(refuse_at(MAX_BYTES, "a Dockerfile can have at most 1MiB"));
    }
    let text = str::from_utf8(bytes)
        .map_err(|error| refuse_at(error.valid_up_to(), "the text is not UTF-8; save the file as UTF-8"))?;
    match text.find('\0') {
        Some(offset) => Err(refuse_at(offset, "the text has a NUL in it; save the file as UTF-8")),
        None => Ok(text.strip_prefix('\u{feff}').unwrap_or(text).replace("\r\n", "\n")),
    }
}

/// Reads the parser directives at the top of the file, and returns the escape character.
fn read_directives(text: &str) -> Result<char, SyntaxError> {
    let comments = text.lines().map(str::trim_start).take_while(|line| line.starts_with('#'));
    let header = comments.chain(["FROM scratch"]).collect::<Vec<_>>().join("\n");
    let parsed = parse_dockerfile::parse(&header).map_err(|error| SyntaxError {
        line: error.line().max(1) as u32,
        problem: clip(&format!("{error:#}"), 200),
    })?;
    let directives = parsed.parser_directives;
    if let Some(syntax) = directives.syntax.filter(|syntax| !is_standard_frontend(syntax.value.value)) {
        return Err(SyntaxError {
            line: 1 + header[..syntax.span().start].matches('\n').count() as u32,
            problem: format!(
                "the syntax {} is not supported; only docker/dockerfile is",
                clip(syntax.value.value, 100)
            ),
        });
    }
    Ok(directives.escape.map_or('\\', |escape| escape.value.value))
}

/// Whether `image` is a version of Docker's own frontend, on any registry.
fn is_standard_frontend(image: &str) -> bool {
    let mut parts = image.rsplit('/');
    let name = parts.next().and_then(|last| last.split([':', '@']).next());
    matches!(name, Some("dockerfile" | "dockerfile-upstream")) && parts.next() == Some("docker")
}
