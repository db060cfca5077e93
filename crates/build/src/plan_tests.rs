//! Tests of planning, which decides what each instruction means.

use crate::plan::{Bases, Plan, Recipe, about_image, plan};
use crate::steps::{Action, Change, Input, RunCommand};
use sandboxd_backend::image::Tree;
use sandboxd_model::{Error, ImageConfig, Result};
use sandboxd_parsers::image::config::ARCHITECTURE;

fn recipe(text: &str, args: &[(&str, &str)]) -> Recipe {
    let build_args = args.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    Recipe { dockerfile: text.to_string().into(), build_args, target: String::new(), skip_triggers: false }
}

fn plan_text(text: &str) -> Result<Plan> {
    plan(&recipe(text, &[]), &Bases::new())
}

/// Plans with an image `base` that has this config.
fn plan_on(config: ImageConfig, text: &str) -> Result<Plan> {
    plan(&recipe(text, &[]), &Bases::from([("base".into(), Tree { config, ..Default::default() })]))
}

fn changes(plan: &Plan) -> impl Iterator<Item = &Change> {
    plan.steps()
        .filter_map(|step| if let Action::Change(change) = &step.action { Some(change) } else { None })
}

fn runs(plan: &Plan) -> Vec<&RunCommand> {
    changes(plan).filter_map(|change| if let Change::Run(run) = change { Some(run) } else { None }).collect()
}

/// Returns the environment of each RUN step, without PATH.
fn environments(plan: &Plan) -> Vec<String> {
    let show = |run: &RunCommand| {
        let pairs = run.defaults.env.iter().filter(|(name, _)| *name != "PATH");
        pairs.map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
    };
    runs(plan).into_iter().map(show).collect()
}

#[test]
fn an_arg_has_the_scope_that_docker_gives_it() {
    let text = "ARG a=global b=${a}2\nFROM scratch AS one\nRUN x\nARG b c=default d=default unset\nRUN x\n\
                FROM one AS two\nENV c=env e=$c\nARG c=later\nRUN x\n\
                FROM scratch\nCOPY --from=two / /\nARG TARGETARCH\nRUN x";
    let plan =
        plan(&recipe(text, &[("d", "given"), ("typo", ""), ("no_proxy", "p")]), &Bases::new()).unwrap();
    assert_eq!(
        environments(&plan),
        [
            "NO_PROXY=p no_proxy=p",
            "NO_PROXY=p b=global2 c=default d=given no_proxy=p",
            "NO_PROXY=p b=global2 c=later d=given e=default no_proxy=p",
            &format!("NO_PROXY=p TARGETARCH={ARCHITECTURE} no_proxy=p"),
        ]
    );
    assert_eq!(plan.warnings, ["no ARG uses the build argument typo"]);
    assert_eq!(Vec::from_iter(plan.config.defaults.env.keys()), ["PATH"]);
}

#[test]
fn the_later_of_arg_and_env_decides_but_only_env_is_stored() {
    let mut config = ImageConfig::default();
    config.defaults.env.insert("a".into(), "base".into());
    let text = "FROM base\nARG a\nRUN x\nARG a=arg b=arg\nENV b=env c=$a\nRUN x";
    let plan = plan_on(config, text).unwrap();
    assert_eq!(environments(&plan), ["a=base", "a=arg b=env c=arg"]);
    assert_eq!(plan.config.defaults.env["a"], "base");
}

#[test]
fn a_repeated_stage_name_means_the_latest_such_stage() {
    let text = "FROM a AS same\nFROM b AS same\nFROM same AS same\nFROM scratch\nCOPY --from=same x y";
    assert_eq!(Vec::from_iter(plan_text(text).unwrap().stages.into_keys()), [1, 2, 3]);
}

#[test]
fn only_the_stages_that_the_target_needs_are_planned() {
    let text = "FROM a AS First\nFROM --platform=windows b\nFROM c AS third\nFROM FIRST AS fourth\n\
                COPY --from=2 x y\nCOPY --from=d:1 x y\nFROM e";
    let plan = plan(&Recipe { target: "Fourth".into(), ..recipe(text, &[]) }, &Bases::new()).unwrap();
    assert_eq!(Vec::from_iter(plan.stages.keys().copied()), [0, 2, 3]);
    let images = Vec::from_iter(plan.images.iter().map(|(line, name)| format!("{line} {name}")));
    assert_eq!(images, ["1 a", "3 c", "6 d:1"]);
    let message = |line| about_image(&recipe(text, &[]), line, Error::invalid("image", "absent")).message;
    assert_eq!(message(1), "line 1 of the Dockerfile: absent");
    assert!(message(6).ends_with("the named stages are: first, third, fourth"));
}

#[test]
fn entrypoint_clears_only_an_inherited_cmd() {
    let cmd = |text| {
        plan_on(ImageConfig { cmd: vec!["old".into()], ..Default::default() }, text).unwrap().config.cmd
    };
    assert_eq!(cmd("FROM base"), ["old"]);
    assert_eq!(cmd("FROM base\nCMD own\nENTRYPOINT a"), ["/bin/sh", "-c", "own"]);
    assert!(
        cmd("FROM base\nENTRYPOINT a").is_empty()
            && cmd("FROM base AS b\nCMD c\nFROM b\nENTRYPOINT []").is_empty()
    );
}

