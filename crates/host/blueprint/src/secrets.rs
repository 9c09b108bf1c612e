//! Splits a policy's network into what only the proxy may have, and what the sandbox gets in its place.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use cofferdam_image::Image;
use cofferdam_jail::Entry;
use cofferdam_policy::{Network, Rule, Secret, UpstreamProxy};
use cofferdam_proxy::{Authority, Configuration, Mark, Substitution, Via};
use cofferdam_state::Marks;
use cofferdam_wire::{Failure, Result, Step, random_hex};

use crate::git::credentials::{self, Masks};
use crate::spec::Spec;
use crate::trust;

/// A shorter value would be found, and overwritten, in ordinary answers.
const MIN_SECRET_BYTES: usize = 4;

/// Nothing here is secret.
#[derive(Default)]
pub struct Inside {
    pub files: Vec<Entry>,
    /// These give way to the policy's own.
    pub variables: Vec<(&'static str, String)>,
    /// These do not.
    pub placeholders: Vec<(String, String)>,
}

/// Fills in the marks that are missing.
pub fn prepare(
    spec: &Spec,
    id: &str,
    image: Option<&Image>,
    marks: &mut Marks,
    repositories: &[std::path::PathBuf],
) -> Result<(Configuration, Inside, Masks)> {
    let network = &spec.policy.network;
    if marks.decoy.is_empty() {
        marks.decoy = random_hex(8)?;
    }
    let decoys = [marks.decoy.clone(), marks.decoy.to_ascii_uppercase()]
        .map(|text| Mark { name: "a decoy".into(), text });
    let mut configuration = Configuration {
        network: Network { upstream_proxy: None, ..network.clone() },
        allows_public_hosts: spec.allows_public_hosts,
        marks: decoys.into(),
        via: via(network)?,
        ..Configuration::default()
    };
    let mut inside = Inside::default();
    for secret @ Secret { name, host } in &network.secrets {
        // A name with several hosts has one placeholder.
        if inside.placeholders.iter().all(|(known, _)| known != name) {
            let text = marks.placeholders.entry(name.clone()).or_insert(random_hex(16)?).clone();
            inside.placeholders.push((name.clone(), format!("cofferdam_{text}")));
            configuration.marks.push(Mark { name: format!("the placeholder for {name}"), text });
        }
        let placeholder = inside
            .placeholders
            .iter()
            .filter(|(known, _)| known == name)
            .map(|(_, text)| text.as_str())
            .collect();
        configuration.substitutions.push(Substitution {
            name: name.clone(),
            host: host.clone(),
            placeholder,
            value: value_of(secret, spec)?,
        });
    }

    let mut count = 0;
    let masks = credentials::mask(repositories, |value, hosts| {
        count += 1;
        let name = format!("GIT_CREDENTIAL_{count}");
        let text = marks.placeholders.entry(name.clone()).or_insert(random_hex(16)?).clone();
        let placeholder = format!("cofferdam_{text}");
        configuration.marks.push(Mark { name: "the placeholder for git's credential".into(), text });
        for host in hosts.into_iter().filter(|_| value.len() >= MIN_SECRET_BYTES) {
            configuration.network.secrets.push(Secret { name: name.clone(), host: host.clone() });
            let (name, placeholder, value) = (name.clone(), placeholder.clone(), value.clone());
            configuration.substitutions.push(Substitution { name, host, placeholder, value });
        }
        Ok(placeholder)
    })?;

    // A company's proxy may answer for every host, so the sandbox trusts these too.
    let mut added = trust::read_authorities(&network.upstream_ca)?;
    if !configuration.substitutions.is_empty()
        || network.allow.iter().chain(&network.deny).any(|entry| entry.requests.is_some())
    {
        configuration.roots = [trust::system_authorities(), added.clone()].concat();
        let authority = marks.authority.take().map_or_else(|| Authority::generate(id), Ok);
        let authority =
            marks.authority.insert(authority.step("make the sandbox's certificate authority")?).clone();
        added.push(configuration.authority.insert(authority).certificate.clone());
    }
    if !added.is_empty() {
        (inside.files, inside.variables) = trust::install(&added, image);
    }
    Ok((configuration, inside, masks))
}

fn value_of(Secret { name, host }: &Secret, spec: &Spec) -> Result<Vec<u8>> {
    let refuse = |cause: &str, remedy: &str| {
        Err(Failure::new(format_args!("use the secret {name}@{host}"), cause).remedy(remedy))
    };
    let value = std::env::var_os(name).unwrap_or_default().into_vec().trim_ascii().to_vec();
    let holds = |text: &OsString| text.as_encoded_bytes().windows(value.len()).any(|part| part == value);
    let passed = spec.policy.env.set.iter().filter(|variable| variable.name != *name);
    let mut passed =
        passed.filter_map(|variable| variable.value.clone().or_else(|| std::env::var_os(&variable.name)));
    match () {
        () if value.len() < MIN_SECRET_BYTES => {
            refuse("the variable is not set, or is under four bytes", &format!("export {name} first"))
        }
        () if value.iter().any(u8::is_ascii_control) => {
            refuse("it has a line break or a control character", "a header cannot carry it")
        }
        () if spec.command.iter().any(holds) => refuse(
            "the command holds its value",
            &format!("let a shell inside expand it, as in `sh -c '... ${name}'`"),
        ),
        () if passed.any(|text| holds(&text)) => {
            refuse("another variable would bring its value in", "remove that --env")
        }
        () => Ok(value),
    }
}

fn via(network: &Network) -> Result<Option<Via>> {
    let (mut proxy, mut except) = (network.upstream_proxy.clone(), network.upstream_except.clone());
    if proxy == Some(UpstreamProxy::FromEnvironment) {
        let variable = |names: &[&str]| {
            names.iter().find_map(|name| std::env::var(name).ok().filter(|text| !text.is_empty()))
        };
        let step = "take the upstream proxy from the environment";
        let url =
            variable(&["https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY"]).filter(|url| url != "env");
        proxy = Some(url.ok_or("neither https_proxy nor http_proxy is set").step(step)?.parse().step(step)?);
        let listed = variable(&["no_proxy", "NO_PROXY"]).unwrap_or_default();
        if listed.trim() == "*" {
            return Ok(None);
        }
        // There a domain covers itself and its subdomains. Ranges are left out: private addresses go directly anyway.
        let domains = listed.split(',').map(|entry| entry.trim().trim_start_matches(['*', '.']));
        except.extend(
            domains
                .flat_map(|domain| [domain.into(), format!("*.{domain}")])
                .flat_map(|text| text.parse::<Rule>()),
        );
    }
    let Some(UpstreamProxy::At { server, credentials }) = proxy else { return Ok(None) };
    Ok(Some(Via::new(server, credentials.as_deref(), except)))
}
