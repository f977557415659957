//! Brings many small files to the disk in one call, so that no thread wants the GIL for each of them.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::{io, thread};

use pyo3::prelude::*;

/// A disk serves the flushes that wait at the same time as one. Each thread takes one descriptor.
const MOST_THREADS: usize = 12;
const LEAST_SHARE: usize = 8;

/// Calls `fsync` on each file, and gives the number of its error, or 0.
#[pyfunction]
pub fn sync_files(py: Python, paths: Vec<PathBuf>) -> Vec<i32> {
    py.detach(|| {
        thread::scope(|scope| {
            let mut shares = paths.chunks(paths.len().div_ceil(MOST_THREADS).max(LEAST_SHARE));
            let own = shares.next().unwrap_or_default();
            let start = |share| (share, thread::Builder::new().spawn_scoped(scope, move || sync(share)));
            let others: Vec<_> = shares.map(start).collect();
            let mut errors = sync(own);
            for (share, thread) in others {
                // The system may have refused the thread.
                errors
                    .extend(thread.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(|| sync(share)));
            }
            errors
        })
    })
}

fn sync(paths: &[PathBuf]) -> Vec<i32> {
    #[cfg(target_os = "linux")]
    for file in paths.iter().flat_map(|path| open(path)) {
        // SAFETY: the call touches no memory, and the file is open.
        unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
    }
    let number = |error: io::Error| error.raw_os_error().unwrap_or(libc::EIO);
    paths.iter().map(|path| open(path).and_then(fsync).map_or_else(number, |()| 0)).collect()
}

fn open(path: &Path) -> io::Result<File> {
    File::options().write(true).open(path)
}

/// As Python's. On a Mac, `File::sync_all` is another call, and far slower.
fn fsync(file: File) -> io::Result<()> {
    // SAFETY: the call touches no memory, and the file is open.
    while unsafe { libc::fsync(file.as_raw_fd()) } != 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(())
}
