//! What a mount must not allow: starting with wrong settings, writing where it is read-only, or leaking keys.

use std::fs;
use std::net::TcpStream;
use std::process::Command;

use sandmount_testkit::{Daemon, Fault, FileServer, Share, free_port, tool};

use crate::common::{Host, Ran};
use crate::rig::Rig;

/// The mount fails with this cause, and nothing runs or stays.
#[track_caller]
fn refuses(rig: Rig, cause: &str) {
    let ended = rig.run("echo it ran");
    assert_eq!((ended.code, &*ended.stdout), (125, ""), "{ended:?}");
    assert!(ended.stderr.contains(cause) && ended.stderr.contains("hint:"), "{ended:?}");
    assert!(!ended.stderr.contains(&rig.bucket.credentials.secret_access_key));
    assert_eq!(rig.host.sandbox_folders(), [""; 0]);
}

#[test]
fn wrong_keys_or_a_missing_bucket_run_nothing() {
    for rig in Rig::on_each_server() {
        let [mut unknown, mut wrong, mut missing] = [rig.clone(), rig.clone(), rig];
        unknown.bucket.credentials.access_key_id.push('x');
        refuses(unknown, "does not know the access key");
        wrong.bucket.credentials.secret_access_key.push('x');
        refuses(wrong, "the secret key is wrong");
        missing.bucket.name = "missing".into();
        refuses(missing, "there is no bucket `missing`");
    }
}

#[test]
fn a_wrong_region_runs_nothing() {
    let Some(rig) = Rig::minio() else { return };
    refuses(rig.fields("region=eu-west-1"), "the bucket is in us-east-1, not eu-west-1");
}

#[test]
fn an_endpoint_that_is_dead_or_silent_runs_nothing() {
    let Some((mut rig, proxy)) = Rig::minio().map(Rig::proxied) else { return };
    proxy.set_rule(|_| Some(Fault::Stall));
    refuses(rig.clone(), "it was silent");
    rig.bucket.endpoint = format!("http://127.0.0.1:{}", free_port());
    refuses(rig, "Connection refused");
}

#[test]
fn an_ordinary_user_reads_and_writes_a_bucket() {
    let Some(rig) = Rig::minio().map(|rig| rig.by(Host::ordinary())) else { return };
    rig.bucket.put("in", "data");
    assert_eq!(
        rig.sh("test $(id -u) != 0; mkdir d; cat in in > d/out; chmod +x d/out; mv in moved; test -O moved"),
        ""
    );
    assert_eq!(rig.files(), ["d/out", "moved"]);
    assert_eq!(rig.bucket.text("d/out").unwrap(), "datadata");
    assert_eq!(rig.sh("test -x d/out; cat d/out"), "datadata");
}

/// As root and as an ordinary user, each as the sandbox's root.
fn as_each_user() -> impl Iterator<Item = Rig> {
    Host::both().filter_map(|host| Some(Rig::minio()?.by(host).options(["-u", "root"])))
}

#[test]
fn nothing_gets_through_a_read_only_mount() {
    const WRITES: &str = r#"
        test $(id -u) = 0
        for attempt in 'mount -o remount,rw /data' 'umount -l /data'; do
            if $attempt 2>/dev/null; then echo "$attempt worked"; fi
        done
        for attempt in 'touch new' 'tee -a d/f' 'truncate -s 0 d/f' 'mv d/f g' 'rm -f d/f' 'mkdir e' 'chmod 0 d/f' 'ln -s f l'; do
            [[ $($attempt 2>&1 </dev/null) == *'Read-only file system'* ]] || echo "$attempt was not refused"
        done
        cat d/f"#;
    for (rig, proxy) in as_each_user().map(Rig::proxied) {
        rig.bucket.put("d/f", "data");
        assert_eq!(rig.read_only().sh(WRITES), "data");
        assert!(proxy.take_requests().iter().all(|request| matches!(&*request.method, "GET" | "HEAD")));
    }
}

