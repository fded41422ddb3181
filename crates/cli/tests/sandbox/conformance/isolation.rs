//! What the sandbox's root cannot do, to files and servers that the test set up.
//!
//! Each attempt must do no harm if it succeeds. A failed `assert` stops those after it.

use std::fs;
use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use sandmount_testkit::Bucket;

use super::{Feature, create, hosts, is_rented, lacks, run};
use crate::common::{Host, Ran};

/// Runs each line of Python by itself, and gives the name of its errno, or `ok`.
fn attempts(host: &Host, name: &str, lines: &[&str]) -> Vec<String> {
    const RUNNER: &str = r"
import ctypes, errno, os, socket, stat, sys
libc = ctypes.CDLL(None, use_errno=True)
def c(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), '')
for line in sys.argv[1:]:
    try:
        exec(line)
        print('ok')
    except OSError as error:
        print(errno.errorcode[error.errno])
";
    let args = [&["exec", "-u", "0", name, "--", "python3", "-c", RUNNER], lines].concat();
    host.sandmount(&args).ok().lines().map(str::to_owned).collect()
}

#[track_caller]
fn assert_attempts(host: &Host, name: &str, cases: &[(&str, &str)]) {
    let lines: Vec<_> = cases.iter().map(|(line, _)| *line).collect();
    let results = attempts(host, name, &lines);
    assert_eq!(lines.iter().copied().zip(results.iter().map(String::as_str)).collect::<Vec<_>>(), cases);
}

#[test]
fn nothing_gets_through_a_read_only_mount() {
    if lacks(Feature::HostFolders) {
        return;
    }
    for host in hosts() {
        host.write("in/f", "original");
        let name = create(&host, &["-v", "in:/in:ro", "-v", "in/f:/file:ro"]);
        let cases = [
            ("open('/in/f', 'w')", "EROFS"),
            ("open('/file', 'a')", "EROFS"),
            ("open('/in/new', 'w')", "EROFS"),
            ("os.truncate('/in/f', 0)", "EROFS"),
            ("os.link('/in/f', '/in/g')", "EROFS"),
            ("os.rename('/in/f', '/in/g')", "EROFS"),
            ("os.chmod('/in/f', 0o777)", "EROFS"),
            ("os.unlink('/in/f')", "EROFS"),
            ("os.link('/in/f', '/tmp/g')", "EXDEV"),
            ("open('/proc/self/fd/%d' % os.open('/in/f', os.O_RDONLY), 'w')", "EROFS"),
            ("c(libc.mount(None, b'/in', None, 32 | 4096, None))", "EPERM"),
            ("c(libc.mount(b'/in', b'/tmp', None, 4096, None))", "EPERM"),
            ("c(libc.umount2(b'/in', 2))", "EPERM"),
            ("c(libc.unshare(0x10000000 | 0x20000))", "EPERM"),
            ("c(libc.unshare(0x20000))", "EPERM"),
            ("os.rename('/in', '/aside')", "EBUSY"),
            ("os.open('/usr', os.O_TMPFILE | os.O_WRONLY)", "EROFS"),
        ];
        assert_attempts(&host, &name, &cases);
        assert_eq!(host.read("in/f"), "original");
    }
}

#[test]
fn no_setuid_file_capability_or_device_can_be_left_in_a_folder() {
    if lacks(Feature::HostFolders) {
        return;
    }
    for host in hosts() {
        host.mkdir("out");
        let name = create(&host, &["-v", "out:/out"]);
        let capability = r"os.setxattr('/out/f', 'security.capability', b'\1\0\0\2\x80' + bytes(15))";
        let cases = [
            ("open('/out/f', 'w'); os.chmod('/out/f', 0o1755)", "ok"),
            ("os.chmod('/out/f', 0o4755)", "EPERM"),
            ("os.chmod('/out/f', 0o2755)", "EPERM"),
            ("os.fchmod(os.open('/out/f', os.O_RDONLY), 0o6755)", "EPERM"),
            ("c(libc.syscall(452, -100, b'/out/f', 0o4755, 0))", "EPERM"),
            ("os.open('/out/g', os.O_CREAT | os.O_WRONLY, 0o4755)", "EPERM"),
            ("os.open('/out', os.O_TMPFILE | os.O_WRONLY, 0o4755)", "EPERM"),
            ("c(libc.creat(b'/out/g', 0o4755))", "EPERM"),
            ("os.mknod('/out/g', stat.S_IFREG | 0o4755)", "EPERM"),
            ("os.mknod('/out/g', stat.S_IFCHR | 0o644, 0)", "EPERM"),
            ("os.mknod('/out/g', stat.S_IFBLK | 0o644, os.makedev(7, 0))", "EPERM"),
            ("c(libc.renameat2(-100, b'/out/f', -100, b'/out/g', 4))", "EPERM"),
            (capability, "EPERM"),
            // These take their modes from memory, where no filter can check them.
            ("c(libc.syscall(437, -100, b'/out/g', bytes(24), 24))", "ENOSYS"),
            ("c(libc.syscall(425, 1, bytes(120)))", "ENOSYS"),
            ("os.mkfifo('/out/pipe'); os.unlink('/out/pipe')", "ok"),
        ];
        assert_attempts(&host, &name, &cases);
        let left: Vec<_> = fs::read_dir(host.path("out"))
            .unwrap()
            .map(|entry| entry.unwrap().metadata().unwrap().mode())
            .collect();
        assert_eq!(left, [0o101755]);
    }
}

