//! What the host makes of a sandbox's commits. It needs only commands and copies of a provider.

mod ending;
mod merging;
mod repositories;
mod safety;
