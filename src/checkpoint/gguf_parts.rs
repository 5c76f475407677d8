use super::keys::{Keys, count};
use super::{Checkpoint, Contents};
use crate::Weight;
use crate::files::cannot;
use crate::gguf::{Gguf, Value};
use crate::nn::lowbit::Format;
use crate::nn::weight::load::{Bytes, check_shape};
use candle_core::{DType, Device, Result, Tensor, bail};
use std::collections::HashMap;
use std::path::Path;

/// A GGUF model, in one file or split into parts named like `model-00001-of-00003.gguf`.
#[derive(Debug)]
pub struct GgufParts {
    /// There is at least one.
    parts: Vec<Gguf>,
    part_of: HashMap<String, usize>,
}

impl GgufParts {
    /// Opens a file, or any part of a split one with the other parts beside it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let given = Gguf::open(path)?;
        let split = |file: &Gguf, key| Keys::new(file.metadata(), "split").get(key, count);
        let total = split(&given, "count")?.unwrap_or(1);
        let mut parts = vec![given];
        if total > 1 {
            let names = Self::file_names(&path.file_name().unwrap_or_default().to_string_lossy());
            if names.len() != total {
                let problem = format!(
                    "it is one of {total} parts, so its name must end like -00001-of-{total:05}.gguf"
                );
                return Err(cannot("open", path, problem));
            }
            let open = |(index, name): (usize, &String)| match path.with_file_name(name) {
                path if !path.exists() => Err(cannot("open", &path, "this part is missing")),
                path => match Gguf::open(&path)? {
                    part if split(&part, "no")? == Some(index) => Ok(part),
                    _ => Err(cannot("open", &path, format_args!("it is not part {}", index + 1))),
                },
            };
            parts = names.iter().enumerate().map(open).collect::<Result<_>>()?;
        }

        let mut part_of = HashMap::new();
        for (index, part) in parts.iter().enumerate() {
            if let Some(name) =
                part.names().find(|&name| part_of.insert(name.into(), index).is_some())
            {
                return Err(cannot("open", path, format_args!("two parts hold {name}")));
            }
        }
        let (held, listed) = (part_of.len(), split(&parts[0], "tensors.count")?);
        if let Some(listed) = listed.filter(|&listed| total > 1 && listed != held) {
            return Err(cannot(
                "open",
                path,
                format_args!("its parts hold {held} of {listed} tensors"),
            ));
        }
        let mut whole = Self { parts, part_of };
        // A small part's own content may not show which layout type 42 has.
        if let Some(format) = whole.parts.iter().find_map(Gguf::type_42) {
            whole.set_type_42(format)?;
        }
        Ok(whole)
    }

    /// The names of all the parts, given that of any one. This tells what to download.
    pub fn file_names(name: &str) -> Vec<String> {
        let parts = || {
            let (rest, total) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
            let (stem, own) = rest.rsplit_once('-')?;
            let [own, total] = [own, total].map(|n| n.parse::<u32>().ok().filter(|_| n.len() == 5));
            let (own, total) = (own?, total?);
            let name = |part| format!("{stem}-{part:05}-of-{total:05}.gguf");
            (1..=total).contains(&own).then(|| (1..=total).map(name).collect())
        };
        parts().unwrap_or_else(|| vec![name.into()])
    }

    /// Every key and its value.
    pub fn metadata(&self) -> &HashMap<String, Value> {
        self.parts[0].metadata()
    }

    /// See [`Gguf::set_type_42`].
    pub fn set_type_42(&mut self, format: Format) -> Result<()> {
        self.parts.iter_mut().try_for_each(|part| part.set_type_42(format))
    }

    /// A tensor's shape, outermost first, if there is such a tensor.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.parts[*self.part_of.get(name)?].shape(name)
    }

    pub(crate) fn contents(&self) -> Contents {
        let (dense, packed): (Vec<_>, Vec<_>) = self.parts.iter().flat_map(Gguf::sizes).unzip();
        Contents { dense_elements: dense.iter().sum(), packed_bytes: packed.iter().sum() }
    }

    pub(super) fn stored_bytes(&self) -> impl Iterator<Item = (&str, Bytes<'_>, usize)> {
        self.parts.iter().flat_map(Gguf::stored_bytes)
    }

    pub(super) fn widest_block(&self, part: &str) -> Option<usize> {
        self.parts.iter().filter_map(|file| file.widest_block(part)).max()
    }

    pub(super) fn holder(&mut self, name: &str, shape: &[usize]) -> Result<&mut Gguf> {
        let Some(stored) = self.shape(name) else { bail!("the tensor {name} is missing") };
        // llama.cpp's tools drop leading dimensions of one.
        let sizes =
            |shape: &[usize]| Vec::from_iter(shape.iter().copied().skip_while(|&size| size == 1));
        if sizes(stored) != sizes(shape) {
            check_shape(name, stored, shape)?;
        }
        Ok(&mut self.parts[self.part_of[name]])
    }
}

impl Checkpoint for GgufParts {
    fn tensor_names(&self) -> Vec<String> {
        self.parts.iter().flat_map(Gguf::names).map(String::from).collect()
    }

    fn matrix(
        &mut self,
        name: &str,
        shape: [usize; 2],
        dtype: DType,
        device: &Device,
    ) -> Result<Weight> {
        self.holder(name, &shape)?.flattened(name, dtype, device.into())
    }

    fn matrices(
        &mut self,
        name: &str,
        shape: [usize; 3],
        dtype: DType,
        device: &Device,
    ) -> Result<Weight> {
        self.holder(name, &shape)?.flattened(name, dtype, device.into())
    }

    fn dense(
        &mut self,
        name: &str,
        shape: &[usize],
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        self.holder(name, shape)?.tensor(name, dtype, device)?.reshape(shape)
    }
}
