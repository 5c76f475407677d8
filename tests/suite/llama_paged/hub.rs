//! Downloads, from a mock Hub on loopback.

use super::*;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};

/// How the weights are served.
#[derive(Clone, Copy, Default)]
pub struct Faults {
    /// So many downloads are cut short.
    cuts: usize,
    /// The body ends with its connection, so only the answer to `HEAD` tells its length.
    has_no_length: bool,
    /// Whether it heeds a request for the rest of a file.
    has_ranges: bool,
    /// Where it redirects to for the weights, as the real Hub does.
    storage: Option<&'static str>,
    etag_prefix: &'static str,
}

/// Starts a Hub, and returns its address and its log.
pub fn serve(folder: &Path, mut faults: Faults) -> Result<(String, Receiver<String>)> {
    let (listener, folder, (log, logged)) =
        (TcpListener::bind("127.0.0.1:0")?, folder.to_owned(), channel());
    let address = format!("http://{}", listener.local_addr()?);
    std::thread::spawn(move || {
        listener
            .incoming()
            .flatten()
            .for_each(|stream| drop(respond(stream, &folder, &mut faults, &log)))
    });
    Ok((address, logged))
}

/// Serves the files of `folder` as `test/open`, and refuses every other repository.
fn respond(
    mut stream: TcpStream,
    folder: &Path,
    faults: &mut Faults,
    log: &Sender<String>,
) -> Result<()> {
    let lines: Vec<String> = BufReader::new(&stream)
        .lines()
        .map_while(|line| line.ok())
        .take_while(|line| !line.is_empty())
        .collect();
    let [method, path, ..] =
        lines.first().context("no request")?.split(' ').collect::<Vec<_>>()[..]
    else {
        anyhow::bail!("bad request")
    };
    let of_note = lines
        .iter()
        .filter(|line| ["range:", "authorization:"].iter().any(|name| line.starts_with(name)));
    of_note.cloned().chain([format!("{method} {path}")]).for_each(|line| drop(log.send(line)));
    let start = lines.iter().find_map(|line| {
        line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse::<usize>().ok()
    });
    let start = start.filter(|_| faults.has_ranges);
    let name = path.rsplit('/').next().unwrap_or_default();
    let (status, body) = match std::fs::read(folder.join(name)) {
        _ if path.starts_with("/api/models/test/open/revision/") => {
            let names = std::fs::read_dir(folder)?.flatten().map(|entry| entry.file_name());
            let files = Value::from_iter(names.map(|name| json!({ "rfilename": name.to_str() })));
            ("200 OK", json!({ "siblings": files }).to_string().into())
        }
        _ if !path.starts_with("/test/open/") => {
            ("401 Unauthorized\r\nX-Error-Code: GatedRepo", Vec::new())
        }
        Ok(body) if faults.storage.is_some() && name == "model.safetensors" => {
            let (storage, commit, size) =
                (faults.storage.unwrap_or_default(), "c".repeat(40), body.len());
            let stated = format!(
                "X-Repo-Commit: {commit}\r\nX-Linked-Etag: \"weights\"\r\nX-Linked-Size: {size}"
            );
            let rest = "Content-Length: 0\r\nConnection: close";
            return Ok(write!(
                stream,
                "HTTP/1.1 302 Found\r\nLocation: {storage}{path}\r\n{stated}\r\n{rest}\r\n\r\n"
            )?);
        }
        Ok(body) => start.map_or(("200 OK", body.clone()), |start| {
            ("206 Partial Content", body[start..].into())
        }),
        Err(_) => ("404 Not Found\r\nX-Error-Code: EntryNotFound", Vec::new()),
    };
    let (commit, len) = ("c".repeat(40), body.len());
    let is_cut = method == "GET" && name == "model.safetensors" && faults.cuts > 0;
    faults.cuts -= usize::from(is_cut);
    let length = if is_cut && faults.has_no_length {
        String::new()
    } else {
        format!("Content-Length: {len}\r\n")
    };
    // A mirror may not name the commit that lacks a file.
    let commit = if status.starts_with("200") {
        format!("X-Repo-Commit: {commit}\r\n")
    } else {
        String::new()
    };
    write!(
        stream,
        "HTTP/1.1 {status}\r\nETag: \"{}{name}\"\r\n{commit}{length}Connection: close\r\n\r\n",
        faults.etag_prefix
    )?;
    let sent = if is_cut { len / 10 * 9 } else { len };
    Ok(stream.write_all(if method == "HEAD" { &[] } else { &body[..sent] })?)
}

