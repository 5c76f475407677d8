//! The kinds of value that a request's fields have.

use serde::de::{Deserialize, Deserializer, Error};
use serde_json::Value;

#[derive(serde::Deserialize)]
#[serde(untagged, expecting = "expected one value of the usual kind, or a list of them")]
pub enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    pub fn all(self) -> Vec<T> {
        match self {
            Self::One(one) => vec![one],
            Self::Many(all) => all,
        }
    }
}

/// A whole number from `LEAST` to `MOST`. With `OR_NONE`, it may be -1 too, which is no limit for
/// llama.cpp's clients and reads as `MOST`.
#[derive(Clone, Copy)]
pub struct Whole<const LEAST: i128, const MOST: i128, const OR_NONE: bool = false>(pub i128);

impl<'de, const LEAST: i128, const MOST: i128, const OR_NONE: bool> Deserialize<'de>
    for Whole<LEAST, MOST, OR_NONE>
{
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        // Some languages write every number with a fraction, and JSON's schemas count 2.0 as whole.
        let written_as_real =
            value.as_f64().filter(|x| x.fract() == 0. && x.abs() < 1e15).map(|x| x as i128);
        match value.as_number().and_then(|number| number.as_i128()).or(written_as_real) {
            Some(-1) if OR_NONE => Ok(Self(MOST)),
            Some(number) if (LEAST..=MOST).contains(&number) => Ok(Self(number)),
            _ => Err(Error::custom(format_args!("expected a whole number from {LEAST} to {MOST}"))),
        }
    }
}

/// A number from `LEAST` to `MOST` hundredths.
#[derive(Clone, Copy)]
pub struct Real<const LEAST: i16, const MOST: i16>(pub f32);

impl<'de, const LEAST: i16, const MOST: i16> Deserialize<'de> for Real<LEAST, MOST> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let [least, most] = [LEAST, MOST].map(|hundredths| f32::from(hundredths) / 100.);
        let number = Value::deserialize(deserializer)?.as_f64().map(|number| number as f32);
        let within = number.filter(|number| (least..=most).contains(number)).map(Self);
        within
            .ok_or_else(|| Error::custom(format_args!("expected a number from {least} to {most}")))
    }
}