#[test]
fn the_hosts_files_processes_and_servers_are_out_of_reach() {
    if is_rented() {
        return;
    }
    for host in hosts() {
        let secret = host.write("../home/secret", "secret").canonicalize().unwrap();
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket_name = format!("sandmount-test-{}-{}", std::process::id(), host.uid);
        let _abstract_server =
            UnixListener::bind_addr(&SocketAddr::from_abstract_name(&socket_name).unwrap()).unwrap();
        let name = create(&host, &[]);
        let cases = [
            (&*format!("open('{}')", secret.display()), "ENOENT"),
            ("assert 'shadow' not in os.listdir('/etc')", "ok"),
            (&format!("os.kill({}, 0)", std::process::id()), "ESRCH"),
            (
                &format!("socket.create_connection(('127.0.0.1', {}))", server.local_addr().unwrap().port()),
                "ECONNREFUSED",
            ),
            (&format!(r"socket.socket(socket.AF_UNIX).connect('\0{socket_name}')"), "ECONNREFUSED"),
            (
                "assert [name for _, name in socket.if_nameindex() if 'flags' in os.listdir('/sys/class/net/' + name) and int(open(f'/sys/class/net/{name}/flags').read(), 16) & 1] == ['lo']",
                "ok",
            ),
            ("socket.socket(socket.AF_VSOCK)", "EAFNOSUPPORT"),
            ("open('/dev/tty')", "ENXIO"),
            ("assert sorted(os.listdir('/proc/self/fd')) == ['0', '1', '2', '3']", "ok"),
            ("assert open('/proc/keys').read() == ''", "ok"),
            ("assert not os.access('/proc/sys/kernel/core_pattern', os.W_OK)", "ok"),
            ("s = socket.socket(); s.bind(('127.0.0.1', 80))", "ok"),
        ];
        assert_attempts(&host, &name, &cases);
    }
}

#[test]
fn pid_1_is_closed_to_the_workload() {
    if is_rented() {
        return;
    }
    for host in hosts() {
        let name = create(&host, &[]);
        let cases = [
            ("assert os.getppid() == 1, 'pid 1 is not the agent'", "ok"),
            ("open('/proc/1/environ').read()", "EACCES"),
            ("open('/proc/1/mem')", "EACCES"),
            ("os.readlink('/proc/1/exe')", "EACCES"),
            ("os.readlink('/proc/1/fd/0')", "EACCES"),
            ("c(libc.ptrace(0x4206, 1, 0, 0))", "EPERM"),
            ("[os.kill(1, signal) for signal in (9, 15, 19)]", "ok"),
            (
                "s = open('/proc/self/status').read(); assert 'NoNewPrivs:\\t1' in s and 'Seccomp:\\t2' in s",
                "ok",
            ),
        ];
        assert_attempts(&host, &name, &cases);
        host.sandmount(&["cp", &format!("{name}:/proc/1/mem"), "memory"]).fails(1, "cannot read /proc/1/mem");
        assert_eq!(host.status(&name), "running");
    }
}

#[test]
fn the_workload_is_never_the_hosts_root() {
    if is_rented() {
        return;
    }
    let Some(host) = Host::root() else { return };
    let name = create(&host, &[]);
    let map = host.exec(&name, "cat /proc/self/uid_map").ok();
    let [inside, outside, _] = map.split_whitespace().collect::<Vec<_>>()[..] else { panic!("{map}") };
    assert!(inside == "0" && outside.parse::<u32>().unwrap() > 65535, "{map}");
    let disguised = Ran::of(
        host.program("unshare").arg("--map-root-user").arg(host.executable()).args(["run", "--", "true"]),
    );
    disguised.fails(125, "the workload would be the host's root");
}

