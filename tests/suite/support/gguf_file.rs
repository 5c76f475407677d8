//! Writes GGUF files of any content.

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