#[test]
fn the_keys_are_in_no_environment_file_or_process() {
    // All that is not the host's own programs, and whatever each process shows of itself.
    const DUMP: &str = r"
        cat /data/f; env
        cat /proc/[0-9]*/{environ,cmdline,mountinfo} 2>/dev/null || true
        find / \( -path /usr -o -path /proc -o -path /sys -o -path /dev \) -prune -o -type f -size -1000k -exec cat {} + 2>/dev/null || true";
    for rig in as_each_user() {
        rig.bucket.put("f", "the bucket's data");
        let creds = rig.host.mkdir("keys").join("creds");
        fs::write(
            &creds,
            String::from_iter(rig.bucket.env().iter().map(|(name, value)| format!("{name}={value}\n"))),
        )
        .unwrap();
        let source = format!("source={},path=/data", rig.bucket.url());
        for (mount, env) in [
            (rig.bucket.mount("", "path=/data"), Vec::new()),
            (format!("{source},creds={}", creds.display()), Vec::new()),
            (source.clone(), rig.bucket.env()),
        ] {
            let output = rig
                .host
                .command(&["run", "-u", "root", "--mount", &mount, "--", "bash", "-c", DUMP])
                .envs(env)
                .output()
                .unwrap();
            let seen = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
            assert!(seen.starts_with("the bucket's data") && seen.contains("root:x:0"), "{seen:.500}");
            let keys = &rig.bucket.credentials;
            assert!(
                !seen.contains(&keys.secret_access_key) && !seen.contains(&keys.access_key_id),
                "{mount}"
            );
        }
    }
}

#[test]
fn https_works_only_with_a_trusted_certificate() {
    const RELAY: &str = r#"
import asyncio, ssl, sys
async def carry(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()
    writer.close()
async def relay(reader, writer):
    replies, requests = await asyncio.open_connection("127.0.0.1", sys.argv[2])
    await asyncio.gather(carry(reader, requests), carry(replies, writer))
async def main():
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(sys.argv[3], sys.argv[4])
    await (await asyncio.start_server(relay, "127.0.0.1", sys.argv[1], ssl=tls)).serve_forever()
asyncio.run(main())"#;
    let (Some(python), Some(openssl), Some(mut rig)) = (tool("python3"), tool("openssl"), Rig::minio())
    else {
        return;
    };
    let [certificate, key] = ["certificate", "key"].map(|name| rig.host.mkdir("tls").join(name));
    let request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1 \
        -addext basicConstraints=CA:false";
    let made = Command::new(openssl)
        .args(request.split(' '))
        .arg("-out")
        .arg(&certificate)
        .arg("-keyout")
        .arg(&key)
        .output();
    assert!(made.unwrap().status.success());
    let secure = |target: &str| {
        let port = free_port();
        let relay = Daemon::start(&python, |_, command| {
            _ = command.args(["-c", RELAY, &port.to_string(), target]).args([&certificate, &key])
        });
        relay.wait_until(|| TcpStream::connect(("127.0.0.1", port)).is_ok());
        (port, relay)
    };

    let (port, _relay) = secure(rig.bucket.endpoint.rsplit(':').next().unwrap());
    rig.bucket.endpoint = format!("https://127.0.0.1:{port}");
    refuses(rig.clone(), "SSL_CERT_FILE");
    let mut trusting = rig.command("seq 300000 > f");
    assert!(trusting.env("SSL_CERT_FILE", &certificate).status().unwrap().success());
    assert!(rig.bucket.text("f").unwrap().ends_with("\n300000\n"));

    let Some(share) = Share::start(FileServer::Apache) else { return };
    let (port, _relay) = secure(&share.port.to_string());
    let keys = String::from_iter(share.keys().iter().map(|(name, value)| format!(",{name}={value}")));
    let mount = format!("source=davs://127.0.0.1:{port}/root,path=/data,mode=rw{keys}");
    let mut run = rig.host.command(&["run", "--mount", &mount, "--", "sh", "-c", "echo data > /data/f"]);
    Ran::of(&mut run).fails(125, "SSL_CERT_FILE");
    Ran::of(run.env("SSL_CERT_FILE", &certificate)).ok();
    assert_eq!(fs::read(share.root().join("f")).unwrap(), b"data\n");
}
