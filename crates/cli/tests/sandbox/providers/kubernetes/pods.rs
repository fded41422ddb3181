//! What is in a sandbox's pod, and what its workload can reach from there.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::thread;

use sandmount_testkit::{Bucket, wait_for};
use serde_json::json;

use super::{from_pods, host, load_image, only};
use crate::common::Ran;
use crate::conformance::{create, wait_for_status};

/// Answers every request with `served`.
fn web_server() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for mut connection in listener.incoming().flatten() {
            let _ = connection.read(&mut [0; 4096]);
            let _ = connection.write_all(b"HTTP/1.0 200 OK\r\nContent-Length: 6\r\n\r\nserved");
        }
    });
    port
}

#[test]
fn keys_are_in_the_secret_and_neither_in_the_workload_nor_on_the_claim() {
    let Some((host, bucket)) = host().and_then(|host| Some((host, Bucket::minio()?))) else { return };
    let key = bucket.mount_keys().into_iter().find(|(name, _)| *name == "secret_access_key").unwrap().1;
    let name = create(&host, &["--mount", &bucket.mount("first", "path=/data,mode=rw")]);
    host.sandmount(&["mounts", "add", &name, "--mount", &bucket.mount("later", "path=/deep/er,mode=rw")])
        .ok();
    host.exec(&name, "echo 1 > /data/f; echo 2 > /deep/er/f; sync /data/f /deep/er/f").ok();
    assert_eq!(
        (bucket.text("first/f").unwrap(), bucket.text("later/f").unwrap()),
        ("1\n".into(), "2\n".into())
    );

    let pod = only(&host, "pods");
    let workload = &pod["spec"]["containers"][1];
    let security = &workload["securityContext"];
    assert!(!pod.to_string().contains(&key));
    assert_eq!(pod["spec"]["automountServiceAccountToken"], false);
    let kit = workload["volumeMounts"][0]["mountPath"].as_str().unwrap();
    assert_eq!(workload["volumeMounts"], json!([{ "name": "kit", "mountPath": kit, "readOnly": true }]));
    assert!(security["privileged"].is_null() && security["allowPrivilegeEscalation"] == false);
    assert!(security["runAsNonRoot"] == true && security["capabilities"] == json!({ "drop": ["ALL"] }));

    let seen = host.exec(&name, "env; ps -e -o args");
    let secrets = [&key, "KUBERNETES", "__sidecar"];
    assert_eq!(secrets.into_iter().find(|word| seen.stdout.contains(word)), None, "{}", seen.stdout);

    host.exec(&name, &format!("ls {kit} || ls /var/lib/sandmount || ls /run/secrets"))
        .fails(2, "No such file");

    let state = format!("/proc/{}/root/var/lib/sandmount", host.supervisor(&name));
    let everything_in = |folder: &str| {
        let script = format!("cd {state}/{folder} || exit; cat * */* */*/* */*/*/* 2>/dev/null; :");
        Ran::of(Command::new("sh").args(["-c", &script])).ok()
    };
    assert!(everything_in("record").contains(&key));
    assert!(!everything_in("claim").contains(&key));
}

#[test]
fn the_workload_has_only_the_network_that_its_rules_give() {
    let Some(host) = host() else { return };
    let (allowed, other) = (from_pods(web_server()), from_pods(web_server()));
    let name = create(&host, &["--allow-host", &allowed]);
    let own = only(&host, "pods")["status"]["podIP"].as_str().unwrap().to_owned();
    let fetch = |options: &str| host.exec(&name, &format!("curl --silent --show-error --fail {options}"));
    assert_eq!(fetch(&allowed).ok(), "served");
    fetch(&other).fails(22, "403");
    // The sidecar can reach all of these, in the same pod.
    for address in [&allowed, &other, &format!("{own}:7077"), "127.0.0.1:7077"] {
        fetch(&format!("--noproxy '*' {address}")).fails(7, "connect");
    }
    assert_eq!(host.json(&["inspect", &name])["refusedHosts"], json!([other]));

    let name = create(&host, &["--network", "open", "--allow-host", &allowed]);
    let fetch = |address: &str| host.exec(&name, &format!("curl --silent --noproxy '*' {address}"));
    assert_eq!(fetch(&allowed).ok(), "served");
    assert_eq!((fetch(&other).code, fetch(&format!("{own}:7077")).code), (7, 7));
}

#[test]
fn a_sidecar_serves_only_callers_who_have_its_key() {
    let Some(host) = host() else { return };
    let name = create(&host, &[]);
    let address = only(&host, "pods")["status"]["podIP"].as_str().unwrap().to_owned();
    let mut stranger = TcpStream::connect((address.as_str(), 7077)).unwrap();
    stranger.write_all(b"hello").unwrap();
    let mut answer = Vec::new();
    stranger.read_to_end(&mut answer).unwrap();
    assert_eq!((answer[0], answer.len()), (21, 7), "it said more than an alert of TLS");

    let mut direct = host.command(&["exec", &name, "--", "cat"]);
    assert_eq!(Ran::with_input(direct.env("SANDMOUNT_KUBE_DIRECT", "true"), b"direct").ok(), "direct");
}

