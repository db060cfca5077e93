//! Parses one statement with the `parse-dockerfile` crate, and converts the result to the types of `syntax`.

use parse_dockerfile::{self as parser, HealthcheckArguments, JsonOrStringArray, UnescapedString};

use super::flags::{self, Flags};
use super::lines::{Statement, split_first_word, word_ranges};
use super::syntax::{Base, Command, Kind, Run, Source, Transfer};
use sandboxd_model::{Healthcheck, clip};

/// The parser accepts most instructions only inside a stage.
const PREFIX: &str = "FROM scratch\n";

pub fn parse(statement: &Statement, escape: char) -> Result<Kind, String> {
    let (keyword, rest) = statement.split_keyword();
    let has_flags = ["FROM", "RUN", "COPY", "ADD", "HEALTHCHECK"].contains(&&keyword[..]);
    if let Some(flag) = rest.strip_prefix("--").filter(|_| !has_flags) {
        return Err(flags::unsupported(split_first_word(flag).0));
    } else if keyword == "ONBUILD" {
        parse_trigger(&Statement { text: rest.into(), ..statement.clone() }, escape)?;
        return Ok(Kind::OnBuild(statement.with_documents(rest)));
    }
    // ENTRYPOINT is parsed as CMD, because the parser refuses `ENTRYPOINT []`.
    let original = format!("{PREFIX}{} {rest}", if keyword == "ENTRYPOINT" { "CMD" } else { &keyword });
    let masked = if has_flags { mask_redirections(&original) } else { original.clone() };
    let parsed = parser::parse_iter(&masked).ok().and_then(|mut instructions| instructions.nth(1));
    let parsed =
        parsed.ok_or_else(|| unknown(&keyword))?.map_err(|error| clip(&format!("{error:#}"), 200))?;
    Ok(match parsed {
        parser::Instruction::From(from) => Kind::From(base(&from)?),
        parser::Instruction::Arg(arg) => Kind::Arg(declarations(&arg.arguments.value, escape)?),
        parser::Instruction::Env(env) => Kind::Env(pairs(&env.arguments.value, escape)?),
        parser::Instruction::Label(label) => Kind::Label(pairs(&label.arguments.value, escape)?),
        parser::Instruction::Run(parsed) => {
            Kind::Run(run(statement, Flags::new(&parsed.options), command(&parsed.arguments, &original)?)?)
        }
        parser::Instruction::Copy(copy) => {
            let sources = sources(statement, &copy.src, &original)?;
            Kind::Copy(transfer(false, Flags::new(&copy.options), sources, &copy.dest)?)
        }
        parser::Instruction::Add(add) => {
            let sources = sources(statement, &add.src, &original)?;
            Kind::Copy(transfer(true, Flags::new(&add.options), sources, &add.dest)?)
        }
        parser::Instruction::Cmd(cmd) if keyword == "CMD" => Kind::Cmd(command(&cmd.arguments, &original)?),
        parser::Instruction::Cmd(cmd) => Kind::Entrypoint(command(&cmd.arguments, &original)?),
        parser::Instruction::Shell(shell) => Kind::Shell(strings(&shell.arguments)),
        parser::Instruction::Workdir(workdir) => Kind::Workdir(workdir.arguments.value.into()),
        parser::Instruction::User(user) if word_ranges(&user.arguments.value, escape).len() > 1 => {
            return Err("USER takes exactly one argument".into());
        }
        parser::Instruction::User(user) => Kind::User(user.arguments.value.into()),
        parser::Instruction::Stopsignal(signal) => Kind::StopSignal(signal.arguments.value.into()),
        parser::Instruction::Expose(expose) => Kind::Expose(strings(&expose.arguments)),
        parser::Instruction::Volume(volume) => Kind::Volume(match &volume.arguments {
            JsonOrStringArray::Json(paths) => strings(&paths.value),
            JsonOrStringArray::String(paths) => strings(paths),
        }),
        parser::Instruction::Healthcheck(check) => Kind::Healthcheck(healthcheck(&check, &original)?),
        parser::Instruction::Maintainer(maintainer) => Kind::Maintainer(maintainer.name.value.into()),
        _ => return Err(unknown(&keyword)),
    })
}

/// Parses the instruction that follows ONBUILD.
pub fn parse_trigger(statement: &Statement, escape: char) -> Result<Kind, String> {
    match &statement.split_keyword().0[..] {
        "" => Err("ONBUILD needs an instruction".into()),
        keyword @ ("ONBUILD" | "FROM" | "MAINTAINER") => Err(format!("{keyword} cannot follow ONBUILD")),
        _ => parse(statement, escape),
    }
}

fn unknown(keyword: &str) -> String {
    format!("unknown instruction '{}'", clip(keyword, 100))
}

/// Hides the start of each here-document from the parser, without moving any text.
fn mask_redirections(text: &str) -> String {
    let mut masked = text.to_string();
    for word in word_ranges(text, '\\').into_iter().filter(|word| text[word.start..].starts_with("<<")) {
        masked.replace_range(word.start..word.start + 2, "__");
    }
    masked
}

fn strings(words: &[UnescapedString]) -> Vec<String> {
    words.iter().map(|word| word.value.to_string()).collect()
}

fn command(parsed: &parser::Command, original: &str) -> Result<Command, String> {
    match parsed {
        parser::Command::Exec(words) => Ok(Command::Exec(strings(&words.value))),
        parser::Command::Shell(text) => Ok(Command::Shell(original[text.span.clone()].into())),
        _ => Err("this form of command is not supported".into()),
    }
}

