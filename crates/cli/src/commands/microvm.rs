//! `microvm prepare`.

use clap::Subcommand;
use sandmount::{Client, Limits, Result};
use sandmount_spec::units::parse_size;

use crate::options::with_hint;
use crate::report;

#[derive(Subcommand)]
pub(crate) enum Microvm {
    /// Boot a guest and save it, so that no sandbox has to wait for a boot, and print its folder
    Prepare {
        /// For sandboxes with this memory limit
        #[arg(long, value_name = "SIZE", value_parser = with_hint(parse_size))]
        memory: Option<u64>,
        /// For sandboxes with this CPU limit
        #[arg(long, value_name = "N")]
        cpus: Option<f64>,
    },
}

impl Microvm {
    pub(super) async fn execute(self, client: &Client) -> Result<()> {
        let (Self::Prepare { memory, cpus }, mut limits) = (self, Limits::default());
        (limits.memory, limits.cpus) = (memory, cpus);
        report::line(client.prepare_microvm(limits).await?.display().to_string())
    }
}
