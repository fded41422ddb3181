use std::time::Duration;

use sandmount::{Code, ErrorKind, Execution, Language, Sandbox, SandboxSpec};

use super::{sandbox, wait_for_status};
use crate::common::Host;

pub(crate) const BOTH: [Language; 2] = [Language::Python, Language::Node];

/// The first for Python, and the second for Node.
pub(crate) fn pick(language: Language, python: &str, node: &str) -> Code {
    Code::new(language, if language == Language::Python { python } else { node })
}

pub(crate) async fn run(sandbox: &Sandbox, code: Code) -> Execution {
    sandbox.code().run(code).await.unwrap()
}

pub(crate) async fn value(sandbox: &Sandbox, code: Code) -> String {
    let ran = run(sandbox, code).await;
    assert!(ran.error.is_none() && ran.results.len() == 1, "{ran:#?}");
    assert_eq!(ran.results[0].mime_type, "text/plain");
    ran.results[0].data.clone()
}

#[tokio::test]
async fn an_interpreter_keeps_its_state_and_gives_output_values_and_errors() {
    let host = Host::new();
    let sandbox = sandbox(&host, SandboxSpec::new()).await;
    // The interpreter's own imports must not find these.
    for name in ["json.py", "socket.py", "select.py"] {
        sandbox.files().write(name, "raise SystemExit(9)").await.unwrap();
    }
    for language in BOTH {
        let code = |python, node| pick(language, python, node);
        let first = run(&sandbox, code("x = 6 * 7", "const x = 6 * 7")).await;
        assert_eq!((first.execution_count, first.results.len(), first.error), (1, 0, None));
        let other = host.client().get(sandbox.name().as_str()).unwrap();
        assert_eq!(value(&other, code("x", "x")).await, "42");

        let printed = code(
            "import os, sys\nprint('é🦀'); os.system('echo child'); print('end', end=''); print('no', file=sys.stderr)",
            "console.log('é🦀'); require('child_process').execSync('echo child', {stdio: 'inherit'});\n\
             process.stdout.write('end'); console.error('no')",
        );
        let printed = run(&sandbox, printed).await;
        assert_eq!((&*printed.stdout, &*printed.stderr), ("é🦀\nchild\nend", "no\n"), "{printed:?}");

        let failed = code(
            "def inner():\n    raise ValueError('bad')\nprint('before')\ninner()",
            "function inner() {\n  throw new RangeError('bad') }\nconsole.log('before')\ninner()",
        );
        let failed = run(&sandbox, failed).await;
        let error = failed.error.unwrap();
        let (name, place) = match language {
            Language::Python => ("ValueError", "\"<cell 4>\", line 2, in inner\n    raise ValueError('bad')"),
            _ => ("RangeError", "at inner (cell-4:2:9)"),
        };
        assert_eq!((&*failed.stdout, &*error.name, &*error.message), ("before\n", name, "bad"));
        let is_ours = ["sandmount", "stdin", "inspector"].iter().any(|word| error.traceback.contains(word));
        assert!(error.traceback.contains(place) && !is_ours, "{}", error.traceback);

        let error = run(&sandbox, code("1\nx = = 2", "1\nx = = 2")).await.error.unwrap();
        assert!(error.name == "SyntaxError" && error.traceback.contains("x = = 2"), "{error:?}");
        assert_eq!(value(&sandbox, code("x + 1", "x + 1")).await, "43");

        sandbox.code().reset(language).await.unwrap();
        let forgotten = run(&sandbox, code("x", "x")).await;
        assert!(forgotten.execution_count == 1 && forgotten.error.is_some());
    }
}

#[tokio::test]
async fn an_idle_interpreter_lets_the_sandbox_hibernate() {
    let host = Host::new();
    let mut spec = SandboxSpec::new();
    spec.idle_timeout = Some(Duration::from_secs(1));
    let sandbox = sandbox(&host, spec).await;
    assert_eq!(value(&sandbox, Code::python("import time; time.sleep(1.5); 1")).await, "1");
    wait_for_status(&host, sandbox.name().as_str(), "hibernated");
    assert_eq!(value(&sandbox, Code::python("2")).await, "2");
    assert!(sandbox.exec().list().await.unwrap().is_empty());
}

#[tokio::test]
async fn a_missing_interpreter_is_named() {
    let host = Host::new();
    let mut spec = SandboxSpec::new();
    spec.env.insert("PATH".into(), "/nowhere".into());
    let error = sandbox(&host, spec).await.code().run(Code::node("1")).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unsupported && format!("{error:#}").contains("no `node`"),
        "{error:#}"
    );
}
