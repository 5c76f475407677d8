//! Downloads, from a mock Hub on loopback.

use super::*;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

/// Serves the files of `folder` as `test/open`, and refuses every other repository.
fn respond(mut stream: TcpStream, folder: &Path) -> Result<()> {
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
    Ok(stream.write_all(if method == "HEAD" { &[] } else { &body })?)
}

#[test]
fn a_model_is_downloaded_once_and_then_runs_offline() -> Result<()> {
    let (model, cache) = (ChatModel::new()?, tempfile::tempdir()?);
    model.write("m.gguf", std::fs::read("tests/data/gguf/qwen3-q1_0.gguf")?)?;
    let (listener, folder) = (TcpListener::bind("127.0.0.1:0")?, model.0.path().to_owned());
    let online = format!("http://{}", listener.local_addr()?);
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|stream| drop(respond(stream, &folder)))
    });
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
