//! Changes what a sandbox may reach, after it was created.

use sandmount_providers::native::ROUTED;
use sandmount_providers::provider;
use sandmount_spec::{Error, ErrorKind, HostRule, Network, Result};

use crate::Sandbox;
use crate::sandbox::Route;
use crate::state::Record;
use crate::supervisor::protocol::Request;

impl Record {
    pub(crate) fn set_network(&mut self, network: Network, rules: Vec<HostRule>) -> Result<()> {
        let provider = provider(self.spec.provider.as_deref())?;
        if !provider.options().contains(&ROUTED) {
            let message = format!("{} cannot change a sandbox's network", provider.name());
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        (self.spec.network, self.spec.allow_hosts) = (Some(network), rules);
        // Its programs were told of no proxy, so after a wake there must be a router again.
        self.spec.provider_options.insert(ROUTED.into(), true.to_string());
        Ok(())
    }
}

impl Sandbox {
    /// Connections that are open go on. It does not wake the sandbox.
    #[doc(hidden)]
    pub async fn set_network(&self, network: Network, rules: Vec<HostRule>) -> Result<()> {
        match self.route(&Request::SetNetwork(network, rules.clone()), None).await? {
            Route::Supervisor(mut channel, _) => channel.reader.reply().await,
            Route::Stopped(lease, mut record) => {
                record.set_network(network, rules)?;
                lease.save(&record)
            }
        }
    }
}
