import asyncio
import io
import itertools
import signal
import threading

import pytest

import sandmount
from sandmount import AsyncSandbox

SPLIT_CRAB = r"printf 'a\360\237'; sleep 0.2; printf '\246\200b\r\n\nend'"


def test_a_non_zero_exit_is_a_result(sandbox):
    result = sandbox.exec.run("echo out; echo err >&2; exit 3")
    assert (result.stdout, result.stderr, result.exit_code, result.timed_out) == ("out\n", "err\n", 3, False)
    assert sandbox.exec.run(["no-such-program"]).exit_code == 127
    assert sandbox.exec.run("kill -9 $$").signal == 9


def test_arguments_input_folder_and_variables_arrive_untouched(sandbox):
    text = "$HOME `id` 'é' \"🦀\" \\"
    assert sandbox.exec.run(["printf", "%s", text]).stdout == text
    assert sandbox.exec.run('pwd; printf %s "$A_B"', cwd="/tmp", env={"A_B": text}).stdout == f"/tmp\n{text}"
    assert sandbox.exec.run("od -An -tx1", stdin=b"\x00\xff").stdout.split() == ["00", "ff"]


def test_lines_arrive_whole_and_apart(sandbox):
    lines, errors = [], []
    result = sandbox.exec.run(
        f"{SPLIT_CRAB}; echo no >&2", on_line=lines.append, on_stderr_line=errors.append
    )
    assert (lines, errors, result.stdout) == (["a🦀b", "", "end"], ["no"], "a🦀b\r\n\nend")


def test_a_line_arrives_while_the_command_runs(sandbox):
    script = "echo waiting; until [ -e go ]; do sleep 0.02; done"
    assert (
        sandbox.exec.run(script, on_line=lambda _: sandbox.files.write("go", ""), timeout=60).exit_code == 0
    )


def test_a_timeout_keeps_the_output_so_far(sandbox):
    result = sandbox.exec.run("echo out; echo err >&2; sleep 600", timeout="5s")
    assert (result.stdout, result.stderr, result.exit_code, result.timed_out) == ("out\n", "err\n", 124, True)


def test_endless_output_keeps_its_head_and_tail(sandbox):
    lengths = []
    script = "printf head; head -c 10000000 /dev/zero; printf tail; echo last >&2"
    result = sandbox.exec.run(script, on_line=lambda line: lengths.append(len(line)))
    assert (result.stdout[:4], result.stdout[-4:], result.stderr) == ("head", "tail", "last\n")
    assert (len(result.stdout), result.stdout_dropped) == (8 << 20, 10_000_008 - (8 << 20))
    assert sum(lengths) == 10_000_008 and max(lengths) <= 2 << 20


def test_a_callback_that_raises_kills_the_command(sandbox, wait_for):
    with pytest.raises(ZeroDivisionError):
        sandbox.exec.run("echo $$ > pid; echo go; exec sleep 600", on_line=lambda _: 1 / 0)
    wait_for(lambda: sandbox.exec.run("kill -0 $(cat pid)").exit_code)