#[test]
fn a_model_is_downloaded_once_and_then_runs_offline() -> Result<()> {
    let (model, cache) = (ChatModel::new()?, tempfile::tempdir()?);
    model.write("m.gguf", std::fs::read("tests/data/gguf/qwen3-q1_0.gguf")?)?;
    let (online, _) = serve(model.0.path(), Faults::default())?;
    let offline = format!("http://{}", TcpListener::bind("127.0.0.1:0")?.local_addr()?);
    let from = |endpoint: &str, id: &str| {
        answers(
            on_cpu(id, &["--raw", "--tokenizer", "test/open"])
                .env("HF_ENDPOINT", endpoint)
                .env("HF_HUB_CACHE", cache.path()),
        )
    };

    assert_error(
        from(&offline, "test/open"),
        &["cannot download config.json of test/open", "network"],
    );
    assert_error(from(&online, "test/gated"), &["test/gated is gated", "HF_TOKEN"]);
    assert_error(from(&online, "test/open:other.gguf"), &["no other.gguf in test/open"]);
    assert_eq!(from(&online, "test/open")?, answers(&mut model.with(&["--raw"]))?);
    for id in ["test/open", "test/open:m.gguf"] {
        assert_eq!(from(&online, id)?, from(&offline, id)?);
    }
    Ok(())
}

fn from_hub(endpoint: &str, cache: &Path, args: &[&str]) -> Command {
    let mut command = on_cpu("test/open", args);
    command.env("HF_ENDPOINT", endpoint).env("HF_HUB_CACHE", cache);
    command
}

#[test]
fn a_download_that_is_cut_short_is_tried_again() -> Result<()> {
    for has_no_length in [false, true] {
        let (model, cache) = (ChatModel::new()?, tempfile::tempdir()?);
        let (endpoint, _) =
            serve(model.0.path(), Faults { cuts: 5, has_no_length, ..Faults::default() })?;
        let download = || answers(&mut from_hub(&endpoint, cache.path(), &[]));
        assert_error(download(), &["cannot download model.safetensors"]);
        assert_eq!(download()?, answers(&mut model.with(&[]))?);
    }
    Ok(())
}

/// Puts copies of some of a model's files into the cache, as another program has on Windows.
fn fill_cache(cache: &Path, model: &ChatModel, files: &[&str]) -> Result<PathBuf> {
    let (repo, commit) = (cache.join("models--test--open"), "c".repeat(40));
    let snapshot = repo.join("snapshots").join(&commit);
    [&snapshot, &repo.join("refs")].into_iter().try_for_each(std::fs::create_dir_all)?;
    std::fs::write(repo.join("refs/main"), commit)?;
    for file in files {
        std::fs::copy(model.0.path().join(file), snapshot.join(file))?;
    }
    Ok(snapshot)
}

#[test]
fn a_cache_that_another_program_filled_is_completed() -> Result<()> {
    let (model, cache) = (ChatModel::new()?, tempfile::tempdir()?);
    let first_token = answers(&mut model.with(&[]))?[0]["tokens"][0].take();
    model.write("generation_config.json", json!({ "eos_token_id": first_token }).to_string())?;
    fill_cache(cache.path(), &model, &["config.json", "tokenizer.json", "model.safetensors"])?;
    let offline = format!("http://{}", TcpListener::bind("127.0.0.1:0")?.local_addr()?);
    let (_, report) = run(&mut from_hub(&offline, cache.path(), &["--raw", "-n", "1"]))?;
    assert!(report.contains("going on with the files that are cached"), "{report}");

    let (endpoint, log) = serve(model.0.path(), Faults::default())?;
    for is_complete in [false, true] {
        assert_eq!(
            answers(&mut from_hub(&endpoint, cache.path(), &[]))?,
            answers(&mut model.with(&[]))?
        );
        let requests = Vec::from_iter(log.try_iter());
        assert!(
            requests.is_empty() == is_complete && !requests.concat().contains("safetensors"),
            "{requests:?}"
        );
    }
    Ok(())
}

