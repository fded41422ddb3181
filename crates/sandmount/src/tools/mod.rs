//! The tools that an agent works with. Each is one type: its fields are the schema, and it runs itself.
//!
//! Whatever a model could put right is a result with `is_error`, in words that say how. No tool adds a mount
//! or applies changes, so an agent cannot widen or approve its own access.

mod code;
mod commands;
mod edit;
mod files;
mod mounts;
mod read;
mod schema;
mod search;
mod text;

use std::path::PathBuf;

use futures_util::future::BoxFuture;
use sandmount_spec::text::unknown;
use sandmount_spec::{Error, ErrorKind, Result};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub(crate) use self::text::clip;
use crate::Sandbox;

/// In bytes, for the text of one result: about 12,000 tokens.
const MAX_TEXT_LEN: usize = 48_000;
/// What a tool fills with content, which leaves room for its notes.
const PAGE_LEN: usize = 40_000;

static TOOLS: [Entry; 16] = [
    Entry::of::<commands::ExecuteCommand>(),
    Entry::of::<commands::GetProcessOutput>(),
    Entry::of::<commands::KillProcess>(),
    Entry::of::<code::RunCode>(),
    Entry::of::<read::ReadFile>(),
    Entry::of::<files::WriteFile>(),
    Entry::of::<edit::EditFile>(),
    Entry::of::<search::ListFiles>(),
    Entry::of::<search::Grep>(),
    Entry::of::<files::Stat>(),
    Entry::of::<files::Mkdir>(),
    Entry::of::<files::CopyPath>(),
    Entry::of::<files::MovePath>(),
    Entry::of::<files::Delete>(),
    Entry::of::<mounts::ListMounts>(),
    Entry::of::<mounts::ShowChanges>(),
];

/// A tool's definition, in the shape that MCP gives it.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Tool {
    /// What a call names, such as `read_file`.
    pub name: String,
    /// Its name for people.
    pub title: String,
    /// It names the mounts and their modes, as they were when it was listed.
    pub description: String,
    /// A JSON Schema of its arguments.
    pub input_schema: Map<String, Value>,
    /// What it may do.
    pub annotations: ToolHints,
}

/// What a client may use to decide whether to ask its user first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ToolHints {
    /// It changes nothing.
    pub read_only_hint: bool,
    /// It may replace or delete what is there.
    pub destructive_hint: bool,
}

/// What to show the model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ToolResult {
    /// Text, and any images.
    pub content: Vec<ToolContent>,
    /// The call failed, and the text says what to do about it.
    pub is_error: bool,
}

/// One part of a tool's result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
#[non_exhaustive]
pub enum ToolContent {
    /// Words for the model.
    #[non_exhaustive]
    Text {
        /// The text.
        text: String,
    },
    /// A picture.
    #[non_exhaustive]
    Image {
        /// Such as `image/png`.
        mime_type: String,
        /// Its bytes, in base64.
        data: String,
    },
}

impl ToolResult {
    /// Its text, without its images.
    pub fn text(&self) -> String {
        let texts = self.content.iter().filter_map(|part| match part {
            ToolContent::Text { text } => Some(text.as_str()),
            ToolContent::Image { .. } => None,
        });
        texts.collect::<Vec<_>>().join("\n")
    }

    fn new(text: impl AsRef<str>) -> Self {
        Self { content: vec![ToolContent::Text { text: clip(text.as_ref(), MAX_TEXT_LEN) }], is_error: false }
    }

    fn failed_if(self, is_error: bool) -> Self {
        Self { is_error, ..self }
    }
}

/// From [`Sandbox::tools`].
#[derive(Clone, Copy, Debug)]
pub struct Tools<'a>(&'a Sandbox);

impl Sandbox {
    /// The tools that let a model work in it.
    pub fn tools(&self) -> Tools<'_> {
        Tools(self)
    }
}

impl Tools<'_> {
    /// The definitions to give a model. Asking does not wake the sandbox.
    pub async fn list(&self) -> Result<Vec<Tool>> {
        let places = mounts::summary(&self.0.context().await?);
        Ok(TOOLS.iter().map(|entry| entry.define(&places)).collect())
    }

    /// Runs the call that a model made. It is an error only if there is no such tool or sandbox.
    pub async fn call(&self, name: &str, arguments: Value) -> Result<ToolResult> {
        let Some(entry) = TOOLS.iter().find(|entry| entry.name == name) else {
            let typo = unknown("tool", name, &TOOLS.each_ref().map(|entry| entry.name));
            return Err(Error::new(ErrorKind::NotFound, typo.message()).with_hint(typo.hint().unwrap_or("")));
        };
        let arguments = if arguments.is_null() { Value::Object(Map::new()) } else { arguments };
        match (entry.run)(self.0, arguments).await {
            Ok(result) => Ok(result),
            Err(error) if error.kind() == ErrorKind::NotFound && self.0.record().await?.is_none() => {
                Err(self.0.folder.not_found())
            }
            Err(error) => {
                let hint = error.hint().map(|hint| format!("\nHint: {hint}")).unwrap_or_default();
                Ok(ToolResult::new(format!("Error: {error:#}{hint}")).failed_if(true))
            }
        }
    }
}

/// A tool's arguments. The type's comment is the tool's description, and each field's is the argument's.
trait Action: DeserializeOwned + JsonSchema + Send + 'static {
    const NAME: &'static str;
    const EFFECT: Effect;
    /// Whether its description is to name the mounts.
    const USES_PATHS: bool = true;

    fn run(self, sandbox: &Sandbox) -> impl Future<Output = Result<ToolResult>> + Send;
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    Reads,
    Adds,
    Changes,
}

struct Entry {
    name: &'static str,
    effect: Effect,
    uses_paths: bool,
    schema: fn() -> (String, Map<String, Value>),
    run: fn(&Sandbox, Value) -> BoxFuture<'_, Result<ToolResult>>,
}

impl Entry {
    const fn of<A: Action>() -> Self {
        Self {
            name: A::NAME,
            effect: A::EFFECT,
            uses_paths: A::USES_PATHS,
            schema: schema::of::<A>,
            run: |sandbox, arguments| {
                Box::pin(async move { schema::parse::<A>(arguments)?.run(sandbox).await })
            },
        }
    }

    fn define(&self, places: &str) -> Tool {
        let (description, input_schema) = (self.schema)();
        Tool {
            name: self.name.to_owned(),
            title: self.name[..1].to_uppercase() + &self.name[1..].replace('_', " "),
            description: if self.uses_paths { format!("{description}\n{places}") } else { description },
            input_schema,
            annotations: ToolHints {
                read_only_hint: self.effect == Effect::Reads,
                destructive_hint: self.effect == Effect::Changes,
            },
        }
    }
}

/// A model's path. No shell reads it, so `~` would otherwise become a folder of that name.
async fn expand(sandbox: &Sandbox, path: &str) -> PathBuf {
    let at_home = async {
        let rest = path.strip_prefix("~/").or((path == "~").then_some(""))?;
        Some(sandbox.record().await.ok()??.user?.home.join(rest))
    };
    at_home.await.unwrap_or_else(|| path.into())
}
