//! One saved thing in the object store: an index, and its snapshot's parts in compressed chunks.
//!
//! Each object is named for its SHA-256. The SavedCopy has the index's, and the index has the chunks', so whoever can
//! write to the bucket can destroy a thing but not change it.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use cofferdam_api::hash;
use cofferdam_state::registry::Record;
use cofferdam_state::snapshot::{MANIFEST, Manifest};
use cofferdam_supervisor::Handle;
use cofferdam_wire::{Failure, Result, Step};
use rustix::fs::SeekFrom;
use serde::{Deserialize, Serialize};

use crate::bucket::Bucket;
use crate::published::Chunk;
use crate::records::{Build, Facts, Snapshot};

const VERSION: u32 = 1;
const CHUNK_BYTES: usize = 16 << 20;
const MAX_INDEX_BYTES: usize = 16 << 20;
/// A piece of this size that is all zeros stays a hole.
const HOLE_BYTES: usize = 16 << 10;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Item {
    Sandbox(Box<Facts>),
    Snapshot(Box<Snapshot>),
}

impl Item {
    pub fn build(&self) -> &Build {
        match self {
            Self::Sandbox(facts) => &facts.build,
            Self::Snapshot(snapshot) => &snapshot.build,
        }
    }

    /// The id of the sandbox in whose folder it is.
    pub fn folder(&self) -> &str {
        match self {
            Self::Sandbox(facts) => &facts.id,
            Self::Snapshot(snapshot) => &snapshot.sandbox,
        }
    }
}

/// The index. It is stored, so fields are only added.
#[derive(Serialize, Deserialize)]
pub(super) struct Bundle {
    version: u32,
    pub item: Item,
    pub record: Record,
    /// The snapshot's.
    pub name: String,
    pub manifest: Manifest,
    pub chunks: Vec<Chunk>,
}

fn put(bucket: &Bucket, prefix: &str, content: &[u8]) -> Result<String> {
    let sha256 = hash(content);
    bucket.put(&format!("{prefix}{sha256}"), content).map(|()| sha256)
}

fn get(bucket: &Bucket, prefix: &str, sha256: &str, max_bytes: usize) -> Result<Vec<u8>> {
    let is_hash = sha256.len() == 64 && sha256.bytes().all(|digit| digit.is_ascii_hexdigit());
    match is_hash.then(|| bucket.get(&format!("{prefix}{sha256}"), max_bytes)).transpose()? {
        Some(content) if hash(&content) == sha256 => Ok(content),
        _ => Err(Failure::new("read from the object store", "an object does not match its hash")
            .remedy("find out who else writes to the bucket")),
    }
}

fn upload_part(bucket: &Bucket, prefix: &str, part: &str, file: &File) -> Result<Vec<Chunk>> {
    let (step, mut chunks, mut offset) = ("read the snapshot", Vec::new(), 0);
    let bytes = file.metadata().step(step)?.len();
    loop {
        offset = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
            Err(rustix::io::Errno::NXIO) => return Ok(chunks),
            start => start.step(step)? / CHUNK_BYTES as u64 * CHUNK_BYTES as u64,
        };
        let mut content = vec![0; usize::try_from(bytes - offset).unwrap_or(CHUNK_BYTES).min(CHUNK_BYTES)];
        file.read_exact_at(&mut content, offset).step(step)?;
        chunks.push(Chunk {
            part: part.into(),
            offset,
            sha256: put(bucket, prefix, &lz4_flex::block::compress(&content))?,
        });
        offset += CHUNK_BYTES as u64;
    }
}

