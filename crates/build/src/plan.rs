//! Turns a Dockerfile into the steps of the stages that its target needs. Planning does no I/O, and finds
//! every error that does not depend on files.
//!
//! A stage's steps depend on the config of its base image, and that image's ONBUILD triggers can name more
//! images. So a build plans, resolves the images that the plan names, and plans again until it has them all.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use crate::stage::StageState;
use crate::steps::{Action, Change, Origin, PlannedStep, Sources, at_line, bad_dockerfile};
use crate::values;
use crate::variables::{Globals, is_proxy_arg};
use sandboxd_backend::image::Tree;
use sandboxd_model::{Environment, Error, HOST_IMAGE, ImageConfig, ImageName, MAX_LAYERS, Result, clip};
use sandboxd_parsers::dockerfile::{
    self, Dockerfile, Instruction, Kind, MAX_INSTRUCTIONS, MountContent, Stage,
};

const MAX_BUILD_ARG_BYTES: usize = 128 << 10;

/// What to build, apart from the context.
pub struct Recipe {
    pub dockerfile: Bytes,
    pub build_args: Environment,
    /// The name of the stage to build. If it is empty, the last stage is built.
    pub target: String,
    /// Whether the ONBUILD triggers of base images and of earlier stages are ignored.
    pub skip_triggers: bool,
}

/// The images that have been resolved, by name.
pub type Bases = BTreeMap<String, Tree>;

pub struct Plan {
    /// The steps of each needed stage, by the stage's index. The last stage is the target.
    pub stages: BTreeMap<usize, Vec<PlannedStep>>,
    /// The step that creates the folders of the image's volumes. It comes last, because VOLUME does not
    /// create its folder for later steps.
    pub volumes: Option<PlannedStep>,
    pub config: ImageConfig,
    /// The images that FROM and `--from` name, each with the first line that does.
    pub images: Vec<(u32, ImageName)>,
    pub warnings: Vec<String>,
}

struct Planner<'a> {
    file: &'a Dockerfile,
    bases: &'a Bases,
    skip_triggers: bool,
    globals: Globals<'a>,
    states: BTreeMap<usize, StageState>,
    stages: BTreeMap<usize, Vec<PlannedStep>>,
    step_count: usize,
    images: Vec<(u32, ImageName)>,
    /// The names that ARG instructions declare.
    declared: BTreeSet<String>,
}

pub fn plan(recipe: &Recipe, bases: &Bases) -> Result<Plan> {
    check_build_args(&recipe.build_args)?;
    let file =
        dockerfile::parse(&recipe.dockerfile).map_err(|error| bad_dockerfile(error.line, error.problem))?;
    let target = find_target(&file, &recipe.target)?;
    let stage = &file.stages[target];
    let mut globals =
        Globals::new(file.escape, &recipe.build_args, stage.from.name.as_deref().unwrap_or("default"));
    for instruction in &file.global_args {
        for (name, default) in declarations(instruction) {
            globals.declare(name, default.as_deref()).map_err(|problem| refuse(instruction, problem))?;
        }
    }
    let instructions =
        file.global_args.iter().chain(file.stages.iter().flat_map(|stage| &stage.instructions));
    let mut planner = Planner {
        file: &file,
        bases,
        skip_triggers: recipe.skip_triggers,
        globals,
        states: BTreeMap::new(),
        stages: BTreeMap::new(),
        step_count: 0,
        images: Vec::new(),
        declared: instructions.flat_map(declarations).map(|(name, _)| name.clone()).collect(),
    };
    let StageState { config, .. } = planner.plan_stage(target)?.clone();
    let is_used = |name: &String| {
        planner.declared.contains(name) || planner.globals.args.contains_key(name) || is_proxy_arg(name)
    };
    let unused = recipe.build_args.keys().filter(|name| !is_used(name));
    let warnings = unused.map(|name| format!("no ARG uses the build argument {}", clip(name, 100))).collect();
    let volumes = volume_step(stage, &config)?;
    Ok(Plan { stages: planner.stages, volumes, config, images: planner.images, warnings })
}

impl Plan {
    /// Returns the steps that the Dockerfile shows, in the order of their execution.
    pub fn steps(&self) -> impl Iterator<Item = &PlannedStep> {
        self.stages.values().flatten()
    }
}