fn base(from: &parser::FromInstruction) -> Result<Base, String> {
    let mut flags = Flags::new(&from.options);
    let platform = flags.value("platform")?;
    flags.finish()?;
    let name = from.as_.as_ref().map(|(_, name)| name.value.to_ascii_lowercase());
    let is_valid = |name: &String| {
        name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    match name.as_ref().is_none_or(is_valid) {
        true => Ok(Base { image: from.image.value.to_string(), platform, name }),
        false => {
            Err("a stage's name must start with a letter, and have only letters, digits and `-_.`".into())
        }
    }
}

/// Parses the `NAME[=DEFAULT]` words of ARG.
fn declarations(text: &str, escape: char) -> Result<Vec<(String, Option<String>)>, String> {
    let declaration = |word: &str| match word.split_once('=') {
        Some(("", _)) => Err("a name is missing before `=`".to_string()),
        Some((name, value)) => Ok((name.to_string(), Some(value.to_string()))),
        None => Ok((word.to_string(), None)),
    };
    word_ranges(text, escape).into_iter().map(|word| declaration(&text[word])).collect()
}

/// Parses the arguments of ENV or LABEL, which are `NAME=VALUE...` or `NAME VALUE`.
fn pairs(text: &str, escape: char) -> Result<Vec<(String, String)>, String> {
    let first = word_ranges(text, escape).first().map_or("", |word| &text[word.clone()]);
    if !first.contains('=') && first.len() < text.len() {
        return Ok(vec![(first.into(), text[first.len()..].trim_start().into())]);
    }
    let pair = |(name, value): (String, Option<String>)| match value {
        Some(value) => Ok((name, value)),
        None => Err(format!("{} has no value; write NAME=VALUE", clip(&name, 100))),
    };
    declarations(text, escape)?.into_iter().map(pair).collect()
}

fn run(statement: &Statement, mut flags: Flags, command: Command) -> Result<Run, String> {
    let mounts = flags.values("mount")?;
    let mounts = mounts.iter().map(|mount| flags::parse_mount(mount)).collect::<Result<_, _>>()?;
    let is_offline = match flags.value("network")?.as_deref().map(flags::unquote) {
        None | Some("default") => false,
        Some("none") => true,
        Some(other) => return Err(flags::unsupported(&format!("network={other}"))),
    };
    flags.finish()?;
    let (command, is_script) = match (command, &statement.documents[..]) {
        (Command::Shell(text), _) if text.is_empty() => return Err("RUN needs a command".into()),
        (Command::Shell(text), [document]) if text == document.opener => {
            let content = document.content();
            let is_script = content.starts_with("#!");
            (Command::Shell(content), is_script)
        }
        (Command::Shell(text), _) => (Command::Shell(statement.with_documents(&text)), false),
        (exec, _) => (exec, false),
    };
    Ok(Run { command, is_script, mounts, is_offline })
}

fn sources(statement: &Statement, parsed: &[parser::Source], original: &str) -> Result<Vec<Source>, String> {
    let misplaced = || "a here-document can only be a source, written as <<NAME with no space".to_string();
    let mut documents = statement.documents.iter().peekable();
    let mut sources = Vec::new();
    for source in parsed {
        let parser::Source::Path(path) = source else { return Err(misplaced()) };
        sources.push(match documents.next_if(|document| document.opener == original[path.span.clone()]) {
            Some(document) => Source::HereDocument {
                name: document.name.clone(),
                content: document.content(),
                expands: document.expands,
            },
            None => Source::Path(path.value.to_string()),
        });
    }
    if documents.next().is_some() { Err(misplaced()) } else { Ok(sources) }
}

fn transfer(
    is_add: bool,
    mut flags: Flags,
    sources: Vec<Source>,
    destination: &UnescapedString,
) -> Result<Transfer, String> {
    // In Docker, --link makes the layer reusable on other bases. Ignoring it only costs some caching.
    flags.switch("link")?;
    let transfer = Transfer {
        is_add,
        sources,
        destination: destination.value.to_string(),
        chown: flags.value("chown")?,
        chmod: flags.value("chmod")?,
        exclude: flags.values("exclude")?,
        from: if is_add { None } else { flags.value("from")? },
        parents: !is_add && flags.switch("parents")? == Some(true),
        checksum: if is_add { flags.value("checksum")? } else { None },
        unpack: if is_add { flags.switch("unpack")? } else { None },
    };
    flags.finish().map(|()| transfer)
}

fn healthcheck(parsed: &parser::HealthcheckInstruction, original: &str) -> Result<Healthcheck, String> {
    let mut flags = Flags::new(&parsed.options);
    let HealthcheckArguments::Cmd { arguments, .. } = &parsed.arguments else {
        return Ok(Healthcheck { test: vec!["NONE".into()], ..Default::default() });
    };
    let test = match command(arguments, original)? {
        Command::Exec(words) => ["CMD".into()].into_iter().chain(words).collect(),
        Command::Shell(text) if text.is_empty() => return Err("HEALTHCHECK CMD needs a command".into()),
        Command::Shell(text) => vec!["CMD-SHELL".into(), text],
    };
    let retries = flags.value("retries")?.map_or(Ok(0), |count| flags::unquote(&count).parse());
    let check = Healthcheck {
        test,
        interval: flags.duration("interval")?,
        timeout: flags.duration("timeout")?,
        start_period: flags.duration("start-period")?,
        start_interval: flags.duration("start-interval")?,
        retries: retries.map_err(|_| "--retries must be a whole number")?,
    };
    flags.finish().map(|()| check)
}
