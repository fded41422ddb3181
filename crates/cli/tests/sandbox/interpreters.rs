//! What the interpreters make of code. They are the same programs on every provider.

use std::time::Duration;

use futures_util::future::join_all;
use sandmount::{Code, ErrorKind, Execution, Language, MountSpec, OutputStream, SandboxSpec};
use sandmount_testkit::tool;

use crate::common::Host;
use crate::conformance::code::{BOTH, pick, run, value};
use crate::conformance::{Feature, lacks, sandbox, slowness};

#[tokio::test]
async fn python_awaits_at_the_top_level_and_is_an_ordinary_main() {
    let host = Host::new();
    let sandbox = sandbox(&host, SandboxSpec::new()).await;
    sandbox.files().write("mine.py", "answer = 5").await.unwrap();
    for (code, expected) in [
        ("import asyncio\nq = asyncio.Queue()\nawait q.put(1)\nawait q.get()", "1"),
        ("asyncio.run(asyncio.sleep(0, 2))", "2"),
        ("await q.put(3)\nq.qsize() + 2", "3"),
        (
            "import multiprocessing as m\ndef f(n): return n * 2\nwith m.Pool(1) as p: r = p.map(f, [2])\nr",
            "[4]",
        ),
        ("import mine; mine.answer", "5"),
        ("def g(a: int): pass\ng.__annotations__", "{'a': <class 'int'>}"),
        ("__name__ # a;", "'__main__'"),
    ] {
        assert_eq!(value(&sandbox, Code::python(code)).await, expected);
    }
    for (code, name) in [("input()", "EOFError"), ("raise SystemExit(3)", "SystemExit")] {
        assert_eq!(run(&sandbox, Code::python(code)).await.error.unwrap().name, name);
    }
    assert_eq!(run(&sandbox, Code::python("mine;")).await, {
        let mut nothing = Execution::default();
        nothing.execution_count = 10;
        nothing
    });
}

#[tokio::test]
async fn node_awaits_imports_and_declares_again() {
    let host = Host::new();
    let sandbox = sandbox(&host, SandboxSpec::new()).await;
    sandbox.files().write("mine.mjs", "export default 4; export const five = 5").await.unwrap();
    sandbox.files().write("mine.cjs", "exports.six = 6").await.unwrap();
    for (code, expected) in [
        ("const a = await new Promise((done) => setTimeout(done, 1, 1)); a", "1"),
        ("const a = 2; a", "2"),
        ("(async () => a + 1)()", "3"),
        (
            "import four, {\n five as v } from './mine.mjs'\nimport * as path from 'path'; [four, v, path.sep]",
            "[ 4, 5, '/' ]",
        ),
        ("(await import('./mine.mjs')).five", "5"),
        ("require('./mine.cjs').six", "6"),
        ("`import x from \"y\"` + ' import(z)' // import(", "'import x from \"y\" import(z)'"),
        ("setTimeout(() => { throw new Error('late') }); Promise.reject(1); 7n", "7n"),
        ("a", "2"),
    ] {
        assert_eq!(value(&sandbox, Code::node(code)).await, expected);
    }
    let image = run(&sandbox, Code::node("Buffer.from('89504e470d0a1a0a', 'hex')")).await.results.remove(0);
    assert_eq!((&*image.mime_type, &*image.data), ("image/png", "iVBORw0KGgo="));
}

#[tokio::test]
async fn charts_come_back_as_images() {
    if lacks(Feature::HostFolders) {
        return;
    }
    let Some(packages) = tool("matplotlib") else { return };
    let host = Host::new();
    let mount = MountSpec::parse_short(format!("{}:/packages:ro", packages.display())).unwrap();
    let mut spec = SandboxSpec::new().with_mount(mount);
    spec.env.insert("PYTHONPATH".into(), "/packages".into());
    let sandbox = sandbox(&host, spec).await;
    for (code, images) in [
        (
            "import matplotlib.pyplot as plt\nplt.plot([1, 3, 2]); plt.show(); plt.close()\nplt.bar([1], [2]);",
            2,
        ),
        ("1", 0),
        ("import matplotlib; matplotlib.use('Agg')\nfigure, axes = plt.subplots()\nfigure", 1),
        ("from PIL import Image\nImage.new('RGB', (40, 40))", 1),
    ] {
        let ran = run(&sandbox, Code::python(code)).await;
        assert!(ran.error.is_none() && !ran.stderr.contains("Warning"), "{ran:?}");
        let is_png = |data: &str| data.starts_with("iVBORw0KGgo") && data.len() > 50;
        let found =
            ran.results.iter().filter(|result| result.mime_type == "image/png" && is_png(&result.data));
        assert_eq!(found.count(), images, "{code}");
    }
}

