//! Moves bytes between sockets and the caller's buffers or files, and checksums them.
//!
//! The contract is `warmfs/transport/interface.py`. Only the module `python` knows of Python.

mod crc;
mod digest;
mod exchange;
mod failure;
mod gate;
mod http;
mod landing;
mod net;
mod pages;
mod port;
#[cfg(feature = "python")]
mod python;
mod route;
mod runtime;
mod transfer;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use crc::Crc;
pub use digest::{Algorithm, Digest};
pub use exchange::Exchange;
pub use failure::{Failure, Kind};
pub use gate::{Gate, Span};
pub use http::{Head, Invalid, RequestHead};
pub use landing::{Landing, Place, Target};
pub use pages::{Pages, PagesAhead, Terms, read_short};
pub use port::Port;
pub use route::{Proxy, Route, Server, Settings};
pub use runtime::ProcessLocal;

/// A panic is reported as its exchange's failure, and must not spread to whoever locks next.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
