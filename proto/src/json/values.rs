//! Reads the kinds of value that several requests have.

use std::str::FromStr;

use super::read::{Field, Json};
use crate::{Error, Offset, Position, Result, limits};

/// The fields of a body that may be blank.
pub(super) fn fields<'a, const N: usize>(body: &'a [u8], names: [&'static str; N]) -> Result<[Field<'a>; N]> {
    Json::document(body)?.unwrap_or(Json("{}")).fields(names)
}

pub(super) fn choice<T: FromStr<Err = Error>>(value: Json<'_>) -> Result<T> {
    value.text()?.parse()
}

/// One value, or an array of them.
pub(super) fn list<'a, T>(value: Json<'a>, read: impl Fn(Json<'a>) -> Result<T>) -> Result<Vec<T>> {
    let mut items = Vec::new();
    value.one_or_many(|item| match items.len() {
        limits::DELIVERIES => Err(Error::too_large(format!("there may be at most {}", limits::DELIVERIES))),
        _ => read(item).map(|item| items.push(item)),
    })?;
    Ok(items)
}

pub(super) fn texts(value: Json<'_>) -> Result<Vec<String>> {
    list(value, |text| Ok(text.text()?.into_owned()))
}

/// Checks that a body is blank or an empty object.
pub fn parse_nothing(body: &[u8]) -> Result<()> {
    Json::document(body)?.map_or(Ok(()), |document| document.fields([]).map(drop))
}

pub(super) fn position(value: Json<'_>) -> Result<Position> {
    if value.is_string() { value.text()?.parse() } else { value.count().map(|offset| Position::Offset(Offset(offset))) }
}
