//! The modules that a guest needs, in the order that loads them.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use cofferdam_wire::{Failure, Result, Step};
use object::LittleEndian;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, SectionHeader};

use crate::compression::MIB;
use crate::{Cpio, compression};

pub const BUILT_IN_LIST: &str = "modules.builtin";
pub const LIST_LIMIT: u64 = MIB;
pub const ENTRY_LIMIT: usize = 100_000;
const SIZE_LIMIT: u64 = 128 * MIB;
/// Two digits number the modules.
const COUNT_LIMIT: usize = 100;

const NEEDED: [&str; 6] =
    ["virtio_mmio", "virtio_blk", "virtio_console", "ext4", "overlay", "vmw_vsock_virtio_transport"];
const OPTIONAL: [&str; 1] = ["virtio_rng"];
/// What Docker and Podman use for their own networks within a guest, as far as the kernel has them.
const NESTED: &str = "veth bridge br_netfilter tun nf_conntrack nf_conntrack_netlink nf_nat nf_tables nft_compat nft_chain_nat \
    nft_ct nft_nat nft_masq nft_fib_ipv4 ip_tables iptable_filter iptable_nat iptable_raw ip_set xt_set xt_nat xt_MASQUERADE \
    xt_addrtype xt_conntrack xt_tcpudp xt_comment xt_mark xt_multiport ipt_REJECT";
/// The provider of the soft dependency `crc32c` that works on every CPU.
const CRC32C: &str = "crc32c_generic";

/// What one kernel has, by module name.
#[derive(Default)]
pub struct Modules {
    pub built_in: HashSet<String>,
    pub files: HashMap<String, PathBuf>,
}

/// The name of the module in a file, with `_` for `-` as the kernel spells it.
pub fn name_of(path: &Path) -> Option<String> {
    let (name, suffix) = path.file_name()?.to_str()?.split_once(".ko")?;
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    (is_plain && (1..64).contains(&name.len()) && ["", ".gz", ".xz", ".zst"].contains(&suffix))
        .then(|| name.replace('-', "_"))
}

impl Modules {
    /// Surveys a directory such as `/lib/modules/VERSION`. It follows no link to another directory.
    pub fn in_directory(directory: &Path) -> io::Result<Self> {
        let mut modules = Self::default();
        modules.note_built_in(&compression::read_file(&directory.join(BUILT_IN_LIST), LIST_LIMIT)?);
        let (mut pending, mut seen) = (vec![directory.to_owned()], 0);
        while let Some(directory) = pending.pop() {
            for entry in fs::read_dir(directory)? {
                let entry = entry?;
                seen += 1;
                if seen > ENTRY_LIMIT {
                    return Err(io::Error::other(format!("it has over {ENTRY_LIMIT} files")));
                }
                if entry.file_type()?.is_dir() {
                    pending.push(entry.path());
                } else if let Some(name) = name_of(&entry.path()) {
                    // As with depmod, `updates/` wins over `kernel/`.
                    let chosen = modules.files.entry(name).or_default();
                    *chosen = entry.path().max(std::mem::take(chosen));
                }
            }
        }
        Ok(modules)
    }

    pub fn note_built_in(&mut self, list: &[u8]) {
        self.built_in.extend(String::from_utf8_lossy(list).lines().filter_map(|line| name_of(line.as_ref())));
    }

    fn has(&self, name: &str) -> bool {
        self.built_in.contains(name) || self.files.contains_key(name)
    }

    /// The modules that every guest loads, and those that one with `--nested` loads after them.
    pub fn initramfs(&self, version: &str) -> Result<[Vec<u8>; 2]> {
        let missing: Vec<_> = NEEDED.into_iter().filter(|name| !self.has(name)).collect();
        if !missing.is_empty() {
            return Err(lacks(version, &missing.join(", ")));
        }
        let mut order =
            LoadOrder { modules: self, version, pending: Vec::new(), loaded: Vec::new(), size: 0 };
        // A built-in ext4 has no file to name its soft dependency.
        if self.built_in.contains("ext4") && self.has(CRC32C) {
            order.add(CRC32C)?;
        }
        for name in NEEDED.into_iter().chain(OPTIONAL).filter(|name| self.has(name)) {
            order.add(name)?;
        }
        let (usual, count) = (order.archive(0).step("build the initramfs")?, order.loaded.len());
        for name in NESTED.split_whitespace().filter(|name| self.has(name)) {
            order.add(name)?;
        }
        Ok([usual, order.archive(count).step("build the initramfs")?])
    }
}

fn lacks(version: &str, what: &str) -> Failure {
    Failure::new(format_args!("use the kernel {version}"), format_args!("it lacks {what}"))
        .remedy("a distribution's cloud kernel has all that a guest needs")
}

struct LoadOrder<'a> {
    modules: &'a Modules,
    version: &'a str,
    /// The modules that wait for their dependencies, outermost first.
    pending: Vec<String>,
    loaded: Vec<(String, Vec<u8>)>,
    size: u64,
}

