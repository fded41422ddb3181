//! The sandbox's users, as its own `/etc/passwd` and `/etc/group` give them, and acting as one.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{OpenOptionsExt, chown};
use std::path::Path;

use rustix::fs::OFlags;
use sandmount_linux::identity::{self, Ids};
use sandmount_spec::{Error, ErrorKind, Result};

use super::{Agent, Identities};
use crate::protocol::User;

/// Finds `USER` or `USER:GROUP`. As in Docker, a number needs no entry.
pub fn resolve(text: &str) -> Result<User> {
    find(text, &read_table("/etc/passwd"), &read_table("/etc/group"))
}

/// The workload may have put anything there, so only so much of a regular file is read.
fn read_table(path: &str) -> String {
    const MAX_LEN: u64 = 4 << 20;
    let mut bytes = Vec::new();
    if let Ok(file) = File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path)
        && file.metadata().is_ok_and(|metadata| metadata.is_file())
    {
        // What could not be read has no users in it.
        let _ = file.take(MAX_LEN).read_to_end(&mut bytes);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// As [`resolve`], with the text of the two files.
pub fn find(text: &str, passwd: &str, group: &str) -> Result<User> {
    fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
        table.lines().map(|line| line.split(':').collect())
    }
    let missing = |what: &str, name: &str| {
        Error::new(ErrorKind::NotFound, format!("the sandbox has no {what} named `{name}`"))
            .with_hint("use a number, or a name that the image has")
    };
    let (user, wanted_group) = text.split_once(':').map_or((text, None), |(user, group)| (user, Some(group)));
    let number = if user == "root" { Some(0) } else { user.parse::<u32>().ok() };
    let listed = rows(passwd).find_map(|row| {
        let [name, _, uid, gid, _, home, ..] = row[..] else { return None };
        let (uid, gid) = (uid.parse().ok()?, gid.parse().ok()?);
        let home = if home.starts_with('/') { home } else { "/" };
        (name == user || Some(uid) == number).then(|| User {
            name: name.into(),
            uid,
            gid,
            groups: Vec::new(),
            home: home.into(),
        })
    });
    let mut user = match (listed, number) {
        (Some(user), _) => user,
        (None, Some(0)) => {
            User { name: "root".into(), uid: 0, gid: 0, groups: Vec::new(), home: "/root".into() }
        }
        (None, Some(uid)) => User {
            name: uid.to_string(),
            uid,
            gid: uid,
            groups: Vec::new(),
            home: format!("/home/{uid}").into(),
        },
        (None, None) => return Err(missing("user", user)),
    };
    let gid_of = |row: Vec<&str>| row.get(2)?.parse::<u32>().ok();
    match wanted_group {
        Some(name) => {
            let listed = || rows(group).find(|row| row[0] == name).and_then(gid_of);
            user.gid = name.parse().ok().or_else(listed).ok_or_else(|| missing("group", name))?;
        }
        None => {
            const MAX_GROUPS: usize = 1024;
            let is_member =
                |row: &Vec<&str>| row.get(3).is_some_and(|all| all.split(',').any(|one| one == user.name));
            user.groups = rows(group).filter(is_member).filter_map(gid_of).take(MAX_GROUPS).collect();
        }
    }
    if user.uid == u32::MAX || user.gid == u32::MAX {
        return Err(Error::invalid("4294967295 is not an id"));
    }
    Ok(user)
}

/// The names of users and groups, by their ids.
pub(super) struct Names([HashMap<u32, String>; 2]);

impl Names {
    pub(super) fn load() -> Self {
        let named = |line: &str| {
            let mut fields = line.split(':');
            let name = fields.next()?;
            Some((fields.nth(1)?.parse().ok()?, format!("{name:.64}")))
        };
        // The first entry for an id is the one that counts.
        Self(
            ["/etc/passwd", "/etc/group"]
                .map(|path| read_table(path).lines().rev().filter_map(named).collect()),
        )
    }

    pub(super) fn user(&self, uid: u32) -> String {
        self.0[0].get(&uid).cloned().unwrap_or_else(|| uid.to_string())
    }

    pub(super) fn group(&self, gid: u32) -> String {
        self.0[1].get(&gid).cloned().unwrap_or_else(|| gid.to_string())
    }
}

impl User {
    pub(super) fn ids(&self) -> Ids {
        Ids { uid: self.uid, gid: self.gid, groups: self.groups.clone() }
    }
}

impl Agent {
    /// Makes a folder for a user, unless something is there already.
    pub(super) fn provide(&self, folder: &Path, user: &User) -> io::Result<()> {
        if fs::symlink_metadata(folder).is_ok() {
            return Ok(());
        }
        fs::create_dir_all(folder)?;
        match self.identities {
            Identities::Many => chown(folder, Some(user.uid), Some(user.gid)),
            Identities::One(_) => Ok(()),
        }
    }

    /// Runs `work` on this thread with just the default user's access to files.
    pub(super) fn as_default_user<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.as_user(&self.user, self.user.uid == 0, work)
    }

    /// Runs `work` on this thread with root's access to files, which it makes as `owner`.
    pub(super) fn as_owner<T>(&self, owner: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.as_user(&resolve(owner)?, true, work)
    }

    fn as_user<T>(&self, user: &User, privileged: bool, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (user, own) = match self.identities {
            Identities::Many => (user.ids(), Ids::default()),
            Identities::One(_) => {
                let ids = Ids { groups: Vec::new(), ..self.user.ids() };
                (ids.clone(), ids)
            }
        };
        identity::with_file_access(&user, &own, privileged, work)?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_and_groups_are_found_by_name_or_number() {
        let found = |text| {
            let user = find(text, "junk\napp:x:1000:100::/srv:/bin/sh\n", "staff:x:50:web,app\nweb:x:33:\n");
            user.map(|user| (user.uid, user.gid, user.groups, user.home.display().to_string()))
                .map_err(|error| error.to_string())
        };
        assert_eq!(found("app"), Ok((1000, 100, vec![50], "/srv".into())));
        assert_eq!(found("1000:web"), Ok((1000, 33, vec![], "/srv".into())));
        assert_eq!(found("501"), Ok((501, 501, vec![], "/home/501".into())));
        assert_eq!(found("root"), Ok((0, 0, vec![], "/root".into())));
        assert_eq!(found("nemo"), Err("the sandbox has no user named `nemo`".into()));
        assert_eq!(found("app:nemo"), Err("the sandbox has no group named `nemo`".into()));
    }
}
