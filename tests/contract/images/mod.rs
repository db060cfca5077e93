//! Tests of images. `import` and `pull` cover the two ways to add one, `library` covers keeping and removing
//! them, `installed` covers the files in `image_dir`, and `runs` covers what a Run gets from its image.

mod import;
mod installed;
mod library;
mod pull;
mod runs;
