//! Follows one reply through its bytes, and keeps it within the limits that hyper does not have.

use std::mem;

use hyper::Method;

use super::head::Framing;
use super::parser::Parser;
use super::{Head, MOST_HEAD_BYTES, MOST_INTERIM_REPLIES};
use crate::{Failure, Kind};

/// How every head begins, with `#` for a digit.
const STATUS_LINE: &[u8] = b"HTTP/1.# ###";
const STATUS_AT: usize = 9;

pub(crate) struct Reply {
    stage: Stage,
    head: Option<Head>,
    is_reusable: bool,
}

enum Stage {
    Head(Heads),
    Length { left: u64 },
    Chunked { parser: Box<Parser>, framing_bytes: usize },
    UntilClose,
    Ended,
}

impl Reply {
    pub fn to(method: Method) -> Self {
        let heads = Heads { method, current: Vec::with_capacity(1000), bytes: 0, interim: 0 };
        Self { stage: Stage::Head(heads), head: None, is_reusable: false }
    }

    /// The final head, once.
    pub fn take_head(&mut self) -> Option<Head> {
        self.head.take()
    }

    /// How much of the body is still to come, if that is known.
    pub fn left(&self) -> Option<u64> {
        match self.stage {
            Stage::Length { left } => Some(left),
            Stage::Ended => Some(0),
            _ => None,
        }
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.stage, Stage::Ended)
    }

    /// Whether the connection can carry another request, once the reply has ended.
    pub fn is_reusable(&self) -> bool {
        self.is_reusable
    }

    /// Takes the connection's next bytes, and hands those of the body to `sink`.
    pub fn feed(&mut self, mut bytes: &[u8], sink: &mut dyn FnMut(&[u8])) -> Result<(), Failure> {
        while !bytes.is_empty() {
            match &mut self.stage {
                Stage::Head(heads) => {
                    if let Some((head, parser)) = heads.feed(&mut bytes)? {
                        self.begin_body(head, parser);
                    }
                }
                Stage::Length { left } => {
                    let (data, rest) = bytes.split_at((*left).min(bytes.len() as u64) as usize);
                    sink(data);
                    bytes = rest;
                    *left -= data.len() as u64;
                    if *left == 0 {
                        self.stage = Stage::Ended;
                    }
                }
                Stage::Chunked { parser, framing_bytes } => {
                    let (piece, rest) = bytes.split_at(bytes.len().min(32 * 1024));
                    bytes = rest;
                    *framing_bytes += piece.len();
                    let has_ended = parser.chunks(piece, &mut |data| {
                        *framing_bytes = 0;
                        sink(data);
                    })?;
                    // A chunk's size may have no end of leading zeros or trailing blanks.
                    if *framing_bytes > MOST_HEAD_BYTES {
                        return Err(Failure::new(Kind::Malformed, "the reply's chunks are malformed"));
                    }
                    if has_ended
                        && let Stage::Chunked { parser, .. } = mem::replace(&mut self.stage, Stage::Ended)
                    {
                        self.is_reusable &= !parser.has_surplus();
                    }
                }
                Stage::UntilClose => sink(mem::take(&mut bytes)),
                Stage::Ended => {
                    self.is_reusable = false;
                    break;
                }
            }
        }
        Ok(())
    }

    /// Takes a clean close of the connection.
    pub fn hang_up(&mut self) -> Result<(), Failure> {
        self.is_reusable = false;
        if let Stage::Chunked { parser, .. } = &mut self.stage
            && parser.is_past_last_chunk()
        {
            self.stage = Stage::Ended;
        }
        let when = match &self.stage {
            Stage::UntilClose | Stage::Ended => {
                self.stage = Stage::Ended;
                return Ok(());
            }
            Stage::Head(heads) if heads.bytes == 0 => "without a reply",
            Stage::Head(_) => "before the end of the reply's head",
            _ => "before the end of the body",
        };
        Err(Failure::new(Kind::Broken, format!("the server hung up {when}")))
    }

    fn begin_body(&mut self, head: Head, parser: Parser) {
        self.stage = match head.framing {
            Framing::Length(0) => Stage::Ended,
            Framing::Length(left) => Stage::Length { left },
            Framing::Chunked => Stage::Chunked { parser: Box::new(parser), framing_bytes: 0 },
            Framing::UntilClose => Stage::UntilClose,
        };
        // MinIO closes after a 412 without saying so, and a write that met that close would be in doubt.
        self.is_reusable = head.keeps_alive && head.status != 412;
        self.head = Some(head);
    }
}

/// Finds where each head ends, and skips the interim ones.
struct Heads {
    method: Method,
    current: Vec<u8>,
    bytes: usize,
    interim: usize,
}

impl Heads {
    /// Takes up to one line from `bytes`.
    fn feed(&mut self, bytes: &mut &[u8]) -> Result<Option<(Head, Parser)>, Failure> {
        let line_end = bytes.iter().position(|&byte| byte == b'\n').map_or(bytes.len(), |at| at + 1);
        let (line, rest) = bytes.split_at(line_end);
        *bytes = rest;
        let was_checked = self.current.len() > STATUS_LINE.len();
        self.current.extend_from_slice(line);
        self.bytes += line.len();
        if !was_checked && !may_be_status_line(&self.current) {
            return Err(Failure::new(Kind::NotHttp, "the reply is not HTTP"));
        }
        if self.bytes > MOST_HEAD_BYTES {
            return Err(Failure::new(Kind::Malformed, "the reply's head is too large"));
        }
        if !self.current.ends_with(b"\n\r\n") && !self.current.ends_with(b"\n\n") {
            return Ok(None);
        }
        let status = &self.current[STATUS_AT..STATUS_LINE.len()];
        if status == b"101" {
            return Err(Failure::new(Kind::Malformed, "the server switched to another protocol"));
        }
        if status[0] == b'1' {
            self.current.clear();
            self.interim += 1;
            if self.interim > MOST_INTERIM_REPLIES {
                return Err(Failure::new(Kind::Malformed, "there are too many interim replies"));
            }
            return Ok(None);
        }
        let lines = self.current.iter().filter(|&&byte| byte == b'\n').count();
        let mut parser = Parser::new(self.method.clone(), lines)?;
        let head = Head::new(parser.head(&self.current)?, &self.current, &self.method)?;
        Ok(Some((head, parser)))
    }
}

fn may_be_status_line(start: &[u8]) -> bool {
    let fits =
        |(byte, wanted): (&u8, &u8)| if *wanted == b'#' { byte.is_ascii_digit() } else { byte == wanted };
    start.iter().zip(STATUS_LINE).all(fits)
        && start.get(STATUS_AT) != Some(&b'0')
        && start.get(STATUS_LINE.len()).is_none_or(u8::is_ascii_whitespace)
}
