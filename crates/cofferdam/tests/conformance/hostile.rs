//! A mock in init's place breaks the channel's rules, against the real shim and supervisor.

use cofferdam_link::FromGuest;
use cofferdam_wire::init::{Call, Class, Ending, Event, Limit, Purpose};
use cofferdam_wire::job::JobEvent;

use crate::support::{Case, Finish, Ran, status_field};

crate::cases![
    oversized_malformed_and_unordered_messages_raise_an_alert[Container, RootCaller],
    endless_messages_leave_the_host_bounded[Container, UserCaller],
];

const MESSAGE: u8 = 0;
const DATA: u8 = 1;
const CREDIT: u8 = 2;
const MOST_KIB: u64 = 64 << 10;
const MOST_LOG_BYTES: usize = 8 << 20;

fn frame(kind: u8, stream: u32, count: usize, body: &[u8]) -> Vec<u8> {
    [&[kind][..], &stream.to_le_bytes(), &u32::try_from(count).unwrap().to_le_bytes(), body].concat()
}

fn message(message: FromGuest) -> Vec<u8> {
    let body = postcard::to_stdvec(&message).unwrap();
    frame(MESSAGE, 0, body.len(), &body)
}

fn event(event: Event) -> Vec<u8> {
    message(FromGuest::Event(event))
}

fn install(case: &Case) {
    case.write("../mock.c", include_str!("programs/hostile-init.c"));
    case.host(r#"mkdir ../bin; cc -w -DSCRIPT="\"/rootfs$PWD\"" -o ../bin/runsc ../mock.c"#).succeeds();
}

/// Also checks that no process of ours, and no log, has grown past its bound.
fn hear(case: &Case, flags: &str, ready: &[u8], once: &[u8], again: &[u8]) -> Ran {
    let booted = [event(Event::Parked), message(FromGuest::Awake)].concat();
    for (name, bytes) in [("booted", &booted[..]), ("ready", ready), ("once", once), ("again", again)] {
        std::fs::write(case.workspace.join(name), bytes).unwrap();
    }
    let mut command = case.command(&[], "sh");
    command.args([
        "-c",
        &format!("PATH=$PWD/../bin exec $CD run --isolation gvisor {flags} the-command > /dev/null"),
    ]);
    let child = command.spawn().unwrap();
    let ran = std::thread::spawn(|| child.finish());
    while !ran.is_finished() {
        for memory in case.processes().into_iter().filter_map(|pid| status_field(pid, "RssAnon")) {
            assert!(memory.trim_end_matches(" kB").parse::<u64>().unwrap() < MOST_KIB, "{memory}");
        }
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    assert!(case.order("log show --json").succeeds().out.len() < MOST_LOG_BYTES);
    ran.join().unwrap()
}

fn oversized_malformed_and_unordered_messages_raise_an_alert(case: &Case) {
    install(case);
    let (ready, end) = (event(Event::Ready), event(Event::Ended(Ending::Exited(7))));
    hear(case, "", &ready, &[frame(DATA, 1, 2, b"hi"), end.clone()].concat(), &[]).exits(7);
    assert_eq!(case.alerts(), [""; 0]);

    let connect = |stream| message(FromGuest::Connect(stream));
    let running = [
        frame(MESSAGE, 0, u32::MAX as usize, &[]),
        frame(DATA, 1, 1 << 20, &[]),
        frame(CREDIT, 1, u32::MAX as usize, &[]),
        event(Event::LookUp("a".repeat(20_000))),
        frame(9, 0, 0, &[]),
        frame(MESSAGE, 0, 3, &[0xff; 3]),
        frame(MESSAGE, 0, 0, &[]),
        ready.clone(),
        message(FromGuest::Awake),
        event(Event::Parked),
        event(Event::Touched(200)),
        event(Event::Stream(Purpose::Inbound(1))),
        event(Event::Job(1, JobEvent::Started { pid: 1 })),
        message(FromGuest::Started { job: 1, pid: 1, first: 100 }),
        connect(1),
        [connect(20), connect(20)].concat(),
    ];
    let too_early = [connect(20), event(Event::Suspended), end.clone()];
    let all = running.iter().map(|bad| (&ready, bad)).chain(too_early.iter().map(|bad| (bad, &end)));
    for (first, second) in all {
        let ran = hear(case, "--timeout 60s", first, second, &[]);
        assert!([122, 125].contains(&ran.status), "{first:?} {second:?}: {ran:#?}");
        assert_eq!(case.alerts(), ["high malformed-channel"], "{first:?} {second:?}");
    }
}

fn endless_messages_leave_the_host_bounded(case: &Case) {
    install(case);
    let chatter = [Event::Suspended, Event::LimitHit(Limit::Pids), Event::Unanswered(1), Event::Finishing];
    let chatter =
        [chatter.map(event).concat(), message(FromGuest::Alive), frame(DATA, 999, 1, b"x")].concat();
    let connections = (16..20_000).flat_map(|stream| message(FromGuest::Connect(stream))).collect();
    let floods = [
        (chatter.repeat(500), None),
        (event(Event::Touched(0)).repeat(5000), Some("decoy")),
        (
            event(Event::Refused(Call { number: 0, class: Class::Mount })).repeat(5000),
            Some("malformed-channel"),
        ),
        (event(Event::LookUp("a.test".into())).repeat(5000), Some("malformed-channel")),
        (connections, None),
        (frame(DATA, 0, 1000, &[0; 1000]).repeat(50), None),
    ];
    for (index, (flood, alert)) in floods.into_iter().enumerate() {
        // The last also reads nothing that the host sends.
        (index == 5).then(|| case.write("deaf", ""));
        let is_cut = alert == Some("malformed-channel");
        let ran = hear(
            case,
            if is_cut { "--timeout 60s" } else { "--timeout 3s" },
            &event(Event::Ready),
            &[],
            &flood,
        );
        assert_eq!(ran.status, if is_cut { 122 } else { 124 }, "flood {index}: {ran:#?}");
        assert!(is_cut || !case.read("sent").is_empty(), "flood {index} was not sent");
        assert!(case.alerts().concat().contains(alert.unwrap_or_default()), "flood {index}: {ran:#?}");
    }
}