def test_ctrl_c_kills_the_command_and_leaves_the_sandbox_usable(sandbox, wait_for):
    main = threading.get_ident()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    interrupt = threading.Timer(0.05, signal.pthread_kill, [main, signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        sandbox.exec.run("echo $$ > pid; echo go; exec sleep 600", on_line=lambda _: interrupt.start())
    signal.signal(signal.SIGINT, before)
    wait_for(lambda: sandbox.exec.run("kill -0 $(cat pid)").exit_code)


def test_cancelling_kills_the_command(sandbox, wait_for):
    async def main():
        twin, started = await AsyncSandbox.get(sandbox.name), asyncio.Event()

        async def on_line(_):
            started.set()

        task = asyncio.create_task(twin.exec.run("echo $$ > pid; echo go; exec sleep 600", on_line=on_line))
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    wait_for(lambda: sandbox.exec.run("kill -0 $(cat pid)").exit_code)


def test_async_commands_run_at_the_same_time(sandbox):
    async def main():
        twin = await AsyncSandbox.get(sandbox.name)
        script = "touch {}; until [ $(ls | wc -l) = 12 ]; do sleep 0.05; done"
        return await asyncio.gather(*(twin.exec.run(script.format(n), timeout=60) for n in range(12)))

    assert [result.exit_code for result in asyncio.run(main())] == [0] * 12


def test_a_background_command_takes_input_and_can_be_looked_up(sandbox, wait_for):
    process = sandbox.exec.start("cat; exit 4")
    process.write("one\n")
    wait_for(lambda: process.output().stdout == "one\n")
    with pytest.raises(sandmount.TimeoutError):
        process.wait(timeout=0.05)
    process.write(b"two\n", close=True)
    assert process.wait().exit_code == 4
    sandbox.hibernate()
    (listed,) = sandbox.exec.list()
    assert (listed.id, listed.running, listed.exit_code) == (process.id, False, 4)
    lines = []
    assert sandbox.exec.get(process.id).output(on_line=lines.append).stdout == "one\ntwo\n"
    assert lines == ["one", "two"]


def test_a_background_command_can_be_killed_and_a_service_starts_again(sandbox, wait_for):
    process = sandbox.exec.start(["sleep", "600"])
    with pytest.raises(sandmount.InvalidError, match="on_line"):
        sandbox.exec.start("true", on_line=print)
    process.kill("SIGCONT")
    process.kill(signal.SIGTERM)
    assert process.wait().signal == 15
    service = sandbox.exec.start("echo up >> starts; exec sleep 600", service=True)
    wait_for(lambda: sandbox.exec.run("cat starts").stdout == "up\n")
    sandbox.hibernate()
    wait_for(lambda: sandbox.exec.run("cat starts").stdout == "up\nup\n")
    service.kill()
    assert not service.info().running


def test_a_terminal_takes_keys_and_a_new_size(sandbox):
    with sandbox.exec.terminal(
        f"stty size; read x; stty size; {SPLIT_CRAB}", rows=30, columns=90
    ) as terminal:
        shown = ""
        while "30 90" not in shown:
            shown += terminal.read()
        terminal.resize(40, 100)
        terminal.write("\n")
        shown = "".join(terminal)
        assert "40 100" in shown and "a🦀b" in shown
        assert terminal.wait().exit_code == 0


def test_a_terminal_is_a_shell_that_one_task_reads_while_another_types(sandbox):
    async def main():
        async with (await AsyncSandbox.get(sandbox.name)).exec.terminal() as terminal:

            async def read():
                return "".join([text async for text in terminal])

            reader = asyncio.create_task(read())
            await terminal.write("echo $((6 * 7)); exit 5\n")
            return await reader, await terminal.wait()

    shown, exit = asyncio.run(main())
    assert "42" in shown and exit.exit_code == 5


def test_closing_a_terminal_ends_its_reader_and_its_command(sandbox, wait_for):
    script = "echo $$ > pid; echo go; exec sleep 600"

    async def main():
        terminal = await (await AsyncSandbox.get(sandbox.name)).exec.terminal(script)
        while "\n" not in await terminal.read():
            pass
        reader = asyncio.create_task(terminal.read())
        await asyncio.sleep(0.05)
        await terminal.close()
        assert await asyncio.wait_for(reader, 60) == ""

    asyncio.run(main())
    wait_for(lambda: sandbox.exec.run("kill -0 $(cat pid)").exit_code)

    terminal = sandbox.exec.terminal(script)
    threading.Timer(0.2, terminal.close).start()
    with pytest.raises(sandmount.UnavailableError, match="closed"):
        terminal.wait()


def test_input_of_any_size_is_streamed(sandbox):
    large = b"x" * 17_000_000
    result = sandbox.exec.run("head -c 2000000; wc -c >&2", stdin=large)
    assert (len(result.stdout), result.stderr) == (2_000_000, "15000000\n")
    assert sandbox.exec.run("head -c 3", stdin=itertools.repeat(b"y" * 65536)).stdout == "yyy"

    def broken():
        yield b"a part"
        raise KeyError("the source failed")

    with pytest.raises(KeyError, match="the source failed"):
        sandbox.exec.run("cat && touch whole", stdin=broken())
    assert not sandbox.files.exists("whole")

    async def with_asyncio():
        twin = await AsyncSandbox.get(sandbox.name)
        with pytest.raises(KeyError, match="the source failed"):
            await twin.exec.run("cat", stdin=broken())
        return (await twin.exec.run("cat", stdin=io.BytesIO(b"from a file"))).stdout

    assert asyncio.run(with_asyncio()) == "from a file"


def test_input_that_is_not_found_is_not_taken_for_the_commands_end(sandbox):
    with pytest.raises(sandmount.NotFoundError):
        sandbox.exec.run("cat", stdin=sandbox.files.stream("missing"), timeout=30)
