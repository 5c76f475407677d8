//! An image as a part of a message.

use candle_core::{Result, bail};
use std::{path::Path, sync::Arc};

const MAX_BYTES: usize = 20 << 20;
/// A camera's 50 million fit.
#[cfg(feature = "vision")]
const MAX_PIXELS: u64 = 1 << 26;

/// A PNG, JPEG, WebP or GIF file, which is decoded only when a model must look at it. Clones share it.
#[derive(Clone, PartialEq, Eq)]
pub struct Image {
    pub(crate) bytes: Arc<[u8]>,
    size: [usize; 2],
}

impl std::fmt::Debug for Image {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Image").field("size", &self.size).finish_non_exhaustive()
    }
}

impl Image {
    /// Takes a file's bytes, and reads only its header. It may have 20 MiB and 67,108,864 pixels. This needs the feature
    /// `vision`.
    pub fn new(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        let bytes = bytes.into();
        if bytes.len() > MAX_BYTES {
            bail!("the image is over the limit of {} MiB", MAX_BYTES >> 20);
        }
        Ok(Self { size: upright_size(&bytes)?, bytes: bytes.into() })
    }

    /// The same from a path.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        use std::io::Read;
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        let read = std::fs::File::open(path)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
        read.map_err(|error| crate::files::cannot("read", path, error))?;
        Self::new(bytes).map_err(|error| crate::files::cannot("use", path, error))
    }

    /// Its width and height, once it is turned as its EXIF data say.
    pub fn size(&self) -> [usize; 2] {
        self.size
    }
}

#[cfg(not(feature = "vision"))]
fn upright_size(_: &[u8]) -> Result<[usize; 2]> {
    bail!("images need candle-fused's feature `vision`")
}

#[cfg(feature = "vision")]
use decoding::upright_size;

#[cfg(feature = "vision")]
mod decoding {
    use super::{Image, MAX_PIXELS};
    use candle_core::{Error, Result, bail};
    use image::metadata::Orientation;
    use image::{
        DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, RgbImage,
    };

    const FORMATS: [ImageFormat; 4] =
        [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif];

    /// What a header may unpack to, as with a compressed colour profile.
    const MAX_HEADER_BYTES: u64 = 16 << 20;

    fn broken(error: ImageError) -> Error {
        Error::Msg(format!("the image is broken: {error}"))
    }

    fn decoder(bytes: &[u8], pixel_bytes: u64) -> Result<(impl ImageDecoder, Orientation)> {
        let Some(format) =
            image::guess_format(bytes).ok().filter(|format| FORMATS.contains(format))
        else {
            bail!("the image is not a PNG, JPEG, WebP or GIF file")
        };
        if format == ImageFormat::Jpeg && !has_jpeg_end(bytes) {
            bail!("the image is broken: the JPEG file is cut short");
        }
        let (mut reader, mut limits) =
            (ImageReader::with_format(std::io::Cursor::new(bytes), format), Limits::default());
        limits.max_alloc = Some(MAX_HEADER_BYTES + pixel_bytes);
        reader.limits(limits);
        let mut decoder = reader.into_decoder().map_err(broken)?;
        let orientation = decoder.orientation().map_err(broken)?;
        Ok((decoder, orientation))
    }

    /// The decoder would fill in with grey what a file lacks. A thumbnail has an end of its own, so the search begins at the
    /// first scan.
    fn has_jpeg_end(bytes: &[u8]) -> bool {
        let mut rest = &bytes[2..];
        loop {
            rest = match rest {
                [0xff, 0xda, scans @ ..] => {
                    return scans.windows(2).any(|pair| pair == [0xff, 0xd9]);
                }
                [0xff, 0xc0..=0xfe, high, low, ..] => rest
                    .get(2 + usize::from(u16::from_be_bytes([*high, *low]))..)
                    .unwrap_or_default(),
                [_, after @ ..] => after,
                [] => return false,
            };
        }
    }

    pub fn upright_size(bytes: &[u8]) -> Result<[usize; 2]> {
        use Orientation::*;
        let (decoder, orientation) = decoder(bytes, 0)?;
        let (width, height) = decoder.dimensions();
        if !(1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
            bail!("the image has {width} x {height} pixels, and there may be 1 to {MAX_PIXELS}");
        }
        let is_on_its_side =
            matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
        Ok(if is_on_its_side { [height, width] } else { [width, height] }.map(|len| len as usize))
    }

    impl Image {
        /// Upright, and on white where it is transparent. Of an animation, this is the first frame.
        pub(crate) fn pixels(&self) -> Result<RgbImage> {
            let (decoder, orientation) =
                decoder(&self.bytes, 8 * (self.size[0] * self.size[1]) as u64)?;
            let mut image = DynamicImage::from_decoder(decoder).map_err(broken)?;
            if image.color().has_alpha() {
                let mut pixels = image.into_rgba8();
                for [colour @ .., alpha] in pixels.as_chunks_mut::<4>().0 {
                    let on_white = |level: u8| {
                        255 - ((u32::from(255 - level) * u32::from(*alpha) + 127) / 255) as u8
                    };
                    *colour = colour.map(on_white);
                }
                image = pixels.into();
            }
            let mut image = DynamicImage::from(image.into_rgb8());
            image.apply_orientation(orientation);
            Ok(image.into_rgb8())
        }
    }
}
