//! Telling NCCL which network paths work. It takes them only from the environment.
//!
//! `setenv` may free the array that another thread's `getenv` is reading. So this leaves the array
//! as it is, and points `environ` at a longer copy in one atomic store: a reader sees the old one
//! or the new, and both stay valid for good.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{env, fs, ptr};

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// Names the `interfaces` and RDMA `ports` in NCCL's exact form, or turns its InfiniBand off if
/// there is no port. What the user has set stays. NCCL reads these once, so only the first call
/// in a process counts. Returns what it set.
pub fn suggest_paths(interfaces: &[String], ports: &[String]) -> Vec<String> {
    static ONCE: Once = Once::new();
    let mut added = Vec::new();
    ONCE.call_once(|| {
        added = suggestions(interfaces, ports, |name| setting(name).is_some());
        extend_environment(&added);
    });
    added
}

fn suggestions(
    interfaces: &[String],
    ports: &[String],
    is_set: impl Fn(&str) -> bool,
) -> Vec<String> {
    let mut variables = Vec::new();
    if !interfaces.is_empty() && !is_set("NCCL_SOCKET_IFNAME") {
        variables.push(format!("NCCL_SOCKET_IFNAME=={}", interfaces.join(",")));
    }
    match ports {
        _ if is_set("NCCL_IB_HCA") => {}
        [] if is_set("NCCL_IB_DISABLE") || is_set("NCCL_NET") => {}
        [] => variables.push("NCCL_IB_DISABLE=1".into()),
        _ => variables.push(format!("NCCL_IB_HCA=={}", ports.join(","))),
    }
    variables
}

/// The value that NCCL would see: from the environment, or else from its files.
pub fn setting(name: &str) -> Option<String> {
    let own_file = (env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty()))
        .map(PathBuf::from)
        .or_else(|| Some(Path::new(&env::var_os("HOME")?).join(".nccl.conf")));
    let in_file = |path| {
        let text = fs::read(path).ok()?;
        let value = |line: &str| Some(line.strip_prefix(name)?.strip_prefix('=')?.to_owned());
        String::from_utf8_lossy(&text).lines().find_map(value)
    };
    (env::var_os(name).map(|value| value.to_string_lossy().into()))
        .or_else(|| own_file.into_iter().chain(["/etc/nccl.conf".into()]).find_map(in_file))
}

fn extend_environment(variables: &[String]) {
    if variables.is_empty() {
        return;
    }
    // SAFETY: `environ` is an aligned pointer that lives for ever.
    let shared = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let (old, mut entries) = (shared.load(Ordering::Acquire), Vec::new());
    while !old.is_null() {
        // SAFETY: the array ends with a null. Reading it is as safe as `getenv` is.
        match unsafe { *old.add(entries.len()) } {
            entry if entry.is_null() => break,
            entry => entries.push(entry),
        }
    }
    let added = variables.iter().filter_map(|text| CString::new(&**text).ok());
    entries.extend(added.map(CString::into_raw).chain([ptr::null_mut()]));
    shared.store(entries.leak().as_mut_ptr(), Ordering::Release);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn suggested(ports: &[&str], set: &[&str]) -> String {
        let ports: Vec<_> = ports.iter().map(|&port| port.into()).collect();
        suggestions(&["eth1".into(), "ib0".into()], &ports, |name| set.contains(&name)).join(" ")
    }

    #[test]
    fn proven_paths_are_named_exactly_unless_the_user_chose() {
        let ports = ["mlx5_1:1", "mlx5_2:1"];
        assert_eq!(
            suggested(&ports, &[]),
            "NCCL_SOCKET_IFNAME==eth1,ib0 NCCL_IB_HCA==mlx5_1:1,mlx5_2:1"
        );
        assert_eq!(suggested(&ports, &["NCCL_IB_HCA"]), "NCCL_SOCKET_IFNAME==eth1,ib0");
        assert_eq!(suggested(&[], &["NCCL_SOCKET_IFNAME"]), "NCCL_IB_DISABLE=1");
        for chosen in ["NCCL_IB_HCA", "NCCL_IB_DISABLE", "NCCL_NET"] {
            assert_eq!(suggested(&[], &["NCCL_SOCKET_IFNAME", chosen]), "");
        }
    }

    #[test]
    fn the_environment_grows_and_loses_nothing() {
        let mut expected: Vec<_> = env::vars_os().collect();
        extend_environment(&["HALAY_CUDA_TEST==a,b".into()]);
        expected.push(("HALAY_CUDA_TEST".into(), "=a,b".into()));
        assert_eq!(Vec::from_iter(env::vars_os()), expected);
        assert_eq!(setting("HALAY_CUDA_TEST").as_deref(), Some("=a,b"));
    }
}
