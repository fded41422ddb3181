"""A sandbox's life, its ports, and volumes."""

import io
import time
import uuid
from datetime import datetime, timedelta, timezone

from common import IS_NEW, IS_ROOT, URL, Case, fetch, wait_for
from e2b import (
    AuthenticationException,
    NotFoundException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
    Volume,
)


def life(sandbox):
    return (sandbox.get_info().end_at - datetime.now(timezone.utc)).total_seconds()


def listed(**query):
    return [info.sandbox_id for info in Sandbox.list(SandboxQuery(**query)).next_items()]


class Lifecycle(Case):
    def test_a_sandbox_is_described_connected_to_and_killed(self):
        sandbox = self.create(timeout=1000, metadata={"job": "7"})
        info = sandbox.get_info()
        self.assertEqual(
            (info.template_id, info.metadata, info.state), ("base", {"job": "7"}, SandboxState.RUNNING)
        )
        self.assertEqual(info.end_at - info.started_at, timedelta(seconds=1000))
        waiting = sandbox.commands.run("sleep 1000", background=True)
        [sample] = sandbox.get_metrics()
        self.assertTrue(0 < sample.mem_used < sample.mem_total)

        sandbox.files.write("shared", "yes")
        self.assertEqual(Sandbox.connect(sandbox.sandbox_id, timeout=5).files.read("shared"), "yes")
        self.assertGreater(life(sandbox), 900)
        sandbox.connect(timeout=2000)
        self.assertGreater(life(sandbox), 1900)
        sandbox.set_timeout(500)
        self.assertTrue(400 < life(sandbox) <= 500)

        self.assertEqual([sandbox.is_running(), sandbox.kill(), sandbox.kill()], [True, True, False])
        self.assertFalse(sandbox.is_running())
        for call in (
            waiting.wait,
            lambda: sandbox.commands.run("true"),
            lambda: sandbox.files.read("shared"),
            lambda: sandbox.files.exists("shared"),
        ):
            with self.assertRaisesRegex(TimeoutException, "was not found"):
                call()
        for call in (sandbox.get_info, sandbox.connect, sandbox.pause, lambda: sandbox.set_timeout(5)):
            with self.assertRaises(SandboxNotFoundException):
                call()

    def test_sandboxes_are_listed_by_metadata_and_state_in_pages(self):
        group = {"a b&c=%41+é": f"{uuid.uuid4()} /?&=%2B+"}
        first, second, third = (self.create(metadata={**group, "n": str(n)}) for n in range(3))
        second.pause()
        self.assertEqual(listed(metadata={**group, "n": "2"}), [third.sandbox_id])
        self.assertEqual(listed(metadata=group, state=[SandboxState.PAUSED]), [second.sandbox_id])
        pages = Sandbox.list(SandboxQuery(metadata=group), limit=2)
        self.assertEqual(
            [info.sandbox_id for info in pages.next_items()], [third.sandbox_id, second.sandbox_id]
        )
        self.assertEqual([info.sandbox_id for info in pages.next_items()], [first.sandbox_id])
        self.assertFalse(pages.has_next)
        if IS_NEW:
            later = third.get_info().started_at.astimezone(timezone(timedelta(hours=-3)))
            self.assertEqual(listed(metadata=group, started_after=later, template="base"), [third.sandbox_id])

    def test_paused_processes_stand_still_and_go_on_with_the_time_that_they_had_left(self):
        sandbox = self.create()
        script = "secret=$RANDOM; echo $secret > before; read line; echo $secret $line"
        handle = sandbox.commands.run(script, background=True, stdin=True, timeout=0)
        handle.disconnect()
        before = wait_for(lambda: sandbox.commands.run("cat before || true").stdout.strip())
        clock = sandbox.commands.run(
            "while :; do date +%s%3N >> ticks; sleep 0.05; done", background=True, timeout=0
        )
        clock.disconnect()
        wait_for(lambda: sandbox.files.exists("ticks") and sandbox.files.read("ticks"))

        self.assertEqual([sandbox.pause(), sandbox.pause(), sandbox.is_running()], [True, False, False])
        paused_at = time.time()
        with self.assertRaises(TimeoutException):
            sandbox.commands.run("true")
        self.assertEqual(sandbox.get_info().state, SandboxState.PAUSED)
        time.sleep(0.3)
        resumed_at = time.time()
        sandbox = Sandbox.connect(sandbox.sandbox_id)

        def ticks():
            return [int(tick) / 1000 for tick in sandbox.files.read("ticks").split()]

        wait_for(lambda: ticks()[-1] > resumed_at)
        self.assertEqual([tick for tick in ticks() if paused_at < tick < resumed_at - 0.001], [])
        handle = sandbox.commands.connect(handle.pid)
        sandbox.commands.send_stdin(handle.pid, "after\n")
        self.assertEqual(handle.wait().stdout, f"{before} after\n")

    def test_a_pause_without_memory_keeps_only_files(self):
        sandbox = self.create()
        sandbox.files.write("kept", "yes")
        sandbox.commands.run("sleep 1000", background=True).disconnect()
        self.assertTrue(sandbox.pause(**({"mode": "filesystem"} if IS_NEW else {"keep_memory": False})))
        self.assertFalse(sandbox.is_running())
        sandbox.connect()
        self.assertEqual((sandbox.files.read("kept"), sandbox.commands.list()), ("yes", []))

    def test_at_its_timeout_a_sandbox_is_killed_or_paused_and_traffic_may_resume_it(self):
        killed, paused = self.create(), self.create(lifecycle={"on_timeout": "pause"})
        resumed = self.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
        handles = [each.commands.run("sleep 1000", background=True) for each in (killed, paused, resumed)]
        for sandbox in (killed, paused, resumed):
            sandbox.set_timeout(1)
        with self.assertRaises(TimeoutException):
            handles[0].wait()
        self.assertNotIn(killed.sandbox_id, listed())
        wait_for(lambda: resumed.get_info().state == SandboxState.PAUSED)
        self.assertEqual((paused.is_running(), paused.get_info().lifecycle["on_timeout"]), (False, "pause"))
        self.assertEqual([process.pid for process in resumed.commands.list()], [handles[2].pid])
        self.assertEqual([process.pid for process in paused.connect().commands.list()], [handles[1].pid])
        for handle in handles:
            handle.disconnect()

    def test_what_is_lacking_or_wrong_is_refused_by_name(self):
        with self.assertRaises(AuthenticationException):
            Sandbox.create(api_key="e2b_" + "0" * 40)
        with self.assertRaisesRegex(SandboxException, "no template `typo`"):
            Sandbox.create("typo")
        with self.assertRaisesRegex(SandboxException, "does not support E2B's `maskRequestHost`"):
            Sandbox.create(network={"mask_request_host": "example.test"})
        with self.assertRaisesRegex(SandboxException, "does not support E2B's snapshots"):
            self.create().create_snapshot()

    def test_a_port_answers_at_its_host_name_to_the_traffic_token(self):
        sandbox = self.create()
        sandbox.files.write("index.html", "served")
        host = {"Host": sandbox.get_host(8000)}
        with_token = {**host, "e2b-traffic-access-token": sandbox.traffic_access_token}
        self.assertIn(b"port is not open", fetch(URL, headers=with_token)[1])
        sandbox.commands.run("python3 -m http.server -b 127.0.0.1 8000", background=True).disconnect()
        wait_for(lambda: fetch(URL, headers=with_token) == (200, b"served"))
        self.assertEqual(fetch(URL, headers=host)[0], 403)


