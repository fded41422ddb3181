//! A store's row in the manual's table of what each can do.

use sandmount_store::Store;

const CHAPTER: &str = include_str!("../../../../../docs/mounts.md");

pub(crate) fn check_row(name: &str, store: &dyn Store) {
    let (can, nature) = (store.capabilities(), store.nature());
    let list = |items: &[(bool, &str)]| {
        Vec::from_iter(items.iter().filter(|(has, _)| *has).map(|(_, what)| *what)).join(", ")
    };
    let cells = [
        name.to_owned(),
        list(&[
            (can.conditional_write, "write"),
            (can.conditional_copy, "copy"),
            (can.conditional_delete, "delete"),
        ]),
        list(&[
            (nature.directories, "directories"),
            (nature.rename, "rename"),
            (nature.posix, "modes and symlinks"),
        ]),
        list(&[(nature.flat_listing, "yes")]),
        format!("{},{:03}", can.max_key_len / 1000, can.max_key_len % 1000),
        list(&[(
            can.max_object_size < 1 << 60,
            &format!("{:.0} TiB", can.max_object_size as f64 / (1u64 << 40) as f64),
        )]),
    ];
    let row = format!("| {} |\n", cells.join(" | ")).replace("|  |", "| |").replace("|  |", "| |");
    assert!(CHAPTER.contains(&row), "docs/mounts.md lacks {row}");
}
