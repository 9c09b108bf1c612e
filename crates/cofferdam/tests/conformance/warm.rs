//! MicroVMs start from a cached snapshot of a boot.

use crate::support::Case;

crate::cases![the_cache_is_used_and_rebuilt_when_stale[Shell, Microvm]];

fn the_cache_is_used_and_rebuilt_when_stale(case: &Case) {
    let cache = "~/.local/state/cofferdam/warm";
    let stamp = || case.host(&format!("cat {cache}/*/manifest.json")).succeeds().out;
    let start = |flags: &str| {
        let out = case
            .sh(flags, "head -c 16 /dev/urandom | md5sum; cat /proc/sys/kernel/random/boot_id")
            .succeeds()
            .out;
        (case.records("sandbox.start")[0]["warm"] == true, out)
    };
    let (first, built) = (start(""), stamp());
    let second = start("");
    assert!(first.0 && second.0 && stamp() == built);
    assert!(first.1.lines().zip(second.1.lines()).all(|(one, other)| one != other), "{first:?} {second:?}");
    assert!(!start("--cold").0);

    // The trials share these files, so each is replaced and not edited.
    case.host(&format!(r#"sed -i 's/"secs_since_epoch":1/"secs_since_epoch":/' {cache}/*/manifest.json"#))
        .succeeds();
    assert!(start("").0 && stamp().contains(r#""secs_since_epoch":1"#) && stamp() != built);
    case.host("cp $CD ../new; mv ../new $CD").succeeds();
    assert!(start("").0 && stamp().matches("version").count() == 2);
}
