//! The ways in which people name a model on the Hub.

use candle_fused::checkpoint::GgufParts;

const HOSTS: [&str; 3] = ["huggingface.co/", "www.huggingface.co/", "hf.co/"];
/// Files beside a model that are none: a vision tower, a drafter, and an importance matrix.
const COMPANIONS: [&str; 3] = ["mmproj", "mtp-", "imatrix."];

pub struct Address<'a> {
    pub id: &'a str,
    pub revision: Option<&'a str>,
    /// A GGUF file's name, or its type of quantisation.
    pub part: Option<&'a str>,
}

impl<'a> Address<'a> {
    /// Takes `owner/repo`, `owner/repo:PART`, or the URL of a repository, a branch or a file.
    pub fn parse(name: &'a str) -> Option<Self> {
        let unschemed = name.trim_start_matches("https://").trim_start_matches("http://");
        let url = HOSTS.iter().find_map(|host| unschemed.strip_prefix(host));
        let path =
            url.and_then(|url| url.split(['?', '#']).next()).map(|path| path.trim_end_matches('/'));
        let parts = path.map_or_else(Vec::new, |path| path.splitn(5, '/').collect());
        let address = match (path, &parts[..]) {
            (Some(path), &[owner, repo, "tree" | "blob" | "resolve", revision, ref file @ ..]) => {
                let part = file.first().copied().filter(|file| file.ends_with(".gguf"));
                Self { id: &path[..owner.len() + 1 + repo.len()], revision: Some(revision), part }
            }
            _ => {
                let name = path.unwrap_or(name);
                let (id, part) =
                    name.split_once(':').map_or((name, None), |(id, part)| (id, Some(part)));
                Self { id, revision: None, part }
            }
        };
        is_repo_id(address.id).then_some(address)
    }
}

fn is_repo_id(name: &str) -> bool {
    let part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/').is_some_and(|(owner, repo)| part(owner) && part(repo))
        && !name.ends_with(".gguf")
}

/// Each model among a repository's files, by its first part.
pub fn gguf_models(files: &[String]) -> Vec<&str> {
    let is_model = |file: &&str| {
        file.ends_with(".gguf")
            && !COMPANIONS.iter().any(|sign| file.to_lowercase().contains(sign))
            && GgufParts::file_names(file)[0] == *file
    };
    files.iter().map(String::as_str).filter(is_model).collect()
}

/// The model whose name has this type as a word of its own, so that `F16` is not `BF16`. Of several, the
/// shortest name has the fewest further qualifiers.
pub fn gguf_of_type<'a>(files: &'a [String], quantization: &str) -> Option<&'a str> {
    let has_type = |file: &&str| {
        let (file, wanted) = (file.to_lowercase(), quantization.to_lowercase());
        file.match_indices(&wanted).any(|(at, _)| {
            !file[..at].ends_with(char::is_alphanumeric)
                && file[at + wanted.len()..].starts_with(['.', '-'])
        })
    };
    gguf_models(files).into_iter().filter(has_type).min_by_key(|file| file.len())
}

/// The vision tower among a repository's files, in 16 bits if there is a choice.
#[cfg(feature = "vision")]
pub fn tower(files: &[String]) -> Option<&str> {
    let towers = files.iter().filter(|file| file.starts_with("mmproj") && file.ends_with(".gguf"));
    towers.min_by_key(|file| (!file.to_lowercase().contains("f16"), *file)).map(String::as_str)
}
