//! Reads a file or a pipe a piece at a time, as people save text.

use anyhow::{Context, Result};
use std::io::{self, BufRead, Read};
use std::path::Path;

const MAX_BYTES: usize = 1 << 30;
const PIECE_BYTES: u64 = 64 << 10;
/// So much of a text's start shows whether it is JSON.
pub const HEAD_BYTES: usize = 8 << 20;

/// UTF-8 with or without a byte-order mark, or UTF-16 with one, as UTF-8 whose lines end in `\n`.
pub struct Text {
    pub name: String,
    source: Box<dyn Read>,
    /// `None` once the source has ended.
    decoder: Option<encoding_rs::Decoder>,
    decoded: String,
    /// How much of `decoded` has been read.
    at: usize,
    source_bytes: usize,
    after_return: bool,
    pub line: usize,
}

impl Text {
    pub fn new(source: impl Read + 'static, name: &str) -> Self {
        Self {
            name: name.into(),
            source: Box::new(source),
            decoder: Some(encoding_rs::UTF_8.new_decoder()),
            decoded: String::new(),
            at: 0,
            source_bytes: 0,
            after_return: false,
            line: 1,
        }
    }

    /// The path `-` is stdin.
    pub fn open(path: &Path) -> Result<Self> {
        if path == "-" {
            return Ok(Self::new(io::stdin(), "stdin"));
        }
        let name = path.display().to_string();
        Ok(Self::new(
            std::fs::File::open(path).with_context(|| format!("cannot read {name}"))?,
            &name,
        ))
    }

    fn decode_more(&mut self) -> io::Result<()> {
        let (Some(decoder), name) = (&mut self.decoder, &self.name) else { return Ok(()) };
        let fault = |problem: &str| Err(io::Error::other(format!("{name} {problem}")));
        let mut bytes = Vec::new();
        if let Err(error) = self.source.by_ref().take(PIECE_BYTES).read_to_end(&mut bytes) {
            return Err(io::Error::other(format!("cannot read {name}: {error}")));
        }
        self.source_bytes += bytes.len();
        let mut text =
            String::with_capacity(decoder.max_utf8_buffer_length(bytes.len()).unwrap_or(0));
        let (_, _, is_malformed) = decoder.decode_to_string(&bytes, &mut text, bytes.is_empty());
        if self.source_bytes >= MAX_BYTES {
            return fault(&format!("is over the limit of {} GiB", MAX_BYTES >> 30));
        } else if text.contains('\0') {
            return fault(
                "has NUL bytes, as UTF-16 without a byte-order mark does. Save it as UTF-8",
            );
        } else if is_malformed {
            return fault("is not UTF-8 text. Save it as UTF-8");
        }
        self.decoder.take_if(|_| bytes.is_empty());
        for c in text.chars() {
            if !(std::mem::replace(&mut self.after_return, c == '\r') && c == '\n') {
                self.decoded.push(if c == '\r' { '\n' } else { c });
            }
        }
        Ok(())
    }

    /// Its start, or all of it. Nothing may have been read yet.
    pub fn head(&mut self) -> Result<&str> {
        while self.decoder.is_some() && self.decoded.len() < HEAD_BYTES {
            self.decode_more()?;
        }
        Ok(&self.decoded)
    }

    /// All of a text that is to be one prompt.
    pub fn whole(mut self) -> Result<String> {
        self.head()?;
        anyhow::ensure!(
            self.decoder.is_none(),
            "{} is over the limit of 4 MiB for a prompt",
            self.name
        );
        Ok(self.decoded)
    }

    /// Each line that is not blank, after where it is.
    pub fn filled_lines(self) -> impl Iterator<Item = Result<(String, String)>> {
        let name = self.name.clone();
        let lines = (1..).zip(self.lines());
        let filled =
            lines.filter(|(_, line)| !line.as_ref().is_ok_and(|line| line.trim().is_empty()));
        filled.map(move |(number, line)| Ok((format!("{name}, line {number}"), line?)))
    }
}

impl BufRead for Text {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.at == self.decoded.len() && self.decoder.is_some() {
            (self.decoded, self.at) = Default::default();
            self.decode_more()?;
        }
        Ok(&self.decoded.as_bytes()[self.at..])
    }

    fn consume(&mut self, count: usize) {
        let read = &self.decoded.as_bytes()[self.at..][..count];
        self.line += read.iter().filter(|&&byte| byte == b'\n').count();
        self.at += count;
    }
}

impl Read for Text {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(out).inspect(|&count| self.consume(count))
    }
}
