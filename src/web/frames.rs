//! Server-sent events: written on one line each, and split so that their data can change while all else stays.

use actix_web::HttpResponse;
use actix_web::http::header;

pub fn head() -> actix_web::HttpResponseBuilder {
    let mut response = HttpResponse::Ok();
    response
        .content_type("text/event-stream")
        .insert_header((header::CACHE_CONTROL, "no-cache, no-transform"))
        .insert_header(("x-accel-buffering", "no"));
    response
}

/// In valid JSON a line break is only ever white space, and in SSE it would end the frame's line.
pub fn one_line(json: &str) -> std::borrow::Cow<'_, str> {
    if json.contains('\n') || json.contains('\r') { json.replace(['\n', '\r'], " ").into() } else { json.into() }
}

pub fn frame(message: &str) -> String {
    ["data: ", &one_line(message), "\n\n"].concat()
}

#[derive(Debug, Default, PartialEq)]
pub struct Frame {
    /// Comments and the other fields, each with its line break.
    pub other_lines: String,
    pub data: Option<String>,
}

impl Frame {
    pub fn into_text(self) -> String {
        self.other_lines + &self.data.map_or_else(|| "\n".into(), |data| frame(&data))
    }
}

#[derive(Default)]
pub struct Splitter {
    line: Vec<u8>,
    frame: Frame,
    held: usize,
    after_carriage_return: bool,
}

impl Splitter {
    /// Returns the frames that `bytes` complete, or `None` once one is longer than `most`.
    pub fn push(&mut self, bytes: &[u8], most: usize) -> Option<Vec<Frame>> {
        let mut frames = Vec::new();
        for piece in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            let is_rest_of_break =
                std::mem::replace(&mut self.after_carriage_return, piece.ends_with(b"\r")) && piece == b"\n";
            self.held += piece.len();
            match piece.split_last() {
                _ if self.held > most => return None,
                _ if is_rest_of_break => {}
                Some((b'\n' | b'\r', text)) => {
                    self.line.extend_from_slice(text);
                    frames.extend(self.end_line());
                }
                _ => self.line.extend_from_slice(piece),
            }
        }
        Some(frames)
    }

    fn end_line(&mut self) -> Option<Frame> {
        let line = std::mem::take(&mut self.line);
        let line = String::from_utf8_lossy(&line);
        if line.is_empty() {
            self.held = 0;
            return Some(std::mem::take(&mut self.frame));
        }
        match (line.strip_prefix("data:").map(|data| data.strip_prefix(' ').unwrap_or(data)), &mut self.frame.data) {
            (Some(more), Some(data)) => data.extend(["\n", more]),
            (Some(first), data) => *data = Some(first.into()),
            (None, _) => self.frame.other_lines.extend([&*line, "\n"]),
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]

        #[test]
        fn frames_are_the_same_however_lines_end_and_bytes_arrive(ending in proptest::sample::select(vec!["\n", "\r\n", "\r"]), chunk in 1usize..40) {
            let text = ": hi\n\nid: 1\ndata: {\"é\":\ndata:1}\n\ndata: unfinished".replace('\n', ending);
            let mut splitter = Splitter::default();
            let frames: Vec<_> = text.as_bytes().chunks(chunk).flat_map(|bytes| splitter.push(bytes, 40).unwrap()).map(Frame::into_text).collect();
            prop_assert_eq!(frames, [": hi\n\n", "id: 1\ndata: {\"é\": 1}\n\n"]);
            prop_assert!(splitter.push(&[b'x'; 40], 40).is_none());
        }
    }
}
