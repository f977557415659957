//! Pages of the disk cache as `bytes`, which are filled in place without the GIL.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::null;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::buffers::drain;
use crate::{Pages, ProcessLocal, Span};

type Files = Vec<(PathBuf, Option<PathBuf>)>;
/// The owner, the earliest time of fetching, and the time of this use.
type Terms = (u32, f64, u64);
/// The bytes, and their checksums.
type Hit<'py> = Option<(Bound<'py, PyBytes>, Bound<'py, PyBytes>)>;

fn terms_of((owner, fetched_since, now): Terms) -> crate::Terms {
    crate::Terms { owner, fetched_since, now }
}

fn pages(files: Files, identity: &[u8], start: u64, terms: Terms) -> PyResult<Pages> {
    Ok(Pages { files, identity: identity.try_into()?, start, terms: terms_of(terms) })
}

/// # Safety
///
/// The bytes must be kept for as long as `Span::new` asks, and shown to nobody until the span has been filled.
unsafe fn unfilled(py: Python<'_>, size: u32) -> PyResult<(Bound<'_, PyBytes>, Span)> {
    // SAFETY: without a source, Python makes a new `bytes` of that size for its caller to fill.
    unsafe {
        let bytes = Bound::from_owned_ptr_or_err(py, ffi::PyBytes_FromStringAndSize(null(), size as isize))?;
        let span = Span::new(ffi::PyBytes_AsString(bytes.as_ptr()).cast(), size as usize);
        Ok((bytes.cast_into_unchecked(), span))
    }
}

#[pyfunction]
pub fn read_pages<'py>(
    py: Python<'py>,
    files: Files,
    identity: &[u8],
    start: u64,
    size: u32,
    terms: Terms,
) -> PyResult<Hit<'py>> {
    let pages = pages(files, identity, start, terms)?;
    // SAFETY: the bytes outlive the read, and are returned only after a hit.
    let (bytes, span) = unsafe { unfilled(py, size)? };
    Ok(py.detach(move || pages.read(&span)).map(|sums| (bytes, PyBytes::new(py, &sums))))
}

#[pyfunction]
pub fn read_short<'py>(
    py: Python<'py>,
    path: &[u8],
    identity: &[u8],
    terms: Terms,
) -> PyResult<Option<Bound<'py, PyBytes>>> {
    let (path, identity) = (Path::new(OsStr::from_bytes(path)), identity.try_into()?);
    Ok(py.detach(|| crate::read_short(path, identity, &terms_of(terms))).map(|data| PyBytes::new(py, &data)))
}

/// `read_pages` on the engine's threads.
#[pyclass(frozen, module = "warmfs._engine")]
pub struct PagesAhead {
    core: ProcessLocal<crate::PagesAhead>,
    bytes: Py<PyBytes>,
}

#[pymethods]
impl PagesAhead {
    #[new]
    fn new(py: Python, files: Files, identity: &[u8], start: u64, size: u32, terms: Terms) -> PyResult<Self> {
        let pages = pages(files, identity, start, terms)?;
        // SAFETY: dropping `core` drains its gate before the bytes go, and they are returned only after a hit.
        let (bytes, span) = unsafe { unfilled(py, size)? };
        Ok(Self { core: ProcessLocal::new(crate::PagesAhead::start(pages, span)), bytes: bytes.unbind() })
    }

    fn is_hit(&self) -> bool {
        self.core.get().is_some_and(|core| core.sums().is_some())
    }

    fn run(&self, py: Python) {
        if let Some(core) = self.core.get().filter(|core| core.is_waiting()) {
            py.detach(|| core.run());
        }
    }

    fn result<'py>(&self, py: Python<'py>) -> Hit<'py> {
        self.run(py);
        let core = self.core.get()?;
        drain(py, core.close());
        core.sums().map(|sums| (self.bytes.bind(py).clone(), PyBytes::new(py, &sums)))
    }
}

impl Drop for PagesAhead {
    fn drop(&mut self) {
        if let Some(core) = self.core.get() {
            // Only the Python object owns this, so the thread is attached already.
            Python::try_attach(|py| drain(py, core.close()));
        }
    }
}
