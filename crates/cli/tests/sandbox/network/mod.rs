//! The way out: real clients through the proxy, and the rules on a network of the test's own.

pub(crate) mod world;

use std::net::TcpStream;
use std::path::PathBuf;

use sandmount_testkit::{Daemon, free_port, tool, wait_for};
use serde_json::json;

use crate::common::{Host, Ran};
use crate::images::registry::Registry;
use world::{PORT, World};

const HOST_NAME: &str = "host.sandmount.internal";

/// Makes `tls/server.pem`, with a certificate for `name` and its key.
fn certificate(host: &Host, name: &str) -> Option<PathBuf> {
    host.mkdir("tls");
    let fixed = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - -subj /CN=test \
                 -addext basicConstraints=CA:FALSE -addext";
    let mut openssl = host.program(tool("openssl")?);
    let pem = Ran::of(openssl.args(fixed.split(' ')).arg(format!("subjectAltName={name}"))).ok();
    Some(host.write("tls/server.pem", pem))
}

/// Starts `packages.py`, and returns its plain port and its TLS port.
fn package_server(host: &Host) -> Option<(Daemon, u16, u16)> {
    let (port, tls_port, certificate) =
        (free_port(), free_port(), certificate(host, &format!("DNS:{HOST_NAME}"))?);
    tool("git").and(tool("curl")).and(tool("npm"))?;
    let server = Daemon::start(tool("python3")?, |_, command| {
        command.env("PATH", "/usr/local/bin:/usr/bin:/bin").args(["-c", include_str!("packages.py")]);
        command.args([port, tls_port].map(|port| port.to_string())).arg(certificate);
        command.arg(format!("https://{HOST_NAME}:{tls_port}"));
    });
    server.wait_until(|| TcpStream::connect(("127.0.0.1", tls_port)).is_ok());
    Some((server, port, tls_port))
}

