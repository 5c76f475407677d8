//! Opens any bytes as a GGUF file and loads every tensor. Errors are fine; panics are not.
#![no_main]

use candle_core::{DType, Device};
use candle_fused::gguf::Gguf;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(mut file) = Gguf::new(std::io::Cursor::new(bytes)) else { return };
    for name in file.names().map(str::to_owned).collect::<Vec<_>>() {
        file.tensor(&name, DType::F32, &Device::Cpu).ok();
        file.weight(&name, DType::F16, &Device::Cpu).ok();
    }
});
