//! Memory and files on loan from the caller, and the gate that ends the loan.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};
use std::{hint, ptr, slice};

use crate::lock;

/// The engine touches what it has borrowed only while it holds a `Pass`.
#[derive(Default)]
pub struct Gate {
    is_shut: AtomicBool,
    inside: Mutex<()>,
}

pub(crate) struct Pass<'a> {
    _inside: MutexGuard<'a, ()>,
}

impl Gate {
    pub(crate) fn enter(&self) -> Option<Pass<'_>> {
        let inside = lock(&self.inside);
        (!self.is_shut()).then_some(Pass { _inside: inside })
    }

    pub(crate) fn shut(&self) {
        self.is_shut.store(true, Ordering::SeqCst);
    }

    pub(crate) fn is_shut(&self) -> bool {
        self.is_shut.load(Ordering::SeqCst)
    }

    /// Spins for the last pass of a shut gate, and tells whether it came back in time.
    pub fn drains_within(&self, patience: Duration) -> bool {
        let mut began = None;
        while matches!(self.inside.try_lock(), Err(TryLockError::WouldBlock)) {
            if began.get_or_insert_with(Instant::now).elapsed() > patience {
                return false;
            }
            hint::spin_loop();
        }
        true
    }

    /// Blocks until the last pass of a shut gate has come back.
    pub fn drain(&self) {
        drop(lock(&self.inside));
    }
}

/// Borrowed memory.
pub struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: `Span::new` asks for memory that any thread may use, and every access needs a pass.
unsafe impl Send for Span {}

impl Span {
    /// # Safety
    ///
    /// The memory must stay valid for any thread to read, and to write if the span becomes a target, until
    /// the gate of whatever is given the span is shut and drained, or that has said it is done with it.
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start: if len == 0 { ptr::dangling_mut() } else { start }, len }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn bytes<'a>(&'a self, _pass: &'a Pass) -> &'a [u8] {
        // SAFETY: the gate cannot drain while the pass lives, so the memory is valid. If its owner changes
        // it meanwhile the bytes are wrong, as with any system call, but they never steer an access.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }

    /// Fills that range from a file and returns it, unless the read fails or falls short.
    pub(crate) fn fill<'a>(
        &'a self,
        range: Range<usize>,
        file: &File,
        at: u64,
        _pass: &'a Pass,
    ) -> Option<&'a [u8]> {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range was just checked, and the pass keeps the memory valid. It may be uninitialized, so
        // a reference is made only once the system has written all of it.
        unsafe {
            let start = self.start.add(range.start);
            let count = libc::pread(file.as_raw_fd(), start.cast(), range.len(), at.try_into().ok()?);
            (count == range.len() as isize).then(|| slice::from_raw_parts(start, range.len()))
        }
    }

    pub(crate) fn write(&self, offset: usize, data: &[u8], _pass: &Pass) {
        assert!(offset <= self.len && data.len() <= self.len - offset);
        // SAFETY: the range was just checked, the pass keeps the memory valid, and `data` lies in one of
        // the engine's own buffers. No reference is made, so targets may overlap each other.
        unsafe { ptr::copy_nonoverlapping(data.as_ptr(), self.start.add(offset), data.len()) }
    }
}
