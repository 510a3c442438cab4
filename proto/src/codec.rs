//! How the generated clients and servers encode and decode.
//!
//! It differs from tonic's own codec in three ways. Room is made for a whole message before it is encoded, where tonic's
//! buffer would double its way there and copy most bytes once more. Malformed protobuf in a request is the caller's
//! mistake, not an internal fault. And a publish is counted before it is decoded: an empty message takes two bytes on
//! the wire and a hundred times that in memory.

use std::any::TypeId;
use std::marker::PhantomData;

use bytes::Buf;
use prost::encoding::{DecodeContext, WireType, decode_key, skip_field};
use prost::{DecodeError, Message};
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic_prost::ProstDecoder;

use crate::submission::check_totals;
use crate::wire::v1;
use crate::{Error, Result, limits};

// Field numbers in `messages.proto`.
const STREAM_REQUEST_PUBLISH: u32 = 1;
const REQUEST_MESSAGES: u32 = 2;
const MESSAGE_HEADERS: u32 = 3;

// And in `transactions.proto`. A publication has its messages where a publish has.
const STEP_ACTIONS: u32 = 2;
const TRANSACT_ACTIONS: u32 = 1;
const ACTIONS_PUBLISH: u32 = 1;
const ACTIONS_ACK: u32 = 2;
const ACTIONS_COMMIT: u32 = 3;
const RECEIPTS_OR_OFFSETS: u32 = 3;

pub(crate) struct WholeEncoder<Sent>(PhantomData<Sent>);

impl<Sent: Message> Encoder for WholeEncoder<Sent> {
    type Item = Sent;
    type Error = Status;

    fn encode(&mut self, message: Sent, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.reserve(message.encoded_len());
        message.encode_raw(buffer);
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct ClientCodec<Request, Response>(PhantomData<(Request, Response)>);

impl<Request: Message + 'static, Response: Message + Default + 'static> Codec for ClientCodec<Request, Response> {
    type Encode = Request;
    type Decode = Response;
    type Encoder = WholeEncoder<Request>;
    type Decoder = ProstDecoder<Response>;

    fn encoder(&mut self) -> Self::Encoder {
        WholeEncoder(PhantomData)
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstDecoder::default()
    }
}

pub(crate) struct ServerCodec<Response, Request>(PhantomData<(Response, Request)>);

impl<Response, Request> Default for ServerCodec<Response, Request> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Response: Message + 'static, Request: Message + Default + 'static> Codec for ServerCodec<Response, Request> {
    type Encode = Response;
    type Decode = Request;
    type Encoder = WholeEncoder<Response>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        WholeEncoder(PhantomData)
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<Response, Request: Message + Default + 'static> Decoder for ServerCodec<Response, Request> {
    type Item = Request;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Request>, Status> {
        Ok(Some(decode(buffer.copy_to_bytes(buffer.remaining()))?))
    }
}

fn decode<Request: Message + Default + 'static>(encoded: bytes::Bytes) -> Result<Request> {
    let mut counts = Counts::default();
    if TypeId::of::<Request>() == TypeId::of::<v1::PublishRequest>() {
        counts.add(&encoded)?;
    } else if TypeId::of::<Request>() == TypeId::of::<v1::PublishStreamRequest>() {
        for_each(STREAM_REQUEST_PUBLISH, &encoded, |publish| counts.add(publish))?;
    } else if TypeId::of::<Request>() == TypeId::of::<v1::StepRequest>() {
        for_each(STEP_ACTIONS, &encoded, |actions| counts.add_actions(actions))?;
    } else if TypeId::of::<Request>() == TypeId::of::<v1::TransactRequest>() {
        for_each(TRANSACT_ACTIONS, &encoded, |actions| counts.add_actions(actions))?;
    }
    Request::decode(encoded).map_err(malformed)
}

#[derive(Default)]
struct Counts {
    messages: usize,
    headers: usize,
    /// Whatever else a transaction's step lists.
    others: usize,
}

impl Counts {
    fn add_actions(&mut self, actions: &[u8]) -> Result<()> {
        for_each(ACTIONS_PUBLISH, actions, |publication| self.add_other().and_then(|()| self.add(publication)))?;
        [ACTIONS_ACK, ACTIONS_COMMIT].into_iter().try_for_each(|field| {
            for_each(field, actions, |list| {
                self.add_other().and_then(|()| for_each(RECEIPTS_OR_OFFSETS, list, |_| self.add_other()))
            })
        })
    }

