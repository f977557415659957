//! Checked pages of the disk cache, whose files `docs/disk-format.md` describes.
//!
//! Only a sound hit is served here. Whatever else happens is a miss, whose cause Python finds and reports.

use std::fs::{File, FileTimes};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use twox_hash::XxHash3_64;

use crate::gate::Pass;
use crate::runtime::Lane;
use crate::{Gate, Span, lock};

const PAGE: usize = 64 << 10;
/// So many bytes are checked while the processor's cache still has them.
const STEP: usize = 16 * PAGE;
const SUM: usize = 8;
const FIELDS: usize = 32;
const FOOTER: usize = FIELDS + SUM;
/// The trailer of the largest block.
const TAIL: usize = 64 * SUM + FOOTER;

/// A hit sets the access time itself, so the system need not do so first.
#[cfg(target_os = "linux")]
const NO_ATIME: i32 = libc::O_NOATIME;
#[cfg(not(target_os = "linux"))]
const NO_ATIME: i32 = 0;

/// Which files may be served, and when.
pub struct Terms {
    pub owner: u32,
    /// In seconds. A file that was fetched earlier has expired.
    pub fetched_since: f64,
    /// In nanoseconds. It becomes the file's time of last use.
    pub now: u64,
}

impl Terms {
    /// The file and its size.
    fn open(&self, path: &Path) -> Option<(File, u64)> {
        let file = open(path)?;
        let status = file.metadata().ok()?;
        let fetched = status.mtime() as f64 + status.mtime_nsec() as f64 * 1e-9;
        let is_served = status.is_file() && status.uid() == self.owner && fetched >= self.fetched_since;
        is_served.then_some((file, status.len()))
    }

    fn note_use(&self, file: &File) {
        let used = FileTimes::new().set_accessed(SystemTime::UNIX_EPOCH + Duration::from_nanos(self.now));
        let _ = file.set_times(used); // A disk that has turned read-only still serves.
    }
}

/// All the bytes of a file that holds one page from the start of its object, by a single read.
pub fn read_short(path: &Path, identity: &[u8; 16], terms: &Terms) -> Option<Vec<u8>> {
    let (file, size) = terms.open(path)?;
    let length = size.checked_sub((SUM + FOOTER) as u64).filter(|&length| length <= PAGE as u64)?;
    let mut content = vec![0; size as usize];
    file.read_exact_at(&mut content, 0).ok()?;
    let (page, trailer) = content.split_at(length as usize);
    let is_whole = extent_in(trailer, path, identity)? == (0, length);
    (is_whole && page_sum(identity, 0, page) == trailer[..SUM]).then_some(())?;
    terms.note_use(&file);
    content.truncate(length as usize);
    Some(content)
}

/// Some pages of one version of an object, and the files that may hold them.
pub struct Pages {
    /// Files that end in a trailer, each with the file of its bytes if that is another.
    pub files: Vec<(PathBuf, Option<PathBuf>)>,
    pub identity: [u8; 16],
    pub start: u64,
    pub terms: Terms,
}

impl Pages {
    /// Fills `target`, and returns the pages' checksums. After a miss, `target` holds anything.
    pub fn read(&self, target: &Span) -> Option<Vec<u8>> {
        self.read_with(target, &Gate::default().enter()?)
    }

    fn read_with(&self, target: &Span, pass: &Pass) -> Option<Vec<u8>> {
        self.files.iter().find_map(|(path, data_path)| {
            let (trailer, size) = self.terms.open(path)?;
            let (offset, sums) = self.sums_in(&trailer, size, path, target.len())?;
            let data = match data_path {
                Some(path) => Some(open(path)?),
                None => None,
            };
            for (step, step_sums) in sums.chunks(STEP / PAGE * SUM).enumerate() {
                let range = step * STEP..target.len().min((step + 1) * STEP);
                let (at, place) = (offset + range.start as u64, self.start + range.start as u64);
                let bytes = target.fill(range, data.as_ref().unwrap_or(&trailer), at, pass)?;
                for (index, (page, sum)) in bytes.chunks(PAGE).zip(step_sums.chunks(SUM)).enumerate() {
                    (page_sum(&self.identity, place + (index * PAGE) as u64, page) == sum).then_some(())?;
                }
            }
            [Some(trailer), data].iter().flatten().for_each(|file| self.terms.note_use(file));
            Some(sums)
        })
    }

