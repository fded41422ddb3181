//! What the manual says of each store is what the store declares.

use sandmount_spec::MountSpec;
use sandmount_testkit::FileServer;

use crate::*;

#[tokio::test]
async fn the_table_has_what_each_store_declares() {
    // Making a store sends nothing.
    let made = |fields: &str| {
        open_mount(&MountSpec::parse_long(format!("path=/x,source={fields}")).unwrap()).unwrap()
    };
    let clouds = [
        ("AWS", "s3://b,anonymous=true"),
        ("R2", "s3://b,anonymous=true,endpoint=account.r2.cloudflarestorage.com"),
        ("Other S3, and Google's", "s3://b,anonymous=true,endpoint=store.example"),
        ("Other S3, and Google's", "gs://b,access_key_id=id,secret_access_key=secret"),
        ("Cloud Storage", "gs://b,anonymous=true"),
        ("Azure", "az://c,account=me,anonymous=true"),
        ("Dropbox", "dropbox:///,token=token"),
    ];
    for (name, fields) in clouds {
        check_row(name, &*made(fields));
    }
    // These learn what they can do from their servers.
    let servers = [
        ("SFTP on OpenSSH", FileServer::Sshd),
        ("Other SFTP", FileServer::RcloneSftp),
        ("WebDAV", FileServer::Apache),
    ];
    let (folder, bucket) = (crate::rclone::folder(), crate::rclone::bucket());
    let served =
        Vec::from_iter(servers.into_iter().filter_map(|(name, server)| Some((name, Served::by(server)?))));
    let stores = served
        .iter()
        .map(|(name, store)| (*name, &**store))
        .chain(folder.as_ref().map(|store| ("rclone on a folder", &**store)))
        .chain(bucket.as_ref().map(|store| ("rclone on a bucket", &**store)));
    for (name, store) in stores {
        store.list(&List::default()).await.unwrap();
        check_row(name, store);
    }
}

#[test]
fn every_key_of_the_clouds_is_described() {
    for (source, docs) in [
        ("s3://b", include_str!("../../../../docs/stores/s3.md")),
        ("gs://b", include_str!("../../../../docs/stores/gcs.md")),
        ("az://c", include_str!("../../../../docs/stores/azure.md")),
        ("dropbox:///", include_str!("../../../../docs/stores/dropbox.md")),
    ] {
        for name in Source::parse(source).unwrap().key_names() {
            assert!(docs.contains(&format!("`{name}`")), "{name} of {source}");
        }
    }
}
