//! What the daemon tells an operator's tools. None of it holds an argument, a result or any other text from a Run.

pub mod counts;
pub mod gauges;
pub mod traces;