#[test]
fn a_file_that_was_half_copied_is_fetched_again() -> Result<()> {
    let model = ChatModel::new()?;
    model.write("m.gguf", std::fs::read("tests/data/gguf/qwen3-q1_0.gguf")?)?;
    let (endpoint, _) = serve(model.0.path(), Faults::default())?;
    for (name, file) in [("test/open", "model.safetensors"), ("test/open:m.gguf", "m.gguf")] {
        let cache = tempfile::tempdir()?;
        let copy = fill_cache(cache.path(), &model, &["config.json", file])?.join(file);
        std::fs::File::options().write(true).open(&copy)?.set_len(50_000)?;
        let mut command = on_cpu(name, &["--prompts", "tests/data/gguf/qwen3-q1_0.jsonl"]);
        answers(command.env("HF_ENDPOINT", &endpoint).env("HF_HUB_CACHE", cache.path()))?;
        assert!(std::fs::read(copy)? == std::fs::read(model.0.path().join(file))?);
    }
    Ok(())
}

#[cfg(feature = "vision")]
mod images {
    use super::*;

    #[test]
    fn a_tower_is_downloaded_only_for_an_image_and_only_once() -> Result<()> {
        let (gguf, image) = (tempfile::tempdir()?, "tests/data/vision/smolvlm/0.png");
        for name in ["m-Q4_K_M", "mmproj-Q8_0", "mmproj-F16"] {
            std::fs::copy(
                "tests/data/gguf/llama-q4_0.gguf",
                gguf.path().join(format!("{name}.gguf")),
            )?;
        }
        let tokenizer = ["--tokenizer", "tests/data/vision/smolvlm"];
        for (folder, file) in [
            (Path::new(tokenizer[1]), "preprocessor_config.json"),
            (gguf.path(), "mmproj-F16.gguf"),
        ] {
            let ((endpoint, log), cache) =
                (serve(folder, Faults::default())?, tempfile::tempdir()?);
            for (flags, is_fetched) in
                [(&[][..], false), (&["--image", image], true), (&["--image", image], false)]
            {
                let outcome = answers(
                    from_hub(&endpoint, cache.path(), &tokenizer).args(flags).args(["-p", "Hi"]),
                );
                assert_eq!(
                    String::from_iter(log.try_iter()).contains(file),
                    is_fetched,
                    "{file} {flags:?}"
                );
                match file.ends_with("json") {
                    true => drop(outcome?),
                    false if flags.is_empty() => {}
                    false => assert_error(outcome, &["mmproj-F16.gguf", "no mmproj file"]),
                }
            }
        }
        Ok(())
    }
}

#[test]
fn a_gguf_file_is_found_by_its_type_or_its_url() -> Result<()> {
    let (folder, cache) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let (gguf, prompts) =
        (std::fs::read("tests/data/gguf/qwen3-q1_0.gguf")?, "tests/data/gguf/qwen3-q1_0.jsonl");
    for name in ["m-Q4_K_M", "m-UD-Q4_K_M", "m-Q4_K_S", "m-BF16", "m.long.f16", "mmproj-F16"] {
        std::fs::write(folder.path().join(format!("{name}.gguf")), &gguf)?;
    }
    let (endpoint, log) = serve(folder.path(), Faults::default())?;
    let fetched = |name: &str, cache: &Path| {
        answers(
            on_cpu(name, &["--prompts", prompts])
                .env("HF_ENDPOINT", &endpoint)
                .env("HF_HUB_CACHE", cache),
        )?;
        anyhow::Ok(
            log.try_iter().filter(|line| line.starts_with("HEAD")).last().unwrap_or_default(),
        )
    };
    for (name, wanted) in [
        ("test/open:Q4_K_M", "main/m-Q4_K_M.gguf"),
        ("test/open", "main/m-Q4_K_M.gguf"),
        ("hf.co/test/open:F16", "main/m.long.f16.gguf"),
        ("https://huggingface.co/test/open/", "main/m-Q4_K_M.gguf"),
        ("https://huggingface.co/test/open/blob/v2/m-Q4_K_S.gguf", "v2/m-Q4_K_S.gguf"),
        (
            "https://huggingface.co/test/open/resolve/main/m-BF16.gguf?download=true",
            "main/m-BF16.gguf",
        ),
    ] {
        let cache = tempfile::tempdir()?;
        assert_eq!(fetched(name, cache.path())?, format!("HEAD /test/open/resolve/{wanted}"));
        assert_eq!(fetched(name, cache.path())?, "", "{name} is cached");
    }
    assert_error(
        fetched("test/open:Q4_K", cache.path()),
        &["no GGUF file in Q4_K", "m-Q4_K_S.gguf"],
    );
    Ok(())
}

