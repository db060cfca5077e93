//! Tests of images. `import` and `pull` cover the two ways to add one, `library` covers keeping and removing
//! them, `installed` covers the files in `image_dir`, and `runs` covers what a Run gets from its image.
//! `typos` covers the errors for an image that does not exist, and `copy` covers COPY and ADD in builds.
//! `commit` covers what an image gets from a Run, `layers` what images share, and `export` their archives.

mod commit;
mod copy;
mod export;
mod import;
mod installed;
mod layers;
mod library;
mod pull;
mod registries;
mod runs;
mod typos;
