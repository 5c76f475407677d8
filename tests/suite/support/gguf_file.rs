//! Writes GGUF files of any content.

use super::{CPU, DType, Result};
use candle_core::quantized::{GgmlDType, QTensor, gguf_file};
use candle_fused::gguf::{Gguf, Value};

pub fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// A name, the dimensions with the innermost first, a type and an offset.
type Entry<'a> = (&'a str, &'a [u64], u32, u64);

pub fn file(keys: &[Vec<u8>], tensors: &[Entry], data: &[u8]) -> Vec<u8> {
    let counts = [tensors.len(), keys.len()].map(|count| (count as u64).to_le_bytes()).concat();
    let mut bytes = [b"GGUF\x03\0\0\0".to_vec(), counts, keys.concat()].concat();
    for &(name, dims, type_code, offset) in tensors {
        bytes.extend(string(name).into_iter().chain((dims.len() as u32).to_le_bytes()));
        bytes.extend(
            dims.iter()
                .flat_map(|dim| dim.to_le_bytes())
                .chain(type_code.to_le_bytes())
                .chain(offset.to_le_bytes()),
        );
    }
    bytes.resize(bytes.len().next_multiple_of(32), 0);
    [&bytes, data].concat()
}

/// A well-formed file's content, to be changed and saved again.
#[derive(Clone)]
pub struct Contents {
    pub keys: std::collections::BTreeMap<String, Value>,
    pub tensors: Vec<(String, std::sync::Arc<QTensor>)>,
}

#[cfg_attr(not(feature = "models"), allow(dead_code))]
impl Contents {
    #[cfg_attr(not(feature = "grammar"), expect(dead_code))]
    pub fn read(path: &str) -> Result<Self> {
        let mut file = Gguf::open(path)?;
        let keys = file.metadata().clone().into_iter().collect();
        let names: Vec<String> = file.names().map(String::from).collect();
        let dense = |name: String| {
            let tensor = QTensor::quantize(&file.tensor(&name, DType::F32, CPU)?, GgmlDType::F32)?;
            Ok((name, tensor.into()))
        };
        Ok(Self { keys, tensors: names.into_iter().map(dense).collect::<Result<_>>()? })
    }

    pub fn with(mut self, key: &str, value: Value) -> Self {
        self.keys.insert(key.into(), value);
        self
    }

    /// A SentencePiece vocabulary of 211 tokens. `control` ones come after the first three.
    pub fn with_vocabulary(self, control: &[&str]) -> Self {
        let special = ["<unk>", "<s>", "</s>"].iter().chain(control).map(|&text| (text.into(), 3));
        let bytes = [0x07, 0x0a, 0x1b, 0x80, 0x98, 0x9b, 0x9f, 0xc2, 0xe2, 0xf0]
            .map(|byte| (format!("<0x{byte:02X}>"), 6));
        let words = ["▁", "▁x", "ol", "old", "s>", "▁word"].map(String::from).into_iter();
        let plain =
            words.chain(('!'..='~').map(String::from)).chain((0..).map(|n| format!("▁w{n}")));
        let all = special.chain(bytes).chain(plain.map(|text| (text, 1))).take(211);
        let (tokens, types) =
            all.map(|(text, kind)| (Value::String(text), Value::I32(kind))).unzip();
        self.with("tokenizer.ggml.model", Value::String("llama".into()))
            .with("tokenizer.ggml.tokens", Value::Array(tokens))
            .with("tokenizer.ggml.token_type", Value::Array(types))
    }

    pub fn id(&self, token: &str) -> u32 {
        let tokens = self.keys["tokenizer.ggml.tokens"].to_vec().unwrap();
        tokens.iter().position(|known| known.to_string().unwrap() == token).unwrap() as u32
    }

    pub fn save(&self, path: std::path::PathBuf) -> Result<std::path::PathBuf> {
        let keys = Vec::from_iter(self.keys.iter().map(|(key, value)| (key.as_str(), value)));
        let tensors =
            Vec::from_iter(self.tensors.iter().map(|(name, tensor)| (name.as_str(), &**tensor)));
        gguf_file::write(&mut std::fs::File::create(&path)?, &keys, &tensors)?;
        Ok(path)
    }
}
