//! A policy file. Each comment of the form `#? METHOD HOST[:PORT] PATH` is a request to decide.

#![no_main]

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::SystemTime;

use cofferdam_policy::{Destination, Egress, Entry, Host, LOOPBACK_NAME, Network, Policy};

fn assert_printable(text: &str) {
    assert!(!text.contains(|letter: char| letter.is_control() && letter != '\n'), "{text:?}");
}

/// The decision by a plain search of the lists, but for what a pinned address adds to `deny`.
fn is_allowed(network: &Network, destination: &Destination) -> bool {
    let hosts = match &destination.host {
        Host::Name(name) if name == LOOPBACK_NAME => {
            vec![Host::Address(Ipv4Addr::LOCALHOST.into()), Host::Address(Ipv6Addr::LOCALHOST.into())]
        }
        host => vec![host.clone()],
    };
    let covers = |entry: &Entry, without_port: bool| {
        let port = entry.hosts.to_string().rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
        entry.is_live(SystemTime::now())
            && hosts.iter().any(|host| entry.hosts.covers_host(host))
            && port.map_or(without_port, |port| port == destination.port)
    };
    network.allow.iter().any(|entry| covers(entry, matches!(destination.port, 80 | 443)))
        && !network.deny.iter().any(|entry| entry.requests.is_none() && covers(entry, true))
}

fn decide(network: &Network, egress: &Egress, destination: &Destination, method: &str, path: &str) {
    assert_eq!(Destination::parse(&destination.to_string(), 0).as_ref(), Ok(destination));
    let (decision, expected) = (egress.decide(destination), is_allowed(network, destination));
    let is_indirect = !network.resolve.is_empty() || destination.host.to_string() == LOOPBACK_NAME;
    assert!(decision.is_ok() == expected || expected && is_indirect, "{destination}: {decision:?}");
    if let Err(refusal) = decision {
        return assert_printable(&format!("{refusal} {}", refusal.remedy(destination).unwrap_or_default()));
    }
    assert!(egress.ports(&destination.host).is_ok_and(|ports| ports.contains(&destination.port)));
    if let Ok(sent) = egress.decide_request(destination, method, path)
        && egress.has_request_rules(destination)
    {
        assert!(!sent.split('/').any(|segment| segment == "." || segment == ".."), "{sent}");
        assert_eq!(egress.decide_request(destination, method, &sent).as_ref(), Ok(&sent));
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let policy = match Policy::parse(input) {
        Ok(policy) => policy,
        Err(error) => return assert_printable(&error.to_string()),
    };
    let (text, network) = (policy.to_toml().unwrap(), &policy.network);
    assert_eq!(Policy::parse(text.as_bytes()).as_ref(), Ok(&policy), "{text}");
    // The proxy gets its rules in this form.
    assert_eq!(serde_json::from_str::<Network>(&serde_json::to_string(network).unwrap()).unwrap(), *network);

    let egress = Egress::new(network);
    for entry in network.allow.iter().chain(&network.deny) {
        // A long domain has no name beneath it.
        if let Ok(destination) = Destination::parse(&entry.hosts.example().to_string(), 0) {
            decide(network, &egress, &destination, "GET", "/");
        }
    }
    for line in String::from_utf8_lossy(input).lines() {
        if let ["#?", method, authority, path] = line.split(' ').collect::<Vec<_>>()[..]
            && let Ok(destination) = Destination::parse(authority, 443)
        {
            decide(network, &egress, &destination, method, path);
        }
    }
});