#[test]
fn a_quantization_that_we_lack_is_refused_before_the_weights() -> Result<()> {
    let fp4 = json!({ "g": { "weights": { "num_bits": 4, "type": "float" } } });
    for (config, cause) in [
        (
            json!({ "quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized" }),
            "nvfp4",
        ),
        (
            json!({ "quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": fp4 }),
            "4-bit floats",
        ),
        (json!({ "quant_method": "modelopt" }), "modelopt"),
        (json!({ "quant_method": "gptq", "bits": 3 }), "3-bit integers"),
        (Value::Null, "ModelOpt"),
    ] {
        let (model, cache) = (ChatModel::new()?, tempfile::tempdir()?);
        model.edit_config(json!({ "quantization_config": config }))?;
        model.write("hf_quant_config.json", "{}")?;
        let (endpoint, log) = serve(model.0.path(), Faults::default())?;
        assert_error(
            answers(&mut from_hub(&endpoint, cache.path(), &[])),
            &[cause, "not supported"],
        );
        assert!(!String::from_iter(log.try_iter()).contains("safetensors"));
    }
    Ok(())
}

#[test]
fn a_download_goes_on_from_where_it_was_cut() -> Result<()> {
    let (model, cache) = (ChatModel::new()?, tempfile::tempdir()?);
    let (endpoint, log) =
        serve(model.0.path(), Faults { cuts: 2, has_ranges: true, ..Faults::default() })?;
    answers(&mut from_hub(&endpoint, cache.path(), &[]))?;
    let copy = cache.path().join("models--test--open/snapshots").join("c".repeat(40));
    assert!(
        std::fs::read(copy.join("model.safetensors"))?
            == std::fs::read(model.0.path().join("model.safetensors"))?
    );
    assert_eq!(log.try_iter().filter(|line| line.starts_with("range:")).count(), 2);
    Ok(())
}

#[test]
fn a_files_storage_is_followed_to_and_never_gets_the_token() -> Result<()> {
    let (model, cache) = (ChatModel::new()?, tempfile::tempdir()?);
    let (storage, of_storage) = serve(model.0.path(), Faults::default())?;
    let storage = &*storage.replace("127.0.0.1", "localhost").leak();
    let (endpoint, of_hub) =
        serve(model.0.path(), Faults { storage: Some(storage), ..Faults::default() })?;
    let got = answers(from_hub(&endpoint, cache.path(), &[]).env("HF_TOKEN", "hf_key"))?;
    assert_eq!(got, answers(&mut model.with(&[]))?);
    let [of_hub, of_storage] = [of_hub, of_storage].map(|log| String::from_iter(log.try_iter()));
    assert!(
        of_hub.contains("Bearer hf_key")
            && of_storage.contains("model.safetensors")
            && !of_storage.contains("hf_key")
    );
    Ok(())
}

#[test]
fn a_name_from_the_hub_cannot_lead_out_of_the_cache() -> Result<()> {
    let (model, cache) = (ChatModel::new()?, tempfile::tempdir()?);
    let (endpoint, _) =
        serve(model.0.path(), Faults { etag_prefix: "../../", ..Faults::default() })?;
    assert_error(
        answers(&mut from_hub(&endpoint, cache.path(), &[])),
        &["is no name for a file in the cache"],
    );
    Ok(())
}

#[test]
fn a_hub_that_stalls_times_out() -> Result<()> {
    let (silent, cache) = (TcpListener::bind("127.0.0.1:0")?, tempfile::tempdir()?);
    let mut command = from_hub(&format!("http://{}", silent.local_addr()?), cache.path(), &[]);
    assert_error(
        answers(command.env("HF_HUB_DOWNLOAD_TIMEOUT", "1")),
        &["config.json", "timed out"],
    );
    Ok(())
}

#[test]
fn only_what_is_asked_for_is_requested() -> Result<()> {
    let (model, cache) = (ChatModel::new()?, tempfile::tempdir()?);
    let (endpoint, log) = serve(model.0.path(), Faults::default())?;
    let command = |args| from_hub(&endpoint, cache.path(), args);
    assert_error(
        answers(command(&[]).env("HF_HUB_OFFLINE", "1")),
        &["not in the cache", "HF_HUB_OFFLINE"],
    );
    assert_eq!(log.try_iter().count(), 0);

    answers(&mut command(&["--tokenize", "--revision", "v2"]))?;
    let requests = Vec::from_iter(log.try_iter());
    let expected = |request: &String| {
        (request.starts_with("GET") || request.contains("/resolve/v2/"))
            && !request.contains("safetensors")
    };
    assert!(!requests.is_empty() && requests.iter().all(expected), "{requests:?}");
    assert_error(answers(&mut model.with(&["--revision", "v2"])), &["--revision", "local path"]);
    Ok(())
}
