//! Downloads, from a mock Hub on loopback.

use super::*;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};

/// Starts a Hub, and returns its address and its log. It cuts its first `cuts` weights short.
fn serve(folder: &Path, mut cuts: usize) -> Result<(String, Receiver<String>)> {
    let (listener, folder, (log, logged)) =
        (TcpListener::bind("127.0.0.1:0")?, folder.to_owned(), channel());
    let address = format!("http://{}", listener.local_addr()?);
    std::thread::spawn(move || {
        listener
            .incoming()
            .flatten()
            .for_each(|stream| drop(respond(stream, &folder, &mut cuts, &log)))
    });
    Ok((address, logged))
}

/// Serves the files of `folder` as `test/open`, and refuses every other repository.
fn respond(
    mut stream: TcpStream,
    folder: &Path,
    cuts: &mut usize,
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
    log.send(format!("{method} {path}")).ok();
    let name = path.rsplit('/').next().unwrap_or_default();
    let (status, body) = match std::fs::read(folder.join(name)) {
        _ if !path.starts_with("/test/open/") => {
            ("401 Unauthorized\r\nX-Error-Code: GatedRepo", Vec::new())
        }
        Ok(body) => ("200 OK", body),
        Err(_) => ("404 Not Found\r\nX-Error-Code: EntryNotFound", Vec::new()),
    };
    let (commit, len) = ("c".repeat(40), body.len());
    write!(
        stream,
        "HTTP/1.1 {status}\r\nETag: \"{name}\"\r\nX-Repo-Commit: {commit}\r\nContent-Length: {len}\r\nConnection: close\r\n\r\n"
    )?;
    let is_cut = method == "GET" && name == "model.safetensors" && *cuts > 0;
    *cuts -= usize::from(is_cut);
    let sent = if is_cut { len / 10 * 9 } else { len };
    Ok(stream.write_all(if method == "HEAD" { &[] } else { &body[..sent] })?)
}

#[test]
fn a_model_is_downloaded_once_and_then_runs_offline() -> Result<()> {
    let (model, cache) = (ChatModel::new()?, tempfile::tempdir()?);
    model.write("m.gguf", std::fs::read("tests/data/gguf/qwen3-q1_0.gguf")?)?;
    let (online, _) = serve(model.0.path(), 0)?;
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
    let (model, cache) = (ChatModel::new()?, tempfile::tempdir()?);
    let (endpoint, _) = serve(model.0.path(), 5)?;
    let mut command = from_hub(&endpoint, cache.path(), &[]);
    assert_error(answers(&mut command), &["cannot download model.safetensors"]);
    assert_eq!(
        answers(&mut from_hub(&endpoint, cache.path(), &[]))?,
        answers(&mut model.with(&[]))?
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
    let (endpoint, log) = serve(model.0.path(), 0)?;
    let command = |args| from_hub(&endpoint, cache.path(), args);
    assert_error(
        answers(command(&[]).env("HF_HUB_OFFLINE", "1")),
        &["not in the cache", "HF_HUB_OFFLINE"],
    );
    assert_eq!(log.try_iter().count(), 0);

    answers(&mut command(&["--tokenize", "--revision", "v2"]))?;
    let requests = Vec::from_iter(log.try_iter());
    let expected =
        |request: &String| request.contains("/resolve/v2/") && !request.contains("safetensors");
    assert!(!requests.is_empty() && requests.iter().all(expected), "{requests:?}");
    assert_error(answers(&mut model.with(&["--revision", "v2"])), &["--revision", "local path"]);
    Ok(())
}