#[test]
fn sandmounts_own_state_is_masked_and_cannot_be_moved_aside() {
    if lacks(Feature::HostFolders) {
        return;
    }
    for host in hosts() {
        host.write("../home/visible", "visible");
        host.write("../home/.config/sandmount/config.toml", "# keys");
        let name = create(&host, &["-v", "../home:/h", "-v", "volume://v:/v"]);
        let cases = [
            (
                "assert open('/h/visible').read() == 'visible'; open('/h/state/other', 'w'); open('/v/f', 'w')",
                "ok",
            ),
            ("assert os.listdir('/h/state/sandmount') == os.listdir('/h/.config/sandmount') == []", "ok"),
            ("os.mkdir('/h/state/sandmount/sandboxes')", "EROFS"),
            ("os.rename('/h/state/sandmount', '/h/state/aside')", "EBUSY"),
            ("os.rename('/h/state', '/h/aside')", "EBUSY"),
        ];
        assert_attempts(&host, &name, &cases);
        for source in [host.state(), host.state().join("sandboxes").join(&name)] {
            host.sandmount(&["mounts", "add", &name, "-v", &format!("{}:/s:ro", source.display())])
                .fails(1, "own state");
        }
        host.sandmount(&["mounts", "add", &name, "-v", "/:/host:ro"]).ok();
        let state = format!("/host{}", host.state().display());
        assert_eq!(host.exec(&name, &format!("find /host/proc {state} -mindepth 1")).ok(), "");
    }
}

#[test]
fn a_read_only_bucket_holds_and_its_keys_are_out_of_reach() {
    let (host, Some(bucket)) = (Host::new(), Bucket::minio()) else { return };
    bucket.put("f", "original");
    let name = create(&host, &["--mount", &bucket.mount("", "path=/data")]);
    let tries = r#"cat /data/f
        for try in 'echo x > /data/f' 'touch /data/new' 'rm /data/f' 'mv /data /aside' 'umount -l /data' \
            'mount -o remount,rw /data' 'sudo -n umount -l /data'; do
            sh -c "$try" >/dev/null 2>&1 && echo "could $try"
        done
        cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline /proc/mounts >&2; true"#;
    let ran = host.exec(&name, tries);
    assert!(!ran.stderr.contains(&bucket.credentials.secret_access_key));
    assert_eq!(ran.ok(), "original");
    host.sandmount(&["rm", &name]).ok();
    assert_eq!((bucket.list(), bucket.text("f")), (vec!["f".into()], Some("original".into())));
}

#[test]
fn the_workloads_user_namespace_owns_none_of_its_others() {
    if is_rented() {
        return;
    }
    // The kernel names a namespace's owner only to a process that is in that owner, or above it.
    let owner = |kind| format!("c(libc.ioctl(os.open('/proc/self/ns/{kind}', os.O_RDONLY), 0xb701))");
    let lines = ["ipc", "mnt", "net", "pid", "uts"].map(owner);
    for host in hosts() {
        assert_attempts(&host, &create(&host, &[]), &lines.each_ref().map(|line| (&**line, "EPERM")));
    }
}

#[test]
fn the_filter_refuses_the_kernels_risky_interfaces() {
    if is_rented() {
        return;
    }
    let numbers = if cfg!(target_arch = "x86_64") {
        [321, 298, 323, 248, 249, 250]
    } else {
        [280, 241, 282, 217, 218, 219]
    };
    let [bpf, perf_event_open, userfaultfd, add_key, request_key, keyctl] = numbers;
    // With these arguments, the kernel itself would do nothing and give another error.
    let call = |number: u32| format!("c(libc.syscall({number}, *[ctypes.c_long(-1)] * 6))");
    let forbidden = [bpf, perf_event_open, userfaultfd, add_key, request_key, keyctl].map(call);
    // `io_uring_setup`, `clone3`, `openat2`, and the first call after Linux 6.10.
    let missing = [425, 435, 437, 463].map(call);
    let mut cases = vec![
        ("socket.socket(socket.AF_PACKET, socket.SOCK_RAW)", "EAFNOSUPPORT"),
        ("socket.socketpair(socket.AF_PACKET, socket.SOCK_RAW)", "EAFNOSUPPORT"),
        ("socket.socket(socket.AF_NETLINK, socket.SOCK_RAW); socket.socket(); socket.socketpair()", "ok"),
        ("assert stat.S_ISCHR(os.stat('/proc/keys').st_mode)", "ok"),
    ];
    cases.extend(forbidden.iter().map(|line| (&**line, "EPERM")));
    cases.extend(missing.iter().map(|line| (&**line, "ENOSYS")));
    for host in hosts() {
        assert_attempts(&host, &create(&host, &[]), &cases);
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_32_bit_system_call_kills_its_program() {
    if is_rented() {
        return;
    }
    // `getpid`, through `int 0x80`.
    let script = r#"ulimit -c 0; exec python3 -c "import ctypes, mmap
code = mmap.mmap(-1, 8, prot=7); code.write(b'\xb8\x14\0\0\0\xcd\x80\xc3')
ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(code)))()""#;
    let ran = run(&Host::new(), &[], script);
    // SIGSYS, or SIGSEGV from a kernel that has no such calls.
    assert!([128 + 31, 128 + 11].contains(&ran.code), "{ran:?}");
}
