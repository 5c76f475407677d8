//! How each `tokenizer.ggml.pre` cuts text into words: by each of its patterns in turn.

const CONTRACTION: &str = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT_2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const DIGIT: &str = r"\p{N}";
const THREE_DIGITS: &str = r"\p{N}{1,3}";
const DEEPSEEK_CJK: &str = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+";
/// The cased letters, less those that DeepSeek's list leaves out.
const DEEPSEEK_LETTER: &str = concat!(
    r"[\p{Lu}\p{Ll}\p{Lt}--[\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}",
    r"\x{a78f}-\x{a7ff}\x{ab30}-\x{ab6f}\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}]]",
);

pub struct PreTokenizer {
    pub patterns: Vec<String>,
    /// A word that is a token is taken whole.
    pub whole_words: bool,
    /// Whether prompts begin with the start token, unless the file says.
    pub adds_start: bool,
}

/// Words with the mark before them, as Llama 3 and Qwen have it.
fn words(letter: &str, digits: &str) -> String {
    format!(
        r"{CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?[{letter}]+|{digits}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{SPACES}"
    )
}

/// The same, where a capital begins a new word. llama.cpp tells the case of ASCII letters alone.
fn cased_words(ending: &str, digits: &str) -> String {
    let (lead, upper, lower) = (r"[^\r\n\p{L}\p{N}]?", r"[\p{L}\p{M}--a-z]", r"[\p{L}\p{M}--A-Z]");
    let word = format!("{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}");
    format!(r"{word}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}")
}

pub fn named(name: &str) -> Option<PreTokenizer> {
    let like_llama_3 =
        ["llama-bpe", "llama3", "llama-v3", "falcon3", "tekken", "pixtral"].contains(&name);
    let patterns: &[&str] = match name {
        "" | "default" => &[r"[\p{P}$+<=>^~|]+", GPT_2, r"\p{N}+", "[0-9]{3}"],
        "gpt-2" | "phi-2" | "mpt" | "olmo" | "trillion" | "granite-docling" => &[GPT_2],
        "roberta-bpe" | "modern-bert" => &[GPT_2],
        "smollm" | "starcoder" | "refact" | "command-r" | "minerva-7b" => &[DIGIT, GPT_2],
        "falcon" => &[r"[\p{P}$+<=>^~|`]+", GPT_2, "[0-9]{3}"],
        "tekken" | "pixtral" => &[&cased_words("", DIGIT)],
        "gpt-4o" | "llama4" => &[&cased_words(&format!("{CONTRACTION}?"), THREE_DIGITS)],
        "dbrx" | "smaug-bpe" | "glm4" => &[&words(r"\p{L}", THREE_DIGITS)],
        _ if like_llama_3 => &[&words(r"\p{L}", THREE_DIGITS)],
        "qwen2" | "deepseek-r1-qwen" | "stablelm2" | "megrez" => &[&words(r"\p{L}", DIGIT)],
        "qwen35" => &[&words(r"\p{L}\p{M}", DIGIT)],
        "deepseek-coder" => &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, DIGIT],
        "deepseek-llm" => &[
            r"[\r\n]",
            &format!(r"\s?{DEEPSEEK_LETTER}+"),
            r"\s?[!-/:-~！-／：-～‘-‟\x{3000}-。]+",
            r"\s+$",
            DEEPSEEK_CJK,
            r"\p{N}+",
        ],
        "deepseek-v3" => &[
            THREE_DIGITS,
            r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
            &format!(
                r"[[:punct:]][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}"
            ),
        ],
        _ => return None,
    };
    Some(PreTokenizer {
        patterns: patterns.iter().map(|&pattern| pattern.into()).collect(),
        whole_words: like_llama_3 || name == "glm4",
        adds_start: like_llama_3,
    })
}