impl Bundle {
    /// Puts the snapshot's chunks in the store, unless they are `there` already.
    pub fn upload(
        bucket: &Bucket,
        prefix: &str,
        item: &Item,
        (handle, name): (&Handle, &str),
        there: Option<Vec<Chunk>>,
    ) -> Result<Self> {
        let (directory, step) = (handle.folder().snapshots().join(name), "read the snapshot");
        let (manifest, record) = (Manifest::read(&directory).step(step)?, handle.folder().read()?);
        // A resume may remove the snapshot meanwhile, and must not wait for this.
        let open = |part: &String| File::open(directory.join(part)).map(|file| (part.clone(), file));
        let files: Vec<_> = manifest.parts.keys().map(open).collect::<std::io::Result<_>>().step(step)?;
        let chunks = match there {
            Some(chunks) => chunks,
            None => files
                .iter()
                .map(|(part, file)| upload_part(bucket, prefix, part, file))
                .collect::<Result<Vec<_>>>()?
                .concat(),
        };
        let item = item.clone();
        Ok(Self { version: VERSION, item, record, name: name.into(), manifest, chunks })
    }

    /// Returns its hash.
    pub fn upload_index(&self, bucket: &Bucket, prefix: &str) -> Result<String> {
        put(bucket, prefix, &serde_json::to_vec(self).step("write the index")?)
    }

    pub fn download_index(bucket: &Bucket, prefix: &str, sha256: &str) -> Result<Self> {
        let step = "read the index";
        let value: serde_json::Value =
            serde_json::from_slice(&get(bucket, prefix, sha256, MAX_INDEX_BYTES)?).step(step)?;
        if value["version"] != VERSION {
            return Err(Failure::new(step, "a later release wrote it").remedy("upgrade this node"));
        }
        // The parser's own message may quote a tenant's variable.
        serde_json::from_value(value).map_err(|_| Failure::new(step, "it is not valid"))
    }

    /// Writes the snapshot into an empty directory. Its parts may have `max_bytes` together.
    pub fn download(&self, bucket: &Bucket, prefix: &str, directory: &Path, max_bytes: u64) -> Result<()> {
        let (step, parts) = ("write the snapshot", &self.manifest.parts);
        let bytes = parts.values().fold(0, |sum: u64, part| sum.saturating_add(part.bytes));
        let is_part = |name: &String| cofferdam_state::check_name(name).is_ok() && name != MANIFEST;
        let most_chunks = bytes / CHUNK_BYTES as u64 + parts.len() as u64;
        let chunks = || self.chunks.iter().filter(|chunk| parts.contains_key(&chunk.part));
        if bytes > max_bytes
            || parts.len() > 64
            || !parts.keys().all(is_part)
            || chunks().count() as u64 > most_chunks
        {
            return Err(Failure::new(step, "it is larger than its sandbox could make it, or is malformed"));
        }
        let create =
            |name: &str| File::options().write(true).create_new(true).mode(0o600).open(directory.join(name));
        let mut content = vec![0; CHUNK_BYTES];
        for (name, sum) in parts {
            let file = create(name).and_then(|file| file.set_len(sum.bytes).map(|()| file)).step(step)?;
            for Chunk { offset, sha256, .. } in chunks().filter(|chunk| chunk.part == *name) {
                let packed =
                    get(bucket, prefix, sha256, lz4_flex::block::get_maximum_output_size(CHUNK_BYTES))?;
                let length = lz4_flex::block::decompress_into(&packed, &mut content).step(step)?;
                if offset.saturating_add(length as u64) > sum.bytes {
                    return Err(Failure::new(step, "a chunk lies outside its part"));
                }
                for (piece, at) in content[..length].chunks(HOLE_BYTES).zip((*offset..).step_by(HOLE_BYTES)) {
                    if *piece != [0; HOLE_BYTES][..piece.len()] {
                        file.write_all_at(piece, at).step(step)?;
                    }
                }
            }
            file.sync_all().step(step)?;
        }
        let manifest = serde_json::to_vec(&self.manifest).step(step)?;
        create(MANIFEST)
            .and_then(|file| file.write_all_at(&manifest, 0).and_then(|()| file.sync_all()))
            .step(step)?;
        File::open(directory).and_then(|directory| directory.sync_all()).step(step)
    }
}