impl LoadOrder<'_> {
    fn add(&mut self, name: &str) -> Result<()> {
        if self.modules.built_in.contains(name) || self.loaded.iter().any(|(loaded, _)| loaded == name) {
            return Ok(());
        }
        let Some(path) = self.modules.files.get(name) else {
            let user = self.pending.last().map_or("a guest", String::as_str);
            return Err(lacks(self.version, &format!("{name}, which {user} needs")));
        };
        let step = format!("read the module {name}");
        if self.pending.iter().any(|pending| pending == name) {
            return Err(Failure::new(step, "it depends on itself"));
        }
        if self.pending.len() + self.loaded.len() >= COUNT_LIMIT {
            return Err(Failure::new(step, format_args!("a guest would need over {COUNT_LIMIT} modules")));
        }
        let packed = compression::read_file(path, SIZE_LIMIT).step(&step)?;
        let content = compression::decompress(&packed, SIZE_LIMIT).step(&step)?;
        drop(packed);
        self.size += content.len() as u64;
        if self.size > SIZE_LIMIT {
            return Err(Failure::new("build the initramfs", compression::over(SIZE_LIMIT)));
        }
        let information = modinfo(&content).ok_or("it is truncated or damaged").step(&step)?;
        let built_for = values(information, "vermagic=").find_map(|magic| magic.split(' ').next());
        if built_for != Some(self.version) {
            let cause = format!("it is for {}, not {}", built_for.unwrap_or("no kernel"), self.version);
            return Err(Failure::new(step, cause).remedy("pass the kernel's own modules with --modules"));
        }
        self.pending.push(name.into());
        for dependency in values(information, "depends=").flat_map(|list| list.split_terminator(',')) {
            self.add(&dependency.replace('-', "_"))?;
        }
        if values(information, "softdep=").any(|list| list.contains("crc32c"))
            && (name == "ext4" || self.modules.has(CRC32C))
        {
            self.add(CRC32C)?;
        }
        self.pending.pop();
        self.loaded.push((name.into(), content));
        Ok(())
    }

    fn archive(&self, first: usize) -> io::Result<Vec<u8>> {
        let mut archive = Cpio::new(Vec::new());
        archive.directory("modules")?;
        for (index, (name, content)) in self.loaded.iter().enumerate().skip(first) {
            archive.file(&format!("modules/{index:02}-{name}.ko"), 0o644, content)?;
        }
        archive.finish()
    }
}

fn modinfo(module: &[u8]) -> Option<&[u8]> {
    let sections = FileHeader64::<LittleEndian>::parse(module).ok()?.sections(LittleEndian, module).ok()?;
    sections.section_by_name(LittleEndian, b".modinfo")?.1.data(LittleEndian, module).ok()
}

fn values<'a>(information: &'a [u8], key: &'a str) -> impl Iterator<Item = &'a str> {
    information.split(|byte| *byte == 0).filter_map(move |pair| str::from_utf8(pair).ok()?.strip_prefix(key))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An ELF file whose one section is both its modinfo and its table of section names.
    fn module(information: &str) -> Vec<u8> {
        let section = format!("\0.modinfo\0{information}\0vermagic=6.1 SMP\0");
        let mut file = vec![0; 192];
        file[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
        let size = u8::try_from(section.len()).unwrap();
        for (offset, value) in
            [(40, 64), (58, 64), (60, 2), (62, 1), (128, 1), (132, 3), (152, 192), (160, size)]
        {
            file[offset] = value;
        }
        [file, section.into_bytes()].concat()
    }

    /// The initramfs's files, for a kernel that has the rest of what is needed built in.
    fn order(files: &[(&str, &str)]) -> Result<String> {
        let directory = tempfile::tempdir().unwrap();
        let built_in = NEEDED.into_iter().filter(|name| files.iter().all(|(file, _)| file != name));
        let list: Vec<_> = built_in.map(|name| format!("kernel/{name}.ko")).collect();
        fs::write(directory.path().join(BUILT_IN_LIST), list.join("\n")).unwrap();
        for (name, information) in files {
            fs::write(directory.path().join(format!("{name}.ko")), module(information)).unwrap();
        }
        let [archive, _] = Modules::in_directory(directory.path()).unwrap().initramfs("6.1")?;
        let text = String::from_utf8_lossy(&archive);
        Ok(text
            .split("modules/")
            .skip(1)
            .filter_map(|rest| rest.split(".ko").next())
            .collect::<Vec<_>>()
            .join(" "))
    }

    #[test]
    fn dependencies_come_first_and_once() {
        let files = [
            ("ext4", "depends=jbd2,crc-16\0softdep=pre: crypto-crc32c"),
            ("jbd2", "depends=crc-16"),
            ("crc-16", "depends="),
            ("crc32c_generic", ""),
            ("virtio_net", ""),
        ];
        assert_eq!(order(&files).unwrap(), "00-crc_16 01-jbd2 02-crc32c_generic 03-ext4");
        assert_eq!(
            order(&[("crc32c_generic", ""), ("virtio-rng", "")]).unwrap(),
            "00-crc32c_generic 01-virtio_rng"
        );
        assert_eq!(order(&[]).unwrap(), "");
    }

    #[test]
    fn modules_that_could_not_load_are_refused() {
        let error = |files: &[_]| order(files).unwrap_err().to_string();
        assert!(error(&[("ext4", "depends=jbd2")]).contains("lacks jbd2, which ext4 needs"));
        assert!(error(&[("ext4", "softdep=pre: crc32c")]).contains("lacks crc32c_generic"));
        assert!(error(&[("ext4", "depends=jbd2"), ("jbd2", "depends=ext4")]).contains("depends on itself"));
        assert!(error(&[("ext4", "vermagic=6.12 SMP")]).contains("it is for 6.12, not 6.1"));
    }
}
