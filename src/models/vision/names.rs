//! What a tower's modules are called, in a folder and in an `mmproj` file.

use super::config::{Family, TowerConfig};
use crate::checkpoint::GgufParts;

/// A layer's modules: its first norm, Q, K and V in one or apart, attention's output, the second norm, and the MLP's two.
pub struct LayerNames {
    pub norms: [&'static str; 2],
    pub qkv: &'static [&'static str],
    pub output: &'static str,
    pub mlp: [&'static str; 2],
}

pub struct Names {
    pub patches: String,
    pub positions: String,
    /// A layer's number follows this.
    pub layers: String,
    pub layer: LayerNames,
    pub last_norm: String,
    /// Qwen's two products, Gemma's norm and the whole name of its matrix, or SmolVLM's one product.
    pub head: [String; 2],
    /// Every tensor whose name begins with one of these belongs to the tower.
    prefixes: Vec<String>,
}

impl Names {
    /// `None` if no tensor is a tower's. Versions of `transformers` differ in what comes before its name.
    pub fn in_folder<'a>(family: Family, stored: impl Iterator<Item = &'a str>) -> Option<Self> {
        let stored = Vec::from_iter(stored);
        let before =
            |end: &str| stored.iter().find_map(|name| Some(name.split_once(end)?.0.to_owned()));
        if family == Family::Qwen {
            let tower = before("patch_embed.proj.")?;
            let name = |module: &str| format!("{tower}{module}");
            return Some(Self {
                patches: name("patch_embed.proj"),
                positions: name("pos_embed"),
                layers: name("blocks."),
                layer: LayerNames {
                    norms: ["norm1", "norm2"],
                    qkv: &["attn.qkv"],
                    output: "attn.proj",
                    mlp: ["mlp.linear_fc1", "mlp.linear_fc2"],
                },
                last_norm: name("merger.norm"),
                head: ["merger.linear_fc1", "merger.linear_fc2"].map(name),
                prefixes: vec![tower.clone()],
            });
        }
        let modules = match family {
            Family::Gemma => ["mm_soft_emb_norm", "mm_input_projection_weight"],
            _ => ["modality_projection.proj"; 2],
        };
        let (tower, head) = (before("embeddings.patch_embedding.")?, before(modules[0])?);
        let name = |module: &str| format!("{tower}{module}");
        Some(Self {
            patches: name("embeddings.patch_embedding"),
            positions: name("embeddings.position_embedding"),
            layers: name("encoder.layers."),
            layer: LayerNames {
                norms: ["layer_norm1", "layer_norm2"],
                qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
                output: "self_attn.out_proj",
                mlp: ["mlp.fc1", "mlp.fc2"],
            },
            last_norm: name("post_layernorm"),
            head: modules.map(|module| format!("{head}{module}")),
            // SigLIP's own head, which pools an image into one vector, is left out.
            prefixes: vec![name("embeddings."), name("encoder."), name("post_layernorm."), head],
        })
    }

    pub fn in_gguf(config: &TowerConfig, file: &GgufParts) -> Self {
        // Older converters gave the MLP's two matrices each other's names.
        let is_swapped = config.width != config.hidden
            && file.shape("v.blk.0.ffn_down.weight") == Some(&[config.width, config.hidden]);
        Self {
            patches: "v.patch_embd".into(),
            positions: "v.position_embd".into(),
            layers: "v.blk.".into(),
            layer: LayerNames {
                norms: ["ln1", "ln2"],
                qkv: if file.shape("v.blk.0.attn_qkv.weight").is_some() {
                    &["attn_qkv"]
                } else {
                    &["attn_q", "attn_k", "attn_v"]
                },
                output: "attn_out",
                mlp: if is_swapped { ["ffn_down", "ffn_up"] } else { ["ffn_up", "ffn_down"] },
            },
            last_norm: "v.post_ln".into(),
            head: match config.family {
                Family::Qwen => ["mm.0", "mm.2"],
                Family::Gemma => ["mm.soft_emb_norm", "mm.input_projection.weight"],
                Family::SmolVlm => ["mm.model.fc"; 2],
            }
            .map(String::from),
            prefixes: vec![String::new()],
        }
    }

    pub fn is_own(&self, tensor: &str) -> bool {
        self.prefixes.iter().any(|prefix| tensor.starts_with(prefix))
    }
}