#[test]
fn everyday_clients_use_the_proxy_unprompted() {
    // pip runs from the wheel that `venv` would install, which saves installing it.
    const CLIENTS: &str = r#"set -e
        export CURL_CA_BUNDLE=/tls/server.pem
        export GIT_SSL_CAINFO=$CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS=$CURL_CA_BUNDLE PIP_CERT=$CURL_CA_BUNDLE
        curl -fsS $PLAIN/page $SECURE/page
        git clone -q $SECURE/repository/.git && git -C repository log --format=%s
        node -e 'for (const url of process.argv.slice(1)) fetch(url).then(r => r.text()).then(t => console.log(t.trim()))' \
            $PLAIN/page $SECURE/page
        npm install --silent --no-audit --no-update-notifier --registry $SECURE/npm greet && node -e 'require("greet")'
        pip=$(python3 -c 'import ensurepip, glob, sysconfig
print(glob.glob((sysconfig.get_config_var("WHEEL_PKG_DIR") or ensurepip.__path__[0] + "/_bundled") + "/pip-*")[0])')
        python3 $pip/pip -q --disable-pip-version-check install --target . --index-url $SECURE/simple greet
        python3 -m greet"#;
    for host in Host::both() {
        let Some((_server, port, tls_port)) = package_server(&host) else { return };
        let options = format!(
            "-v ./tls:/tls:ro --allow-host {HOST_NAME}:{port} --allow-host {HOST_NAME}:{tls_port} \
             -e PLAIN=http://{HOST_NAME}:{port} -e SECURE=https://{HOST_NAME}:{tls_port}"
        );
        let page = "from the host\n".repeat(2);
        let printed = host.run(&options.split(' ').collect::<Vec<_>>(), CLIENTS).ok();
        assert_eq!(printed, format!("{page}from git\n{page}from npm\nfrom pip\n"));
    }
}

#[test]
fn the_hosts_loopback_and_the_sandboxes_are_both_within_reach_and_refusals_are_listed() {
    for host in Host::both() {
        let Some((_server, port, closed)) = package_server(&host) else { return };
        let name = host.create(&["--allow-host", &format!("127.0.0.1:{port}")]);
        let serve = format!(
            r#"node -e 'require("http").createServer((_, reply) => reply.end("from inside\n")).listen({port})' &"#
        );
        host.exec(&name, &serve).ok();
        let curl = |url: String| host.exec(&name, &format!("curl -sS {url}"));
        let inside = wait_for("the server inside", || {
            Some(curl(format!("localhost:{port}"))).filter(|ran| ran.code == 0)
        });
        assert_eq!(
            inside.stdout + &curl(format!("127.0.0.1:{port}/page")).ok(),
            "from inside\nfrom the host\n"
        );

        let fetch = |url: String| {
            let script =
                format!("fetch('{url}').then(r => r.text()).then(console.log, () => console.log('failed'))");
            host.sandmount(&["exec", &name, "--", "node", "-e", &script]).ok()
        };
        assert_eq!(fetch(format!("http://localhost:{port}")), "from inside\n\n");
        assert_eq!(fetch(format!("https://127.0.0.1:{closed}")), "failed\n");
        assert!(
            curl(format!("{HOST_NAME}:{closed}"))
                .ok()
                .contains(&format!("--allow-host {HOST_NAME}:{closed}"))
        );
        let refused = json!([format!("127.0.0.1:{closed}"), format!("{HOST_NAME}:{closed}")]);
        assert_eq!(host.json(&["inspect", &name])["refusedHosts"], refused);
    }
}

#[test]
fn the_proxy_judges_a_name_by_the_address_that_it_has() {
    World::visit(|_| {
        for host in Host::both() {
            let reach = |rules: &str, hosts: &str| {
                let options: Vec<_> = rules.split(' ').flat_map(|rule| ["--allow-host", rule]).collect();
                let script = format!("for h in {hosts}; do curl -gfs http://$h:{PORT} || echo no; done");
                host.run(&options, &script).ok().replace('\n', " ")
            };
            let closed =
                "private.test own.test loopback.test 10.0.0.5 [::ffff:a00:5] [fd00::5] [2001:db8::1]";
            assert_eq!(reach("* private.test own.test", closed), "no ".repeat(7));
            assert_eq!(reach("*", "public.test [2001:db8::10]"), "203.0.113.10 2001:db8::10 ");
            assert_eq!(
                reach("*.public.test", "a.public.test public.test 203.0.113.10"),
                "203.0.113.10 no no "
            );
            assert_eq!(reach("*.test 10.0.0.0/29", "private.test own.test"), "10.0.0.5 no ");
            let around = format!(
                "curl -s --noproxy '*' http://203.0.113.10:{PORT} || getent hosts public.test || echo no"
            );
            assert_eq!(host.run(&["--allow-host", "*"], &around).ok(), "no\n");
        }
    });
}

#[test]
fn routed_rules_hold_for_programs_that_know_no_proxy() {
    World::visit(|_| {
        for host in Host::both() {
            let rules =
                ["*.public.test", "private.test", "2001:db8::10"].map(|rule| format!("--allow-host={rule}"));
            let name = host.create(&["--provider-option=routed=true", &rules[0], &rules[1], &rules[2]]);
            let hosts = "a.public.test [2001:db8::10] public.test 203.0.113.10 private.test";
            let script =
                format!("echo $http_proxy; for h in {hosts}; do curl -gfs http://$h:{PORT} || echo no; done");
            assert_eq!(host.exec(&name, &script).ok(), "\n203.0.113.10\n2001:db8::10\nno\nno\nno\n");
            assert_eq!(host.json(&["inspect", &name])["refusedHosts"][0], format!("public.test:{PORT}"));
            // The answer is the supervisor's own, so the query went nowhere.
            assert!(host.exec(&name, "getent ahostsv4 public.test").ok().starts_with("198.18."));
            host.run(&["--provider-option=routed=yes"], "true").fails(125, "the option routed");
        }
    });
}

#[test]
fn the_open_network_serves_any_program_but_keeps_closed_addresses_closed() {
    let Some(_) = tool("python3") else { return };
    World::visit(|_| {
        for host in Host::both() {
            let expect = |name: &str, outcome: &str, probes: &str| {
                let command =
                    ["exec", name, "--", "python3", "-c", include_str!("probe.py"), &PORT.to_string()];
                let printed = Ran::of(host.command(&command).args(probes.split(' '))).ok();
                assert_eq!(
                    printed,
                    probes.split(' ').map(|probe| format!("{probe} {outcome}\n")).collect::<String>()
                );
            };
            let open = &host.create(&["--network", "open"]);
            expect(open, "ok", "tcp:public.test udp:public.test tcp:2001:db8::10 udp:2001:db8::10");
            expect(open, "ok", "bulk:public.test many:203.0.113.10 bound:203.0.113.10");
            expect(open, "refused", &format!("tcp:private.test bound:10.0.0.5 tcp:own.test tcp:{HOST_NAME}"));
            expect(open, "refused", "tcp:fd00::5 tcp:2001:db8::1");
            host.exec(
                open,
                &format!("bash -c 'echo >/dev/udp/10.0.0.1/{PORT}; ! echo >/dev/tcp/public.test/1'"),
            )
            .ok();
            let refused = ["10.0.0.5", "203.0.113.1", HOST_NAME, "[fd00::5]", "[2001:db8::1]", "10.0.0.1"];
            assert_eq!(
                host.json(&["inspect", open])["refusedHosts"],
                json!(refused.map(|it| format!("{it}:{PORT}")))
            );

            let rule = &format!("10.0.0.5:{PORT}");
            let named =
                &host.create(&["--network", "open", "--allow-host", rule, "--allow-host", "localhost"]);
            host.sandmount(&["hibernate", named]).ok();
            expect(
                named,
                "ok",
                &format!("tcp:private.test udp:private.test tcp:{HOST_NAME} udp:{HOST_NAME}"),
            );
            expect(named, "refused", "tcp:10.0.0.1");
        }
    });
}

#[test]
fn a_distant_registry_needs_a_trusted_certificate_and_is_reached_through_the_hosts_proxy() {
    World::visit(|world| {
        let host = Host::new();
        let Some(certificate) = certificate(&host, "IP:203.0.113.10") else { return };
        let start = || Registry::start(&host, "203.0.113.10:443".into(), Some(&certificate));
        let Some(registry) = world.elsewhere(start) else { return };
        registry.log_in(&host);
        let mut pull = host.command(&["images", "pull", &format!("{}/app:1", registry.address)]);
        Ran::of(&mut pull).fails(1, "SSL_CERT_FILE");
        Ran::of(pull.env("SSL_CERT_FILE", &certificate)).ok();

        // Another sandbox's way out makes a handy proxy, and says what it was asked for.
        let through = |rule: &str| {
            let name = host.create(&["--allow-host", rule, "-p", "3128"]);
            (format!("http://127.0.0.1:{}", host.json(&["inspect", &name])["ports"][0]["hostPort"]), name)
        };
        Ran::of(pull.env("HTTPS_PROXY", through("203.0.113.10").0)).ok();
        let (proxy, name) = through("other.test");
        Ran::of(pull.env("HTTPS_PROXY", proxy)).fails(1, "cannot reach");
        assert_eq!(host.json(&["inspect", &name])["refusedHosts"], json!([registry.address]));
    });
}
