//! The module `warmfs._engine`. Beside a busy thread each release of the GIL costs 5 ms, so next to nothing does.

mod bodies;
mod buffers;
mod checksums;
mod exchange;
mod files;
mod headers;
mod memory;
mod pages;
mod port;
mod route;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::{Crc, Invalid};

impl From<Invalid> for PyErr {
    fn from(invalid: Invalid) -> Self {
        PyValueError::new_err(invalid.0)
    }
}

#[pymodule(gil_used = false)]
fn _engine(module: &Bound<PyModule>) -> PyResult<()> {
    // What is set up on first use is set up now, since a child forked in the middle of it would hang.
    for crc in Crc::ALL {
        crc.extend(0, &[0; 1024]);
    }
    headers::intern_common_names(module.py());

    module.add_class::<route::Route>()?;
    module.add_class::<exchange::Exchange>()?;
    module.add_class::<port::Port>()?;
    module.add_class::<memory::Memory>()?;
    module.add_class::<checksums::Digest>()?;
    module.add_class::<pages::PagesAhead>()?;
    module.add_function(wrap_pyfunction!(pages::read_pages, module)?)?;
    module.add_function(wrap_pyfunction!(pages::read_short, module)?)?;
    module.add_function(wrap_pyfunction!(files::sync_files, module)?)?;
    module.add_function(wrap_pyfunction!(checksums::crc, module)?)?;
    module.add_function(wrap_pyfunction!(checksums::join_crcs, module)?)
}
