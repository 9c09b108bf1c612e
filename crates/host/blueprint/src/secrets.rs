//! Splits a policy's network into what only the proxy may have, and what the sandbox gets in its place.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::process::{Command, Stdio};

use cofferdam_image::Image;
use cofferdam_policy::{Network, Rule, Secret, Source, UpstreamProxy, decode};
use cofferdam_proxy::{Authority, Configuration, LoginPlaceholders, Mark, Substitution, Via};
use cofferdam_state::homes::Home;
use cofferdam_state::logins::LoginFile;
use cofferdam_state::{Marks, quoted};
use cofferdam_wire::{Failure, Result, Step, random_hex};

use crate::git::credentials::{self, Masks};
use crate::inside::Inside;
use crate::spec::Spec;
use crate::trust;
use crate::view::View;

/// A shorter value would be found, and overwritten, in ordinary answers.
const MIN_SECRET_BYTES: usize = 4;

/// Fills in the marks that are missing.
pub fn prepare(
    spec: &Spec,
    id: &str,
    (image, view, home): (Option<&Image>, &View, Option<&Home>),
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
        sandbox: (!spec.is_served).then(|| id.into()),
        ..Configuration::default()
    };
    let mut inside = Inside::default();
    let placeholders = &mut marks.placeholders;
    let mut mark = |name: &str| -> Result<String> {
        let text = home.map_or_else(|| random_hex(16), |home| Ok(home.mark(name)))?;
        Ok(placeholders.entry(name.into()).or_insert(text).clone())
    };
    for secret @ Secret { name, host } in &network.secrets {
        // A name with several hosts has one placeholder, and its command runs once.
        let (placeholder, value) = match configuration.substitutions.iter().find(|known| known.name == *name)
        {
            Some(known) => (known.placeholder.clone(), known.value.clone()),
            None => {
                let text = mark(name)?;
                let placeholder = format!("cofferdam_{text}");
                inside.placeholders.push((name.clone(), placeholder.clone()));
                configuration.marks.push(Mark { name: format!("the placeholder for {name}"), text });
                (placeholder, value_of(secret, spec, view)?)
            }
        };
        configuration.substitutions.push(Substitution {
            name: name.clone(),
            host: host.clone(),
            placeholder,
            value,
        });
    }
    for login in &network.logins {
        add_login(&LoginFile::new(login, home), home, &mut mark, &mut configuration, &mut inside)?;
    }

    let mut count = 0;
    let masks = credentials::mask(repositories, |value, hosts| {
        count += 1;
        let name = format!("GIT_CREDENTIAL_{count}");
        let text = mark(&name)?;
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
    let system = std::cell::LazyCell::new(trust::system_authorities);
    if !configuration.substitutions.is_empty()
        || network.allow.iter().chain(&network.deny).any(|entry| entry.requests.is_some())
    {
        configuration.roots = [&system[..], &added].concat();
        let authority = marks.authority.take().map_or_else(|| Authority::generate(id), Ok);
        let authority =
            marks.authority.insert(authority.step("make the sandbox's certificate authority")?).clone();
        added.push(configuration.authority.insert(authority).certificate.clone());
    }
    if !added.is_empty() {
        (inside.files, inside.variables) = trust::install(&added, image, || system.to_vec());
    }
    crate::ssh::prepare(&network.ssh, view, &mut configuration, &mut inside)?;
    Ok((configuration, inside, masks))
}

fn add_login(
    file: &LoginFile,
    home: Option<&Home>,
    mut mark: impl FnMut(&str) -> Result<String>,
    configuration: &mut Configuration,
    inside: &mut Inside,
) -> Result<()> {
    let (login, name) = (&file.login, format!("~/{}", file.login.file));
    let mut placeholder = |prefix: &str, name: &str| -> Result<String> {
        let text = mark(name)?;
        let placeholder = format!("{prefix}cofferdam_{text}");
        configuration.marks.push(Mark { name: format!("the placeholder for {name}"), text });
        Ok(placeholder)
    };
    let refresh_name = format!("the refresh token of {name}");
    let (access, refresh) =
        (placeholder(&login.prefixes[0], &name)?, placeholder(&login.prefixes[1], &refresh_name)?);
    let token = file.access_token().unwrap_or_default();
    let hosts = login.hosts.iter().filter_map(|rule| rule.destination(443));
    let places = hosts.map(|to| (to.host, &name, &access, token.as_str()));
    for (host, name, placeholder, value) in
        places.chain([(login.token_url.destination.host.clone(), &refresh_name, &refresh, "")])
    {
        // This has the proxy read that host's requests.
        configuration.network.secrets.push(Secret { name: "LOGIN".into(), host: host.clone() });
        configuration.substitutions.push(Substitution {
            name: name.clone(),
            host,
            placeholder: placeholder.clone(),
            value: value.into(),
        });
    }
    let endpoint = (login.token_url.destination.clone(), login.token_url.path.clone());
    let placeholders = LoginPlaceholders { name, endpoint, access, refresh };
    // For a login of its own, the program has written a fuller file than we could.
    let has_file =
        file.is_own() && home.is_some_and(|home| home.has_text(&login.file.0, &placeholders.access));
    inside.home_files.extend(
        file.with_placeholders(&placeholders)
            .filter(|_| !has_file)
            .map(|content| (login.file.0.clone(), content, true)),
    );
    configuration.logins.push(placeholders);
    Ok(())
}

/// A secret's value as its source has it, and what to do if that is none.
fn fetch(name: &str, spec: &Spec, view: &View) -> Result<(Vec<u8>, String)> {
    let source = spec.policy.network.secret_from.iter().rfind(|source| source.name == name);
    let variable =
        |name: &str| std::env::var_os(name).filter(|value| !value.is_empty()).map(OsStringExt::into_vec);
    let step = format_args!("get the secret {name}");
    Ok(match source.map(|source| &source.source) {
        None => (variable(name).unwrap_or_default(), format!("export {name} first")),
        Some(Source::Variable(other)) => {
            (variable(name).or_else(|| variable(other)).unwrap_or_default(), format!("export {other} first"))
        }
        Some(Source::File(path)) => {
            if crate::installation::is_planted(&path.0, &view.untrusted) {
                let cause =
                    format!("{} leads through a link in a directory that sandboxes write", quoted(&path.0));
                return Err(Failure::new(step, cause).remedy("name the file itself"));
            }
            let bytes = cofferdam_workspace::tree::read_small(&path.0)
                .ok_or_else(|| format!("{} is no file that can be read", quoted(&path.0)));
            (decode(&bytes.step(step)?).as_bytes().into(), format!("put it in {}", quoted(&path.0)))
        }
        Some(Source::Command(script)) => {
            let mut command = Command::new("/bin/sh");
            command
                .args(["-c", script])
                .current_dir("/")
                .env("PATH", crate::installation::trusted_path(&view.untrusted));
            let ran = command.stdin(Stdio::null()).stderr(Stdio::inherit()).output().step(step)?;
            if !ran.status.success() {
                return Err(Failure::new(step, format_args!("its command ended with {}", ran.status))
                    .remedy("try that by itself, in /"));
            }
            (ran.stdout, "have its command print it".into())
        }
    })
}

fn value_of(Secret { name, host }: &Secret, spec: &Spec, view: &View) -> Result<Vec<u8>> {
    let refuse = |cause: &str, remedy: &str| {
        Err(Failure::new(format_args!("use the secret {name}@{host}"), cause).remedy(remedy))
    };
    let (value, remedy) = fetch(name, spec, view)?;
    let value = value.trim_ascii().to_vec();
    let holds = |text: &OsString| text.as_encoded_bytes().windows(value.len()).any(|part| part == value);
    let passed = spec.policy.env.set.iter().filter(|variable| variable.name != *name);
    let mut passed =
        passed.filter_map(|variable| variable.value.clone().or_else(|| std::env::var_os(&variable.name)));
    match () {
        () if value.len() < MIN_SECRET_BYTES => refuse("it is not set, or is under four bytes", &remedy),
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
