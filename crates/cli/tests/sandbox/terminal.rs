//! `-t`, `shell` and progress bars, on a real terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::common::{Host, Ran};

struct Terminal {
    master: File,
    child: Child,
    unread: String,
}

impl Terminal {
    fn run(host: &Host, args: &[&str]) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        unlockpt(&master).unwrap();
        resize(&master, 30, 100);
        let peer = || ioctl_tiocgptpeer(&master, flags).unwrap();
        let mut command = host.program("setsid");
        command.arg("--ctty").arg(host.executable()).args(args).env("TERM", "xterm");
        let child = command.stdin(peer()).stdout(peer()).stderr(peer()).spawn().unwrap();
        Self { master, child, unread: String::new() }
    }

    fn type_in(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    #[track_caller]
    fn expect(&mut self, text: &str) {
        while !self.unread.contains(text) {
            let mut bytes = [0; 4096];
            let length =
                self.master.read(&mut bytes).unwrap_or_else(|_| panic!("no {text:?} in {:?}", self.unread));
            self.unread += &String::from_utf8_lossy(&bytes[..length]);
        }
        self.unread = self.unread.split_once(text).unwrap().1.to_owned();
    }
}

fn resize(master: &File, ws_row: u16, ws_col: u16) {
    tcsetwinsize(master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}

#[test]
fn a_shell_has_a_terminal_that_resizes_and_takes_ctrl_c() {
    for host in Host::both() {
        let name = host.create(&[]);
        let mut terminal = Terminal::run(&host, &["shell", &name]);
        terminal.type_in("stty size; tty\n");
        terminal.expect("30 100\r\n/dev/pts/0");
        terminal.type_in("echo looping$((1+1)); until [ \"$(stty size)\" = '40 120' ]; do sleep 0.02; done; echo resized$((1+1))\n");
        // A shell that is about to read a line sets the size that it last saw.
        terminal.expect("looping2");
        resize(&terminal.master, 40, 120);
        terminal.expect("resized2");
        terminal.type_in("sh -c 'trap \"echo caught$((2+1)); exit\" INT; echo waiting$((1+1)); while :; do sleep 0.05; done'\n");
        terminal.expect("waiting2");
        terminal.type_in("\x03");
        terminal.expect("caught3");
        terminal.type_in("exit 9\n");
        assert_eq!(terminal.child.wait().unwrap().code(), Some(9));
        assert!(
            tcgetattr(&terminal.master).unwrap().local_modes.contains(LocalModes::ICANON | LocalModes::ECHO)
        );
    }
}

#[test]
fn without_t_the_hosts_terminal_stays_outside() {
    let host = Host::new();
    let mut terminal = Terminal::run(
        &host,
        &["run", "--", "sh", "-c", "test -t 0 || test -t 1 || test -t 2 || echo pipes; : </dev/tty"],
    );
    terminal.expect("pipes");
    assert!(!terminal.child.wait().unwrap().success());
}

#[test]
fn t_works_without_a_terminal_of_our_own() {
    let host = Host::new();
    let args = ["run", "-t", "--", "sh", "-c", "test -t 1 && stty size && wc -c >&2"];
    let output = Ran::with_input(&mut host.command(&args), b"abc").ok();
    assert_eq!(output.replace("abc", ""), "24 80\r\n3\r\n");
}

#[test]
fn cp_shows_progress_only_on_a_terminal() {
    let host = Host::new();
    host.write("f", vec![0; 1 << 20]);
    let destination = format!("{}:f", host.create(&[]));
    let mut terminal = Terminal::run(&host, &["cp", "f", &destination]);
    terminal.expect("/1.00 MiB");
    assert!(terminal.child.wait().unwrap().success());
    assert_eq!(host.sandmount(&["cp", "f", &destination]).stderr, "");
}