class Volumes(Case):
    def volume(self):
        volume = Volume.create(f"data-{uuid.uuid4().hex}")
        self.addCleanup(Volume.destroy, volume.volume_id)
        return volume

    def test_a_volume_is_shared_by_its_api_and_by_sandboxes(self):
        volume = self.volume()
        self.assertIn(volume.name, [each.name for each in Volume.list()])
        volume.write_file("/in/a.txt", "from the API")
        writer = self.create(volume_mounts={"/data": volume})
        self.assertEqual(writer.get_info().volume_mounts, [{"name": volume.name, "path": "/data"}])
        writer.commands.run("echo ', and more' >> /data/in/a.txt; cp /data/in/a.txt /data/in/b.txt")
        with self.assertRaisesRegex(Exception, "mounts volume"):
            Volume.destroy(volume.volume_id)
        writer.kill()
        self.assertEqual(Volume.connect(volume.volume_id).read_file("/in/b.txt"), "from the API, and more\n")
        reader = self.create(volume_mounts={"/mnt/v": volume.name})
        self.assertEqual([entry.name for entry in reader.files.list("/mnt/v/in")], ["a.txt", "b.txt"])
        reader.kill()
        self.assertEqual([Volume.destroy(volume.volume_id), Volume.destroy(volume.volume_id)], [True, False])
        with self.assertRaisesRegex(SandboxException, "no volume named"):
            Sandbox.create(volume_mounts={"/data": volume})

    def test_a_volumes_files_are_written_listed_changed_and_removed(self):
        volume, data = self.volume(), bytes(range(256)) * 10000
        with self.assertRaises(NotFoundException):
            volume.make_dir("/a/b")
        self.assertEqual(volume.make_dir("/a/b", force=True, mode=0o750).mode, 0o750)
        self.assertEqual(volume.write_file("/a/b/f", io.BytesIO(data), mode=0o4600).mode, 0o600)
        with self.assertRaisesRegex(Exception, "force"):
            volume.write_file("/a/b/f", "other")
        self.assertTrue(b"".join(volume.read_file("/a/b/f", format="stream")) == data)
        self.assertEqual(volume.write_file("/a/b/f", "other", force=True).size, 5)
        self.assertEqual([entry.path for entry in volume.list("/", depth=3)], ["/a", "/a/b", "/a/b/f"])
        self.assertEqual([entry.type.value for entry in volume.list("/")], ["directory"])
        changed = volume.update_metadata("/a/b/f", uid=7, gid=8, mode=0o640)
        self.assertEqual(changed.mode, 0o640)
        if IS_ROOT:
            self.assertEqual((changed.uid, changed.gid), (7, 8))
        volume.remove("/a")
        self.assertFalse(volume.exists("/a"))
        with self.assertRaises(NotFoundException):
            volume.remove("/a")
        with self.assertRaises(AuthenticationException):
            volume.list("/", token=self.volume().token)
