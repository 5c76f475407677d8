"""Writes gguf/types.gguf: random blocks of each type, and what ggml's own Python makes of them.

Tensor NAME has the blocks, and NAME.values the same in f32. Needs numpy and gguf.
"""

from pathlib import Path

import gguf
import numpy as np

ROWS, COLUMNS = 17, 256
# Where a block has its f16 scales, and how large each is beside the first.
SCALES = {
    "Q4_1": {0: 1, 2: -7.5},
    "Q5_1": {0: 1, 2: -15.5},
    "Q2_K": {80: 1, 82: 1.5},
    "Q3_K": {108: 1},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
    "MXFP4": {},
    "IQ1_M": {},
}
PLAIN = "Q4_0 Q5_0 Q8_0 IQ4_NL IQ4_XS IQ3_XXS IQ3_S IQ2_XXS IQ2_XS IQ2_S IQ1_S".split()

rng = np.random.default_rng(0)
out = gguf.GGUFWriter(Path(__file__).parent / "gguf/types.gguf", "none")
for name, places in (SCALES | dict.fromkeys(PLAIN, {0: 1})).items():
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (ROWS * COLUMNS // weights, size), dtype="u1")
    scale = rng.uniform(0.5, 1.5, (len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1))
    # The first round finds how large this type's values are.
    for _ in range(2):
        for at, ratio in places.items():
            blocks[:, at : at + 2] = (scale * ratio).astype("f2").view("u1")
        if name == "MXFP4":
            blocks[:, :1] = 128 + np.log2(abs(scale)).round()
        if name == "IQ1_M":
            nibbles = scale.astype("f2").view("u2") >> np.arange(0, 16, 4) & 15
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
        values = gguf.quants.dequantize(blocks, kind)
        scale *= 0.05 / values.std()
    out.add_tensor(name, blocks.reshape(ROWS, -1), raw_dtype=kind)
    out.add_tensor(f"{name}.values", values.reshape(ROWS, COLUMNS).astype("f4"))
out.write_header_to_file()
out.write_kv_data_to_file()
out.write_tensors_to_file()
out.close()
