//! Sends the unsent writes of a sandbox that is not running, without starting it.

use futures_util::future::BoxFuture;
use sandmount_spec::{MountSpec, Result};

use crate::Sandbox;
use crate::state::{Lease, Record};
use crate::stores::Stores;
use crate::supervisor::protocol::Ending;

pub(crate) struct Stopped<'a> {
    pub(crate) stores: Stores,
    lease: &'a Lease,
    record: &'a Record,
}

impl<'a> Stopped<'a> {
    pub(crate) fn new(sandbox: &Sandbox, lease: &'a Lease, record: &'a Record) -> Self {
        Self { stores: Stores::new(&sandbox.client, lease, record, None), lease, record }
    }

    /// Flushes as for `ending`, and closes the mounts again. Any conflicts are on record afterwards.
    pub(crate) fn flush<'s>(&'s self, ending: Ending, mounts: &'s [MountSpec]) -> BoxFuture<'s, Result<()>> {
        Box::pin(async move {
            let flushed = self.stores.flush_for(ending, mounts).await;
            flushed.and(self.stores.close(mounts).await).and(self.save(self.record.clone()))
        })
    }

    /// Saves a record, with the conflicts that are still to be told.
    pub(crate) fn save(&self, record: Record) -> Result<()> {
        self.lease.save_if_changed(&Record { untold: self.stores.untold(), ..record })
    }
}
