//! The folders of `src/` are layers, and a file may use only its own and those below it.

use crate::support::*;
use std::collections::HashMap;
use std::fs::{read_dir, read_to_string};
use std::path::{Path, PathBuf};

/// From the lowest up, as in docs/architecture.md.
const LAYERS: [&str; 13] = [
    "kernel",
    "ops",
    "cache",
    "nn",
    "parallel",
    "graph",
    "checkpoint",
    "text",
    "engine",
    "models",
    "embed",
    "openai",
    "serve",
];

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

fn height(layer: &str) -> Option<usize> {
    LAYERS.iter().position(|&known| known == layer)
}

/// The layer behind each name that can follow `crate::`.
fn heights_of_root_names(lib: &str) -> HashMap<&str, usize> {
    let mut heights = HashMap::new();
    for item in ["#[path = ", "pub use "].iter().flat_map(|start| lib.split(start).skip(1)) {
        let item = item.split(';').next().unwrap();
        let Some(layer) = words(item).next().and_then(height) else { continue };
        let names = item.split(',').filter_map(|path| words(path).last());
        heights.extend(names.map(|name| (name, layer)));
    }
    heights.extend(LAYERS.into_iter().zip(0..));
    heights
}

/// The first name of each path from the crate's root, outside comments and unit tests.
fn root_names_in(source: &str) -> Vec<String> {
    let lines = source.lines().take_while(|line| !line.ends_with("mod tests {"));
    let code: String = lines.flat_map(|line| [line.split("//").next().unwrap(), " "]).collect();
    let mut names = Vec::new();
    for path in code.split("crate::").skip(1) {
        names.extend(words(path).next().map(String::from));
        let mut depth = 0;
        for (at, c) in path.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match (depth, c) {
                (0, _) | (-1, _) => break,
                (1, ',') if !path[at + 1..].trim_start().starts_with('}') => {
                    names.extend(words(&path[at..]).next().map(String::from));
                }
                _ => {}
            }
        }
    }
    names
}

fn sources_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut sources = Vec::new();
    for entry in read_dir(folder)? {
        match entry?.path() {
            path if path.is_dir() => sources.extend(sources_in(&path)?),
            path if path.extension().is_some_and(|ending| ending == "rs") => sources.push(path),
            _ => {}
        }
    }
    Ok(sources)
}

#[test]
fn no_file_uses_a_layer_above_its_own() -> Result<()> {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let lib = read_to_string(src.join("lib.rs"))?;
    let (heights, mut faults) = (heights_of_root_names(&lib), Vec::new());
    for path in sources_in(&src)?.iter().filter(|path| **path != src.join("lib.rs")) {
        let folder = path.strip_prefix(&src)?.iter().next().unwrap().to_string_lossy();
        let own = height(&folder).unwrap_or_else(|| panic!("{path:?} is in no layer"));
        let names = root_names_in(&read_to_string(path)?).into_iter();
        let above = names.filter(|name| heights.get(&**name).is_none_or(|&used| used > own));
        faults.extend(above.map(|name| format!("{} uses crate::{name}", path.display())));
    }
    assert!(faults.is_empty(), "{faults:#?}");
    Ok(())
}

#[test]
fn every_form_of_a_path_is_seen() {
    let source = "use crate::{\n    a::{b, c},\n    D,\n};\nuse e::F; // crate::g\nfn h() { crate::i::j(k, l) }";
    assert_eq!(root_names_in(source), ["a", "D", "i"]);
    let heights =
        heights_of_root_names("#[path = \"ops/a.rs\"]\npub mod a;\npub use nn::b::{C, d as e};");
    assert_eq!(["a", "C", "e"].map(|name| LAYERS[heights[name]]), ["ops", "nn", "nn"]);
}
