//! The three requests to the Hub: a repository's files, what it states of one, and that file's bytes.

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use std::{fs::File, time::Duration};
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder, typestate::WithoutBody};

const PATIENCE_SECONDS: u32 = 20;
const MAX_RENAMES: usize = 5;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// An answer that another attempt would not change.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("no such file")]
    UnknownFile,
    #[error("no such revision")]
    UnknownRevision,
    #[error("no access")]
    Denied,
}

/// What the Hub states of a file.
pub struct Stated {
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
}

#[derive(Clone)]
pub struct Remote {
    agent: Agent,
    endpoint: String,
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

impl Remote {
    pub fn new() -> Self {
        let seconds =
            std::env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|text| text.parse().ok());
        let patience = Some(Duration::from_secs(seconds.unwrap_or(PATIENCE_SECONDS).into()));
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .http_status_as_error(false)
            // The token is for the Hub, and not for whoever stores its files.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(patience)
            .timeout_connect(patience)
            .timeout_per_read(patience);
        let endpoint = std::env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        Self { agent: config.build().into(), endpoint: endpoint.trim_end_matches('/').into() }
    }

    fn send(mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        if let Some(token) = super::cache::token() {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let response = request.call()?;
        match (response.status().as_u16(), header(&response, "X-Error-Code")) {
            (404, Some("RevisionNotFound")) => bail!(Refusal::UnknownRevision),
            (401 | 403, _) | (404, Some("RepoNotFound")) => bail!(Refusal::Denied),
            (404, _) => bail!(Refusal::UnknownFile),
            (400.., _) => bail!("it answered {}", response.status()),
            _ => Ok(response),
        }
    }

    pub fn list(&self, id: &str, revision: &str) -> Result<Vec<String>> {
        let url = format!(
            "{}/api/models/{id}/revision/{}",
            self.endpoint,
            utf8_percent_encode(revision, ESCAPED)
        );
        let info: serde_json::Value =
            serde_json::from_slice(&Self::send(self.agent.get(url))?.body_mut().read_to_vec()?)?;
        let files = info["siblings"].as_array().context("its answer lists no files")?;
        Ok(files.iter().filter_map(|file| Some(file["rfilename"].as_str()?.into())).collect())
    }

    fn url(&self, id: &str, revision: &str, file: &str) -> String {
        let parts = [revision].into_iter().chain(file.split('/'));
        let parts =
            Vec::from_iter(parts.map(|part| utf8_percent_encode(part, ESCAPED).to_string()));
        format!("{}/{id}/resolve/{}", self.endpoint, parts.join("/"))
    }

    pub fn stat(&self, id: &str, revision: &str, file: &str) -> Result<Stated> {
        let mut url = self.url(id, revision, file);
        for _ in 0..MAX_RENAMES {
            let response = Self::send(self.agent.head(&url).config().max_redirects(0).build())?;
            // The Hub's own headers are on its redirect to a file's storage, so only one within the Hub is followed.
            let moved =
                header(&response, "Location").filter(|_| response.status().is_redirection());
            if let Some(path) = moved.filter(|path| path.starts_with('/')) {
                let origin = Vec::from_iter(self.endpoint.split('/').take(3)).join("/");
                url = format!("{origin}{path}");
                continue;
            }
            let etag = header(&response, "X-Linked-Etag").or(header(&response, "ETag"));
            let length = header(&response, "Content-Length").filter(|_| moved.is_none());
            return Ok(Stated {
                commit: header(&response, "X-Repo-Commit")
                    .context("its answer names no commit")?
                    .into(),
                etag: etag
                    .context("its answer has no ETag")?
                    .trim_start_matches("W/")
                    .trim_matches('"')
                    .into(),
                size: header(&response, "X-Linked-Size")
                    .or(length)
                    .and_then(|size| size.parse().ok()),
            });
        }
        bail!("it redirects more than {MAX_RENAMES} times")
    }

    /// Appends what `partial` lacks of the file, with a progress bar.
    pub fn download(
        &self,
        id: &str,
        file: &str,
        stated: &Stated,
        partial: &mut File,
    ) -> Result<()> {
        let mut request = self.agent.get(self.url(id, &stated.commit, file));
        let mut held = partial.metadata()?.len();
        if (1..stated.size.unwrap_or(0)).contains(&held) {
            request = request.header("Range", format!("bytes={held}-"));
        }
        let response = Self::send(request)?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            held = partial.set_len(0).map(|()| 0)?;
        }
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
        let bar = ProgressBar::new(stated.size.unwrap_or(0)).with_style(style).with_position(held);
        let bar =
            bar.with_message(file.escape_debug().to_string()).with_finish(ProgressFinish::AndClear);
        let got =
            held + std::io::copy(&mut bar.wrap_read(response.into_body().into_reader()), partial)?;
        // A body that ends with its connection looks whole, however short it is.
        let size = stated.size.unwrap_or(got);
        ensure!(got == size, "{got} of its {size} bytes came");
        Ok(())
    }
}