impl Planner<'_> {
    /// Plans a stage and the earlier stages that it needs, and returns its final state.
    fn plan_stage(&mut self, index: usize) -> Result<&StageState> {
        if self.states.contains_key(&index) {
            return Ok(&self.states[&index]);
        }
        let stage = &self.file.stages[index];
        let refuse_from = |problem| bad_dockerfile(stage.line, format!("{}: {problem}", stage.text));
        let origin = self.find_base(index, stage).map_err(refuse_from)?;
        let mut state = match &origin {
            Origin::Scratch => StageState::default(),
            Origin::Stage(earlier) => self.plan_stage(*earlier)?.clone(),
            Origin::Image(name) => match self.bases.get(&name.to_string()) {
                Some(tree) => StageState::new(tree.config.clone(), tree.layers.len()),
                None => StageState::of_unknown_image(),
            },
        };
        let parse_trigger = |trigger: &String| {
            let explain = |problem| format!("its trigger ONBUILD {}: {problem}", clip(trigger, 100));
            dockerfile::parse_trigger(trigger, stage.line).map_err(explain).map_err(refuse_from)
        };
        let mut triggers = state.start();
        triggers.retain(|_| !self.skip_triggers);
        let triggers =
            triggers.iter().take(MAX_INSTRUCTIONS).map(parse_trigger).collect::<Result<Vec<_>>>()?;
        self.declared.extend(triggers.iter().flat_map(declarations).map(|(name, _)| name.clone()));

        self.step_count += 1;
        let mut steps =
            vec![PlannedStep { line: stage.line, text: stage.text.clone(), action: Action::Start(origin) }];
        for instruction in triggers.iter().chain(&stage.instructions) {
            let actions = self.plan_instruction(index, &mut state, instruction)?;
            for action in actions {
                let text = match (&instruction.kind, &action) {
                    (Kind::Run(_), Action::Change(Change::Copy(..))) => "copy the files of a bind mount",
                    _ => &instruction.text,
                };
                steps.push(PlannedStep { line: instruction.line, text: text.into(), action });
            }
        }
        self.stages.insert(index, steps);
        Ok(self.states.entry(index).or_insert(state))
    }

    fn plan_instruction(
        &mut self,
        index: usize,
        state: &mut StageState,
        instruction: &Instruction,
    ) -> Result<Vec<Action>> {
        let refuse = |problem| refuse(instruction, problem);
        let mut sources = Sources::new();
        for name in source_names(&instruction.kind) {
            let origin = self.find_source(index, instruction.line, name).map_err(refuse)?;
            if let Origin::Stage(earlier) = origin {
                self.plan_stage(earlier)?;
            }
            sources.insert(name.clone(), origin);
        }
        let changes = state.apply(&instruction.kind, &sources, &self.globals).map_err(refuse)?;
        state.layers += changes.len();
        self.step_count += changes.len().max(1);
        if state.layers + usize::from(!state.config.volumes.is_empty()) > MAX_LAYERS {
            Err(refuse(format!(
                "an image can have at most {MAX_LAYERS} layers; combine some RUN or COPY steps"
            )))
        } else if self.step_count > MAX_INSTRUCTIONS {
            Err(refuse(format!("a build can have at most {MAX_INSTRUCTIONS} steps")))
        } else if changes.is_empty() {
            Ok(vec![Action::Configure])
        } else {
            Ok(changes.into_iter().map(Action::Change).collect())
        }
    }

    /// Returns what the FROM of a stage names.
    fn find_base(&mut self, index: usize, stage: &Stage) -> Result<Origin, String> {
        let name = self.globals.outside_stages(|scope| {
            if let Some(platform) = scope.flag(&stage.from.platform)? {
                values::check_platform(&platform)?;
            }
            scope.word(&stage.from.image)
        })?;
        match self.file.find_stage_before(index, &name) {
            Some(earlier) => Ok(Origin::Stage(earlier)),
            None => self.find_image(stage.line, &name),
        }
    }

    /// Returns what `--from=name` names in the stage `index`.
    fn find_source(&mut self, index: usize, line: u32, name: &str) -> Result<Origin, String> {
        if name.contains('$') {
            return Err(
                "`from` cannot have variables; put them in a stage, such as `FROM $IMAGE AS source`".into()
            );
        }
        let name = self.globals.outside_stages(|scope| scope.word(name))?;
        match name.parse::<usize>().ok().or_else(|| self.file.find_stage(&name)) {
            Some(earlier) if earlier < index => Ok(Origin::Stage(earlier)),
            Some(_) => Err("`from` must name a stage that comes before this one".into()),
            None => self.find_image(line, &name),
        }
    }

    fn find_image(&mut self, line: u32, name: &str) -> Result<Origin, String> {
        let image: ImageName = match name {
            "scratch" => return Ok(Origin::Scratch),
            "" => {
                return Err(
                    "the image's name is empty; an ARG that it uses must come before the first FROM".into()
                );
            }
            HOST_IMAGE => {
                return Err("a build cannot use the image `host`, which is the host's own files".into());
            }
            _ => name.parse()?,
        };
        if self.images.iter().all(|(_, known)| *known != image) {
            self.images.push((line, image.clone()));
        }
        Ok(Origin::Image(image))
    }
}

