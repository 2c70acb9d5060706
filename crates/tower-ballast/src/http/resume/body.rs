//! The body that joins the pieces of one version.

use std::io;
use std::pin::Pin;
use std::task::{self, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use http::Request;
use http::Response;
use http_body::{Frame, SizeHint};
use tokio::time::{Instant, sleep, timeout_at};

use super::content::{Content, Piece};
use super::download::{Download, Reply};
use crate::engine::Headway;
use crate::event::EventKind;
use crate::http::{Body, labels, transport};
use crate::outcome::{CallId, Error, Report};

/// A piece has made real headway if it brought this many bytes, or this part of the content, or any
/// bytes over this long. So free resumes are few, or slow, or worth their cost.
const REAL_BYTES: u64 = 1 << 20;
const REAL_PART: u64 = 100;
const REAL_TIME: Duration = Duration::from_secs(1);

/// Gives `response` a body that resumes, if its head allows that. Only then is `download` made.
pub(in crate::http) fn watch(
    response: &mut Response<Body>,
    download: impl FnOnce() -> Option<Download>,
) {
    if response.body().is_streaming()
        && let Some(content) = Content::of(response)
        && let Some(download) = download()
    {
        let (attempts, body) = (attempts(response), std::mem::take(response.body_mut()));
        *response.body_mut() = Body::new(Resuming::new(download, content, body, attempts));
    }
}

fn attempts(response: &Response<Body>) -> u32 {
    response.extensions().get().map_or(1, Report::attempts)
}

struct Resuming {
    download: Download,
    /// What the reader was promised.
    content: Content,
    delivered: u64,
    /// The body of the latest response.
    body: Body,
    piece: Piece,
    /// What had been delivered at the last cut.
    last_cut: Option<u64>,
    /// The attempts that count against `retry.max_attempts`.
    spent: u32,
    /// The pieces in a row that brought only a few bytes.
    trickles: u32,
    piece_began: Instant,
    resume: Option<Resume>,
}

/// A request for the rest, under way.
struct Resume {
    reply: Reply,
    /// What the reader gets if the rest does not come.
    cut: Error,
}

impl Resuming {
    fn new(download: Download, content: Content, body: Body, spent: u32) -> Self {
        Self {
            download,
            piece: Piece {
                overlap: 0,
                left: content.len(),
            },
            content,
            delivered: 0,
            body,
            last_cut: None,
            spent,
            trickles: 0,
            piece_began: Instant::now(),
            resume: None,
        }
    }

    fn left(&self) -> u64 {
        self.content.len() - self.delivered
    }

    /// Takes account of a piece that was cut after it had brought `gained` bytes.
    fn headway(&mut self, gained: u64, now: Instant) -> Headway {
        if gained == 0 {
            let spent = self.spent;
            self.spent = spent.saturating_add(1);
            return Headway::None(spent);
        }
        if gained >= REAL_BYTES.min(self.content.len() / REAL_PART)
            || now - self.piece_began >= REAL_TIME
        {
            self.trickles = 0;
            return Headway::Real;
        }
        self.trickles = self.trickles.saturating_add(1);
        Headway::Trickle(self.trickles)
    }

    /// Tells the service's status that the download has failed for its reader.
    fn record_cut(&self, cut: &Error) {
        if let Some(recorder) = self.download.plan.events.recorder() {
            recorder.cut_call(&transport::classify(cut).unwrap_or_else(|| cut.failure().clone()));
        }
    }

    /// Asks for the rest, if the policy allows another request.
    fn ask(&mut self, cut: &Error) -> Option<Reply> {
        let (last_cut, now) = (self.last_cut.replace(self.delivered), Instant::now());
        let headway = self.headway(self.delivered - last_cut.unwrap_or(0), now);
        let download = &mut self.download;
        if matches!(headway, Headway::Real) || last_cut.is_none() {
            download.renew_deadline(now);
        }
        let mut request: Request<Body> = download.request.restore()?;
        self.content.ask_for_rest(&mut request, self.delivered)?;

        let failure = transport::classify(cut).unwrap_or_else(|| cut.failure().clone());
        let (node, deadline) = (labels::names(&request).node, download.context.deadline());

        let plan = &download.plan;
        let delay = plan.allow_resume(node, &failure, headway, deadline, now)?;

        let call = (download.send)(request)?;
        let delivered = self.delivered;
        let event = EventKind::Resuming { delivered, failure };
        download.context.enter(|| plan.events.emit(event));
        let reply = download.context.clone().scope(async move {
            if !delay.is_zero() {
                sleep(delay).await;
            }
            // The stack keeps the deadline too, but not while it waits to be ready.
            match deadline {
                Some(deadline) => timeout_at(deadline, call)
                    .await
                    .unwrap_or_else(|_| Err(Error::expired(CallId::NONE))),
                None => call.await,
            }
        });
        Some(Box::pin(reply))
    }

    /// Goes on with the reply to a resume, if it holds the next bytes of the same version.
    fn poll_resume(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        let Some(resume) = &mut self.resume else {
            return Poll::Ready(Ok(()));
        };
        let reply = ready!(resume.reply.as_mut().poll(cx));
        let Resume { cut, .. } = self.resume.take().expect("matched above");
        let response = match reply {
            Ok(response) => response,
            Err(error) => {
                tracing::debug!(code = error.failure().code(), "not resumed");
                return Poll::Ready(Err(cut));
            }
        };
        let Some(piece) = self.content.join(&response, self.delivered) else {
            let status = response.status().as_u16();
            tracing::debug!(status, "not resumed: the reply is not the rest of the body");
            // A reply that is a failure has been counted as one.
            if status < 400 {
                self.record_cut(&cut);
            }
            return Poll::Ready(Err(cut));
        };
        let retries = attempts(&response).saturating_sub(1);
        self.spent = self.spent.saturating_add(retries);
        self.piece = piece;
        self.body = response.into_body();
        self.piece_began = Instant::now();
        Poll::Ready(Ok(()))
    }

    /// The part of `data` that the reader lacks, and asked for.
    fn deliver(&mut self, mut data: Bytes) -> Result<Bytes, Error> {
        let goes_further = self.piece.left - self.piece.overlap > self.left();
        let left = self.piece.left.checked_sub(data.len() as u64);
        self.piece.left = left.ok_or_else(|| wrong_length(io::ErrorKind::InvalidData))?;
        let known = self.piece.overlap.min(data.len() as u64);
        data.advance(known as usize);
        self.piece.overlap -= known;
        data.truncate(self.left().min(data.len() as u64) as usize);
        self.delivered += data.len() as u64;
        if goes_further && self.left() == 0 {
            self.body = Body::empty();
        }
        Ok(data)
    }
}

fn wrong_length(kind: io::ErrorKind) -> Error {
    let cause = io::Error::new(kind, "the body does not have the length that its head gave");
    Error::wrap(cause.into(), CallId::NONE)
}

impl http_body::Body for Resuming {
    type Data = Bytes;
    type Error = Error;

    // The `Body` around this one never polls it again after an error.
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let this = self.get_mut();
        loop {
            ready!(this.poll_resume(cx))?;
            let mut read = || Pin::new(&mut this.body).poll_frame(cx);
            let frame = ready!(match this.download.plan.events.recorder() {
                Some(recorder) => recorder.while_resumable(read),
                None => read(),
            });
            let cut = match frame.map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(data))) => match this.deliver(data)? {
                    new if new.is_empty() => continue,
                    new => return Poll::Ready(Some(Ok(Frame::data(new)))),
                },
                Some(Ok(Err(trailers))) if this.last_cut.is_none() && this.left() == 0 => {
                    return Poll::Ready(Some(Ok(trailers)));
                }
                // These describe one piece, and not what the reader has.
                Some(Ok(Err(_trailers))) => continue,
                None if this.left() == 0 => return Poll::Ready(None),
                // A server may send less than was asked for, and HTTP/2 can end a stream early with no error.
                None => wrong_length(io::ErrorKind::UnexpectedEof),
                Some(Err(error)) => error,
            };
            let asked = (this.left() > 0).then(|| this.ask(&cut)).flatten();
            let Some(reply) = asked else {
                this.record_cut(&cut);
                return Poll::Ready(Some(Err(cut)));
            };
            this.resume = Some(Resume { reply, cut });
        }
    }

    fn is_end_stream(&self) -> bool {
        self.left() == 0 && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.left())
    }
}