#[tokio::test]
async fn a_timeout_interrupts_the_code_and_keeps_the_variables() {
    let host = Host::new();
    let sandbox = sandbox(&host, SandboxSpec::new()).await;
    let check = async |language, endless: &[&str]| {
        run(&sandbox, Code::new(language, "x = 42")).await;
        for code in endless {
            let ran =
                run(&sandbox, Code::new(language, *code).timeout(Duration::from_millis(200) * slowness()))
                    .await;
            assert!(ran.timed_out && ran.error.as_ref().unwrap().name == "TimeoutError", "{code}: {ran:?}");
            let kept = Code::new(language, "x").timeout(Duration::from_secs(120));
            assert_eq!(value(&sandbox, kept).await, "42", "{code}");
        }
    };
    let python = [
        "while True: pass",
        "import subprocess; subprocess.run(['sleep', '600'])",
        "import asyncio; await asyncio.sleep(600)",
    ];
    let node = [
        "while (true) {}",
        // The collector finds that nothing can settle this promise.
        "require('v8').setFlagsFromString('--expose-gc'); setTimeout(require('vm').runInNewContext('gc'));
         await new Promise(() => {})",
        // A timer might start only after the interruption, and would then loop for good.
        "await new Promise(() => setImmediate(() => { while (true) {} }))",
    ];
    if slowness() > 1 {
        // One's endless loops would keep the other from starting.
        check(Language::Python, &python).await;
        return check(Language::Node, &node).await;
    }
    tokio::join!(check(Language::Python, &python), check(Language::Node, &node));
}

#[tokio::test]
async fn an_interpreter_that_ends_or_will_not_stop_is_replaced() {
    let host = Host::new();
    let sandbox = sandbox(&host, SandboxSpec::new()).await;
    for language in BOTH {
        let code =
            pick(language, "import os; print('last'); os._exit(3)", "console.log('last'); process.exit(3)");
        let ran = run(&sandbox, code).await;
        let error = ran.error.unwrap();
        assert_eq!((&*ran.stdout, &*error.name), ("last\n", "InterpreterExited"));
        assert!(error.message.contains("exit code 3"), "{error:?}");
        assert_eq!(run(&sandbox, Code::new(language, "1")).await.execution_count, 1);

        // Someone has emptied the folder of its socket.
        sandbox.exec().run("rm /dev/shm/.sandmount-*").await.unwrap();
        assert_eq!(run(&sandbox, Code::new(language, "1")).await.execution_count, 2);
    }
    let deaf = "import signal, time; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT]);";
    run(&sandbox, Code::python(deaf)).await;
    let stubborn = "time.sleep(600)";
    let ran = run(&sandbox, Code::python(stubborn).timeout(Duration::from_secs(1) * slowness())).await;
    assert!(ran.timed_out && ran.error.unwrap().message.contains("variables are lost"));
    assert_eq!(value(&sandbox, Code::python("2")).await, "2");
}

#[tokio::test]
async fn calls_take_turns_and_a_caller_who_leaves_interrupts_its_code() {
    let host = Host::new();
    let sandbox = sandbox(&host, SandboxSpec::new()).await;
    for language in BOTH {
        let counts = join_all((0..4).map(|_| run(&sandbox, Code::new(language, "x = 1")))).await;
        let mut counts: Vec<_> = counts.iter().map(|ran| ran.execution_count).collect();
        counts.sort_unstable();
        assert_eq!(counts, [1, 2, 3, 4]);

        let endless = "console.log('on'); await new Promise(() => {})";
        let endless = pick(language, "import time; print('on'); time.sleep(600)", endless);
        let mut cell = sandbox.code().spawn(endless.clone()).await.unwrap();
        let (stream, text) = cell.next().await.unwrap().unwrap();
        assert_eq!((stream, text.trim()), (OutputStream::Stdout, "on"));
        let waited = run(&sandbox, Code::new(language, "x = 2").timeout(Duration::from_millis(50))).await;
        assert!(waited.timed_out && waited.error.unwrap().message.contains("did not run"));
        drop(cell);
        assert_eq!(value(&sandbox, Code::new(language, "x")).await, "1");

        let cell = sandbox.code().spawn(endless).await.unwrap();
        sandbox.code().reset(language).await.unwrap();
        assert_eq!(cell.finish().await.unwrap().error.unwrap().name, "InterpreterExited");
    }
}

#[tokio::test]
async fn code_and_its_results_are_bounded() {
    let host = Host::new();
    let sandbox = sandbox(&host, SandboxSpec::new()).await;
    for language in BOTH {
        let flood = pick(
            language,
            "print('a' + 'x' * 9_000_000 + 'z')\nfor n in range(300): display(n)",
            "console.log('a' + 'x'.repeat(9e6) + 'z'); for (let n = 0; n < 300; n++) display(n)",
        );
        let ran = run(&sandbox, flood).await;
        assert!(ran.truncated && ran.stdout.starts_with("ax") && ran.stdout.ends_with("xz\n"));
        assert_eq!((ran.stdout.len(), ran.results.len()), (8 << 20, 256));
        let long = format!(
            "'{}'{}",
            "x".repeat(1 << 20),
            if language == Language::Node { ".length" } else { ".count('x')" }
        );
        assert_eq!(value(&sandbox, Code::new(language, long)).await, "1048576");
    }
    let refused = sandbox.code().run(Code::python(" ".repeat(Code::MAX_LEN + 1))).await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Limit);
}
