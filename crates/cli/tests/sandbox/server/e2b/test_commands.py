"""Commands and terminals."""

import asyncio
import hashlib

from common import IS_NEW, IS_ROOT, SharedSandbox, wait_for
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    TimeoutException,
)


class Commands(SharedSandbox):
    def pids(self):
        return [process.pid for process in self.commands.list()]

    def test_output_is_streamed_and_a_failure_has_its_code(self):
        out, err = [], []
        with self.assertRaises(CommandExitException) as failure:
            self.commands.run("echo é✓; echo no >&2; exit 3", on_stdout=out.append, on_stderr=err.append)
        result = failure.exception
        self.assertEqual((result.exit_code, result.stdout, result.stderr), (3, "é✓\n", "no\n"))
        self.assertEqual(("".join(out), "".join(err), result.error), ("é✓\n", "no\n", "exit status 3"))
        self.assertEqual(self.out("seq 300000"), "".join(f"{n}\n" for n in range(1, 300001)))

    def test_a_command_runs_at_home_with_the_sandboxs_variables_and_its_own(self):
        seen = self.out("echo $PWD $WHO $OVER $E2B_SANDBOX_ID", envs={"OVER": "command"})
        self.assertEqual(seen, f"/home/user sandbox command {self.sandbox.sandbox_id}\n")
        self.assertEqual(self.out("mkdir -p sub; pwd", cwd="~"), "/home/user\n")
        self.assertEqual(
            [self.out("pwd", cwd=cwd) for cwd in ("/tmp", "sub")], ["/tmp\n", "/home/user/sub\n"]
        )
        with self.assertRaisesRegex(InvalidArgumentException, "/nowhere"):
            self.out("true", cwd="/nowhere")

    def test_a_command_runs_as_the_default_user_or_as_root(self):
        self.assertEqual([self.out("id -un", user=user) for user in (None, "user")], ["user\n"] * 2)
        self.assertEqual(self.out("echo $(id -u) $PWD", user="root"), "0 /root\n")
        if IS_ROOT:
            self.assertEqual(self.out("touch /etc/mine 2>/dev/null || echo refused"), "refused\n")
        with self.assertRaisesRegex(AuthenticationException, "no user named `nemo`"):
            self.out("true", user="nemo")

    def test_a_background_command_is_listed_by_its_real_pid_and_killed(self):
        handle = self.commands.run("exec sleep 1000", background=True, envs={"A": "b"}, cwd="/tmp")
        [listed] = [process for process in self.commands.list() if process.pid == handle.pid]
        self.assertEqual((listed.cmd, listed.args[-1]), ("/bin/bash", "exec sleep 1000"))
        self.assertEqual((listed.envs, listed.cwd), ({"A": "b"}, "/tmp"))
        wait_for(lambda: self.out(f"cat /proc/{handle.pid}/comm") == "sleep\n")
        self.assertTrue(handle.kill())
        self.assertNotIn(handle.pid, self.pids())
        with self.assertRaises(CommandExitException) as failure:
            handle.wait()
        self.assertEqual((failure.exception.exit_code, failure.exception.error), (-1, "signal: killed"))
        self.assertFalse(self.commands.kill(handle.pid))
        with self.assertRaises(NotFoundException):
            self.commands.connect(handle.pid)

    def test_input_reaches_a_command_until_it_is_closed(self):
        data = bytes(range(256)) * 8192
        handle = self.commands.run("sha256sum", background=True, stdin=True)
        self.commands.send_stdin(handle.pid, "text")
        self.commands.send_stdin(handle.pid, data)
        if IS_NEW:
            self.commands.stream_input(handle.pid, [b"stre", "amed"])
        self.commands.close_stdin(handle.pid)
        expected = hashlib.sha256(b"text" + data + b"streamed" * IS_NEW).hexdigest()
        self.assertEqual(handle.wait().stdout.split()[0], expected)

        self.assertEqual(self.out("cat; echo at its end"), "at its end\n")
        deaf = self.commands.run("sleep 1000", background=True)
        self.addCleanup(deaf.kill)
        with self.assertRaisesRegex(InvalidArgumentException, "input is closed"):
            self.commands.send_stdin(deaf.pid, "x")

    def test_a_command_goes_on_without_its_stream_and_any_number_can_connect(self):
        handle = self.commands.run("read line; echo got $line", background=True, stdin=True)
        handle.disconnect()
        followers = [self.commands.connect(handle.pid) for _ in range(2)]
        self.commands.send_stdin(handle.pid, "it\n")
        self.assertEqual([follower.wait().stdout for follower in followers], ["got it\n"] * 2)

    def test_a_command_is_killed_at_its_timeout(self):
        with self.assertRaises(TimeoutException):
            self.out("sleep 1001", timeout=0.5)
        wait_for(lambda: all(process.args[-1] != "sleep 1001" for process in self.commands.list()))

    def test_a_terminal_takes_input_and_a_new_size_and_can_be_taken_up_again(self):
        pty = self.sandbox.pty
        first = pty.create(PtySize(rows=24, cols=80), envs={"MARK": "42"})
        first.disconnect()
        terminal = pty.connect(first.pid)
        # A shell that is about to read a line sets the size that it last saw, so this one is kept busy.
        wait = b': > busy; until [ "$(stty size)" != "24 80" ]; do sleep 0.02; done'
        pty.send_stdin(first.pid, wait + b"; echo $(stty size) $MARK $TERM; exit\n")
        wait_for(lambda: self.sandbox.files.exists("busy"))
        pty.resize(first.pid, PtySize(rows=50, cols=132))
        screen = []
        self.assertEqual(terminal.wait(on_pty=screen.append).exit_code, 0)
        self.assertIn(b"50 132 42 xterm-256color\r\n", b"".join(screen))

        other = pty.create(PtySize(rows=24, cols=80))
        self.assertEqual([pty.kill(other.pid), pty.kill(other.pid)], [True, False])
        other.disconnect()

    def test_the_asynchronous_client_runs_commands_at_once_and_streams_changes(self):
        async def main():
            sandbox = await AsyncSandbox.connect(self.sandbox.sandbox_id)
            results = await asyncio.gather(*(sandbox.commands.run(f"echo {n}") for n in range(20)))
            self.assertEqual([result.stdout for result in results], [f"{n}\n" for n in range(20)])

            events = asyncio.Queue()
            await sandbox.files.make_dir("streamed")
            watch = await sandbox.files.watch_dir("streamed", events.put_nowait)
            await sandbox.files.write("streamed/a", "text")
            seen = [await asyncio.wait_for(events.get(), 60) for _ in range(2)]
            self.assertEqual(
                [(event.name, event.type.value) for event in seen], [("a", "create"), ("a", "write")]
            )
            await watch.stop()

        asyncio.run(main())
