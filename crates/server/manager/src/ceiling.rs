//! The policy of a tenant's sandbox: the operator's as it is now, narrowed to what was asked for.

use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_api::{
    BASE, NetworkRequest, OTHER_NAMES_OF_BASE, Sizing, USUAL_MEMORY_BYTES, Usage, no_template,
};
use cofferdam_blueprint::served;
use cofferdam_policy::{Policy, Size, WorkspaceMode, defaults};
use cofferdam_state::state_directory;
use cofferdam_tiers::capabilities;

use crate::records::Build;
use crate::state::Server;

const MIN_LOG_BYTES: u64 = 64 << 20;
const USUAL_DISK_BYTES: u64 = 4 << 30;
const MIN_MEMORY_BYTES: u64 = 64 << 20;

/// A snapshot has the size of the sandbox that it was taken of.
pub(crate) fn check_same(sizing: Sizing, build: &Build) -> Answer<()> {
    let is_same = sizing.cpus.is_none_or(|cpus| u64::from(cpus) == build.cpus)
        && sizing.memory_mib.is_none_or(|mib| u64::from(mib) << 20 == build.memory_bytes);
    is_same.then_some(()).ok_or_else(|| {
        Refusal::bad(format!(
            "that template has cpuCount {} and memoryMB {}, which cannot be changed",
            build.cpus,
            build.memory_bytes >> 20
        ))
    })
}

/// The most CPUs, memory and disk.
fn most(policy: &Policy) -> [u64; 3] {
    let (limits, cores) =
        (&policy.limits, std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64));
    [
        limits.cpus.map_or(cores, |cpus| cpus.thousandths().div_ceil(1000)),
        limits.memory.unwrap_or(defaults::MEMORY).bytes(),
        limits.disk.map_or(USUAL_DISK_BYTES, Size::bytes),
    ]
}

impl Server {
    /// The most that this tenant's sandbox of this template may do.
    pub fn ceiling(&self, tenant: &str, template: &str) -> Answer<Policy> {
        let is_image = || {
            state_directory("images")
                .and_then(|images| cofferdam_image::Store::open(&images)?.get(template))
                .is_ok()
        };
        let usual = &self.settings.policy;
        let mut policy = match self.settings.templates.get(template) {
            Some(policy) => policy.clone(),
            None if template == BASE && usual.image.is_some() => usual.clone(),
            None if is_image() => Policy { image: Some(template.into()), ..usual.clone() },
            None if template == BASE => usual.clone(),
            None if OTHER_NAMES_OF_BASE.contains(&template) => return self.ceiling(tenant, BASE),
            None => return Err(no_template(template)),
        };
        (policy.isolation, policy.vmm, policy.workspace.mode) =
            (usual.isolation, usual.vmm, WorkspaceMode::None);
        policy.network.allow = self.terms(tenant).allow.unwrap_or(policy.network.allow);
        Ok(policy)
    }

    /// The names of the operator's templates that a sandbox can start from here.
    pub fn templates(&self) -> Vec<String> {
        let images =
            state_directory("images").and_then(|images| cofferdam_image::Store::open(&images)?.list());
        let images: Vec<_> = images.into_iter().flatten().map(|image| image.name).collect();
        let usual = &self.settings.policy;
        let has_base = usual.image.is_some() || !capabilities(usual.isolation).needs_image;
        let named = self.settings.templates.keys().cloned().chain(has_base.then(|| BASE.into()));
        images.into_iter().chain(named).collect()
    }

    /// The most that one sandbox can count for.
    pub fn largest(&self) -> Usage {
        let all = || self.settings.templates.values().chain([&self.settings.policy]).map(most);
        let part = |index: usize| all().map(|most| most[index]).max().unwrap_or_default();
        Usage { sandboxes: 1, memory: part(1), disk: part(2) }
    }

    /// A tenant's snapshot or build must not hide one of the operator's templates.
    pub fn check_free_name(&self, tenant: &str, name: &str) -> Answer<()> {
        cofferdam_state::check_name(name).map_err(Refusal::bad)?;
        self.ceiling(tenant, name).map_or(Ok(()), |_| {
            Err(Refusal(409, format!("the operator has a template named {name}; pick another name")))
        })
    }

    /// For a sandbox that comes from no snapshot.
    pub fn new_build(&self, tenant: &str, template: &str, asked: Sizing) -> Answer<Build> {
        let policy = self.ceiling(tenant, template)?;
        let ([most_cpus, most_memory, disk_bytes], usual_memory) =
            (most(&policy), policy.limits.memory.map_or(USUAL_MEMORY_BYTES, Size::bytes));
        let (cpus, memory_bytes) = (
            asked.cpus.map_or(most_cpus, u64::from),
            asked.memory_mib.map_or(usual_memory, |mib| u64::from(mib) << 20),
        );
        if asked.memory_mib.is_some() && !(MIN_MEMORY_BYTES..=most_memory).contains(&memory_bytes)
            || !(1..=most_cpus).contains(&cpus)
        {
            return Err(Refusal::bad(format!(
                "memoryMB is from {} to {}, and cpuCount from 1 to {most_cpus}",
                MIN_MEMORY_BYTES >> 20,
                most_memory >> 20
            )));
        }
        Ok(Build {
            tenant: tenant.into(),
            origin: template.into(),
            cpus,
            memory_bytes,
            disk_bytes,
            has_sudo: true,
            ..Build::default()
        })
    }

    /// Also shrinks the build, if the ceiling has come down since it was made.
    pub fn policy_for(&self, build: &mut Build, network: &NetworkRequest) -> Answer<Policy> {
        let mut policy = self.ceiling(&build.tenant, &build.origin)?;
        policy.network = network.narrow(&policy.network)?;
        let [cpus, memory_bytes, disk_bytes] = most(&policy);
        (build.cpus, build.memory_bytes, build.disk_bytes) =
            (build.cpus.min(cpus), build.memory_bytes.min(memory_bytes), build.disk_bytes.min(disk_bytes));
        // Other tiers keep their files in memory, and a write should fail before that runs out.
        if !capabilities(policy.isolation).copies_shares {
            build.disk_bytes = build.disk_bytes.min(build.memory_bytes / 4 * 3);
        }
        let size = |bytes: u64| format!("{}KiB", bytes >> 10).parse().map(Some).map_err(Refusal::bad);
        (policy.limits.memory, policy.limits.disk) = (size(build.memory_bytes)?, size(build.disk_bytes)?);
        // Logs that are being written cannot be pruned, so each gets its share of what the tenant may keep.
        let terms = self.terms(&build.tenant);
        let share =
            terms.log_size.unwrap_or(defaults::LOG_RETENTION_SIZE).bytes() / terms.quota.sandboxes.max(1);
        policy.limits.log = policy.limits.log.or(size(share.clamp(MIN_LOG_BYTES, defaults::LOG.bytes()))?);
        if build.cpus < cpus {
            policy.limits.cpus = Some(build.cpus.to_string().parse().map_err(Refusal::bad)?);
        }
        build.has_sudo &= policy.user.as_deref().is_none_or(|user| user == "root")
            && capabilities(policy.isolation).has_several_users;
        policy.user = Some(if build.has_sudo { "root" } else { served::USER }.into());
        Ok(policy)
    }
}