    /// Where the pages lie in the file of the bytes, and their checksums.
    fn sums_in(&self, file: &File, size: u64, path: &Path, wanted: usize) -> Option<(u64, Vec<u8>)> {
        let (mut tail, tail_at) = ([0; TAIL], size.saturating_sub(TAIL as u64));
        let tail = &mut tail[..(size - tail_at) as usize];
        file.read_exact_at(tail, tail_at).ok()?;
        let (start, length) = extent_in(tail, path, &self.identity)?;

        let offset = self.start.checked_sub(start)?;
        (offset.checked_add(wanted as u64)? <= length).then_some(())?;
        let later_pages = length.div_ceil(PAGE as u64) - offset / PAGE as u64;
        let sums_at = size.checked_sub(later_pages * SUM as u64 + FOOTER as u64)?;
        let mut sums = vec![0; wanted.div_ceil(PAGE) * SUM];
        match sums_at.checked_sub(tail_at) {
            Some(at) => {
                let found = tail.get(at as usize..at as usize + sums.len())?;
                sums.copy_from_slice(found);
            }
            None => file.read_exact_at(&mut sums, sums_at).ok()?,
        }
        Some((offset, sums))
    }
}

/// The offset in the object and the length, if the file's `tail` ends in a sound footer of that identity.
fn extent_in(tail: &[u8], path: &Path, identity: &[u8; 16]) -> Option<(u64, u64)> {
    let (fields, sum) = tail.last_chunk::<FOOTER>()?.split_at(FIELDS);
    let is_sound = XxHash3_64::oneshot(&[fields, path.file_name()?.as_bytes()].concat()).to_be_bytes() == sum;
    (is_sound && fields[..16] == *identity).then(|| (number(&fields[16..24]), number(&fields[24..])))
}

fn page_sum(identity: &[u8; 16], start: u64, page: &[u8]) -> [u8; SUM] {
    XxHash3_64::oneshot_with_seed(number(&identity[..8]) ^ start, page).to_be_bytes()
}

/// Something else in a file's place must neither lead outside the folder nor block its reader.
fn open(path: &Path) -> Option<File> {
    File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK | NO_ATIME).open(path).ok()
}

fn number(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(bytes.try_into().expect("a number has eight bytes"))
}

/// A read that is made by the engine's threads, or by its caller if that comes first.
pub struct PagesAhead(Arc<Shared>);

struct Shared {
    gate: Gate,
    waiting: Mutex<Option<(Pages, Span)>>,
    sums: Mutex<Option<Vec<u8>>>,
}

impl PagesAhead {
    pub fn start(pages: Pages, target: Span) -> Self {
        let waiting = Mutex::new(Some((pages, target)));
        let shared = Arc::new(Shared { gate: Gate::default(), waiting, sums: Mutex::default() });
        if let Ok(runtime) = Lane::Disk.runtime() {
            let work = shared.clone();
            runtime.spawn(async move { work.run() });
        }
        Self(shared)
    }

    pub fn is_waiting(&self) -> bool {
        self.0.is_waiting()
    }

    /// Makes the read here, unless it has begun.
    pub fn run(&self) {
        self.0.run();
    }

    /// What `Pages::read` returns, once the read has ended.
    pub fn sums(&self) -> Option<Vec<u8>> {
        lock(&self.0.sums).clone()
    }

    /// The read no longer begins. The target is free once the gate has drained.
    pub fn close(&self) -> &Gate {
        self.0.gate.shut();
        &self.0.gate
    }
}

impl Shared {
    fn is_waiting(&self) -> bool {
        lock(&self.waiting).is_some()
    }

    fn run(&self) {
        // Entering would wait for a read that has begun.
        let Some(pass) = self.is_waiting().then(|| self.gate.enter()).flatten() else { return };
        let Some((pages, target)) = lock(&self.waiting).take() else { return };
        let sums = pages.read_with(&target, &pass);
        *lock(&self.sums) = sums;
    }
}

impl Drop for PagesAhead {
    fn drop(&mut self) {
        self.close().drain();
    }
}