#[test]
fn an_error_that_depends_on_the_base_image_waits_for_it() {
    let text = "FROM base\nENV port=$PORT\nEXPOSE ${port:?}";
    assert!(plan_text(text).is_ok());
    assert!(plan_on(ImageConfig::default(), text).err().unwrap().message.contains("port needs a value"));
    let mut config = ImageConfig::default();
    config.defaults.env.insert("PORT".into(), "1:80-81/UDP 7".into());
    assert_eq!(
        Vec::from_iter(plan_on(config, text).unwrap().config.exposed_ports),
        ["7/tcp", "80/udp", "81/udp"]
    );
}

#[test]
fn triggers_come_first_and_can_name_more_images() {
    let with = |trigger: &str| ImageConfig {
        on_build: vec!["ENV a=1".into(), trigger.into()],
        ..Default::default()
    };
    let plan = plan_on(with("COPY --from=other x y"), "\nFROM base\nRUN x").unwrap();
    assert_eq!(
        (environments(&plan), plan.images.len(), plan.config.on_build.len()),
        (vec!["a=1".into()], 2, 0)
    );
    let bases =
        [("base".into(), Tree { config: with("COPY --from=other x y"), ..Default::default() })].into();
    let skipping = Recipe { skip_triggers: true, ..recipe("FROM base\nRUN x", &[]) };
    assert_eq!(crate::plan::plan(&skipping, &bases).unwrap().images.len(), 1);
    let error = plan_on(with("RUN --network=host x"), "\nFROM base").err().unwrap();
    assert!(
        error.message.starts_with("line 2 ") && error.message.contains("ONBUILD RUN --network"),
        "{error}"
    );
}

#[test]
fn a_destination_is_relative_to_the_working_directory_and_a_url_names_its_file() {
    let text = "FROM scratch\nWORKDIR a\nWORKDIR ../b/c/\nCOPY x .\nCOPY x ../y\nCOPY x /\n\
                ADD http://a.test/x/a%20b.tgz?c=/d x y http://a.test ./z/";
    let plan = plan_text(text).unwrap();
    let show = |change: &Change| match change {
        Change::MakeFolders { paths, .. } => paths.concat(),
        Change::Copy(Input::Url(download), spec) => {
            format!("{} {}", download.file_name, spec.unpack_archives)
        }
        Change::Copy(_, spec) => format!("{} {}", spec.destination, spec.unpack_archives),
        Change::Run(_) => unreachable!(),
    };
    let expected = "/a,/b/c,/b/c/ false,/b/y false,/ false,a b.tgz false,/b/c/z/ true,__unnamed__ false";
    assert_eq!(Vec::from_iter(changes(&plan).map(show)).join(","), expected);
}

#[test]
fn a_mistake_or_an_excess_is_refused_with_its_line() {
    let large = "x".repeat(100_000);
    for (text, line, problem) in [
        ("FROM host", 2, "`host`"),
        ("COPY --from=host a b", 2, "`host`"),
        ("FROM $unset", 2, "name is empty"),
        ("FROM --platform=linux/s390x a", 2, "\"linux/s390x\" is not supported"),
        ("COPY --from=later a b\nFROM a AS later\nCOPY --from=0 a b", 2, "comes before"),
        ("COPY --from=$a a b", 2, "cannot have variables"),
        ("COPY --chmod=999 a b", 2, "chmod"),
        ("COPY https://a.test/a b", 2, "use ADD"),
        ("ADD https://a.test/a.git#main b", 2, "git URL"),
        ("ADD git@a.test:a/b c", 2, "git URL"),
        ("ADD --checksum=md5:1 https://a.test/a b", 2, "sha256"),
        ("EXPOSE 70000", 2, "not a port"),
        ("STOPSIGNAL SIGNOPE", 2, "not a signal"),
        ("CMD [\"\\u0000\"]", 2, "NUL"),
        ("RUN --mount=type=cache,target=/a,uid=me b", 2, "numbers"),
        (&format!("RUN {large}{large}"), 2, "under 128KiB"),
        (&format!("ARG a=1\n{}", "ARG a=$a$a\n".repeat(60)), 19, "over 128KiB"),
        (&format!("ARG a={large}\nLABEL b={}", "$a".repeat(11)), 3, "over 1MiB"),
        (&format!("ARG a={large}\nLABEL b={}", "$a".repeat(1000)), 3, "over 32MiB"),
        (&format!("ARG a={large}\nLABEL b=${{a//*y/}}"), 3, "over 32MiB"),
        (&"RUN a\n".repeat(257), 258, "256 layers"),
    ] {
        let error =
            plan_text(&format!("FROM base\n{text}")).err().unwrap_or_else(|| panic!("{problem} is missed"));
        assert!(error.metadata == [("line", line.to_string())] && error.message.contains(problem), "{error}");
    }
}
