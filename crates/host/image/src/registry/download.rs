//! Downloads layers to the store, side by side. One that another image has is not fetched again, and one that was cut short goes on.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::sync::Mutex;

use cofferdam_wire::{Failure, Result, Step};

use super::client::Registry;
use crate::digest::Measured;
use crate::manifest::{Descriptor, MAX_LAYERS};
use crate::{Options, Progress, Store, invalid};

const THREADS: usize = 4;
/// How often in a row a download may break off and have brought nothing.
const MAX_STALLS: u32 = 4;

pub(super) fn layers(
    store: &Store,
    registry: &Registry<'_>,
    all: &[Descriptor],
    options: Options<'_>,
) -> Result<()> {
    let bytes = all.iter().fold(0, |bytes: u64, layer| bytes.saturating_add(layer.size));
    if bytes > options.limits.bytes || all.len() > MAX_LAYERS {
        let cause = format!("it has {} layers of {bytes} bytes, which is over the limits", all.len());
        return Err(Failure::new("download the image", cause).remedy("raise --max-size"));
    }
    options.progress.begin("downloading", Some(bytes));
    let queue = Mutex::new(all.iter().enumerate());
    let work = || {
        while let Some((index, layer)) = queue.lock().ok().and_then(|mut queue| queue.next()) {
            let fetched = fetch(store, registry, layer, options.progress);
            // After a failure no other is begun.
            if fetched.is_err() {
                queue.lock().into_iter().for_each(|mut queue| queue.by_ref().for_each(drop));
            }
            fetched.step(format_args!("download layer {} of {}", index + 1, all.len()))?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            (1..THREADS).flat_map(|_| std::thread::Builder::new().spawn_scoped(scope, work)).collect();
        threads.into_iter().fold(work(), |so_far, thread| so_far.and(thread.join().unwrap_or(Ok(()))))
    })
}

fn fetch(
    store: &Store,
    registry: &Registry<'_>,
    layer: &Descriptor,
    progress: &dyn Progress,
) -> io::Result<()> {
    let mut file =
        File::options().read(true).append(true).create(true).open(store.layer_path(&layer.digest))?;
    // Another pull may be fetching the same layer.
    file.lock()?;
    let had = file.metadata()?.len();
    progress.advance(had.min(layer.size));
    let attempt = |file: &mut File| {
        complete(file, registry, layer, progress)?;
        file.rewind()?;
        let mut content = Measured::new(&*file, u64::MAX);
        io::copy(&mut content, &mut io::sink())?;
        let checked = content.digest().expect(&layer.digest);
        io::Result::Ok(checked.inspect_err(|_| drop(file.set_len(0))))
    };
    match attempt(&mut file)? {
        // What was there before may have been at fault.
        Err(_) if had > 0 => attempt(&mut file)?,
        checked => checked,
    }
}

fn complete(
    file: &mut File,
    registry: &Registry<'_>,
    layer: &Descriptor,
    progress: &dyn Progress,
) -> io::Result<()> {
    let (mut stalls, mut buffer) = (0, vec![0; 128 << 10]);
    while let start @ 0.. = file.metadata()?.len()
        && start < layer.size
    {
        let (offset, body) = registry.blob_from(&layer.digest, start)?;
        file.set_len(offset)?;
        let mut body = body.take(layer.size - offset);
        let cause = loop {
            match body.read(&mut buffer) {
                Ok(0) => break format!("its size is not {} bytes, as listed", layer.size),
                Ok(count) => file.write_all(&buffer[..count]).map(|()| progress.advance(count as u64))?,
                Err(error) => break error.to_string(),
            }
        };
        stalls = if file.metadata()?.len() > start { 0 } else { stalls + 1 };
        if stalls == MAX_STALLS {
            return Err(invalid(format!("{cause}; pull again, to go on from there")));
        }
    }
    Ok(())
}
