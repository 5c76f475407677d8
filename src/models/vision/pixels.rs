//! From an image's file to the rows that a tower takes.

use super::config::TowerConfig;
use crate::text::{Image, Views};
use candle_core::{Context, Device, Error, Result, Tensor};
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer, pixels::U8x3};
use image::RgbImage;

fn resized_once(
    image: &RgbImage,
    [width, height]: [u32; 2],
    filter: FilterType,
) -> Result<RgbImage> {
    let mut result = RgbImage::new(width, height);
    let from = TypedImageRef::<U8x3>::from_buffer(image.width(), image.height(), image)
        .map_err(Error::wrap)?;
    let mut to =
        TypedImage::<U8x3>::from_buffer(width, height, &mut result).map_err(Error::wrap)?;
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
    Resizer::new().resize_typed(&from, &mut to, &options).map_err(Error::wrap)?;
    Ok(result)
}

/// Pillow resizes the rows first, and rounds them to 8 bits. At a sharp edge the other order differs by many levels. Only an
/// image that is so narrow that its rows would take far more memory than either size has its columns resized first.
fn resized(image: &RgbImage, size: [usize; 2], filter: FilterType) -> Result<RgbImage> {
    let [width, height] = size.map(|len| len as u32);
    let is_narrow = image.height() / image.width() >= 100 && height < image.height();
    let between = if is_narrow { [image.width(), height] } else { [width, image.height()] };
    resized_once(&resized_once(image, between, filter)?, [width, height], filter)
}

pub fn views(image: &Image, views: &Views, filter: FilterType) -> Result<Vec<RgbImage>> {
    let whole = views
        .resizes
        .iter()
        .try_fold(image.pixels()?, |image, &size| resized(&image, size, filter))?;
    let Some([columns, rows]) = views.tiles else { return Ok(vec![whole]) };
    let side = whole.width() as usize / columns;
    let tile = |index: usize| {
        let lines = whole.chunks(3 * side).skip(index / columns * side * columns + index % columns);
        let pixels = Vec::from_iter(lines.step_by(columns).take(side)).concat();
        RgbImage::from_raw(side as u32, side as u32, pixels)
            .context("internal error: a tile is not whole")
    };
    (0..columns * rows).map(tile).chain([resized(&whole, [side; 2], filter)]).collect()
}

/// The column and the row of each patch. Those of one token lie together, so that merging them is a reshape.
pub fn patch_places(
    [columns, rows]: [usize; 2],
    merged: usize,
) -> impl Iterator<Item = [usize; 2]> {
    (0..columns * rows).flat_map(move |token| {
        (0..merged * merged).map(move |own| {
            [token % columns * merged + own % merged, token / columns * merged + own / merged]
        })
    })
}

/// `[patches, 3 * patch * patch]`, channel by channel, in f32 on the host.
pub fn patches(view: &RgbImage, config: &TowerConfig) -> Result<Tensor> {
    let (patch, [width, height]) =
        (config.patch, [view.width(), view.height()].map(|len| len as usize));
    let (pixels, mut values) = (view.as_chunks::<3>().0, Vec::with_capacity(view.len()));
    for [column, row] in
        patch_places([width, height].map(|len| len / config.layout.token_side), config.merged)
    {
        for (channel, [scale, offset]) in config.normalization.into_iter().enumerate() {
            for line in pixels[row * patch * width..].chunks(width).take(patch) {
                values.extend(
                    line[column * patch..][..patch]
                        .iter()
                        .map(|pixel| f32::from(pixel[channel]) * scale + offset),
                );
            }
        }
    }
    Tensor::from_vec(values, ((), 3 * patch * patch), &Device::Cpu)
}

#[cfg(test)]
mod tests {
    use super::*;
    use candle_core::DType;
    use std::path::Path;

    const PICTURES: &str = "tests/data/vision/pictures";

    #[test]
    fn patches_are_within_two_levels_of_transformers() -> anyhow::Result<()> {
        for family in ["qwen3.5", "gemma3", "smolvlm"] {
            let folder = Path::new("tests/data/vision").join(family);
            let config = TowerConfig {
                normalization: [[1., 0.]; 3],
                ..TowerConfig::of_folder(&folder, 32)?
            };
            for (name, wanted) in
                candle_core::safetensors::load(folder.join("pixels.safetensors"), &Device::Cpu)?
            {
                let image = Image::open(format!("{PICTURES}/{name}"))?;
                let each = views(&image, &config.layout.views(image.size())?, config.filter)?;
                let got = Tensor::cat(
                    &each.iter().map(|view| patches(view, &config)).collect::<Result<Vec<_>>>()?,
                    0,
                )?;
                assert_eq!(got.dims(), wanted.dims(), "{family} {name}");
                let error =
                    (got - wanted.to_dtype(DType::F32)?)?.abs()?.max_all()?.to_scalar::<f32>()?;
                assert!(error <= 2., "{family} {name}: {error}");
            }
        }
        Ok(())
    }

    #[test]
    fn files_show_what_they_do_in_pillow() -> anyhow::Result<()> {
        let (mut count, mut faults) = (0, Vec::new());
        for entry in std::fs::read_dir(PICTURES)? {
            let path = entry?.path();
            let Some((_, name)) = path.to_str().unwrap().split_once("/saved-") else { continue };
            let (image, wanted) =
                (Image::open(&path)?, image::open(format!("{PICTURES}/{name}.png"))?.into_rgb8());
            let got = image.pixels()?;
            assert!(
                got.dimensions() == wanted.dimensions() && image.size()[0] == got.width() as usize,
                "{name}"
            );
            let error =
                got.iter().zip(&*wanted).map(|(got, wanted)| got.abs_diff(*wanted)).max().unwrap();
            faults.extend((error > 2).then(|| format!("{name}: {error}")));
            count += 1;
        }
        assert!(count == 20 && faults.is_empty(), "{faults:?}");
        Ok(())
    }
}
