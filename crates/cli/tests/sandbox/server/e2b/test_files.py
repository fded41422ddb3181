"""Files, watches and signed URLs."""

import io
import os
from datetime import datetime, timezone

from common import IS_NEW, IS_ROOT, SharedSandbox, fetch
from e2b import FileNotFoundException, FileType, InvalidArgumentException, NotFoundException


class Files(SharedSandbox):
    def test_what_is_written_in_any_form_is_read_back(self):
        written = self.files.write("new/folder/a.txt", "é✓\r\n")
        self.assertEqual((written.name, written.path), ("a.txt", "/home/user/new/folder/a.txt"))
        self.assertEqual(self.files.read("~/new/folder/a.txt"), "é✓\r\n")
        data = os.urandom(3 << 20) + bytes(9 << 20)
        for options in ({}, {"gzip": True}, {"use_octet_stream": True}):
            for contents in (data, io.BytesIO(data)):
                self.files.write("/tmp/big", contents, **options)
                self.assertTrue(self.files.read("/tmp/big", format="bytes") == data, options)
        self.assertTrue(b"".join(self.files.read("/tmp/big", format="stream", gzip=True)) == data)
        self.files.write("/tmp/big", "")
        self.assertEqual(self.files.read("/tmp/big"), "")

    def test_many_files_are_written_at_once_whatever_their_names(self):
        names = ["a b", "ü;=&?#%41+", "deep/er/file", "back\\slash", "$(touch x)'"]
        written = self.files.write_files([{"path": f"many/{name}", "data": name} for name in names])
        self.assertEqual([file.path for file in written], [f"/home/user/many/{name}" for name in names])
        self.assertEqual([self.files.read(f"many/{name}") for name in names], names)

    def test_a_file_belongs_to_the_user_who_wrote_it_even_outside_its_home(self):
        self.files.write("/app/src/main.py", "")
        self.files.write("own", "secret", user="root")
        self.assertEqual(self.out("touch /app/src/more; stat -c %U /app /app/src/main.py"), "user\nuser\n")
        self.assertEqual(self.files.read("/root/own", user="root"), "secret")
        if IS_ROOT:
            self.assertEqual(self.files.get_info("own", user="root").owner, "root")

    def test_entries_are_described_and_listed_to_a_depth(self):
        self.out("mkdir -p tree/a/b; printf 12345 > tree/a/f; chmod 640 tree/a/f; ln -s a tree/link")
        self.out("touch -d @1000000000 tree/a/f")
        info = self.files.get_info("tree/a/f")
        self.assertEqual((info.name, info.type, info.size, info.mode), ("f", FileType.FILE, 5, 0o640))
        self.assertEqual((info.permissions, info.owner, info.group), ("-rw-r-----", "user", "user"))
        self.assertEqual(info.modified_time, datetime.fromtimestamp(1000000000, timezone.utc))
        link = self.files.get_info("tree/link")
        self.assertEqual(
            (link.symlink_target, link.type), ("a", FileType.SYMLINK if IS_NEW else FileType.DIR)
        )

        def listed(path, **options):
            return [entry.path.removeprefix("/home/user/tree/") for entry in self.files.list(path, **options)]

        self.assertEqual(listed("tree"), ["a", "link"])
        self.assertEqual(listed("tree", depth=5), ["a", "a/b", "a/f", "link"])
        self.assertEqual((listed("tree/link"), listed("tree/a/b")), (["link/b", "link/f"], []))

    def test_folders_are_made_moved_and_removed(self):
        self.assertEqual([self.files.make_dir("made/in"), self.files.make_dir("made/in")], [True, False])
        self.files.write("made/in/file", "kept")
        moved = self.files.rename("made", "/tmp/else/where")
        self.assertEqual((moved.path, moved.type), ("/tmp/else/where", FileType.DIR))
        self.assertEqual(
            (self.files.exists("made"), self.files.read("/tmp/else/where/in/file")), (False, "kept")
        )
        for _ in range(2):
            self.files.remove("/tmp/else")
        self.assertFalse(self.files.exists("/tmp/else"))

    def test_mistakes_are_errors_of_their_kind(self):
        files = self.files
        for call in (
            files.read,
            files.get_info,
            files.list,
            files.watch_dir,
            lambda path: files.rename(path, "b"),
        ):
            with self.assertRaises(FileNotFoundException):
                call("missing")
        self.out("mkfifo pipe; touch plain")
        for call, path in (
            (files.read, "/tmp"),
            (files.read, "pipe"),
            (files.list, "plain"),
            (files.make_dir, "plain"),
            (files.remove, ""),
            (files.remove, "/"),
        ):
            with self.assertRaises(InvalidArgumentException):
                call(path)
        with self.assertRaisesRegex(Exception, "Read-only"):
            files.write("/usr/new", "x", user="root")

    def test_metadata_is_replaced_by_each_write(self):
        self.assertEqual(self.files.write("noted", "1", metadata={"a": "b c"}).metadata, {"a": "b c"})
        self.assertEqual(self.files.rename("noted", "noted2").metadata, {"a": "b c"})
        self.files.write("noted2", "2", metadata={"other": ""})
        self.assertEqual(self.files.get_info("noted2").metadata, {"other": ""})

    def test_a_watcher_has_every_change_in_order(self):
        self.out("mkdir -p watched/old")
        flat = self.files.watch_dir("watched")
        deep = self.files.watch_dir("watched", recursive=True, include_entry=True)

        def changes(watcher):
            return [f"{event.type.value} {event.name}" for event in watcher.get_new_events()]

        self.out("cd watched; echo x > a; chmod 600 a; mv a b; rm b; : > old/c")
        own = ["create a", "write a", "chmod a", "rename a", "create b", "remove b"]
        self.assertEqual((changes(flat), changes(deep)), (own, [*own, "create old/c"]))

        self.out("cd watched; mkdir -p new/er; : > new/er/d; mv old moved")
        self.assertLessEqual({"create new", "create new/er", "create new/er/d"}, set(changes(deep)))
        self.files.write("watched/moved/c", "four")
        event = deep.get_new_events()[-1]
        self.assertEqual((event.name, event.type.value, event.entry.size), ("moved/c", "write", 4))
        self.assertEqual(changes(deep), [])
        for watcher in (flat, deep):
            watcher.stop()
        with self.assertRaises(NotFoundException):
            flat.stop()

    def test_a_signed_url_opens_one_path_one_way_for_its_time(self):
        up = self.sandbox.upload_url("signed/a b+c", use_signature_expiration=600)
        down = self.sandbox.download_url("signed/a b+c")
        form = (
            b'--x\r\nContent-Disposition: form-data; name="file"; filename="ignored"\r\n\r\nsent\r\n--x--\r\n'
        )
        self.assertEqual(fetch(up, form, {"Content-Type": "multipart/form-data; boundary=x"})[0], 200)
        self.assertEqual(fetch(down), (200, b"sent"))
        refused = [
            fetch(up),
            fetch(down, b"changed"),
            fetch(down.replace("path=signed", "path=other")),
            fetch(down + "&username=root"),
            fetch(down.split("&signature")[0]),
            fetch(self.sandbox.download_url("signed/a b+c", use_signature_expiration=-10)),
        ]
        self.assertEqual([status for status, _ in refused], [401] * 6)
