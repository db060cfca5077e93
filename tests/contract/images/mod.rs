mod import;
mod installed;
mod library;
mod pull;
mod runs;
