//! What `vercel` and `e2b` must both do, on whichever is under test.

use std::env;
use std::os::unix::fs::symlink;
use std::path::Path;

use sandmount_testkit::{Answer, Mock, python_of, skip, tool};
use serde_json::Value;

use crate::common::{Host, Ran};
use crate::conformance::{create, provider, run};

/// A call to the service behind the provider's back. A reply with no body is `null`.
pub(super) fn request(method: &str, url: &str, key: (&str, &str), body: Value) -> Value {
    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let request = ureq::http::Request::builder().method(method).uri(url).header(key.0, key.1);
    let request = request.header("content-type", "application/json");
    let mut reply = match body {
        Value::Null => agent.run(request.body(()).unwrap()),
        body => agent.run(request.body(body.to_string()).unwrap()),
    };
    serde_json::from_slice(&reply.as_mut().unwrap().body_mut().read_to_vec().unwrap()).unwrap_or_default()
}

pub(super) fn check_key(host: &Host, variable: &str) {
    let (name, key) = (provider(), env::var(variable).unwrap());
    let running = || host.command(&["run", "--provider", &name, "--", "true"]);
    Ran::of(running().env_remove(variable)).fails(125, &format!("{name}: {variable} is not set"));
    let wrong = format!("e2b_{}", "0".repeat(40));
    let refused = Ran::of(running().env(variable, &wrong)).fails(125, &format!("hint: set {variable}"));
    assert!(refused.stderr.contains(&format!("{name}: ")) && !refused.stderr.contains(&wrong), "{refused:?}");
    assert_eq!(host.sandbox_folders(), [""; 0]);

    let job = create(host, &[]);
    let everything =
        "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; grep -rh '' /var/lib/sandmount; true";
    let inside = host.sandmount(&["exec", "-u0", &job, "--", "sh", "-c", everything]).ok();
    assert!(inside.contains("PATH=") && !inside.contains(&key));
    assert!(!host.json(&["inspect", &job]).to_string().contains(&key));
    let mut find = host.program("find");
    find.arg(host.state()).args(["-type", "f", "-exec", "grep", "-qF", &key, "{}", ";", "-printf", "%f %m"]);
    let holders = Ran::of(&mut find).ok();
    assert!(holders.ends_with(" 600") && holders.matches(' ').count() == 1, "{holders}");
    // Whoever removes it needs no key of their own.
    Ran::of(host.command(&["rm", &job]).env_remove(variable)).ok();
}

/// `address` is what the machine calls this one.
pub(super) fn check_network(host: &Host, address: &str) {
    let server = Mock::start(|_| Answer::new(200, "hello"));
    let visit = format!("curl -s http://{address}:{} || echo closed", server.port);
    assert_eq!(run(host, &[], &visit).ok(), "closed\n");
    assert_eq!(run(host, &["--allow-host=192.0.2.1"], &visit).ok(), "closed\n");
    let job = create(host, &["--allow-host", address]);
    host.sandmount(&["hibernate", &job]).ok();
    assert_eq!(host.exec(&job, &visit).ok(), "hello");
}

/// Each SDK starts a private server, which has the provider's keys from the program's environment.
pub(super) fn check_sdks(host: &Host) {
    let (Some(node), Some(python)) = (tool("node"), python_of("sdk-python")) else { return };
    let project = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let programs = project.join("crates/cli/tests/sandbox/providers/services");
    if !project.join("sdk/typescript/dist").exists() {
        return skip("the SDKs on a service", "`scripts/test` builds the TypeScript SDK first");
    }
    symlink(project.join("sdk/typescript"), host.mkdir("../node_modules").join("sandmount")).unwrap();
    let program = host.write("../job.mjs", std::fs::read(programs.join("job.mjs")).unwrap());
    host.write(
        "agent.sh",
        "#!/bin/sh\necho \"$SDK\" > result && git add result && git commit -qm \"By $SDK\"\n",
    );
    let git = |script: &str| Ran::of(host.program("sh").args(["-ec", script])).ok();
    git("chmod +x agent.sh; git init -qb main; git config user.name T; git config user.email t@example.com");
    git("git add .; git commit -qm Begin");

    Ran::of(host.program(node).arg(program).arg(provider())).ok();
    let mut python = host.program(python);
    python.env("PYTHONPATH", project.join("sdk/python/src")).arg("-B").arg(programs.join("job.py"));
    Ran::of(python.arg(provider())).ok();
    assert_eq!(git("git log --format=%s; cat result"), "By Python\nBy TypeScript\nBegin\nPython\n");
    assert_eq!(host.sandbox_folders(), [""; 0]);
}
