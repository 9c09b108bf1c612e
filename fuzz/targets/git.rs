//! The files of git's that a sandbox writes and the host reads: configuration, rules for ignoring, and the index.

#![no_main]

use std::fs;
use std::time::SystemTime;

use cofferdam_fuzz::Site;
use cofferdam_tree::{Form, Request, Review, Scope, Source};
use cofferdam_workspace::git_config::{Config, is_inert};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some(written) = Config::parse(input) {
        let mut host = Config::default();
        host.take_inert(&written, is_inert);
        let published = Config::parse(&host.to_bytes()).expect("the host's file must parse").settings();
        assert!(published.iter().all(|(key, values)| values.iter().all(|value| is_inert(key, value))));
    }

    let site = Site::fresh();
    let (top, layer) = (&site.inside, site.top.join("kept/layer"));
    for tree in [top, &layer] {
        fs::create_dir_all(tree.join("build")).unwrap();
        ["build/a", "build/b", "c.o"]
            .iter()
            .for_each(|name| fs::write(tree.join(name), tree.to_str().unwrap()).unwrap());
    }
    fs::create_dir(top.join(".git")).unwrap();
    fs::write(top.join(".gitignore"), [b"build/\n", input].concat()).unwrap();
    [".git/index", ".git/config"].iter().for_each(|name| fs::write(top.join(name), input).unwrap());
    let (since, (protect, release, fixed)) =
        (SystemTime::now() + std::time::Duration::from_secs(9), Default::default());
    let scope = Scope { top: top.clone(), since, protect, release, fixed, max_bytes: 1 << 20 };
    let (mut review, request) = (
        Review::open(&site.top.join("kept/review"), scope).unwrap(),
        Request { form: Form::Stat, ..Request::default() },
    );
    review.preview(Source::StoredLayer(&layer), &request, |diff| diff.write(&mut Vec::new())).unwrap();
    site.assert_contained();
});
