//! How each family writes its calls.

use crate::text::{ToolCall, tojson::dumps};

/// A reply's calls are an opening, `before_all`, the calls with `between` them, and `after_all`. A call is
/// `before_name`, the name, `after_name`, the arguments and `after_call`.
///
/// Openings are spelled exactly, and the other texts are [patterns](super::pattern). A list has alternatives, of
/// which the first is the usual one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Format {
    /// One of these may come anywhere in the answer.
    pub openings: Vec<String>,
    /// Whether a call at the very start needs none.
    pub may_start_bare: bool,
    pub before_all: String,
    pub before_name: Vec<String>,
    pub after_name: Vec<String>,
    pub arguments: Arguments,
    pub after_call: Vec<String>,
    /// `None` if a reply has only one call.
    pub between: Option<String>,
    pub after_all: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Arguments {
    #[default]
    Json,
    /// JSON whose keys are sorted and have no quotes, and whose strings stand between two of these, with no escapes.
    Bare {
        quote: String,
    },
    Tagged(Tags),
}

/// Each argument is `before_key`, its name, `after_key`, its value and `after_value`. A string stands as it is, and
/// any other value as JSON, so only the tool's schema tells them apart.
#[derive(Clone, Debug, PartialEq)]
pub struct Tags {
    pub before_key: String,
    pub after_key: String,
    /// On both sides of a value. This and `after_value` are spelled exactly.
    pub padding: String,
    pub after_value: String,
}

fn texts<const N: usize>(all: [&str; N]) -> Vec<String> {
    all.map(String::from).into()
}

impl Format {
    /// Each call has its own `opening` and `closing`.
    pub fn repeating(opening: &str, [before_name, after_name]: [&str; 2], closing: &str) -> Self {
        Self {
            openings: texts([opening]),
            before_name: texts([before_name]),
            after_name: texts([after_name]),
            after_call: texts([closing]),
            between: Some(format!("\n{opening}")),
            ..Self::default()
        }
    }

    /// The same, around a JSON object that has the name and the arguments under these keys.
    pub fn of_objects(opening: &str, [name, arguments]: [&str; 2], closing: &str) -> Self {
        let around_name = [format!("\n{{\"{name}\": \""), format!("\", \"{arguments}\": ")];
        Self::repeating(
            opening,
            around_name.each_ref().map(|text| &**text),
            &format!("}}\n{closing}"),
        )
    }

    /// A JSON list of such objects.
    pub fn of_list(opening: &str, keys: [&str; 2], closing: &str) -> Self {
        Self {
            before_all: "[".into(),
            before_name: vec![format!("{{\"{}\": \"", keys[0])],
            after_call: texts(["}"]),
            between: Some(", ".into()),
            after_all: format!("]{closing}"),
            ..Self::of_objects(opening, keys, "")
        }
    }

    /// Granite 3 is told to write the first opening, and mostly spells the second. Its template writes no calls.
    pub fn granite() -> Self {
        Self {
            openings: texts(["<|tool_call|>", "<tool_call>"]),
            ..Self::of_list("", ["name", "arguments"], "")
        }
    }

    /// Those that a template's own calls are tried against.
    pub fn known() -> [Self; 10] {
        let tagged = |[before_key, after_key, padding, after_value]: [&str; 4]| {
            let (padding, after_value) = (padding.into(), after_value.into());
            Arguments::Tagged(Tags {
                before_key: before_key.into(),
                after_key: after_key.into(),
                padding,
                after_value,
            })
        };
        let deepseek = |around_name, closing| Self {
            between: Some("\n".into()),
            after_all: "<｜tool▁calls▁end｜>".into(),
            ..Self::repeating("<｜tool▁calls▁begin｜>", around_name, closing)
        };
        [
            // Qwen 2.5 and 3, Hermes, and Granite 4.
            Self::of_objects("<tool_call>", ["name", "arguments"], "</tool_call>"),
            // Qwen3-Coder and Qwen3.5.
            Self {
                arguments: tagged(["\n<parameter=", ">", "\n", "</parameter>"]),
                ..Self::repeating(
                    "<tool_call>",
                    ["\n<function=", ">"],
                    "\n</function>\n</tool_call>",
                )
            },
            // GLM.
            Self {
                arguments: tagged(["\n<arg_key>", "</arg_key>\n<arg_value>", "", "</arg_value>"]),
                ..Self::repeating("<tool_call>", ["", ""], "\n</tool_call>")
            },
            // Llama 3.
            Self {
                may_start_bare: true,
                before_name: texts(["{ \"name\": \"", "{ \"type\": \"function\", \"name\": \""]),
                between: None,
                ..Self::repeating("<|python_tag|>", ["", "\", \"parameters\": "], " }")
            },
            // Mistral, up to Nemo.
            Self {
                before_all: " [".into(),
                after_call: texts(["}", ", \"id\": \"#########\"}"]),
                ..Self::of_list("[TOOL_CALLS]", ["name", "arguments"], "")
            },
            // Mistral since then.
            Self {
                after_name: texts(["[ARGS]", "[CALL_ID]#########[ARGS]"]),
                ..Self::repeating("[TOOL_CALLS]", ["", ""], "")
            },
            // Gemma 4.
            Self {
                arguments: Arguments::Bare { quote: "<|\"|>".into() },
                ..Self::repeating("<|tool_call>", ["call:", ""], "<tool_call|>")
            },
            // gpt-oss. A call is a message, whose header names the tool before or after the channel.
            Self {
                may_start_bare: true,
                before_name: texts(["to=functions.", "<|channel|>commentary to=functions."]),
                after_name: texts([
                    "<|channel|>commentary json<|message|>",
                    "<|channel|>commentary <|constrain|>json<|message|>",
                    "<|channel|>commentary<|message|>",
                    " <|constrain|>json<|message|>",
                    "<|message|>",
                ]),
                after_call: texts([""]),
                ..Self::default()
            },
            // DeepSeek-V3 and R1.
            deepseek(
                ["<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json\n"],
                "\n```<｜tool▁call▁end｜>",
            ),
            // DeepSeek-V3.1.
            deepseek(["<｜tool▁call▁begin｜>", "<｜tool▁sep｜>"], "<｜tool▁call▁end｜>"),
        ]
    }

    /// For a template that doesn't write calls, if their arguments are JSON.
    pub fn write(&self, calls: &[ToolCall]) -> Option<String> {
        let [before, after, end] =
            [&self.before_name, &self.after_name, &self.after_call].map(|all| &all[0]);
        let each = |call: &ToolCall| {
            format!("{before}{}{after}{}{end}", call.name, dumps(&call.parsed_arguments()))
        };
        let calls = Vec::from_iter(calls.iter().map(each))
            .join(self.between.as_deref().unwrap_or_default());
        let opening = self.openings.first().filter(|_| self.arguments == Arguments::Json)?;
        Some(format!("{opening}{}{calls}{}", self.before_all, self.after_all))
    }

    /// Whether a special token is a part of it.
    #[cfg(feature = "grammar")]
    pub fn has_marker(&self, marker: &str) -> bool {
        let of_arguments = match &self.arguments {
            Arguments::Json => vec![],
            Arguments::Bare { quote } => vec![quote],
            Arguments::Tagged(tags) => vec![&tags.before_key, &tags.after_key, &tags.after_value],
        };
        let lists = [&self.openings, &self.before_name, &self.after_name, &self.after_call];
        let mut all = lists
            .into_iter()
            .flatten()
            .chain([&self.before_all, &self.after_all])
            .chain(of_arguments);
        all.any(|text| text.contains(marker))
    }
}