#[test]
fn limits_and_options_become_the_pods() {
    let Some(host) = host() else { return };
    let class = host.pool().unwrap().to_lowercase();
    let manifest = json!({
        "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "runc",
        "metadata": { "name": class, "labels": { "sandmount.dev/pool": host.pool() } },
    });
    Ran::with_input(
        Command::new("kubectl").args(["create", "--filename=-"]),
        manifest.to_string().as_bytes(),
    )
    .ok();
    let options = format!(
        "--memory 96M --cpus 1.5 --provider-option runtime_class={class} --provider-option storage=2G \
         --provider-option node_selector=kubernetes.io/os=linux --provider-option tolerations=agents=yes:NoSchedule"
    );
    let name = create(&host, &options.split(' ').collect::<Vec<_>>());
    host.kubectl(&["delete", "runtimeclasses"]).ok();

    let spec = &only(&host, "pods")["spec"];
    assert_eq!(
        spec["containers"][1]["resources"]["limits"],
        json!({ "memory": "100663296", "cpu": "1500m" })
    );
    assert!(
        spec["runtimeClassName"] == class && spec["nodeSelector"] == json!({ "kubernetes.io/os": "linux" })
    );
    let toleration = json!({ "key": "agents", "operator": "Equal", "value": "yes", "effect": "NoSchedule" });
    assert_eq!(spec["tolerations"][0], toleration);
    assert_eq!(
        only(&host, "persistentvolumeclaims")["spec"]["resources"]["requests"]["storage"],
        "2147483648"
    );

    host.sandmount(&["exec", &name, "--", "python3", "-c", "b'x' * (200 << 20)"]).fails(137, "memory");
    host.exec(&name, "true").ok();
}

#[test]
fn an_image_with_no_libc_works_and_its_files_can_be_changed() {
    let Some(host) = host() else { return };
    let script =
        "rm /bin/ls; echo changed > /bin/mine; cat /bin/mine; stat -c %u /bin/busybox; echo $PWD $HOME";
    let ran = crate::conformance::run(&host, &["--image", "localhost/busybox:1"], script);
    assert_eq!(ran.ok(), "changed\n0\n/workspace /root\n");
    assert!(host.sandbox_folders().is_empty());
}

#[test]
fn nothing_of_the_image_runs_before_the_agent_has_confined_itself() {
    let Some(host) = host() else { return };
    let image = format!("--image={}", load_image(&["meddling"]));
    // What pid 1 had written there would be part of the sandbox's lowest layer.
    let marks = host.sandmount(&["run", "--provider=kubernetes", &image, "--", "ls", "/var/tmp"]).ok();
    assert_eq!(marks, "loaded-by-ls\n");
}

#[test]
fn usage_and_the_home_folder_are_the_workloads_own() {
    let Some(host) = host() else { return };
    let name = create(&host, &[]);
    let busy =
        "import time\nheld = b'x' * (32 << 20)\nwhile time.process_time() < 0.1: pass\ntime.sleep(600)";
    host.sandmount(&["exec", "-d", &name, "--", "python3", "-c", busy]).ok();
    wait_for("its usage to show", || {
        let usage = host.json(&["inspect", &name])["usage"].take();
        let has_used = usage["memoryBytes"].as_u64()? >= 32 << 20 && usage["cpuSeconds"].as_f64()? >= 0.05;
        has_used.then(|| assert_eq!(usage["pids"], 1))
    });
    let home = |user| host.sandmount(&["exec", "-u", user, &name, "--", "printenv", "HOME"]).ok();
    assert_eq!([home("root"), home("501")], ["/root\n", "/home/501\n"]);
}

#[test]
fn a_pod_that_is_deleted_sends_its_writes_and_leaves_its_sandbox_hibernated() {
    let Some((host, bucket)) = host().and_then(|host| Some((host, Bucket::minio()?))) else { return };
    let name = create(&host, &["--mount", &bucket.mount("", "path=/data,mode=rw")]);
    let writer = "exec 3> /data/open; echo unclosed >&3; touch ready; exec sleep 600";
    host.sandmount(&["exec", "-d", &name, "--", "sh", "-c", writer]).ok();
    host.exec(&name, "until [ -e ready ]; do sleep 0.02; done").ok();
    host.kubectl(&["delete", "pods"]).ok();
    assert_eq!(bucket.text("open").as_deref(), Some("unclosed\n"));
    assert_eq!(host.status(&name), "hibernated");
    assert_eq!(host.exec(&name, "ls").ok(), "ready\n");
}

#[test]
fn an_idle_pod_ends_with_nobody_watching() {
    let Some(host) = host() else { return };
    let name = create(&host, &["--idle-timeout", "10s"]);
    wait_for("the pod to end", || (only(&host, "pods")["status"]["phase"] == "Succeeded").then_some(()));
    wait_for_status(&host, &name, "hibernated");
    assert!(host.objects("pods").is_empty());
}