    fn add_other(&mut self) -> Result<()> {
        self.others += 1;
        match self.others > limits::STEP_ACTIONS + limits::DELIVERIES + limits::COMMIT_OFFSETS {
            true => Err(Error::too_large("a step has too many publications, receipts or offsets; split it")),
            false => Ok(()),
        }
    }

    fn add(&mut self, publish: &[u8]) -> Result<()> {
        for_each(REQUEST_MESSAGES, publish, |message| {
            self.messages += 1;
            for_each(MESSAGE_HEADERS, message, |_| {
                self.headers += 1;
                check_totals(0, self.headers, 0)
            })?;
            check_totals(self.messages, 0, 0)
        })
    }
}

/// Visits the encoded value of each nested message with this field `number`.
fn for_each(number: u32, mut encoded: &[u8], mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    while !encoded.is_empty() {
        let (field, wire_type) = decode_key(&mut encoded).map_err(malformed)?;
        let mut value = encoded;
        skip_field(wire_type, field, &mut encoded, DecodeContext::default()).map_err(malformed)?;
        if (field, wire_type) == (number, WireType::LengthDelimited) {
            let length = prost::decode_length_delimiter(&mut value).map_err(malformed)?;
            visit(&value[..length])?;
        }
    }
    Ok(())
}

pub(crate) fn malformed(error: DecodeError) -> Error {
    Error::invalid(format!("the request is malformed ({error}); check it against the .proto files"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ErrorCode, limits};

    fn publish(messages: usize, headers: usize) -> v1::PublishRequest {
        let message = v1::Message { headers: vec![v1::Header::default(); headers], ..v1::Message::default() };
        v1::PublishRequest { messages: vec![message; messages], ..v1::PublishRequest::default() }
    }

    fn refusal<Request: Message + Default + 'static>(encoded: Vec<u8>) -> Option<ErrorCode> {
        decode::<Request>(encoded.into()).err().map(|error| error.code)
    }

    #[test]
    fn too_many_messages_or_headers_are_refused_before_they_are_decoded() {
        let refusal = |request: v1::PublishRequest| refusal::<v1::PublishRequest>(request.encode_to_vec());
        assert_eq!(refusal(publish(limits::REQUEST_MESSAGES, 0)), None);
        assert_eq!(refusal(publish(limits::REQUEST_MESSAGES + 1, 0)), Some(ErrorCode::TooLarge));
        assert_eq!(refusal(publish(1, limits::REQUEST_HEADERS + 1)), Some(ErrorCode::TooLarge));
    }

    #[test]
    fn parts_that_protobuf_would_merge_are_counted_together() {
        let part = v1::PublishStreamRequest { publish: Some(publish(limits::REQUEST_MESSAGES / 2, 0)) }.encode_to_vec();
        assert_eq!(refusal::<v1::PublishStreamRequest>(part.repeat(2)), None);
        assert_eq!(refusal::<v1::PublishStreamRequest>(part.repeat(3)), Some(ErrorCode::TooLarge));
    }

    #[test]
    fn malformed_protobuf_is_the_callers_mistake() {
        let (cut_short, not_text, endless_groups) = (vec![0x12, 0x7f, 0], vec![0x0a, 1, 0xff], vec![0x7b; 100_000]);
        for encoded in [cut_short, not_text, endless_groups] {
            assert_eq!(refusal::<v1::PublishRequest>(encoded), Some(ErrorCode::InvalidArgument));
        }
    }
}
