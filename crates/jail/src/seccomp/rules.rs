//! The text form of a filter, which `seccomp/workload.rules` describes.

use std::str::FromStr;

use syscalls::Sysno;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Allow,
    Fail(i32),
    Kill,
}

/// `argument & mask == value`, on the low 32 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Condition {
    pub argument: u32,
    pub mask: u32,
    pub value: u32,
}

#[derive(Debug)]
pub(super) struct Rule {
    pub action: Action,
    pub calls: Vec<Sysno>,
    pub conditions: Vec<Condition>,
}

#[derive(Debug)]
pub(super) struct Rules {
    pub default: Action,
    pub rules: Vec<Rule>,
}

impl Rules {
    /// Reads `sources` as one text.
    pub fn parse(sources: &[&str]) -> Result<Self, String> {
        let mut parsed = Self { default: Action::Kill, rules: Vec::new() };
        let lines = sources.iter().flat_map(|source| source.lines());
        for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
            parsed.add(line).ok_or_else(|| format!("`{line}` is not a rule"))?;
        }
        Ok(parsed)
    }

    fn add(&mut self, line: &str) -> Option<()> {
        let (head, conditions) = line.split_once(" if ").unwrap_or((line, ""));
        let (verb, names) = head.split_once(' ')?;
        if verb == "default" {
            self.default = action(names)?;
            return Some(());
        }
        // The rules use x86-64's names. Other architectures lack its older calls.
        let known = names.split(' ').map(|name| Sysno::from_str(name).ok());
        let calls =
            known.filter(|call| call.is_some() || cfg!(target_arch = "x86_64")).collect::<Option<_>>()?;
        let conditions = conditions.split_terminator(" and ").map(condition).collect::<Option<_>>()?;
        self.rules.push(Rule { action: action(verb)?, calls, conditions });
        Some(())
    }
}

fn action(word: &str) -> Option<Action> {
    match word {
        "allow" => Some(Action::Allow),
        "kill" => Some(Action::Kill),
        "EPERM" => Some(Action::Fail(libc::EPERM)),
        "ENOSYS" => Some(Action::Fail(libc::ENOSYS)),
        "ENOPROTOOPT" => Some(Action::Fail(libc::ENOPROTOOPT)),
        _ => None,
    }
}

fn condition(text: &str) -> Option<Condition> {
    let (left, value) = text.split_once(" == ")?;
    let (argument, mask) = left.split_once(" & ").unwrap_or((left, "0xffffffff"));
    let argument = argument.strip_prefix("arg")?.parse().ok().filter(|index| *index < 6)?;
    let number = |text: &str| text.split('|').try_fold(0, |all, name| Some(all | constant(name)?));
    Some(Condition { argument, mask: number(mask)?, value: number(value)? })
}

fn constant(name: &str) -> Option<u32> {
    macro_rules! from_libc {
        ($($constant:ident)*) => {
            match name {
                $(stringify!($constant) => u32::try_from(i128::from(libc::$constant)).ok(),)*
                _ => None,
            }
        };
    }
    match name {
        "0" => Some(0),
        "SOCK_TYPE" => Some(0xf),
        // Without CLONE_NEWTIME, whose bit is part of the exit signal in `clone`.
        "CLONE_NEW_ANY" => {
            let files = libc::CLONE_NEWNS | libc::CLONE_NEWCGROUP | libc::CLONE_NEWUTS | libc::CLONE_NEWIPC;
            u32::try_from(files | libc::CLONE_NEWUSER | libc::CLONE_NEWPID | libc::CLONE_NEWNET).ok()
        }
        _ if name.starts_with("0x") => u32::from_str_radix(&name[2..], 16).ok(),
        _ => from_libc!(
            AF_UNIX AF_INET AF_INET6 AF_NETLINK SOCK_STREAM SOCK_DGRAM IPPROTO_TCP IPPROTO_UDP NETLINK_ROUTE TCP_ULP
            TIOCSTI TIOCLINUX FIONREAD FIONBIO CLONE_NEWTIME CLONE_THREAD ADDR_NO_RANDOMIZE PR_SET_NAME PROT_EXEC
            PR_SET_PDEATHSIG S_ISUID S_ISGID O_CREAT O_TMPFILE
        ),
    }
}
