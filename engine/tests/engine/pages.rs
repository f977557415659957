//! Files of the disk cache, written as `docs/disk-format.md` describes them.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;

use twox_hash::XxHash3_64;
use warmfs_engine::{Pages, PagesAhead, Span, Terms, read_short};

const PAGE: usize = 64 << 10;
const IDENTITY: [u8; 16] = *b"sixteen bytes ok";
const NOW: u64 = 1_700_000_000_123_456_789;

struct Block {
    path: PathBuf,
    start: usize,
    data: Vec<u8>,
    content: Vec<u8>,
    owner: u32,
}

impl Block {
    fn new(start: usize, length: usize) -> Self {
        let name = format!("{:032x}.block", fastrand::u128(..));
        let data: Vec<u8> = (0..length).map(|at| (at % 251) as u8).collect();
        let (mut content, seed) = (data.clone(), u64::from_le_bytes(*IDENTITY.first_chunk().unwrap()));
        for (index, page) in data.chunks(PAGE).enumerate() {
            content.extend(
                XxHash3_64::oneshot_with_seed(seed ^ (start + index * PAGE) as u64, page).to_be_bytes(),
            );
        }
        let fields = [&IDENTITY[..], &start.to_le_bytes(), &length.to_le_bytes()].concat();
        content.extend(&fields);
        content.extend(XxHash3_64::oneshot(&[&fields, name.as_bytes()].concat()).to_be_bytes());
        let path = std::env::temp_dir().join(name);
        fs::write(&path, &content).unwrap();
        Self { owner: fs::metadata(&path).unwrap().uid(), path, start, data, content }
    }

    fn terms(&self) -> Terms {
        Terms { owner: self.owner, fetched_since: 0.0, now: NOW }
    }

    fn pages(&self, start: usize) -> Pages {
        let files = vec![(self.path.with_extension("missing"), None), (self.path.clone(), None)];
        Pages { files, identity: IDENTITY, start: start as u64, terms: self.terms() }
    }

    fn read_all(&self) -> Option<Vec<u8>> {
        read(self.pages(self.start), self.data.len())
    }

    fn read_short(&self) -> Option<Vec<u8>> {
        read_short(&self.path, &IDENTITY, &self.terms())
    }

    fn used_at(&self) -> u64 {
        let status = fs::metadata(&self.path).unwrap();
        (status.atime() * 1_000_000_000 + status.atime_nsec()) as u64
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

fn read(pages: Pages, length: usize) -> Option<Vec<u8>> {
    let mut found = vec![0; length];
    // SAFETY: the vector outlives the read.
    pages.read(&unsafe { Span::new(found.as_mut_ptr(), length) }).map(|_| found)
}

#[test]
fn any_run_of_pages_is_served_and_counts_as_a_use() {
    let block = Block::new(16 * PAGE, 70 * PAGE + 5);
    for range in [0..PAGE, PAGE..7 * PAGE, 60 * PAGE..70 * PAGE + 5, 0..70 * PAGE + 5] {
        assert!(read(block.pages(block.start + range.start), range.len()).unwrap() == block.data[range]);
    }
    assert_eq!(block.used_at(), NOW);
}

#[test]
fn bytes_outside_the_file_or_across_its_pages_are_a_miss() {
    let block = Block::new(PAGE, 2 * PAGE);
    for (start, length) in [(0, PAGE), (2 * PAGE, 2 * PAGE), (3 * PAGE, 1), (PAGE + 1, PAGE), (PAGE, 10)] {
        assert!(read(block.pages(start), length).is_none(), "{start} {length}");
    }
}

#[test]
fn a_short_read_takes_only_a_first_page() {
    for length in [1, 4000, PAGE] {
        let block = Block::new(0, length);
        assert!(block.read_short().unwrap() == block.data);
        assert_eq!(block.used_at(), NOW);
    }
    assert!(Block::new(0, PAGE + 1).read_short().is_none());
    assert!(Block::new(PAGE, 10).read_short().is_none());
}

#[test]
fn every_flipped_byte_and_every_cut_is_a_miss() {
    let block = Block::new(0, 20);
    for at in 0..block.content.len() {
        let mut flipped = block.content.clone();
        flipped[at] ^= 1;
        for damaged in [&flipped[..], &block.content[..at], &block.content[at + 1..]] {
            fs::write(&block.path, damaged).unwrap();
            assert_eq!((block.read_all(), block.read_short()), (None, None), "{at}");
        }
    }
}

#[test]
fn another_version_owner_or_age_is_a_miss() {
    let block = Block::new(0, 20);
    for (identity, terms) in [
        (*b"sixteen bytes no", block.terms()),
        (IDENTITY, Terms { owner: block.owner + 1, ..block.terms() }),
        (IDENTITY, Terms { fetched_since: f64::MAX, ..block.terms() }),
    ] {
        assert!(read_short(&block.path, &identity, &terms).is_none());
        assert!(read(Pages { identity, terms, ..block.pages(0) }, 20).is_none());
    }
}

#[test]
fn a_file_under_another_name_or_behind_a_link_is_a_miss() {
    let (block, other) = (Block::new(0, 20), Block::new(0, 20));
    fs::rename(&block.path, &other.path).unwrap();
    symlink(&other.path, &block.path).unwrap();
    for each in [&block, &other] {
        assert_eq!((each.read_all(), each.read_short()), (None, None));
    }
}

#[test]
fn a_read_ahead_is_whole_whichever_thread_makes_it() {
    let block = Block::new(0, 5 * PAGE);
    for _ in 0..50 {
        let mut found = vec![0; block.data.len()];
        // SAFETY: the gate is drained before the vector is read or dropped.
        let ahead = PagesAhead::start(block.pages(0), unsafe { Span::new(found.as_mut_ptr(), found.len()) });
        ahead.run();
        ahead.close().drain();
        assert!(ahead.sums().is_some() && found == block.data);
    }
}
