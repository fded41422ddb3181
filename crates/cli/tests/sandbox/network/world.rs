//! A small internet with no way out: one network namespace for the host, and one for everyone else.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Command;
use std::thread;

use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};
use sandmount_linux::namespace;
use sandmount_testkit::{Daemon, tool};

use crate::common::{Host, Ran};

/// Every address answers TCP and UDP on this port.
pub(crate) const PORT: u16 = 7000;
const NAMES: [(&str, [u8; 4]); 5] = [
    ("public.test", [203, 0, 113, 10]),
    ("a.public.test", [203, 0, 113, 10]),
    ("private.test", [10, 0, 0, 5]),
    ("own.test", [203, 0, 113, 1]),
    ("loopback.test", [127, 0, 0, 1]),
];
const HOST_ADDRESSES: &str = "203.0.113.1/24 10.0.0.1/24 2001:db8::1/64 fd00::1/64";
const OTHER_ADDRESSES: &str = "203.0.113.10/24 10.0.0.5/24 2001:db8::10/64 fd00::5/64";

pub(crate) struct World {
    others: File,
    _holders: [Daemon; 2],
}

impl World {
    /// Runs `test` on a thread that is on the host's side, as is every program that it starts.
    pub(crate) fn visit(test: impl FnOnce(&Self) + Send) {
        let Some((root, _)) = Host::root().zip(tool("ip")) else { return };
        let files =
            [("resolv.conf", "nameserver 127.0.0.53\n"), ("nsswitch.conf", "passwd: files\nhosts: dns\n")];
        let files = files.map(|(name, text)| (root.write(name, text), Path::new("/etc").join(name)));
        let ((host_holder, host_side), (others_holder, others)) = (new_namespace(), new_namespace());
        let world = Self { others, _holders: [host_holder, others_holder] };
        on_side(&host_side, || {
            namespace::copy_mounts().unwrap();
            mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
            files.iter().for_each(|(ours, place)| mount_bind(ours, place).unwrap());
            let peer = format!("/proc/{}/fd/{}", std::process::id(), world.others.as_raw_fd());
            ip(&format!("link add wire type veth peer name wire netns {peer}"));
            world.elsewhere(|| connect_and_serve(OTHER_ADDRESSES));
            connect_and_serve(HOST_ADDRESSES);
            serve_udp("127.0.0.53:53", answer_dns);
            test(&world);
        });
    }

    /// Runs `work` on the other side of the wire.
    pub(crate) fn elsewhere<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_side(&self.others, work)
    }
}

fn new_namespace() -> (Daemon, File) {
    let mut pid_file = None;
    let holder = Daemon::start("unshare", |folder, command| {
        command.args(["--net", "sh", "-c", "echo $$ >new && mv new inside && exec sleep infinity"]);
        pid_file = Some(folder.join("inside"));
    });
    let pid_file = pid_file.unwrap();
    holder.wait_until(|| pid_file.exists());
    (holder, File::open(format!("/proc/{}/ns/net", fs::read_to_string(pid_file).unwrap().trim())).unwrap())
}

fn on_side<T: Send>(side: &File, work: impl FnOnce() -> T + Send) -> T {
    let entered = || {
        namespace::enter(side).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(entered).join().unwrap())
}

fn ip(words: &str) {
    Ran::of(Command::new(tool("ip").unwrap()).args(words.split(' '))).ok();
}

fn connect_and_serve(addresses: &str) {
    ip("link set lo up");
    ip("link set wire up");
    for address in addresses.split(' ') {
        ip(&format!("address add {address} dev wire{}", if address.contains(':') { " nodad" } else { "" }));
    }
    for address in addresses.split(' ').map(|it| it.split_once('/').unwrap().0).chain(["127.0.0.1"]) {
        serve_udp((address.parse::<IpAddr>().unwrap(), PORT), <[u8]>::to_vec);
    }
    let listener = TcpListener::bind(("::", PORT)).unwrap();
    thread::spawn(move || {
        listener.incoming().flatten().for_each(|stream| drop(thread::spawn(|| answer_tcp(stream))))
    });
}

/// Answers an HTTP request with the address that it came to, and echoes anything else.
fn answer_tcp(mut stream: TcpStream) -> io::Result<()> {
    let mut start = Vec::new();
    (&stream).take(4).read_to_end(&mut start)?;
    if start == b"GET " {
        write!(stream, "HTTP/1.0 200 OK\r\n\r\n{}\n", stream.local_addr()?.ip().to_canonical())?;
        stream.shutdown(Shutdown::Write)?;
        return io::copy(&mut stream, &mut io::sink()).map(drop);
    }
    io::copy(&mut start.chain(&stream), &mut &stream).map(drop)
}

fn serve_udp(address: impl ToSocketAddrs, answer: fn(&[u8]) -> Vec<u8>) {
    let socket = UdpSocket::bind(address).unwrap();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok((length, peer)) = socket.recv_from(&mut buffer) {
            let _ = socket.send_to(&answer(&buffer[..length]), peer);
        }
    });
}

fn answer_dns(query: &[u8]) -> Vec<u8> {
    let (mut labels, mut at) = (Vec::new(), 12);
    while query[at] != 0 {
        labels.push(String::from_utf8_lossy(&query[at + 1..][..query[at].into()]));
        at += usize::from(query[at]) + 1;
    }
    let wants_ipv4 = query[at + 2] == 1;
    let address = NAMES.iter().find(|(name, _)| wants_ipv4 && *name == labels.join("."));
    // The question's name by reference, type A, class IN, no time to live, and four bytes.
    let record =
        address.map(|(_, address)| [&[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4][..], address].concat());
    let header = [0x81, 0x80, 0, 1, 0, record.is_some().into(), 0, 0, 0, 0];
    [&query[..2], &header, &query[12..at + 5], &record.unwrap_or_default()].concat()
}