fn check_build_args(args: &Environment) -> Result<()> {
    let is_bad = |(name, value): &(&String, &String)| {
        name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
    };
    let problem = match args.iter().find(is_bad) {
        Some((name, _)) => format!("\"{}\" must be a name without `=`, and have no NUL", clip(name, 100)),
        None if args.iter().map(|(name, value)| name.len() + value.len() + 64).sum::<usize>()
            > MAX_BUILD_ARG_BYTES =>
        {
            "they are over 128KiB".into()
        }
        None => return Ok(()),
    };
    Err(Error::invalid("build_args", problem))
}

fn find_target(file: &Dockerfile, target: &str) -> Result<usize> {
    if target.is_empty() {
        return Ok(file.stages.len() - 1);
    }
    file.find_stage(target).ok_or_else(|| {
        Error::invalid("target", format!("there is no stage {}; {}", clip(target, 100), list_stages(file)))
    })
}

fn list_stages(file: &Dockerfile) -> String {
    let names: Vec<_> = file.stages.iter().filter_map(|stage| stage.from.name.as_deref()).collect();
    let known = if names.is_empty() { "none".into() } else { clip(&names.join(", "), 300) };
    format!("the named stages are: {known}")
}

/// Adds `line` to an error about the image that it names. In `--from`, that may be a misspelt stage.
pub fn about_image(recipe: &Recipe, line: u32, mut error: Error) -> Error {
    if let Ok(file) = dockerfile::parse(&recipe.dockerfile)
        && file.stages.iter().all(|stage| stage.line != line)
    {
        error.message += &format!("; if `from` means a stage, {}", list_stages(&file));
    }
    at_line(line, error)
}

fn volume_step(stage: &Stage, config: &ImageConfig) -> Result<Option<PlannedStep>> {
    let last = stage.instructions.iter().rfind(|instruction| matches!(instruction.kind, Kind::Volume(_)));
    let line = last.map_or(stage.line, |instruction| instruction.line);
    let paths = config.volumes.iter().map(|path| values::absolute_path("/", path));
    let paths = paths.collect::<Result<Vec<_>, _>>().map_err(|problem| bad_dockerfile(line, problem))?;
    Ok((!paths.is_empty()).then(|| {
        let action = Action::Change(Change::MakeFolders { paths, user: String::new() });
        PlannedStep { line, text: "VOLUME".into(), action }
    }))
}

/// Returns the stages and images that an instruction names with `from`.
fn source_names(kind: &Kind) -> Vec<&String> {
    match kind {
        Kind::Copy(transfer) => transfer.from.iter().collect(),
        Kind::Run(run) => Vec::from_iter(run.mounts.iter().filter_map(|mount| match &mount.content {
            MountContent::Files { from, .. } => from.as_ref(),
            MountContent::Empty { .. } => None,
        })),
        _ => Vec::new(),
    }
}

fn declarations(instruction: &Instruction) -> &[(String, Option<String>)] {
    match &instruction.kind {
        Kind::Arg(declarations) => declarations,
        _ => &[],
    }
}

fn refuse(instruction: &Instruction, problem: String) -> Error {
    bad_dockerfile(instruction.line, format!("{}: {problem}", instruction.text))
}
